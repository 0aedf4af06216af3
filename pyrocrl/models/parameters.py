"""Pyro programs of the few parameters that a scientist reads, given fitted factors or regimes.

Their sites are global, and their data are summaries, so a Laplace approximation or NUTS is cheap.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

# The prior's standard deviation for the share of one standardised factor that another holds.
SHEAR_SCALE = 0.5


class ParameterModel:
    """Calling it runs the program."""

    def __call__(self) -> None:
        raise NotImplementedError

    def start(self) -> dict[str, Tensor]:
        """Each site's value as fitted."""
        raise NotImplementedError

    def derived(self, sites: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What is reported of draws of the sites, which lie along the first axis."""
        return dict(sites)


@dataclass(frozen=True)
class RefittedFrame(ParameterModel):
    """The true factors are ``z + z @ shear``, and the fit saw a shear of 0 with a normal error.

    ``errors[:, i, j]`` are independent draws of that error in ``shear[i, j]``. They are few beside the entries, so a
    share of their covariance is put on its diagonal.
    """

    errors: Tensor
    correlation: Tensor

    def __call__(self) -> None:
        errors = self.errors[:, self.free].T / len(self.errors) ** 0.5
        shear = pyro.sample("shear", dist.Normal(errors.new_zeros(len(errors)), SHEAR_SCALE).to_event(1))
        noise = dist.LowRankMultivariateNormal(shear, 0.75**0.5 * errors, 0.25 * errors.square().sum(1) + 1e-12)
        pyro.sample("estimate", noise, obs=torch.zeros(len(errors), dtype=torch.float64))

    @property
    def free(self) -> Tensor:
        return ~torch.eye(len(self.correlation), dtype=torch.bool)

    def start(self) -> dict[str, Tensor]:
        return {"shear": torch.zeros_like(self.correlation)[self.free]}

    def derived(self, sites: Mapping[str, Tensor]) -> dict[str, Tensor]:
        frame = torch.eye(len(self.free)).to(self.correlation).repeat(len(sites["shear"]), 1, 1)
        frame[:, self.free] = sites["shear"]
        return {"frame": frame / (frame * (self.correlation @ frame)).sum(1, keepdim=True).sqrt()}


@dataclass(frozen=True)
class RegimeChain(ParameterModel):
    """A Markov chain's matrix, given the ``counts`` of its moves. Staying and leaving are equally likely beforehand."""

    counts: Tensor

    def __call__(self) -> None:
        with pyro.plate("regimes", len(self.counts)):
            transition = pyro.sample("transition", dist.Dirichlet(self.concentration))
            pyro.factor("moves", (self.counts * transition.log()).sum(-1))

    @property
    def concentration(self) -> Tensor:
        return torch.full_like(self.counts, 0.5 / max(1, len(self.counts) - 1)).fill_diagonal_(0.5)

    @property
    def posterior(self) -> dist.Dirichlet:
        return dist.Dirichlet(self.concentration + self.counts)

    def start(self) -> dict[str, Tensor]:
        return {"transition": self.posterior.mean}

    def derived(self, sites: Mapping[str, Tensor]) -> dict[str, Tensor]:
        transition = sites["transition"]
        return {"transition": transition, "duration": 1 / (transition * (1 - torch.eye(len(self.counts)))).sum(-1)}
