"""Default fits of data that tempt a wrong claim: dependent rows, idle labels, and measurements that fit no factor."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import pyrocrl as crl
from pyrocrl.inference import Rows
from pyrocrl.inference.dependence import design_effects
from pyrocrl.signatures.interventions.hits import false_discovery_rates

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"max_steps": 0, "progress": False, "random_state": 0}
LABELS = ["ctrl", "p", "q", "idle1", "idle2", "idle3"]


def mixed(Z, rng):
    return Z @ rng.normal(size=(Z.shape[1], 14)) + 0.08 * rng.normal(size=(len(Z), 14))


def series(rng, memory, shape):
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(shape[0] + 2000, shape[1])), axis=0)[2000:]


def wells(rng, num_wells, size, dim=2):
    well = np.repeat(np.arange(num_wells), size)
    return rng.normal(size=(len(well), dim)) + 0.4 * rng.normal(size=(num_wells, dim))[well], well


def claimed(model, X, *labels, **side):
    return (model.diagnose(X, *labels, **side).factors["verdict"] == "identified").to_numpy()


def test_design_effects_are_those_of_theory():
    rng = np.random.default_rng(0)
    Z = torch.tensor(np.hstack([series(rng, memory, (20_000, 1)) for memory in (0.0, 0.5, 0.9)]))
    ratios = design_effects(Z, Rows(x=Z)).effects[0] / torch.tensor([1, 3, 19])
    assert ((ratios > 0.95) & (ratios < 1.4)).all()  # the window is chosen to err on the safe side
    Z, well = map(torch.tensor, wells(rng, 300, 50))
    order = torch.randperm(len(Z))
    for rows in (Rows(x=Z), Rows(x=Z, unit=well)[order]):
        np.testing.assert_allclose(design_effects(rows.x, rows).effects[0], 1 + 49 * 0.16 / 1.16, rtol=0.25)


def test_a_drift_does_not_count_against_labels_that_were_interleaved():
    Z, env = torch.tensor(series(np.random.default_rng(0), 0.99, (4000, 2))), torch.randint(4, (4000,))
    assert design_effects(Z, Rows(x=Z, env=env), compared=True).effects.max() < 2


def test_two_unnamed_wells_a_label_pass_for_no_effect():
    rng, env, rates = np.random.default_rng(0), torch.arange(8).repeat_interleave(400), []
    for _ in range(150):  # the labels of one draw share the control's error
        Z = torch.tensor(wells(rng, 16, 200, 3)[0])
        Z[400:1600] += 2 * torch.eye(3).repeat_interleave(400, 0)
        rates.append(false_discovery_rates(Z, Rows(x=Z, env=env), 8))
    hits = (torch.stack(rates) < 0.05).float()
    assert hits[:, 4:].mean() < 0.08 < 0.7 < hits[:, 1:4].mean()


def test_heavy_tails_and_skew_pass_for_no_effect():
    env, rates = torch.arange(1500) % 10, []
    for _ in range(20):
        Z = (1.2 * torch.randn(1500, 4)).exp() * torch.randn(1500, 1).exp()
        rates.append(false_discovery_rates(Z, Rows(x=Z, env=env), 10)[1:])
    assert (torch.stack(rates) < 0.05).float().mean() < 0.02


@pytest.mark.parametrize("stored", ["in time order", "well by well", "shuffled, with groups"])
def test_dependent_rows_give_idle_labels_no_target_and_no_edge(stored):
    rng, env = np.random.default_rng(1), np.repeat(LABELS, 400)
    Z, well = (series(rng, 0.97, (2400, 2)), None) if stored == "in time order" else wells(rng, 30, 80)
    Z[env == "p", 0] = Z[env == "q", 1] = 2
    table = pd.DataFrame(mixed(Z, rng)).add_prefix("x").assign(env=env)
    grouped = stored.endswith("groups")
    table = table.assign(well=well).sample(frac=1, random_state=0) if grouped else table
    model = crl.Interventional(**QUICK).fit(table, "env", groups="well" if grouped else None)
    assert {label for label, hit in model.targets_.items() if hit} == {"p", "q"}
    assert (model.experiments_["fdr"] < 0.05).to_dict() == {label: label in "pq" for label in LABELS[1:]}
    assert model.edges_["probability"].max() < 0.5
    assert claimed(model, table).all()


@pytest.mark.parametrize("sessions", [1, 6], ids=["one recording", "a session for each label"])
@pytest.mark.slow_after_first
def test_a_slow_series_shows_a_shift_by_its_jumps_but_only_if_it_runs_on(sessions):
    rng, env = np.random.default_rng(2), np.repeat(LABELS, 400)
    Z = np.vstack([series(rng, 0.995, (2400 // sessions, 3)) for _ in range(sessions)])
    Z[:, :2] += 2 * (env[:, None] == ["p", "q"])
    hit = {label for label, targets in crl.Interventional(**QUICK).fit(mixed(Z, rng), env).targets_.items() if targets}
    assert hit == {"p", "q"} if sessions == 1 else hit <= {"p", "q"}


def test_a_target_that_refits_do_not_find_is_not_claimed():
    """A label pins two of three factors, which leaves the third one's direction free to lean on them."""
    rng = np.random.default_rng(0)
    env, site, Z = rng.choice(["ctrl", "drug"], 4000), rng.integers(6, size=4000), rng.normal(size=(4000, 3))
    Z[:, 0] = (Z[:, 0] + 0.7 * Z[:, 1]) * rng.uniform(0.5, 2, 6)[site] + rng.normal(0, 1.5, 6)[site]
    Z[env == "drug", :2] = 1.5
    X = Z @ rng.normal(size=(3, 20))
    model = crl.Interventional(3, degree=1, **QUICK).fit(X + 0.05 * X.std(0) * rng.normal(size=X.shape), env)
    assert len(model.targets_["drug"]) == 2


def test_groups_without_replicates_are_refused():
    env = np.repeat(LABELS, 30)
    with pytest.raises(ValueError, match="no replicates"):
        crl.Interventional(**QUICK).fit(np.random.default_rng(0).normal(size=(180, 5)), env, groups=env)


def test_a_drift_is_named_and_the_factors_beside_it_stand():
    rng = np.random.default_rng(2)
    Z = np.column_stack([rng.uniform(-1, 1, (1500, 2)), np.linspace(-1, 1, 1500)])
    model = crl.IndependentSupport(**QUICK).fit(X := mixed(2 * Z, rng))
    report, order = model.diagnose(X), crl.metrics.match_factors(Z, model.transform(X)).estimated
    assert report.factors["verdict"].iloc[order].tolist() == ["identified", "identified", "not identified"]
    assert "drift" in report.factors["reason"].iloc[order[2]]
    assert "causes another linearly" in report.headline.split(".")[0]


def test_a_flexible_decoder_earns_no_claim():
    X = mixed(np.random.default_rng(3).normal(size=(700, 5)), np.random.default_rng(4))
    model = crl.IndependentSupport(5, degree=3, nuisance_dim=0, **QUICK).fit(X)
    checks = (report := model.diagnose(X)).checks.set_index("assumption")
    assert (report.level, checks["passed"]["The rows constrain the decoder"]) == ("none", False)


@pytest.mark.parametrize("weights", [[1, -1, 0], [0, 0, 0]], ids=["a mixture", "noise"])
def test_a_measured_quantity_displaces_no_factor(weights):
    rng = np.random.default_rng(5)
    Z = rng.uniform(-2, 2, (900, 3))
    X, y = mixed(Z, rng), Z @ weights + 0.1 * rng.normal(size=900)
    with pytest.warns(UserWarning, match="y names no factor"):
        model = crl.IndependentSupport(**QUICK).fit(X, measured={"y": np.where(np.arange(900) < 40, y, np.nan)})
    assert "y" not in model.get_feature_names_out()
    assert np.abs(crl.metrics.match_factors(Z, model.transform(X)).correlations).min() > 0.98
    readings = model.readings(X[40:])
    assert 0.8 < ((readings["y_low"] < y[40:]) & (y[40:] < readings["y_high"])).mean() < 0.98


def test_a_covariate_that_overlaps_an_experiment_leaves_it_its_effect():
    rng, env = np.random.default_rng(6), np.repeat(["ctrl", "p", "q"], 400)
    Z, age = rng.normal(size=(1200, 2)), rng.normal(size=1200) + 2 * (env == "p")
    Z[env == "p", 0] = Z[env == "q", 1] = 2
    table = pd.DataFrame(mixed(Z, rng) + np.outer(age, rng.normal(size=14))).add_prefix("x").assign(age=age)
    model = crl.Interventional(covariates="age", **QUICK).fit(table, env)
    assert model.kinds_ == {"p": "hard", "q": "hard"}
    assert crl.metrics.mcc(Z, model.transform(table)) > 0.99


@pytest.mark.parametrize(("law", "stable"), [("uniform", True), ("gaussian", False)])
def test_stability_tells_factors_that_return_from_those_that_do_not(law, stable):
    X = crl.datasets.make_factors(800, 4, law=law, degree=1, num_columns=12, noise=0.05, random_state=0).X
    assert (crl.IndependentSupport(4, degree=1, **QUICK).fit(X).stability_.min() > 0.9) == stable


def test_a_duplicated_column_changes_neither_the_factors_nor_the_verdict():
    X = crl.datasets.make_factors(1200, 3, degree=1, num_columns=8, noise=0.05, random_state=2).X
    tables = X, np.c_[X, X[:, 0], 32 - 1.8 * X[:, [0, 3]]]
    first, second = (crl.IndependentSupport(max_steps=0, progress=False, random_state=0).fit(each) for each in tables)
    assert first.latent_dim_ == second.latent_dim_ == 3
    assert crl.metrics.mcc(first.transform(X), second.transform(tables[1])) > 0.995
    assert second.diagnose(tables[1]).level == "factors"
