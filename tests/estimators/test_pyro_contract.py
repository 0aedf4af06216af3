"""Every estimator's ``model_`` and ``guide_`` are ordinary Pyro programs, to which Pyro's own tools apply."""

import warnings
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from pyro.infer.inspect import get_model_relations

import pyrocrl as crl
from pyrocrl import datasets

QUICK = {"max_steps": 10, "progress": False, "random_state": 0}
SMALL = {"num_columns": 12, "noise": 0.1, "degree": 1, "random_state": 0}
LINEAR = {"degree": 1, **QUICK}
NUM_ROWS = 24


def rows(estimator, data, second=None, gaps=False):
    parts = [data.X.copy(), *([getattr(data, second)] if second else [])]
    if gaps:
        parts[0][np.random.default_rng(0).random(data.X.shape) < 0.1] = np.nan
    some = np.linspace(0, len(data.X) - 1, NUM_ROWS).astype(int)
    return estimator.fit(*parts), estimator.prepare(*(part[some] for part in parts))


def sequences(latent_dim, gaps=False):
    options = {"emission": "vector", "num_columns": 10, "noise": 0.1} if latent_dim else {}
    X = datasets.make_switching(8, 40, num_regimes=2, random_state=0, **options).X
    estimator = crl.SwitchingDynamics(2, dynamics="linear", latent_dim=latent_dim, **QUICK).fit(X)
    some = [sequence[:length].copy() for sequence, length in zip(X, (8, 8, 6 if gaps else 8), strict=False)]
    if gaps:
        some[0][3, 0] = some[1][4] = np.nan
    return estimator, estimator.prepare(some)


def experiments(**options):
    return datasets.make_interventions(200, 3, kind=["hard", "perfect", "hard"], **{**SMALL, **options})


FITS = {
    "support": lambda: rows(crl.IndependentSupport(2, **LINEAR), datasets.make_factors(400, 2, **SMALL)),
    "interventions": lambda: rows(crl.Interventional(3, **LINEAR), experiments(), "env"),
    "domains": lambda: rows(
        crl.MultiDomain(3, 1, **LINEAR), datasets.make_domains(600, 3, stable_dim=1, num_domains=4, **SMALL), "env"
    ),
    "auxiliary": lambda: rows(
        crl.AuxiliaryICA(2, **LINEAR), datasets.make_modulated(400, 2, num_domains=4, **SMALL), "env"
    ),
    "pairs": lambda: rows(crl.PairedViews(3, **LINEAR), datasets.make_pairs(300, 3, **SMALL), "X_other"),
    "counts": lambda: rows(
        crl.Interventional(3, likelihood="negative_binomial", **LINEAR),
        experiments(num_columns=30).as_counts(50, random_state=0),
        "env",
    ),
    "gaps": lambda: rows(crl.IndependentSupport(2, **LINEAR), datasets.make_factors(400, 2, **SMALL), gaps=True),
    "switching": lambda: sequences(None),
    "switching with gaps": lambda: sequences(None, gaps=True),
    "latent switching": lambda: sequences(2),
    "latent switching with gaps": lambda: sequences(2, gaps=True),
}
LATENT = [name for name in FITS if not name.startswith("switching")]


class Case(NamedTuple):
    """``z`` is one draw of the guide, and ``plain`` is the model without its penalties."""

    estimator: Any
    model: Any
    plain: Any
    guide: Any
    batch: dict[str, torch.Tensor]
    z: torch.Tensor | None


@pytest.fixture(scope="module")
def fits():
    return {}


@pytest.fixture
def case(name, fits):
    if name not in fits:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fits[name] = FITS[name]()
    estimator, batch = deepcopy(fits[name])
    model, guide = estimator.model_, estimator.guide_
    with torch.no_grad():
        z = guide(**batch)
    with pyro.get_param_store().scope():
        yield Case(estimator, model, getattr(model, "without_penalties", lambda: model)(), guide, batch, z)


def error(drawn, batch):
    """The mean squared difference from the cells that were observed."""
    seen = batch.get("observed", ~batch["x"].isnan())
    return (drawn - batch["x"])[..., seen].square().mean().item()


@pytest.mark.parametrize("name", FITS)
def test_trace(case):
    trace = poutine.trace(case.model).get_trace(**case.batch)
    trace.compute_log_prob()
    assert trace.nodes["x"]["value"] is case.batch["x"]
    for site in ["x"] if case.z is None else ["x", "z"]:
        assert trace.nodes[site]["log_prob"].shape == (len(case.batch["x"]),)
    assert case.z is None or trace.nodes["z"]["value"].shape == case.z.shape
    assert trace.log_prob_sum().isfinite()


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", FITS)
def test_predictive(case, parallel):
    model, errors = poutine.uncondition(case.model), []
    for guide in (None, case.guide):
        draws = Predictive(model, guide=guide, num_samples=20, return_sites=["x", "z"], parallel=parallel)(**case.batch)
        assert draws["x"].shape == (20, *case.batch["x"].shape)
        assert case.z is None or draws["z"].shape == (20, *case.z.shape)
        assert draws["x"].isfinite().all()
        assert not torch.equal(draws["x"][0], draws["x"][1])
        errors.append(error(draws["x"].mean(0), case.batch))
    assert case.z is None or errors[1] < 0.75 * errors[0]  # for counts, half of it is their own noise
    scored = Predictive(case.model, guide=case.guide, num_samples=2, parallel=parallel)(**case.batch)
    torch.testing.assert_close(scored["x"][1], case.batch["x"], equal_nan=True)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", FITS)
def test_predictive_with_no_data(case, parallel):
    shape = case.batch["x"].shape
    sizes = {"num_sequences": 4, "num_steps": 7} if "observed" in case.batch else {"num_rows": 4}
    draws = Predictive(case.model, num_samples=5, parallel=parallel)(**sizes)
    assert draws["x"].shape == (5, *sizes.values(), shape[-1])


@pytest.mark.parametrize("name", LATENT)
def test_autoguide_learns_under_stock_svi(case):
    guide = AutoNormal(case.model, init_loc_fn=init_to_value(values={"z": case.z + 1}), init_scale=0.01)
    svi = SVI(case.model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    losses = [svi.step(**case.batch) for _ in range(8)]
    assert losses[-1] < losses[0]
    assert (guide.median()["z"] - case.z).abs().mean() < 0.8
    assert AutoNormal(case.model)(**case.batch)["z"].shape == case.z.shape


@pytest.mark.parametrize("name", FITS)
def test_vectorised_particles_score_as_separate_ones(case):
    def vectorised(program):
        return pyro.plate("num_particles_vectorized", 3, dim=-2)(program)

    drawn = poutine.trace(vectorised(case.guide)).get_trace(**case.batch)
    together = poutine.trace(poutine.replay(vectorised(case.plain), drawn)).get_trace(**case.batch)
    values = [{}] * 3 if case.z is None else [{"z": z} for z in drawn.nodes["z"]["value"]]
    for program, trace in [(case.plain, together)] + [(case.guide, drawn)] * (case.z is not None):
        apart = sum(poutine.trace(pyro.condition(program, z)).get_trace(**case.batch).log_prob_sum() for z in values)
        torch.testing.assert_close(trace.log_prob_sum(), apart, rtol=1e-3, atol=0.05)
    elbo = Trace_ELBO(num_particles=3, vectorize_particles=True)
    elbo.differentiable_loss(case.model, case.guide, **case.batch).backward()
    gradients = torch.cat([p.grad.flatten() for p in case.model.parameters() if p.grad is not None])
    assert gradients.isfinite().all()
    assert gradients.any()


@pytest.mark.parametrize("name", LATENT)
def test_nuts(case):
    kernel = NUTS(case.plain, max_tree_depth=3, init_strategy=init_to_value(values={"z": case.z}))
    mcmc = MCMC(kernel, num_samples=5, warmup_steps=10, disable_progbar=True)
    mcmc.run(**case.batch)
    z = mcmc.get_samples()["z"]
    assert z.shape == (5, *case.z.shape)
    assert not torch.equal(z[-1], case.z)
    assert (z - case.z).square().mean() < case.z.var() / 2


@pytest.mark.parametrize("name", LATENT)
def test_do(case):
    def mismatch(z):
        with torch.no_grad():
            return error(pyro.do(poutine.uncondition(case.model), {"z": z})(**case.batch), case.batch)

    assert mismatch(case.z) < mismatch(case.z.roll(1, 0)) / 2


@pytest.mark.parametrize("name", [name for name in FITS if "switching" not in name])
def test_do_with_one_value_for_all_rows(case):
    def drawn(z):
        torch.manual_seed(0)
        return pyro.do(poutine.uncondition(case.model), {"z": z})(**case.batch)

    one = case.z.flatten(0, -2)[0]
    torch.testing.assert_close(drawn(one), drawn(one.expand_as(case.z)))


@pytest.mark.parametrize("name", FITS)
def test_render_model(case):
    relations = get_model_relations(case.model, model_kwargs=case.batch)
    assert relations["sample_sample"]["x"] == ([] if case.z is None else ["z"])
    source = pyro.render_model(case.model, model_kwargs=case.batch).source
    assert ("z -> x" in source) == (case.z is not None)


@pytest.mark.parametrize("name", ["interventions"])
def test_the_rendered_scm_is_the_fitted_graph(case):
    scm = case.estimator.scm_
    scm.mechanisms.adjacency[tuple(scm.causal_order()[::2])] = False
    drawn = [line.split()[::2] for line in pyro.render_model(scm).source.splitlines() if "->" in line]
    assert drawn
    assert sorted(map(tuple, drawn)) == sorted(scm.graph().edges)
