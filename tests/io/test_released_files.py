"""What users saved with any release opens, and gives what it gave then."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import pyrocrl as crl
from pyrocrl.io.model_file import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORD = runpy.run_path(str(FIXTURES / "record.py"))


def load(path):
    return crl.load(path, **RECORD["modules"](path.stem))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.pt")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_gives_its_recorded_output(path):
    recorded = dict(np.load(path.with_suffix(".npz")))
    results = RECORD["outputs"](load(path), recorded.pop("X"))
    for name, expected in recorded.items():
        np.testing.assert_allclose(results[name], expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)


def test_every_estimator_has_a_file_in_the_current_format():
    assert {type(load(path)).__name__ for path in FIXTURES.glob(f"format_{FORMAT}/*.pt")} == set(
        crl.estimators.__all__
    ) - {"from_pyro", "load"}
