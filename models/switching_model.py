"""Fit regimes, then hand their evidence to a Pyro model of your own that puts a prior on the switches."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

import pyrocrl as crl
from pyrocrl.geometry import log_marginal, stationary_law

pyro.set_rng_seed(0)
truth = crl.models.MarkovSwitching.linear(
    torch.tensor([[0.97, 0.03], [0.05, 0.95]]), torch.tensor([[[0.0], [0.9]], [[0], [-0.7]]]), torch.tensor([[[0.1]]])
)
states, regimes = truth.draw(2, 1000)
fitted = crl.SwitchingDynamics(2, dynamics="linear", random_state=0).fit(states[:1])
print(fitted.diagnose(states[:1]))
print(f"held-out regime F1 {crl.metrics.regime_f1(regimes[1], fitted.predict(states[1:])[0]):.3f}")


def switches(evidence: Tensor) -> None:
    """``evidence`` is each step's log-density in each regime. The regimes are summed out, so NUTS applies."""
    transition = pyro.sample("transition", dist.Dirichlet(1 + 9 * torch.eye(2)).to_event(1))
    pyro.factor(
        "x", log_marginal(evidence, torch.tensor([len(evidence)]), transition, stationary_law(transition)).sum()
    )


sampler = MCMC(NUTS(switches, max_tree_depth=3), 80, 40, disable_progbar=True)
sampler.run(fitted.model_.prior.evidence(fitted.prepare(states[:1])["x"][0]).detach())
staying = sampler.get_samples()["transition"][:, 0, 0]
print(f"chance of staying in regime 0 {staying.mean():.3f} ± {staying.std():.3f}; the true one is 0.97")
