import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy.stats import ks_2samp

from pyrocrl.models import DiagonalMixturePrior, IndependentPrior


@pytest.fixture(params=[DiagonalMixturePrior, IndependentPrior])
def started(request):
    torch.manual_seed(0)
    second = (torch.rand(3000, 1) < 0.3).float()
    z = torch.tensor([2.0, -1.0]) * second + (0.6 - 0.3 * second) * torch.randn(3000, 2)
    prior = request.param(2, 4)
    prior.start_from(z)
    return prior.requires_grad_(False), z


def test_draws_follow_the_rows_and_the_density(started):
    prior, z = started
    draws = prior().sample((20_000,))
    assert max(ks_2samp(draws[:, j], z[:, j]).statistic for j in range(2)) < 0.04
    grid = torch.cartesian_prod(*[torch.arange(-8, 8, 0.04)] * 2)
    mass = prior().log_prob(grid).exp() * 0.04**2
    assert float(mass.sum()) == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(mass @ grid.square(), draws.square().mean(0), rtol=0.05)


def test_stock_pyro_runs_on_them(started):
    prior, z = started

    def model(x=None):
        with pyro.plate("rows", 5):
            pyro.sample("x", dist.Normal(pyro.sample("z", prior()), 0.05).to_event(1), obs=x)

    assert Predictive(model, num_samples=3, parallel=True)()["z"].shape == (3, 5, 2)
    with pyro.get_param_store().scope():
        elbo = Trace_ELBO(2, max_plate_nesting=1, vectorize_particles=True)
        assert np.isfinite(elbo.loss(model, AutoNormal(model), z[:5]))
    sampler = MCMC(NUTS(model, max_tree_depth=4), 15, 25, disable_progbar=True)
    sampler.run(z[:5])
    torch.testing.assert_close(sampler.get_samples()["z"].mean(0), z[:5], atol=0.15, rtol=0)
