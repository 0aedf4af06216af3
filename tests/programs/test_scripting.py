"""Plain Pyro programs: factor statements, stock SVI from a warm start, and estimators around any model."""

import pickle

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import kurtosis
from torch import nn

import pyrocrl as crl
from pyrocrl.metrics import affine_r2, mcc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"progress": False, "random_state": 0}


def tensor(values):
    return torch.tensor(np.asarray(values)).float()


def mixed(Z, rng, noise=0.05):
    X = Z @ rng.normal(size=(Z.shape[1], 12))
    return X / X.std(0) + noise * rng.normal(size=X.shape)


def observe(mean, x):
    scale = pyro.param("scale", torch.ones(x.shape[1]), constraint=dist.constraints.positive)
    pyro.sample("x", dist.Normal(mean, scale).to_event(1), obs=x)


def stock_svi(model, guide, *args, steps=30):
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)]


@pytest.fixture
def store():
    with pyro.get_param_store().scope():
        yield


@pytest.mark.parametrize("subsample", [None, 300])
@pytest.mark.slow_after_first
def test_one_factor_statement_identifies_correlated_factors(subsample, store, tmp_path):
    data = crl.datasets.make_factors(2000, 4, degree=2, num_columns=30, noise=0.02, random_state=0)
    x, decoder = tensor(data.X / data.X.std(0)), crl.models.PolynomialDecoder(4, 30, degree=2)

    def model(x):
        with pyro.plate("data", len(x), subsample_size=subsample) as rows:
            z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
            crl.models.ioss_factor("ioss", z)
            observe(decoder(z), x[rows])

    guide = crl.inference.AutoEncoder(model)
    crl.inference.warm_start(model, guide, x)
    stock_svi(model, guide, x)
    fitted = crl.from_pyro(model, guide, x)
    Z = fitted.transform(x)
    assert mcc(data.Z, Z) > 0.98
    assert np.std(fitted.inverse_transform(Z) - x.numpy()) < 0.1
    assert fitted.diagnose(x).level == "factors"
    fitted.save(tmp_path / "model.pt")
    before = fitted.inverse_transform(Z[:5])
    decoder.coefficients.data.zero_()  # the estimator keeps its own values, and leaves the user's alone
    for each in (fitted, crl.load(tmp_path / "model.pt", model=model)):
        np.testing.assert_allclose(each.inverse_transform(each.transform(x[:5])), before, atol=1e-4)
    assert not decoder.coefficients.any()


def test_a_statement_of_invariance_finds_the_stable_block(store):
    data = crl.datasets.make_domains(3000, 4, num_domains=8, degree=1, num_columns=12, noise=0.02, random_state=0)
    decoder = nn.Linear(4, 12)

    def model(x, site):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
            observe(decoder(z), x)
        crl.models.invariance_factor("stable", z[:, 2:], site)

    guide, given = crl.inference.AutoEncoder(model), (tensor(data.X), torch.tensor(data.env))
    crl.inference.warm_start(model, guide, *given)
    stock_svi(model, guide, *given)
    assert affine_r2(data.Z[:, :2], guide.mean(*given)[:, 2:].numpy()) > 0.95


@pytest.mark.parametrize("inside", [True, False])
def test_a_statement_weighs_the_same_inside_its_plate_and_after_it(inside):
    z = torch.rand(50, 2).cumsum(1)

    def model():
        with pyro.plate("rows", 500, subsample_size=50):
            torch.manual_seed(0)
            if inside:
                crl.models.ioss_factor("ioss", z, weight=3.0)
        if not inside:
            crl.models.ioss_factor("ioss", z, weight=3.0, num_rows=500)

    total = pyro.poutine.trace(model).get_trace().log_prob_sum()
    torch.manual_seed(0)
    assert float(total) == pytest.approx(-3 * 500 * float(crl.models.SupportPenalty(1.0)(z)), rel=1e-4)


class Prior(nn.Module):
    def __init__(self, law):
        super().__init__()
        self.law, self.decoder = law, nn.Linear(law.event_shape[0], 12)

    def forward(self, x):
        with pyro.plate("rows", len(x)):
            observe(self.decoder(pyro.sample("z", self.law)), x)


def test_a_dirichlet_prior_alone_recovers_fractions():
    rng = np.random.default_rng(0)
    Z = rng.dirichlet([1, 1, 1], 800)
    model = crl.CausalRepresentation([], model=Prior(dist.Dirichlet(torch.ones(3))), max_steps=80, **QUIET)
    found = model.fit(X := mixed(Z, rng)).transform(X)
    assert mcc(Z, found) > 0.98
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-4)
    report = model.diagnose(X)
    assert (report.level, "prior" in report.headline) == ("factors", True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).transform(X), found)


def test_a_law_of_counts_gets_raw_counts_and_a_positive_law_is_told_why_not():
    rng = np.random.default_rng(0)
    Z = rng.gamma(0.7, 1, (600, 3))
    X = rng.poisson(Z @ rng.gamma(0.5, 40, (3, 30)))

    def model(x, law=dist.Poisson):
        parts = pyro.param("parts", lambda: torch.rand(3, 30) + 0.5, constraint=dist.constraints.positive)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Gamma(torch.full((3,), 0.7), 1.0).to_event(1))
            pyro.sample("x", law(z @ parts).to_event(1), obs=x)

    fitted = crl.CausalRepresentation([], model=model, max_steps=40, **QUIET).fit(X)
    assert mcc(Z, found := fitted.transform(X)) > 0.98
    assert fitted.inverse_transform(found).mean() == pytest.approx(X.mean(), rel=0.05)
    with pytest.raises(ValueError, match="Site 'x' has the support.*from_pyro"):
        crl.CausalRepresentation([], model=lambda x: model(x, dist.Exponential)).fit(X)


def test_a_normal_prior_identifies_nothing():
    rng, law = np.random.default_rng(0), dist.Normal(torch.zeros(4), 1.0).to_event(1)
    X = mixed(rng.normal(size=(400, 4)), rng)
    model = crl.CausalRepresentation([], model=Prior(law), max_steps=0, **QUIET).fit(X)
    assert model.diagnose(X).level == "affine"
    assert "loadings_" in dir(model)


def test_a_guides_discrete_site_does_not_raise_the_score():
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("k", dist.Categorical(torch.ones(4)))
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(z, 1.0).to_event(1), obs=x)

    def exact(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("k", dist.Categorical(torch.ones(4)))
            pyro.sample("z", dist.Normal(x / 2, 0.5**0.5).to_event(1))

    marginal = dist.Normal(0.0, 2**0.5)
    x = marginal.sample((100, 2))
    assert crl.from_pyro(model, exact, x).score(x) == pytest.approx(float(marginal.log_prob(x).sum(1).mean()), abs=1e-3)


def test_interventions_run_the_users_own_scm():
    rng, decoder = np.random.default_rng(0), nn.Linear(2, 12)
    a, noise = rng.normal(size=1500), 0.5 * rng.normal(size=1500)
    weights = rng.normal(size=(2, 12))
    X = np.column_stack([a, 2 * np.tanh(2 * a) + noise]) @ weights + 0.05 * rng.normal(size=(1500, 12))

    def scm(x):
        strength, slope = pyro.sample("strength", dist.LogNormal(0.0, 1.0)), pyro.param("slope", torch.tensor(1.5))
        with pyro.plate("rows", len(x)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            b = pyro.sample("b", dist.Normal(strength * torch.tanh(slope * a), 0.5))
            observe(decoder(torch.stack([a, b], -1)), x)

    model = crl.CausalRepresentation([], model=scm, factors=["a", "b"], max_steps=40, **QUIET).fit(X)
    Z = model.transform(X)
    assert (
        np.abs([np.corrcoef(a, Z[:, 0])[0, 1], np.corrcoef(noise + 2 * np.tanh(2 * a), Z[:, 1])[0, 1]]) > 0.98
    ).all()
    sign = np.sign(np.corrcoef(a, Z[:, 0])[0, 1])  # the model is the same with both factors negated
    moved = np.array([1, 2 * np.tanh(2)]) @ weights
    drawn = model.sample(4000, do={"a": sign}, random_state=0).mean(0)
    assert np.linalg.norm(drawn - moved) < 0.1 * np.linalg.norm(moved)
    expected = moved + noise[:50, None] * weights[1]
    assert np.std(model.counterfactual(X[:50], {"a": sign}) - expected) < 0.1 * expected.std()
    assert model.effect(X[:200], "b", "a", contrast=(0, 1)).estimate == pytest.approx(2 * np.tanh(2), rel=0.1)
    with pytest.raises(ValueError, match="unknown factor 'c'"):
        model.sample(2, do={"c": 1.0})


class Hierarchy(nn.Module):
    def __init__(self, as_factor=False):
        super().__init__()
        self.decoder, self.as_factor = nn.Linear(2, 12), as_factor

    def forward(self, x, env, y=None):
        noise = pyro.sample("noise", dist.LogNormal(-2.0, 2.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("sites", 5):
            offset = pyro.sample("offset", dist.Normal(torch.zeros(12), spread).to_event(1))
        level = pyro.sample("level", dist.Normal(0.0, 0.05).mask(not self.as_factor))
        if self.as_factor:
            pyro.factor("belief", dist.Normal(0.0, 0.05).log_prob(level))
        pyro.deterministic("variance", noise**2)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z) + offset[env], noise).to_event(1), obs=x)
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)


@pytest.mark.parametrize(("as_factor", "batch_size"), [(False, None), (True, 100)])
@pytest.mark.slow_after_first
def test_a_hierarchy_keeps_its_offsets_out_of_the_factors(as_factor, batch_size):
    rng, env = np.random.default_rng(0), np.arange(600) % 5
    Z, y = rng.uniform(-1, 1, (600, 2)), rng.normal(1, 1, 600)
    X = mixed(Z, rng, 0) + rng.normal(size=(5, 12))[env]
    X = X / X.std(0) + 0.05 * rng.normal(size=X.shape)
    options = {"model": Hierarchy(as_factor), "batch_size": batch_size, "max_steps": 80, **QUIET}
    model = crl.CausalRepresentation([crl.signatures.Support()], **options).fit(X, env, data={"y": y})
    assert mcc(Z, model.transform(X, env)) > 0.98
    draws = model.to_arviz(X[:40], env[:40], data={"y": y[:40]}, num_draws=60)
    posterior = draws["posterior"]
    assert float(posterior["noise"].mean()) == pytest.approx(0.05, rel=0.2)
    assert float(posterior["level"].mean()) == pytest.approx(y.sum() / (600 + 400), abs=0.03)
    assert float(posterior["level"].std()) == pytest.approx(1000**-0.5, rel=0.3)
    assert posterior["offset"].dims[2] == "sites"
    np.testing.assert_allclose(posterior["variance"], posterior["noise"] ** 2, rtol=1e-4)
    assert {"x", "y"} == set(draws["posterior_predictive"].data_vars) == set(draws["observed_data"].data_vars)
    assert "offset" in draws["prior"]
    assert not az.summary(draws, var_names=["noise", "level"]).isna().any(axis=None)


@pytest.mark.slow
def test_a_discrete_latent_is_summed_out():
    rng, decoder = np.random.default_rng(0), nn.Linear(2, 12)
    centres, spreads = torch.tensor([[-2.0, 0], [2, 0], [0, 3]]), torch.tensor([[0.3, 1], [1, 0.3], [0.5, 0.5]])
    cluster = rng.integers(3, size=600)
    Z = rng.normal(centres.numpy()[cluster], spreads.numpy()[cluster])

    def model(x):
        with pyro.plate("rows", len(x)):
            k = pyro.sample("k", dist.Categorical(torch.ones(3)), infer={"enumerate": "parallel"})
            observe(decoder(pyro.sample("z", dist.Normal(centres[k], spreads[k]).to_event(1))), x)

    found = crl.CausalRepresentation([], model=model, max_steps=0, **QUIET).fit(X := mixed(Z, rng)).transform(X)
    assert np.abs(found - Z).mean() < 0.15


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("name", "no site 'z'"),
        ("shared", "Site 'switch' is a discrete latent"),
        ("support", "Site 'z' has the support"),
    ],
)
def test_a_model_that_cannot_be_served_names_the_site(fault, message):
    def model(x):
        if fault == "shared":
            pyro.sample("switch", dist.Bernoulli(0.5))
        law = dist.ProjectedNormal(torch.ones(3)) if fault == "support" else dist.Normal(torch.zeros(3), 1).to_event(1)
        with pyro.plate("rows", len(x)):
            observe(pyro.sample("w" if fault == "name" else "z", law), x)

    with pytest.raises(ValueError, match=message):
        crl.CausalRepresentation([], model=model).fit(np.random.default_rng(0).normal(size=(50, 3)))


def test_a_built_in_model_answers_to_do_by_a_factors_name():
    data = crl.datasets.make_interventions(300, 2, degree=1, num_columns=8, random_state=0)
    model = crl.Interventional(2, degree=1, max_steps=0, **QUIET).fit(data.X, data.env)
    ((cause, _),) = model.graph_.edges
    drawn = pyro.do(model.model_, {cause: torch.tensor(2.0)})(num_rows=4000).mean(0)
    expected = model.prepare(model.sample(4000, {cause: 2.0}, random_state=0))["x"].mean(0)
    torch.testing.assert_close(drawn, expected, atol=0.1, rtol=0)
    with pytest.raises(ValueError, match="Cannot intervene on 'heat'"):
        pyro.do(model.model_, {"heat": torch.tensor(2.0)})(num_rows=2)


def test_a_switching_model_of_ones_own_has_its_regimes_summed_out(tmp_path):
    rng, slopes, x = np.random.default_rng(0), np.array([0.9, -0.6]), np.zeros((2400, 2))
    regimes = np.cumsum(rng.random(2400) < 0.02) % 2
    for t in range(1, 2400):
        x[t] = slopes[regimes[t]] * x[t - 1] + rng.standard_t(3, 2)

    def step(x, past):
        df = pyro.sample("df", dist.LogNormal(2.0, 1.0))
        slope = pyro.param("slope", torch.tensor([-0.1, 0.1]))
        scale = pyro.param("scale", torch.ones(2), constraint=dist.constraints.positive)
        with pyro.plate("steps", len(x)):
            k = pyro.sample("regime", dist.Categorical(torch.ones(2)))
            pyro.sample("x", dist.StudentT(df, slope[k, None] * past[:, 0], scale).to_event(1), obs=x)

    model = crl.SwitchingDynamics(model=step, **QUIET).fit(x[:1600])
    assert (model.predict(x[1600:])[0] == 1 - regimes[1600:]).mean() > 0.95  # in the model's own numbering
    assert model.model_.prior.transitions.shared.values()["df"].item() == pytest.approx(3, rel=0.25)
    normal = crl.SwitchingDynamics(2, 1, "linear", **QUIET).fit(x[:1600])
    assert model.score(x[1600:]) > normal.score(x[1600:]) + 0.1
    assert kurtosis(np.diff(model.sample(300, random_state=0), axis=0)).min() > 1
    assert "a law of your own" in " ".join(model.diagnose(x[:1600]).caveats)
    model.save(tmp_path / "model.pt")
    assert crl.load(tmp_path / "model.pt", model=step).score(x) == pytest.approx(model.score(x))
    with pytest.raises(ValueError, match="num_regimes=3, but site 'regime' has 2"):
        crl.SwitchingDynamics(3, model=step).fit(x)


@pytest.mark.slow
def test_nuts_draws_the_global_latents_of_a_module_beside_signatures():
    class Level(Prior):
        def forward(self, x, y=None):
            level = pyro.sample("level", dist.Normal(0.0, 0.1))
            with pyro.plate("rows", len(x)):
                observe(self.decoder(pyro.sample("z", self.law)), x)
                pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    rng, law = np.random.default_rng(0), dist.Normal(torch.zeros(2), 1.0).to_event(1)
    X, data = mixed(rng.uniform(size=(200, 2)), rng), {"y": rng.normal(1, 1, 200)}
    model = crl.CausalRepresentation([crl.signatures.Support()], model=Level(law), degree=1, max_steps=0, **QUIET)
    draws = model.fit(X, data=data).to_arviz(X, data=data, method="nuts", num_draws=50)
    summary = az.summary(draws, var_names=["level"]).loc["level"]
    assert summary["mean"] == pytest.approx(data["y"].sum() / 300, abs=0.02)
    assert summary["sd"] == pytest.approx(300**-0.5, rel=0.25)
    assert summary["r_hat"] < 1.1
    assert {"x", "y"} == set(draws["posterior_predictive"].data_vars)
    assert np.isfinite(az.loo_pit(draws, y="y")).all()
