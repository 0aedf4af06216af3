"""Posteriors of the frame, the graph, the experiments and the chain of regimes."""

import copy
import pickle
from itertools import product

import arviz as az
import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import multivariate_normal

import pyrocrl as crl
from pyrocrl.diagnostics.tolerances import NEGLIGIBLE_WEIGHT
from pyrocrl.inference.frame import Potential
from pyrocrl.inference.laplace import laplace
from pyrocrl.models.parameters import ParameterModel
from pyrocrl.signatures.interventions.edges import edge_probabilities
from pyrocrl.signatures.interventions.evidence import WEIGHT_SCALE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"degree": 1, "max_steps": 0, "progress": False, "random_state": 0}


class Hierarchy(ParameterModel):
    """Three labels with two, one and no entries of their own, about a shared level."""

    def __call__(self):
        level = pyro.sample("level", dist.Normal(torch.zeros(1).double(), 2.0).to_event(1))
        own = pyro.sample("own", dist.Normal(level.expand(3), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(own[0] + own[1], 0.5), obs=torch.tensor(3.0).double())

    def start(self):
        return {"level": torch.zeros(1).double(), "own": torch.zeros(3).double()}


def test_laplace_is_exact_for_a_normal_hierarchy():
    prior, seen = 4 + np.diag([0, 1, 1, 1.0]), np.array([0, 1, 1, 0.0])
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.outer(seen, seen) / 0.25)
    normal = laplace(Potential(Hierarchy(), Hierarchy().start()))
    root = (normal(torch.eye(4).double()) - normal.mode).numpy()
    np.testing.assert_allclose(normal.mode, covariance @ seen * 3 / 0.25, atol=1e-3)
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-6)


def test_edge_probabilities_are_those_of_enumeration():
    allowed, rng = ~np.eye(3, dtype=bool), np.random.default_rng(0)
    estimate, root = np.array([0.3, 0.0, 0.25, 0.5, 0.2, 0.0]), 0.06 * rng.normal(size=(6, 6))
    error = root @ root.T + 0.005 * np.eye(6)
    total, weights = np.zeros((3, 3)), 0.0
    for present in product([0, 1], repeat=6):
        graph = np.zeros((3, 3))
        graph[allowed], count = present, sum(present)
        if nx.is_directed_acyclic_graph(nx.DiGraph(graph)):
            prior = 0.5**count / [1, 3, 3, 1][count]
            weight = prior * multivariate_normal(cov=error + np.diag(present) * WEIGHT_SCALE**2).pdf(estimate)
            total, weights = total + weight * graph, weights + weight
    slab = np.linalg.inv(np.linalg.inv(error) + np.eye(6) / WEIGHT_SCALE**2)
    mean, none = slab @ np.linalg.solve(error, estimate), np.zeros((3, 3), bool)
    found = edge_probabilities(mean, slab - NEGLIGIBLE_WEIGHT**2 * np.eye(6), allowed, none, none)
    np.testing.assert_allclose(found, total / weights, atol=0.04)


def experiments(rows=400, seed=3, **setting):
    data = crl.datasets.make_interventions(rows, 3, degree=1, num_columns=12, noise=0.05, random_state=seed, **setting)
    return data, crl.Interventional(3, **QUICK).fit(data.X, data.env)


@pytest.fixture(scope="module")
def hard():
    return experiments()


def test_weights_and_shifts_are_near_the_truth_in_the_units_of_transform(hard):
    data, model = hard
    Z = model.transform(data.X)
    scale = np.array([np.polyfit(true, found, 1)[0] for true, found in zip(data.Z.T, Z.T, strict=True)])
    weights = (data.scm.mechanisms.weight.numpy() * scale / scale[:, None])[~np.eye(3, dtype=bool)]
    edges, posterior = model.edges_, model.to_arviz(data.X[:20], data.env[:20])["posterior"]
    assert list(edges) == ["cause", "effect", "probability", "weight", "low", "high"]
    assert (abs(edges["weight"] - weights) <= edges["high"] - edges["low"]).all()
    assert (edges["high"] - edges["low"]).max() < 0.25
    assert ((edges["probability"] > 0.5) == (weights != 0)).all()
    assert posterior["edge_weight"].dims == ("chain", "draw", "cause", "effect")
    shift = posterior["shift"].sel(experiment="env1")
    np.testing.assert_allclose(shift.mean(("chain", "draw")), Z[data.env == "env1"].mean(0), atol=0.05)
    np.testing.assert_allclose(shift.sel(factor="z1").std(), 400**-0.5, rtol=0.25)


def test_no_edge_differs_from_no_power():
    absent = experiments(law="uniform")[1].edges_
    unknown = experiments(kind="shift")[1].edges_
    assert absent["probability"].max() < 0.2
    assert (absent["high"] - absent["low"]).max() < 0.3
    assert unknown["probability"].between(0.1, 0.7).all()
    assert (unknown["high"] - unknown["low"]).min() > 0.6


@pytest.mark.slow
def test_efficacy_and_dose_curves_have_posteriors():
    data, model = experiments(efficacy=0.6)
    efficacy = model.to_arviz(data.X[:20], data.env[:20])["posterior"]["efficacy"]
    np.testing.assert_allclose(efficacy.mean(("chain", "draw")), 0.6, atol=0.08)
    np.testing.assert_allclose(efficacy.std(("chain", "draw")), (0.6 * 0.4 / 400) ** 0.5, rtol=0.25)
    data = crl.datasets.make_interventions(
        800, 2, kind="shift", doses=[0.3, 1, 3, 10], degree=1, num_columns=8, random_state=0
    )
    model = crl.Interventional(2, **QUICK).fit(data.X, data.env, dose=data.dose)
    half = np.log(model.to_arviz(data.X[:20])["posterior"]["half_dose"][0].to_numpy())
    assert (abs(half.mean(0) - np.log(model.experiments_["half_dose"].to_numpy())) < 2 * half.std(0)).all()
    assert 0.02 < half.std(0).max() < 1


@pytest.mark.slow
def test_nuts_agrees_with_the_default(hard):
    data, model = hard
    exact = model.to_arviz(data.X[:20], data.env[:20], method="nuts", num_draws=40)
    quick = model.to_arviz(data.X[:20], data.env[:20], num_draws=1000)["posterior"]
    assert exact["posterior"]["z"].shape == (4, 40, 20, 3)
    assert exact["log_likelihood"]["x"].shape == (4, 40, 20)
    assert not exact["sample_stats"]["diverging"].any()
    assert az.rhat(exact, var_names=["shift"])["shift"].mean() < 1.1
    for name in ("edge_weight", "shift"):
        np.testing.assert_allclose(
            exact["posterior"][name].std(("chain", "draw")), quick[name].std(("chain", "draw")), rtol=0.3
        )
    with pytest.raises(ValueError, match="method"):
        model.to_arviz(data.X, method="gibbs")


def test_counterfactual_draws_scatter_about_the_answer_and_narrow_with_rows(hard):
    data, model = hard
    rows, cause = data.X[data.env == "ctrl"][:10], {next(nx.topological_sort(model.graph_)): 3.0}
    draws = model.counterfactual(rows, cause, num_draws=60)
    assert draws.shape == (60, *rows.shape)
    assert (abs(draws.mean(0) - model.counterfactual(rows, cause)) < draws.std(0)).all()
    small, other = experiments(60)
    assert other.counterfactual(small.X[:10], cause, num_draws=60).std(0).mean() > 1.5 * draws.std(0).mean()


def test_posteriors_survive_saving_and_an_earlier_fit_says_what_it_lacks(hard, tmp_path):
    data, model = hard
    model.save(tmp_path / "model.pt")
    for again in (crl.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(again.edges_.iloc[:, 2:], model.edges_.iloc[:, 2:], atol=1e-6)
    earlier = copy.deepcopy(model)
    earlier._fitted.builtin.record.summary = None  # noqa: SLF001
    assert list(earlier.to_arviz(data.X[:20])["posterior"].data_vars) == ["z"]
    with pytest.raises(AttributeError, match="Refit"):
        _ = earlier.edges_
    with pytest.raises(ValueError, match="Refit"):
        earlier.to_arviz(data.X[:20], method="nuts")


def test_the_frames_spread_is_that_of_its_error_and_falls_with_rows():
    spreads = []
    for rows in (200, 2000):
        data = crl.datasets.make_modulated(rows, 2, num_domains=4, degree=1, num_columns=8, noise=0.02, random_state=0)
        model = crl.AuxiliaryICA(2, **QUICK).fit(data.X, data.env)
        Z, frame = model.transform(data.X), model.to_arviz(data.X[:5])["posterior"]["frame"].to_numpy()[0]
        true = data.Z[:, np.argsort(crl.metrics.match_factors(data.Z, Z).estimated)]
        shear = np.linalg.lstsq(Z - Z.mean(0), true, rcond=None)[0]
        spreads.append(frame.std(0)[[0, 1], [1, 0]])
        assert (abs(shear / shear.diagonal())[[0, 1], [1, 0]] < 3 * spreads[-1]).all()
    assert (spreads[1] < spreads[0] / 1.5).all()
    assert spreads[1].max() < 0.1


@pytest.mark.slow
def test_the_exported_likelihood_is_marginal_and_loo_allows_for_overfitting():
    train, test = crl.datasets.make_factors(3300, 2, degree=1, num_columns=40, noise=0.1, random_state=0).split(3000)
    fits = {str(dim): crl.IndependentSupport(dim, nuisance_dim=0, **QUICK).fit(train.X) for dim in (1, 2, 4)}
    exported = fits["2"].to_arviz(test.X[:200])["log_likelihood"]["x"][0].mean("draw")
    np.testing.assert_allclose(exported, fits["2"].pointwise(test.X[:200])["log_likelihood"], atol=0.3)
    draws = {name: model.to_arviz(train.X) for name, model in fits.items()}
    assert az.compare(draws).index[0] == "2"
    seen = fits["2"].pointwise(train.X)["log_likelihood"].mean()
    assert 0.3 < seen - draws["2"]["log_likelihood"]["x"].mean() < 0.9  # 160 parameters and the prior's, in 300 rows


def test_transitions_of_clear_regimes_are_as_certain_as_their_counts():
    regimes = np.tile(np.repeat([0, 1], [30, 10]), 15)
    X = 8.0 * regimes[:, None] + np.random.default_rng(0).normal(size=(600, 2))
    model = crl.SwitchingDynamics(2, lags=0, dynamics="linear", progress=False, random_state=0).fit([X])
    for method in ("laplace", "nuts"):
        data = model.to_arviz([X], method=method, num_draws=100)
        leaving = data["posterior"]["transition"].sel(from_regime=1, to_regime=0)
        np.testing.assert_allclose([leaving.mean(), leaving.std()], [14 / 149, (0.1 * 0.9 / 150) ** 0.5], rtol=0.25)
        np.testing.assert_allclose(data["posterior"]["duration"][..., 1], 1 / leaving)
    total = data["log_likelihood"]["x"].mean(("chain", "draw")).sum()
    assert model.log_likelihood([X]) - 15 < total < model.log_likelihood([X])


@pytest.mark.slow
def test_a_direction_that_few_rows_leave_open_is_not_claimed_and_more_rows_help():
    data = crl.datasets.make_interventions(60, 3, kind="perfect", degree=1, num_columns=12, noise=0.05, random_state=3)
    with pytest.warns(UserWarning, match="leave the direction of"):
        model = crl.Interventional(3, kind="perfect", **QUICK).fit(data.X, data.env)
    assert model.diagnose(data.X, data.env).factors["advice"].str.contains("Add rows").any()
    data = crl.datasets.make_interventions(
        2000, 3, kind="perfect", degree=1, num_columns=12, noise=0.05, random_state=3
    )
    model = crl.Interventional(3, kind="perfect", **QUICK).fit(data.X, data.env)
    assert model.diagnose(data.X, data.env).level == "factors"


def test_the_report_has_the_edges_and_vector_pictures(hard, tmp_path):
    data, model = hard
    report = model.diagnose(data.X, data.env)
    page = report.to_html(tmp_path / "report.html").read_text()
    assert report.edges.equals(model.edges_)
    assert "<summary>Edges" in page
    assert "<summary>Experiments" in page
    assert page.count("data:image/svg+xml") == page.count("<img") > 5
    assert (report.columns["low"] < report.columns["slope"]).all()
    labels = [text.get_text() for text in crl.plots.edges(model).get_yticklabels()]
    assert {label.split("  ")[0] for label in labels} == {f"{a} → {b}" for a, b in data.graph.edges}
    assert len(crl.plots.shifts(model, top=3).get_yticklabels()) == 3


def test_unused_weights_of_neural_regimes_cost_no_likelihood():
    X = crl.datasets.make_switching(5, 200, 2, num_regimes=2, random_state=0).X
    model = crl.SwitchingDynamics(2, progress=False, random_state=0).fit(X)
    exported = model.to_arviz(X)["log_likelihood"]["x"][0].mean("draw").sum()
    # Draws lie lower by half the parameters. The polynomials and noises have 18, and the networks 640.
    assert 9 < model.log_likelihood(X) - exported < 50
