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
from pyrocrl.io.matrices import as_rows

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
        (FRAME.assign(c=np.nan), "'c' are missing in every row"),
        (with_cell(np.inf), "infinite value at row 7, column 'c'"),
        (with_cell("1,5"), "column 'c' has '1,5' at row 7"),
        (FRAME.assign(when=pd.Timestamp("2020-01-01")), "column 'when'"),
        (GOOD * 1j, "real numbers"),
        (GOOD[0], r"shape \(rows, columns\)"),
        ([[1, 2], [3]], "different lengths"),
        (GOOD[:0], "empty"),
        (GOOD[:5], "too few rows.*at least 10, got 5"),
        (np.outer(GOOD[:, 0], [1, 2, 3]), "varies in only 1 direction"),
        (np.ones((100, 3)), "constant"),
        (FRAME.rename(columns={"b": "a"}), "'a' appear more than once"),
        (sparse.csr_matrix(np.where(GOOD > 0.99, np.inf, GOOD)), "infinite value at row"),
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
        {"latent_dim": "many"},
        {"latent_dim": 10_000, "decoder": "mlp"},
        {"n_jobs": 0},
        {"checkpoint": 3},
        {"covariates": "batch"},
        {"size_factors": "depth"},
        {"likelihood": "poisson"},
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


@pytest.mark.parametrize("X", [with_cell(np.nan), with_cell(pd.NA), np.ma.masked_equal(GOOD, GOOD[7, 2])])
def test_each_spelling_of_a_missing_cell_becomes_nan(X):
    assert np.argwhere(np.isnan(as_rows(X))).tolist() == [[7, 2]]


@given(st.data())
def test_any_table_in_any_container_is_read_as_it_is_or_refused(data):
    cells = st.floats(width=32) | st.sampled_from([0.0, 1.0])
    X = data.draw(arrays(np.float32, array_shapes(min_dims=2, max_dims=2, min_side=0), elements=cells))
    container = data.draw(st.sampled_from([np.array, pd.DataFrame, torch.tensor, sparse.csc_matrix, sparse.coo_array]))
    if np.isinf(X).any() or not X.size:
        with pytest.raises(ValueError, match="Input (has an infinite|is empty)"):
            as_rows(container(X), "Input")
    else:
        rows = np.array(data.draw(st.lists(st.integers(0, len(X) - 1), min_size=1)))
        np.testing.assert_array_equal(as_rows(container(X))[rows], X[rows])


def test_work_beyond_the_free_memory_is_refused_with_the_figure(monkeypatch):
    monkeypatch.setattr("pyrocrl.io.stored.free_memory", lambda: 10**8)
    with pytest.raises(ValueError, match=r"5,000 columns .* needs about 0.\d GB, and 0.1 GB are free. Select"):
        crl.IndependentSupport(2).fit(np.random.default_rng(0).random((30, 5000)))


def test_an_id_given_as_the_label_is_refused():
    with pytest.raises(ValueError, match="6,000 different labels, and the limit is 5,000"):
        crl.AuxiliaryICA(2, degree=1).fit(np.tile(GOOD, (60, 1)), np.arange(6000))


def test_wrong_input_features_are_refused(fitted):
    assert len(fitted.get_feature_names_out([f"c{j}" for j in range(20)])) == 3
    with pytest.raises(ValueError, match="input_features should have length equal to the number of features, 20"):
        fitted.get_feature_names_out(["a", "b"])


@pytest.mark.usefixtures("no_training")
def test_only_corrected_counts_get_the_advice_to_round():
    counts = np.random.default_rng(0).poisson(30, (100, 8))
    for X, advised in [(counts - 0.25, True), (np.log1p(counts), False)]:
        with pytest.raises(ValueError, match="raw counts") as error:
            crl.IndependentSupport(2, likelihood="poisson").fit(X)
        assert ("round them" in str(error.value)) == advised
    with pytest.raises(ValueError, match="missing label at rows 99"):
        crl.Interventional(2).fit(counts, ["ctrl"] * 50 + ["a"] * 49 + ["nan"])
