"""What users saved with any release opens, and gives what it gave then."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import pyrocrl as crl
from pyrocrl.estimators.loading import _ESTIMATORS
from pyrocrl.io.model_file import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.pt")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_gives_its_recorded_output(path):
    recorded = dict(np.load(path.with_suffix(".npz")))
    results = runpy.run_path(str(FIXTURES / "record.py"))["outputs"](crl.load(path), recorded.pop("X"))
    for name, expected in recorded.items():
        np.testing.assert_allclose(results[name], expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)


def test_every_estimator_has_a_file_in_the_current_format():
    assert {type(crl.load(path)).__name__ for path in FIXTURES.glob(f"format_{FORMAT}/*.pt")} == set(_ESTIMATORS)


def test_a_pickle_from_before_the_later_options_opens():
    model = crl.load(FIXTURES / "format_1" / "support.pt")
    X = np.load(FIXTURES / "format_1" / "support.npz")["X"]
    later = {"checkpoint", "n_jobs", "covariates", "size_factors", "latent_dim_", "degree_", "_refines", "_side"}
    state = {name: value for name, value in model.__getstate__().items() if name not in later}
    old = object.__new__(crl.IndependentSupport)
    old.__setstate__(state)
    assert old.get_params() == model.get_params()
    np.testing.assert_array_equal(old.transform(X), model.transform(X))
