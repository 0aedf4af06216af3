"""What scikit-learn, torch and Pyro expect of us, and what their users' settings must not change."""

import runpy
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyro
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags

import pyrocrl as crl
from pyrocrl.io import stored

QUICK = {"degree": 1, "max_steps": 0, "progress": False, "random_state": 0}
DATA = crl.datasets.make_interventions(100, 2, num_columns=8, noise=0.05, random_state=0)
TABLE = pd.DataFrame(crl.datasets.make_factors(400, 2, num_columns=6, noise=0.05, random_state=0).X).add_prefix("v")


@pytest.fixture(scope="module")
def model():
    return crl.AuxiliaryICA(2, **QUICK).fit(DATA.X, DATA.env)


@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_passes_labels_beside_its_target(model, routing):
    with sklearn.config_context(enable_metadata_routing=routing):
        step = clone(model).set_fit_request(env=True) if routing else clone(model)
        for pipeline in (make_pipeline(step), make_pipeline(step, FunctionTransformer())):
            pipeline.fit(DATA.X, DATA.Z[:, 0], **{"env" if routing else "auxiliaryica__env": DATA.env})
            np.testing.assert_array_equal(pipeline.transform(DATA.X), model.transform(DATA.X))


def test_tags():
    kinds = (crl.IndependentSupport, crl.Interventional, crl.MultiDomain, crl.PairedViews, crl.SwitchingDynamics)
    assert [get_tags(kind()).target_tags.required for kind in kinds] == [False, True, True, True, False]
    assert all(get_tags(kind()).input_tags.allow_nan and get_tags(kind()).transformer_tags for kind in kinds)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_pandas_output_keeps_the_cells_names_and_reaches_no_inner_estimator():
    z = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    curved = np.c_[np.sin(2 * z), np.cos(2 * z), np.sin(2 * z.sum(1)), np.cos(z[:, 0] - z[:, 1])]
    cells = anndata.AnnData(curved, pd.DataFrame(index=[f"cell{i}" for i in range(300)]))
    with sklearn.config_context(transform_output="pandas"):
        factors = crl.IndependentSupport(2, decoder="mlp", **QUICK).fit_transform(cells)
    assert (list(factors.index), list(factors)) == (list(cells.obs_names), ["z0", "z1"])


CALLERS = {
    "scale": lambda: pyro.poutine.scale(scale=7),
    "condition": lambda: pyro.condition(data={"z": torch.zeros(2)}),
    "plate": lambda: pyro.plate("rows", 3, dim=-1),
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.slow_after_first
def test_a_callers_context_changes_nothing(model, caller):
    with pyro.poutine.trace() as outer, CALLERS[caller]():
        score = clone(model).fit(DATA.X, DATA.env).score(DATA.X, DATA.env)
        pyro.deterministic("mine", torch.zeros(3), event_dim=0)
    assert score == model.score(DATA.X, DATA.env)
    assert {*outer.trace.nodes} - {"rows"} == {"mine"}


def test_torchs_validation_stays_off(model, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    clone(model).set_params(max_steps=1).fit(DATA.X, DATA.env)
    assert torch.distributions.Normal(0.0, -1.0).scale == -1


@pytest.mark.slow
def test_a_flickering_reading_is_a_constant_and_a_real_outlier_is_placed():
    table = TABLE.assign(supply=1023 - (np.arange(400) % 40 == 0))
    model = crl.IndependentSupport(**QUICK).fit(table)
    assert len(model.outliers_) == 0
    np.testing.assert_array_equal(model.transform(table), clone(model).fit_transform(TABLE.assign(supply=1023)))
    with pytest.warns(UserWarning, match="rows 7, furthest out in the columns 'v3'"):
        model.fit(table.assign(v3=table["v3"].mask(table.index == 7, 1e4)))


def test_a_covariates_lone_row_is_named():
    with pytest.warns(UserWarning, match="'batch' has only one row of 'typo'"):
        crl.IndependentSupport(2, covariates="batch", **QUICK).fit(TABLE.assign(batch=["typo", *"pqr" * 133]))


def test_one_column_is_never_identified():
    report = crl.IndependentSupport(**QUICK).fit(TABLE[["v0"]]).diagnose(TABLE[["v0"]])
    assert report.level == "none"
    assert "One column" in str(report)


def test_a_redundant_column_changes_no_regime():
    x = crl.datasets.make_switching(1, 400, 3, num_regimes=2, random_state=0).X[0]
    centred, model = x - x.mean(1, keepdims=True), crl.SwitchingDynamics(2, 1, "linear", progress=False, random_state=0)
    with warnings.catch_warnings(action="error"):
        assert (
            model.fit(centred).predict(centred)[0] == model.fit(centred[:, :2]).predict(centred[:, :2])[0]
        ).mean() > 0.99


def test_an_absurd_degree_is_refused():
    with pytest.raises(ValueError, match="degree=900 is above the limit"):
        crl.IndependentSupport(1, degree=900).fit(TABLE)


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_either_cgroup_limits_the_memory(tmp_path, monkeypatch, name):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("1000\n")
    monkeypatch.setattr(stored, "_CGROUP", tmp_path)
    assert stored.free_memory() == 0


@pytest.mark.parametrize(
    ("version", "system", "said"),
    [("10", "Linux", "Python 3.11"), ("12", "Darwin", "conda-forge"), ("12", "Linux", "CUDA")],
)
def test_make_says_what_pip_would_not(monkeypatch, capsys, version, system, said):
    for name, value in {"python_version_tuple": ("3", version, "0"), "system": system, "machine": "x86_64"}.items():
        monkeypatch.setattr(f"platform.{name}", lambda value=value: value)
    monkeypatch.setattr("sys.exit", print)
    runpy.run_path(str(Path(__file__).parents[2] / ".ci" / "check_platform.py"))
    assert said in capsys.readouterr().out
