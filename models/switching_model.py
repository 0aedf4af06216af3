"""Write a Markov switching model by hand, with a prior on its coefficients, and fit it with stock SVI."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import Tensor

import pyrocrl as crl
from pyrocrl.geometry import log_marginal, smooth, stationary_law


def evidence(x: Tensor, slopes: Tensor) -> Tensor:
    """Each step's log-density in each regime. The noise is heavy-tailed, which no built-in estimator offers."""
    return dist.StudentT(5, slopes * x[:-1, None], 0.3).log_prob(x[1:, None])


def model(x: Tensor) -> None:
    slopes = pyro.sample("slopes", dist.Normal(0, 1).expand([2]).to_event(1))
    transition = pyro.sample("transition", dist.Dirichlet(1 + 9 * torch.eye(2)).to_event(1))
    # The regimes are summed out, so the guide needs no discrete site.
    lengths = torch.tensor([len(x) - 1])
    pyro.factor("x", log_marginal(evidence(x, slopes), lengths, transition, stationary_law(transition)).sum())


pyro.set_rng_seed(0)
truth = crl.models.MarkovSwitching.linear(
    torch.tensor([[0.97, 0.03], [0.05, 0.95]]), torch.tensor([[[0.0], [0.9]], [[0], [-0.7]]]), torch.tensor([[[0.1]]])
)
states, regimes = truth.draw(1, 1500)
x = states[0, :, 0]
guide = AutoNormal(model, init_loc_fn=init_to_value(values={"slopes": torch.tensor([0.2, -0.2])}))
svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
for _ in range(250):
    svi.step(x)
slopes, transition = guide.median().values()
posterior = smooth(evidence(x, slopes), torch.tensor([len(x) - 1]), transition, stationary_law(transition))
print(f"slopes {slopes[0]:.2f} and {slopes[1]:.2f}; the true ones are 0.9 and -0.7")
print(f"regime F1 {crl.metrics.regime_f1(regimes[0, 1:], posterior.smoothed.argmax(1)):.3f}")
