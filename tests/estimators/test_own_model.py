"""A user's own Pyro model, and guide."""

import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import pyrocrl as crl
from pyrocrl.signatures import Interventions, Support

QUIET = {"progress": False, "random_state": 0}


class Outcome(nn.Module):
    """Student-t factors, a linear decoder, and a yes/no outcome with latent weights."""

    def __init__(self):
        super().__init__()
        self.decoder, self.log_scale = nn.Linear(2, 10), nn.Parameter(torch.zeros(10))

    def forward(self, x, env=None, y=None):
        weight = pyro.sample("weight", dist.Normal(torch.zeros(2), 2.0).to_event(1))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", self.z_dist())
            pyro.sample("x", dist.Normal(self.decoder(z), self.log_scale.exp()).to_event(1), obs=x)
            pyro.sample("y", dist.Bernoulli(logits=z @ weight), obs=y)

    def z_dist(self):
        return dist.StudentT(4.0, torch.zeros(2), 1.0).to_event(1)


def simulate(num_rows=2000, **setting):
    setting = {"degree": 1, "num_columns": 10, "noise": 0.05, "random_state": 0, **setting}
    data = crl.datasets.make_factors(num_rows, 2, **setting)
    chance = 1 / (1 + np.exp(-data.Z @ [0.5, -0.3]))
    return data, np.random.default_rng(0).binomial(1, chance)


def fit(model, X, y, **options):
    return crl.CausalRepresentation([Support()], model=model, **QUIET, **options).fit(X, data={"y": y})


@pytest.fixture(scope="module")
def study():
    return simulate()


@pytest.fixture(scope="module")
def own(study):
    torch.manual_seed(0)
    return fit(Outcome(), study[0].X, study[1])


@pytest.fixture
def short_start(monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 200)
    monkeypatch.setattr("pyrocrl.fitting.own._ROUND", 25)


@pytest.mark.slow
def test_correlated_factors_survive_a_prior_that_calls_them_independent(own, study):
    data, y = study
    assert own.latent_dim_ == 2
    assert crl.metrics.mcc(data.Z, own.transform(data.X)) > 0.99
    assert np.std(own.inverse_transform(own.transform(data.X)) - data.X) < 0.07 * data.X.std()
    assert own.history_["ioss"].gt(0).all()
    report = own.diagnose(data.X, data={"y": y})
    assert report.level == "factors"
    assert (report.pointwise["pareto_k"] < 0.7).mean() > 0.8
    assert own.sample(2000, random_state=0).std() == pytest.approx(data.X.std(), rel=0.5)


@pytest.mark.slow
def test_the_weights_posterior_is_that_of_nuts(own, study):
    data, y = study
    found = own.to_arviz(data.X[:50], data={"y": y[:50]}, num_draws=400)
    assert found["log_likelihood"]["y"].shape == (2, 400, 50)
    draws, z = found["posterior"]["weight"].to_numpy()[0], torch.tensor(own.transform(data.X)).float()

    def regression():
        weight = pyro.sample("weight", dist.Normal(torch.zeros(2), 2.0).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=z @ weight).to_event(1), obs=torch.tensor(y).float())

    sampler = MCMC(NUTS(regression), 300, 100, disable_progbar=True)
    sampler.run()
    exact = sampler.get_samples()["weight"].numpy()
    np.testing.assert_allclose(draws.std(0), exact.std(0), rtol=0.3)
    assert (np.abs(draws.mean(0) - exact.mean(0)) < 0.5 * exact.std(0)).all()


def test_it_reloads_given_the_module_and_pickles(own, study, tmp_path):
    (data, y), path = study, tmp_path / "own.pt"
    own.save(path)
    with pytest.raises(crl.ModelFileError, match=r"custom model \(Outcome\).*model=module"):
        crl.load(path)
    other = Outcome()
    other.decoder = nn.Sequential(nn.Linear(2, 10))
    with pytest.raises(crl.ModelFileError, match="model does not have the architecture"):
        crl.load(path, model=other)
    for copy in (crl.load(path, model=Outcome()), pickle.loads(pickle.dumps(own))):
        np.testing.assert_array_equal(copy.transform(data.X), own.transform(data.X))
        assert copy.score(data.X, data={"y": y}) == own.score(data.X, data={"y": y})


def test_a_missing_outcome_is_integrated_out_and_an_impossible_one_is_refused(own, study):
    X, y = study[0].X[:3], np.array([1.0, np.nan, 0.0])
    densities = own.to_arviz(X, data={"y": y}, num_draws=10)["log_likelihood"]["y"].to_numpy()
    np.testing.assert_allclose(densities[..., 1], 0, atol=1e-2)
    assert (densities[..., [0, 2]] < -0.02).all()
    with pytest.raises(ValueError, match="within the support"):
        own.score(X, data={"y": [0, 1, 2]})


def test_compare_counts_an_outcome_only_if_every_model_observes_it(own, study):
    data, y = study
    builtin, X, given = crl.IndependentSupport(2, **QUIET).fit(data.X), data.X[:200], {"y": y[:200]}
    rows = own.pointwise(X, data=given, num_draws=50)
    assert -0.69 < rows["log_likelihood_y"].mean() < -0.4
    mixed = crl.diagnostics.compare({"own": own, "built in": builtin}, X, data=given, num_draws=50)
    assert mixed.loc["own", "log_likelihood"] == pytest.approx(rows["log_likelihood"].mean())
    assert -2 < mixed.loc["own", "difference"] < 0  # the built-in prior knows that the factors are correlated
    alone = crl.diagnostics.compare({"own": own}, X, data=given, num_draws=50)
    assert alone.loc["own", "log_likelihood"] == pytest.approx(rows.drop(columns="pareto_k").sum(axis=1).mean())


@pytest.mark.parametrize(("setting", "level"), [({"law": "gaussian"}, "affine"), ({"degree": 2}, "none")])
@pytest.mark.slow_after_first
def test_the_verdict_is_not_flattered(setting, level, short_start):
    data, y = simulate(1000, **setting)
    with pytest.warns(UserWarning, match="no edge|turned|Your model leaves structure"):
        model = fit(Outcome(), data.X, y, max_steps=0)
    assert model.diagnose(data.X, data={"y": y}).level == level


@pytest.mark.slow
def test_a_mean_gets_its_exact_spread_from_small_batches(monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 200)

    class Mean(Outcome):
        def forward(self, x, y):
            mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", self.z_dist())
                pyro.sample("x", dist.Normal(self.decoder(z), self.log_scale.exp()).to_event(1), obs=x)
                pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    X, y = simulate(10_000)[0].X, np.random.default_rng(0).normal(2, 1, 10_000)
    model = fit(Mean(), X, y, batch_size=100, max_steps=0)
    draws = model.to_arviz(X[:2], data={"y": y[:2]}, num_draws=500)["posterior"]["mean"]
    assert draws.std() == pytest.approx(0.01, rel=0.2)
    assert draws.mean() == pytest.approx(y.mean(), abs=0.01)
    with pytest.raises(ValueError, match=r"Calling model with x failed.*'y'.*data="):
        model.to_arviz(X[:2])


@pytest.mark.slow
def test_every_way_of_holding_parameters_trains_and_leaves_the_store_alone(study, tmp_path, short_start):
    class Spelt(PyroModule):
        def __init__(self):
            super().__init__()
            self.decoder = PyroModule[nn.Linear](2, 10, bias=False)
            self.level = PyroSample(dist.Normal(0.0, 1.0).expand([10]).to_event(1))
            self.slope = PyroParam(torch.ones(2))

        def forward(self, x, env=None, outcome=None):
            scale, level = pyro.param("scale", torch.ones(10), constraint=dist.constraints.positive), self.level
            with pyro.plate("groups", 1):
                spread = pyro.sample("spread", dist.HalfNormal(1.0))
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Uniform(torch.zeros(2), 1.0).to_event(1))
                pyro.sample("x", dist.Normal(self.decoder(z) + level, scale).to_event(1), obs=x)
                pyro.sample("outcome", dist.Normal(z @ self.slope, spread), obs=outcome)

    data, rng = study[0], np.random.default_rng(0)
    table = pd.DataFrame(data.X).add_prefix("x").assign(weight=rng.normal(0, 0.3, len(data.X)))
    table = table.mask(rng.random(table.shape) < 0.03)
    model = crl.CausalRepresentation([Support()], model=Spelt(), **QUIET).fit(table, data={"outcome": "weight"})
    Z = model.transform(table)
    assert not list(pyro.get_param_store().keys())
    assert crl.metrics.mcc(data.Z, Z) > 0.99
    assert 0 < Z.min() < 0.05 < 0.95 < Z.max() < 1
    assert model.model_.slope.abs().max() < 0.2
    assert model.to_arviz(table[:5])["posterior"]["spread"].mean() == pytest.approx(0.3, abs=0.03)
    model.save(tmp_path / "m.pt")
    assert crl.load(tmp_path / "m.pt", model=Spelt()).score(table[:100]) == model.score(table[:100]) > -20


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.log_scale = nn.Linear(10, 2), nn.Parameter(torch.zeros(2))

    def forward(self, x, env=None, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(self.linear(x), self.log_scale.exp()).to_event(1))


@pytest.mark.parametrize("part", ["z", "weight"])
@pytest.mark.slow_after_first
def test_a_guide_may_serve_some_sites(part, own, study, tmp_path, short_start, monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 350)

    def programs():
        model = Outcome()
        guide = Encoder() if part == "z" else AutoNormal(pyro.poutine.block(model, expose=["weight"]))
        return {"model": model, "guide": guide}

    data, y = study
    model = crl.CausalRepresentation([Support()], **programs(), max_steps=0, **QUIET).fit(data.X, data={"y": y})
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.99
    assert model.diagnose(data.X, data={"y": y}).level == "factors"
    found, expected = (each.to_arviz(data.X[:2])["posterior"]["weight"].std("draw") for each in (model, own))
    np.testing.assert_allclose(found, expected, rtol=0.5)
    model.save(tmp_path / "m.pt")
    np.testing.assert_array_equal(crl.load(tmp_path / "m.pt", **programs()).transform(data.X), model.transform(data.X))


@pytest.mark.slow
def test_it_gets_the_labels_names_and_graph_of_experiments(short_start):
    class Shifted(Outcome):
        def forward(self, x, env):
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Normal(pyro.param("shift", torch.zeros(3, 2))[env], 1.0).to_event(1))
                pyro.sample("x", dist.Normal(self.decoder(z), self.log_scale.exp()).to_event(1), obs=x)

    data = crl.datasets.make_interventions(400, 2, degree=1, num_columns=10, noise=0.05, random_state=0)
    signature = Interventions(targets={"env1": "heat"})
    model = crl.CausalRepresentation([signature], model=Shifted(), **QUIET).fit(data.X, data.env)
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.99
    assert "heat" in model.graph_
    assert "do" in model.history_
    assert model.diagnose(data.X, data.env).level == "factors"


@pytest.mark.slow
def test_an_interrupted_fit_resumes_from_its_checkpoint(study, tmp_path, monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 50)
    monkeypatch.setattr("pyrocrl.fitting.own._ROUND", 5)
    monkeypatch.setattr("pyrocrl.inference.checkpoints.clear", lambda _: None)
    (data, y), start = study, Outcome()
    with pytest.warns(UserWarning, match="Your model leaves|max_steps"):
        first = fit(start, data.X, y, checkpoint=tmp_path, max_steps=40)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: pytest.fail("a finished run was trained again"))
    with pytest.warns(UserWarning, match="Your model leaves|max_steps"):
        again = fit(start, data.X, y, checkpoint=tmp_path, max_steps=40)
    assert again.score(data.X, data={"y": y}) == first.score(data.X, data={"y": y})


def broken(fault):
    class Broken(Outcome):
        def forward(self, x, env=None, y=None):
            if fault == "discrete":
                pyro.sample("switch", dist.Bernoulli(0.5))
            if fault == "unplated latent":
                pyro.sample("offset", dist.Normal(torch.zeros(len(x)), 1.0).to_event(1))
            if fault == "unplated outcome":
                pyro.sample("y", dist.Bernoulli(0.5), obs=y)
            with pyro.plate("data" if fault == "plate" else "rows", len(x)):
                law = dist.Normal(torch.zeros(3 if fault == "size" else 2), 1.0).to_event(1)
                z = pyro.sample("latent" if fault == "name" else "z", law)
                noise = dist.Normal(self.decoder(z[:, :2]), 1.0).to_event(0 if fault == "event" else 1)
                pyro.sample("x", noise, obs=None if fault == "unobserved" else x)
                if fault == "local":
                    pyro.sample("spread", dist.HalfNormal(1.0))
                if fault == "support":
                    pyro.sample("y", dist.Bernoulli(0.5), obs=y + 2)
                if fault == "broadcast":
                    pyro.sample("y", dist.Bernoulli(logits=z[:, 0]), obs=y[:, None])

    return Broken()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("name", "no site 'z'"),
        ("plate", "Site 'z' must be inside"),
        ("size", r"Site 'z' has event shape \(3,\).*latent_dim=2"),
        ("unobserved", "Site 'x' must observe"),
        ("event", "at site x"),
        ("discrete", "Site 'switch' is a discrete latent"),
        ("local", "Site 'spread' is a latent of each row"),
        ("unplated latent", "Site 'offset' has an entry for each row"),
        ("unplated outcome", "Site 'y' has an entry for each row"),
        ("support", "Site 'y' cannot be scored"),
        ("broadcast", "Site 'y' cannot be scored"),
    ],
)
def test_a_broken_contract_names_the_site(fault, message, study, no_training):
    with pytest.raises(ValueError, match=message):
        fit(broken(fault), study[0].X, study[1], latent_dim=2)


def test_other_mistakes_are_named_before_training(study, no_training):
    (data, y), model = study, Outcome()
    for options, given, message in [
        ({"model": "a text"}, {"y": y}, "must be a function or a torch module"),
        ({}, {"y": y}, "Pass model="),
        ({"model": model}, {"y": y[1:]}, r"data\['y'\] has shape \(1999,\), but X has 2000 rows"),
        ({"model": model}, {"x": y}, "Rename it"),
        ({"model": model}, {"label": y}, "unexpected keyword argument 'label'"),
        ({"model": model}, None, "Site 'y' is a discrete latent.*data="),
        ({"model": model}, y, "data must be a dict"),
        ({"model": model, "guide": AutoNormal(model)}, {"y": y}, "cannot serve the site 'z'"),
    ]:
        with pytest.raises(ValueError, match=message):
            crl.CausalRepresentation([Support()], **options).fit(data.X, data=given)
