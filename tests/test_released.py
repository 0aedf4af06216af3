"""What a release fitted, pickled and named still holds."""

import gzip
import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

FIXTURES = Path(__file__).parent / "fixtures"
RELEASE = runpy.run_path(str(FIXTURES / "record_release.py"))
outputs = runpy.run_path(str(FIXTURES / "record.py"))["outputs"]


def assert_same(results, recorded):
    for name, expected in recorded.items():
        np.testing.assert_allclose(results[name], expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the answers were recorded under PyTorch 2.13")
@pytest.mark.parametrize("name", RELEASE["FITS"])
def test_a_seeded_fit_gives_the_released_answers(name):
    recorded = np.load(FIXTURES / "release_9d45767" / "fits.npz")
    results = RELEASE["fitted_answers"](name)
    assert_same(results, {key: recorded[f"{name}/{key}"] for key in results})


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.pickle.gz")), ids=lambda p: f"{p.parent.name}/{p.name}")
def test_a_released_pickle_gives_its_recorded_output(path):
    kept = pickle.loads(gzip.decompress(path.read_bytes()))
    for model in (kept["model"], pickle.loads(pickle.dumps(kept["model"]))):
        assert_same(outputs(model, kept["X"]), kept["outputs"])
        assert {"checkpoint", "n_jobs"} <= model.get_params().keys()


def test_every_released_call_still_binds():
    """Old parameters keep their names, kinds, places and defaults, and new ones are optional."""
    now, broken = RELEASE["public_names"](), []
    for path, released in json.loads((FIXTURES / "release_9d45767" / "names.json").read_text()).items():
        current = RELEASE["parameters"](now[path]) if path in now else None
        # Wherever a polynomial explains the rows, "auto" is that polynomial.
        released = [[*each[:2], "'auto'"] if each[::2] == ["decoder", "'polynomial'"] else each for each in released]
        if path == "SwitchingDynamics":  # "auto" is one lag wherever that explains the steps
            released = [[*each[:2], "'auto'"] if each[0] == "lags" else each for each in released]
        if path == "Interventional.counterfactual":  # under= can stand in for do
            released = [[*each[:2], "None"] if each[0] == "do" else each for each in released]
        placed = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
        if (
            current is None
            or current[: len(placed)] != placed
            or any(each not in current for each in released)
            or any(each[2] is None and not each[1].startswith("VAR") for each in current if each not in released)
        ):
            broken.append((path, released, current))
    assert broken == []
