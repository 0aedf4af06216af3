"""Priors and penalties for rows that come from several domains."""

import math
from collections.abc import Mapping

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrocrl.docstrings import documented
from pyrocrl.geometry.invariance import decorrelate, mmd, range_gaps
from pyrocrl.geometry.linear import each_particle, group_moments
from pyrocrl.geometry.small_groups import predictive_moments
from pyrocrl.io.stored import chunk_rows
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.priors import LabelledLaw, MixturePrior, raw_triangular, triangular

_MIN_OWN_ROWS = 16


class DomainPrior(nn.Module):
    """A stable block with one law in all domains, then an unstable block that is normal given it, domain by domain.

    With ``independent`` the unstable factors depend on nothing but the domain, as in an iVAE. Called without ``env``,
    the prior mixes the domains in the proportions of the training rows.

    Parameters
    ----------
    latent_dim, stable_dim
        The number of factors, and how many of them, the first ones, are stable. That may be 0.
    num_domains
        ``env`` holds codes below this number.
    independent
        Whether the unstable factors are independent given the domain.

    Attributes
    ----------
    stable
        The stable block's `MixturePrior`, or ``None``.
    loc
        Each domain's centre, ``(num_domains, latent_dim)``.
    raw_whitener
        The unconstrained form of `whitener`, ``(num_domains, latent_dim, latent_dim)``.
    shares
        The domains' proportions, ``(num_domains,)``.

    Examples
    --------
    >>> prior = crl.models.DomainPrior(3, stable_dim=1, num_domains=2)
    >>> prior(torch.tensor([0, 1, 1, 0])).sample().shape
    torch.Size([4, 3])
    """

    def __init__(self, latent_dim: int, stable_dim: int, num_domains: int, independent: bool = False) -> None:
        super().__init__()
        self.stable_dim, self.independent = stable_dim, independent
        self.stable = MixturePrior(stable_dim) if stable_dim else None
        self.loc = nn.Parameter(torch.zeros(num_domains, latent_dim))
        self.raw_whitener = nn.Parameter(torch.zeros(num_domains, latent_dim, latent_dim))
        self.shares = nn.Buffer(torch.full((num_domains,), 1 / num_domains))

    def forward(self, env: Tensor | None = None) -> Distribution:
        return LabelledLaw(self, env, self.loc.shape[1])

    def whitener(self) -> Tensor:
        """For each domain, the rows that take ``z - loc`` to the unstable factors' standard normal noises."""
        matrix = triangular(self.raw_whitener)
        return (matrix * torch.eye(matrix.shape[1]).to(matrix) if self.independent else matrix)[:, self.stable_dim :]

    def log_prob(self, z: Tensor, env: Tensor | None) -> Tensor:
        whitener = self.whitener()
        constant = whitener.diagonal(self.stable_dim, 1, 2).log().sum(1) - whitener.shape[1] * math.log(2 * math.pi) / 2
        if env is None:

            def mixed(part: Tensor) -> Tensor:
                white = torch.einsum("eij,rej->rei", whitener, part[:, None] - self.loc)
                return (self.shares.log() + constant - white.square().sum(-1) / 2).logsumexp(-1)

            parts = z.reshape(-1, z.shape[-1]).split(chunk_rows(self.loc.numel()))
            unstable = torch.cat([mixed(part) for part in parts]).reshape(z.shape[:-1])
        else:
            rows = whitener.index_select(0, env.flatten()).unflatten(0, env.shape or (1,))
            unstable = constant[env] - (rows * (z - self.loc[env])[..., None, :]).sum(-1).square().sum(-1) / 2
        return unstable if self.stable is None else unstable + self.stable().log_prob(z[..., : self.stable_dim])

    def draw(self, num_rows: int, env: Tensor | None, held: Mapping[int, float] | None = None) -> Tensor:
        """Draw factors. The unstable block responds to stable factors that are ``held`` at given values."""
        env, split = dist.Categorical(self.shares).sample((num_rows,)) if env is None else env, self.stable_dim
        z = torch.empty(num_rows, self.loc.shape[1])
        if self.stable is not None:
            z[:, :split] = self.stable().sample((num_rows,))
        for index, value in (held or {}).items():
            z[:, index] = value
        groups = env.argsort(stable=True).split(env.bincount(minlength=len(self.loc)).tolist())
        for rows, loc, whitener in zip(groups, self.loc, self.whitener(), strict=True):
            if not len(rows):
                continue
            shift = (z[rows, :split] - loc[:split]) @ whitener[:, :split].T
            z[rows, split:] = loc[split:] + (torch.randn_like(shift) - shift) @ whitener[:, split:].inverse().T
        for index, value in (held or {}).items():
            z[:, index] = value
        return z

    @torch.no_grad()
    def start_from(self, z: Tensor, env: Tensor) -> None:
        """Fit every domain's normal in closed form, and the stable block's mixture.

        A domain with too few rows for that gets its posterior predictive, under a prior that all domains share.
        """
        counts = env.bincount(minlength=len(self.loc))
        large = counts >= max(_MIN_OWN_ROWS, 2 * z.shape[1] + 2)
        if large.all():
            means, covariances = self._own_moments(z, env)
        else:
            means, covariances = predictive_moments(z.double(), env, len(counts), self.independent)
            if large.any():
                own = self._own_moments(z[large[env]], env[large[env]].unique(return_inverse=True)[1])
                means[large], covariances[large] = own
        self.loc.copy_(means)
        self.raw_whitener.copy_(raw_triangular(torch.linalg.cholesky(covariances).inverse()))
        self.shares.copy_(counts.clamp_min(1) / counts.clamp_min(1).sum())
        if self.stable is not None:
            self.stable.start_from(z[:, : self.stable_dim])

    def _own_moments(self, z: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
        (counts, means, covariances), identity = group_moments(z.double(), env), torch.eye(z.shape[1])
        # A small domain's covariance is drawn towards its diagonal.
        shrink = 1.0 if self.independent else (z.shape[1] / counts).clamp_max(1)[:, None, None] / 4
        return means, covariances * (1 - shrink + shrink * identity) + 1e-4 * z.var(0) * identity


@documented(Penalty)
class _StableBlockPenalty(Penalty):
    """A measure of how the first ``stable_dim`` factors differ between domains, once whitened.

    Parameters
    ----------
    stable_dim
        How many factors, the first ones, should not differ between domains.
    """

    def __init__(self, weight: float, stable_dim: int) -> None:
        super().__init__(weight)
        self.stable_dim = stable_dim

    def forward(self, z: Tensor, env: Tensor) -> Tensor:
        return each_particle(lambda rows: self.measure(decorrelate(rows[:, : self.stable_dim]), env), z)

    def measure(self, block: Tensor, env: Tensor) -> Tensor:
        raise NotImplementedError


@documented(_StableBlockPenalty)
class RangePenalty(_StableBlockPenalty):
    """Support invariance: the root mean square gap between domains' trimmed minima and maxima.

    Examples
    --------
    >>> z, env = torch.rand(400, 2), torch.arange(400) % 2
    >>> penalty = crl.models.RangePenalty(10.0, stable_dim=1)
    >>> bool(penalty(z, env) < penalty(z + env[:, None], env))
    True
    """

    def measure(self, block: Tensor, env: Tensor) -> Tensor:
        return (range_gaps(block, env) + 1e-8).sqrt().mean()


@documented(_StableBlockPenalty)
class MMDPenalty(_StableBlockPenalty):
    """Distribution invariance: the squared maximum mean discrepancy between domains.

    Examples
    --------
    >>> z, env = torch.randn(400, 2), torch.arange(400) % 2
    >>> penalty = crl.models.MMDPenalty(10.0, stable_dim=1)
    >>> bool(penalty(z, env) < penalty(z + 3 * env[:, None], env))
    True
    """

    def measure(self, block: Tensor, env: Tensor) -> Tensor:
        return mmd(block, env)
