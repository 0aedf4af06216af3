import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes
from scipy import sparse

import pyrocrl as crl
from pyrocrl.io.arrays import as_matrix

pytestmark = pytest.mark.usefixtures("no_training")
GOOD = np.random.default_rng(0).random((100, 4))
FRAME = pd.DataFrame(GOOD, columns=list("abcd"))


def with_cell(value):
    frame = FRAME.astype(object)
    frame.loc[7, "c"] = value
    return frame


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (with_cell(np.nan), "NaN .* row 7, column 'c'"),
        (with_cell(pd.NA), "NaN .* row 7, column 'c'"),
        (np.ma.masked_greater(GOOD, 0.99), "NaN"),
        (with_cell(np.inf), "infinite value at row 7, column 'c'"),
        (with_cell("1,5"), "column 'c' has '1,5' at row 7"),
        (FRAME.assign(when=pd.Timestamp("2020-01-01")), "column 'when'"),
        (GOOD * 1j, "real numbers"),
        (GOOD[0], r"shape \(rows, columns\)"),
        ([[1, 2], [3]], "different lengths"),
        (GOOD[:0], "empty"),
        (GOOD[:5], "too few rows.*at least 20, got 5"),
        (np.outer(GOOD[:, 0], [1, 2, 3]), "varies in only 1 direction"),
        (np.ones((100, 3)), "constant"),
        (FRAME.rename(columns={"b": "a"}), "'a' appear more than once"),
        (sparse.csr_matrix(GOOD), "toarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_are_refused_before_training(X, message):
    with pytest.raises(ValueError, match=message):
        crl.IndependentSupport(2).fit(X)


@pytest.mark.parametrize(
    "options",
    [
        {"latent_dim": 0},
        {"latent_dim": 2.5},
        {"latent_dim": 200, "degree": 5},
        {"degree": 0},
        {"decoder": "cubic"},
        {"decoder": torch.nn.Linear(2, 7)},
        {"decoder": torch.nn.Linear(5, 4)},
        {"likelihood": "gamma"},
        {"penalty_weight": -1},
        {"penalty_weight": float("nan")},
        {"init": "warm"},
        {"num_restarts": 0},
        {"batch_size": 1},
        {"device": "abacus"},
        {"random_state": "seed"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        crl.IndependentSupport(**{"latent_dim": 2, **options}).fit(GOOD)


@given(st.data())
def test_any_array_gives_a_finite_matrix_or_our_error(data):
    X = data.draw(arrays(scalar_dtypes(), array_shapes(min_dims=0, max_dims=3, min_side=0)))
    try:
        result = as_matrix(X, "Input")
    except ValueError as error:
        result = str(error)
    assert "Input" in result if isinstance(result, str) else np.isfinite(result).all() and result.shape == X.shape
