"""What a release saved, pickled and named still holds."""

import copy
import gzip
import io
import json
import lzma
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest

import pyrocrl as crl

FIXTURES = Path(__file__).parent / "fixtures"
RELEASE = runpy.run_path(str(FIXTURES / "record_release.py"))
PICKLES = sorted(FIXTURES.glob("*/*.pickle.?z"))
LATEST = [path for path in PICKLES if path.suffix == ".xz"]


def each_of(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name.split('.')[0]}")


def content(path):
    return (gzip if path.suffix == ".gz" else lzma).decompress(path.read_bytes())


def assert_same_answers(model, kept):
    answers = RELEASE["answers"] if "file" in kept else RELEASE["record"].outputs
    results = answers(model, kept["X"])
    for name, expected in kept["outputs"].items():
        if name == "shifts" and model.spec_.dosed:
            # A file holds no interval. Those beyond the doses tried come from today's posterior of the dose curve.
            # env0 cuts z1 loose, so its shift is the same beside env1. The release halved it there.
            expected = expected[[0, 1, 2, 1, 4, 5]] if model.separator else expected
            slack = 0.03 * np.abs(expected).max() + np.ptp(expected, axis=1) / 4
            assert (np.abs(results[name] - expected)[:, 0] <= slack).all()
            continue
        # The ends of intervals are Monte Carlo estimates, and depend on the order of random draws.
        share = 0.03 if name in ("weights", "shifts", "effect") else 1e-3
        np.testing.assert_allclose(results[name], expected, atol=share * np.nanmax(np.abs(expected)), err_msg=name)


class Watching(pickle.Unpickler):
    """Notes the classes of ours that a pickle names, and replaces those that are internal by empty ones."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.internal = set()

    def find_class(self, module, name):
        public = (*crl.__all__, *crl.signatures.__all__, "MLPDecoder")
        if not module.startswith("pyrocrl.") or name in public:
            return super().find_class(module, name)
        self.internal.add(name)
        return type(name, (), {"__new__": lambda cls, *_: object.__new__(cls)})


@each_of(PICKLES)
def test_a_released_pickle_gives_its_recorded_answers(path):
    kept = pickle.loads(content(path))
    for model in (kept["model"], pickle.loads(pickle.dumps(kept["model"]))):
        assert_same_answers(model, kept)
        assert {"checkpoint", "n_jobs"} <= model.get_params().keys()


@each_of(LATEST)
def test_a_released_file_gives_its_recorded_answers(path, tmp_path):
    kept = pickle.loads(content(path))
    (tmp_path / "model.pt").write_bytes(kept["file"])
    assert_same_answers(crl.load(tmp_path / "model.pt", **RELEASE["record"].modules(path.name.split(".")[0])), kept)


@each_of(LATEST)
@pytest.mark.slow_after_first
def test_a_released_pickle_needs_no_internal_class_and_a_new_one_names_none(path):
    kept = (old := Watching(content(path))).load()
    again = (new := Watching(pickle.dumps(kept["model"]))).load()
    assert (len(old.internal) > 5, new.internal) == (True, set())
    assert b"pyrocrl.signatures." not in pickle.dumps(again)
    np.testing.assert_array_equal(again.transform(kept["X"]), pickle.loads(content(path))["model"].transform(kept["X"]))


def test_released_pickles_open_in_a_process_that_has_imported_nothing():
    paths = [path for path in PICKLES if path.name.startswith(("interventions", "latent_switching"))]
    script = "import pickle, sys\nwhile (file := sys.stdin.buffer).peek(): print(pickle.load(file)['model'])"
    run = subprocess.run([sys.executable, "-c", script], input=b"".join(map(content, paths)), capture_output=True)
    assert [run.stdout.count(name) for name in (b"Interventional(", b"SwitchingDynamics(")] == [3, 3], run.stderr


def test_results_that_were_pickled_beside_an_estimator_keep_their_classes():
    report, _, effect, _ = pickle.loads(content(FIXTURES / "release_581de3a" / "interventions.pickle.xz"))["results"]
    assert isinstance(report, crl.diagnostics.Report)
    assert report.headline in str(report)
    assert effect.interval == (effect.low, effect.high)


def test_copies_keep_the_fit_the_later_options_and_the_users_attributes(tmp_path):
    kept = pickle.loads(content(FIXTURES / "release_581de3a" / "combined.pickle.xz"))
    model = kept["model"].set_params(latent_dim=5, checkpoint=tmp_path)
    model.note = "plate 3"
    joblib.dump(model, tmp_path / "model.joblib")
    for twin in (copy.deepcopy(model), joblib.load(tmp_path / "model.joblib")):
        assert_same_answers(twin, kept)
        assert (twin.latent_dim, twin.latent_dim_, twin.checkpoint, twin.note) == (5, 2, tmp_path, "plate 3")
        assert repr(twin.signatures) == repr(model.signatures)


def test_every_released_call_still_binds():
    """Documented parameters keep their names, kinds, places and defaults, and new ones are optional."""
    now, broken = RELEASE["public_names"](), []
    for path, released in json.loads((FIXTURES / "release_581de3a" / "names.json").read_text()).items():
        current = RELEASE["parameters"](now[path]) if path in now else None
        placed = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
        if (
            current is None
            or current[: len(placed)] != placed
            or any(each not in current for each in released)
            or any(each[2] is None and not each[1].startswith("VAR") for each in current if each not in released)
        ):
            broken.append((path, released, current))
    assert broken == []
