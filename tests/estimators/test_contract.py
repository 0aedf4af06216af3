"""What every estimator promises, checked on each."""

import pickle
import random
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl

pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")
QUICK = {"max_steps": 10, "progress": False, "random_state": 0}
SMALL = {"num_columns": 12, "noise": 0.05, "random_state": 0}


class Case(NamedTuple):
    model: object
    X: pd.DataFrame
    second: object


def support():
    return crl.IndependentSupport(2, **QUICK), crl.datasets.make_factors(400, 2, **SMALL).X, None


def interventions():
    data = crl.datasets.make_interventions(200, 2, kind=["hard", "perfect"], **SMALL)
    return crl.Interventional(2, targets={"env1": "heat"}, kind={"env1": "perfect"}, **QUICK), data.X, data.env


def domains():
    data = crl.datasets.make_domains(600, 2, num_domains=4, law="scale_matched", **SMALL)
    return crl.MultiDomain(2, 1, **QUICK), data.X, data.env


def auxiliary():
    data = crl.datasets.make_modulated(600, 2, num_domains=4, **SMALL)
    return crl.AuxiliaryICA(2, **QUICK), data.X, data.env


def pairs():
    data = crl.datasets.make_pairs(400, 2, shared_dim=1, **SMALL)
    return crl.PairedViews(2, 1, **QUICK), data.X, data.X_other


@pytest.fixture(scope="module", params=[support, interventions, domains, auxiliary, pairs])
def case(request):
    model, X, second = request.param()
    X = pd.DataFrame(X).add_prefix("sensor ")
    return Case(model.fit(X, second), X, second)


def global_state():
    store = {name: value.tolist() for name, value in pyro.get_param_store().items()}
    return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate(), store  # noqa: NPY002


@pytest.mark.slow_after_first
def test_a_second_fit_repeats_the_first_and_disturbs_nothing(case, tmp_path):
    expected = case.model.transform(case.X)
    with pyro.get_param_store().scope():
        pyro.param("mine", torch.ones(2))
        before = global_state()
        again = clone(case.model).fit(case.X, case.second)
        other = clone(case.model).set_params(random_state=None).fit(case.X, case.second)
        other.sample(3), other.score(case.X, case.second), other.save(tmp_path / "m"), crl.load(tmp_path / "m")
        assert global_state() == before
    np.testing.assert_array_equal(again.transform(case.X), expected)
    np.testing.assert_array_equal(case.model.transform(case.X), expected)
    assert not np.array_equal(other.transform(case.X), expected)


@pytest.mark.parametrize("route", ["file", "pickle"])
def test_round_trip(case, tmp_path, route):
    case.model.save(tmp_path / "model.pt")
    copy = crl.load(tmp_path / "model.pt") if route == "file" else pickle.loads(pickle.dumps(case.model))
    assert copy.get_params() == case.model.get_params()
    assert vars(copy).keys() >= vars(case.model).keys()
    assert copy.score(case.X, case.second) == case.model.score(case.X, case.second)
    pd.testing.assert_frame_equal(copy.history_, case.model.history_)
    np.testing.assert_array_equal(copy.transform(case.X), case.model.transform(case.X))
    np.testing.assert_array_equal(copy.sample(5, random_state=1), case.model.sample(5, random_state=1))


def test_columns_are_matched_by_name(case):
    np.testing.assert_array_equal(case.model.transform(case.X.iloc[:, ::-1]), case.model.transform(case.X))
    with pytest.raises(ValueError, match="lacks 'sensor 1' and has the unknown 'other'"):
        case.model.transform(case.X.rename(columns={"sensor 1": "other"}))
    with pytest.raises(ValueError, match="11 features.*expecting 12"):
        case.model.transform(case.X.to_numpy()[:, 1:])


def test_pipeline_with_pandas_output(case):
    pipeline = make_pipeline("passthrough", clone(case.model)).set_output(transform="pandas")
    Z = pipeline.fit_transform(case.X, case.second)
    assert list(Z.columns) == list(case.model.get_feature_names_out())
    np.testing.assert_array_equal(pipeline[-1].inverse_transform(Z.iloc[:, ::-1]), case.model.inverse_transform(Z))


def test_use_before_fit(case, tmp_path):
    model = clone(case.model)
    calls = {"transform": case.X, "inverse_transform": case.X, "sample": 3, "save": tmp_path / "m"}
    for method, argument in calls.items():
        with pytest.raises(NotFittedError, match="Call fit"):
            getattr(model, method)(argument)
    with pytest.raises(NotFittedError, match="Call fit"):
        model.score(case.X, case.second)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failed_fit_leaves_the_previous_model(case, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    model = pickle.loads(pickle.dumps(case.model))
    monkeypatch.setattr("pyrocrl.fitting.run.train", fail)
    with pytest.raises(failure):
        model.fit(case.X * 3, case.second)
    np.testing.assert_array_equal(model.transform(case.X), case.model.transform(case.X))


def test_ctrl_c_in_training_leaves_a_usable_model(case, monkeypatch):
    def interrupt(self, **batch):
        if self.training:
            raise KeyboardInterrupt
        return forward(self, **batch)

    forward = crl.inference.PenalizedELBO.forward
    monkeypatch.setattr(crl.inference.PenalizedELBO, "forward", interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        model = clone(case.model).set_params(num_restarts=3).fit(case.X, case.second)
    assert model.history_["restart"].tolist() == [0]
    assert crl.metrics.affine_r2(case.model.transform(case.X), model.transform(case.X)) > 0.99


@pytest.mark.slow_after_first
def test_random_start_trains_and_restarts_are_ranked_by_held_out_loss(case):
    model = clone(case.model).set_params(init="random", num_restarts=2, max_steps=30).fit(case.X, case.second)
    history = model.history_
    assert (history.groupby("restart")["loss"].diff().dropna() < 0).all()
    assert history.loc[history["kept"], "loss"].item() == pytest.approx(history["loss"].min(), abs=0.5)


def test_scaled_pipeline_input_gives_the_same_factors():
    model, X, _ = support()
    scaled = make_pipeline(StandardScaler(), clone(model)).fit_transform(X)
    np.testing.assert_allclose(scaled, model.fit_transform(torch.tensor(X)), atol=0.05)


def test_arviz_groups_carry_the_users_names(case, tmp_path):
    X = case.X.set_axis([f"cell {row}" for row in range(len(case.X))])
    data = case.model.to_arviz(X, case.second, num_draws=12)
    z = data["posterior"]["z"]
    assert z.dims == ("chain", "draw", "row", "factor")
    assert z["row"].values.tolist() == list(X.index)
    assert z["factor"].values.tolist() == list(case.model.get_feature_names_out())
    gaps = np.abs(z.mean(["chain", "draw"]) - case.model.transform(X)).mean("row")
    assert (gaps < 2 * z.std(["chain", "draw"]).mean("row")).all()
    np.testing.assert_allclose(data["observed_data"]["x"].sel(column=list(X)), X, rtol=1e-4, atol=1e-3)
    assert data["posterior_predictive"]["x"].shape == (2, 12, *X.shape)
    assert data["prior"]["z"].std() > 10 * z.std("draw").mean()


def test_diagnose_gives_a_verdict_for_each_factor_and_disturbs_nothing(case, tmp_path):
    before, expected = global_state(), case.model.transform(case.X)
    report = case.model.diagnose(case.X, case.second)
    assert report.level in ("factors", "blocks")
    assert list(report.factors.index) == list(case.model.get_feature_names_out())
    assert report.factors["reason"].str.len().min() > 20
    assert f"of {len(case.X)} rows" in report.basis
    assert report.headline in report.to_html(tmp_path / "report.html").read_text()
    assert global_state() == before
    np.testing.assert_array_equal(case.model.transform(case.X), expected)


def test_rows_with_gaps_are_encoded_from_the_cells_that_they_have(case):
    X = case.X.mask(np.random.default_rng(0).random(case.X.shape) < 0.2)
    assert np.median(np.abs(case.model.transform(X) - case.model.transform(case.X))) < 0.03
    assert np.isfinite(case.model.score(X, case.second))
