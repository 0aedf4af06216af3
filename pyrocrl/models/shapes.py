"""Priors whose shape alone singles out the factors: clusters, and independent laws that are not normal."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn.functional import softplus

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.geometry.optimize import minimize
from pyrocrl.models.priors import NormalMixture

# In units of a factor's deviation. Without a floor, a discrete factor's density would grow without bound.
_MIN_SCALE = 0.02


class DiagonalMixturePrior(nn.Module):
    """A mixture of normals in each of which the factors are independent.

    Parameters
    ----------
    latent_dim, num_components
        The number of factors, and of normals.

    Attributes
    ----------
    logits
        The components' unnormalised log-weights, ``(num_components,)``.
    loc, log_scale
        Their means and log standard deviations, ``(num_components, latent_dim)``.

    Examples
    --------
    >>> prior = crl.models.DiagonalMixturePrior(2, num_components=3)
    >>> prior.shares(prior().sample((5,))).shape
    torch.Size([3, 5])
    """

    def __init__(self, latent_dim: int, num_components: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(num_components))
        self.loc = nn.Parameter(torch.randn(num_components, latent_dim))
        self.log_scale = nn.Parameter(torch.zeros(num_components, latent_dim))

    @torch.no_grad()
    def start_from(self, z: Tensor, shares: Tensor | None = None) -> None:
        """Fit to factors ``z`` by EM, from each component's ``(components, rows)`` ``shares`` or else from k-means."""
        z, count = z.double(), len(self.logits)
        if shares is None:
            cells = KMeans(count, n_init=5, random_state=int(torch.randint(2**31, ()))).fit_predict(z.cpu().numpy())
            shares = torch.eye(count)[cells].T
        shares = shares.to(z)
        for _ in range(30):
            counts = shares.sum(1, keepdim=True) + 1e-6
            loc = shares @ z / counts
            scale = ((shares @ z.square() / counts - loc.square()).clamp_min(0) + 1e-5 * z.var(0) + 1e-12).sqrt()
            shares = _shares(z, counts[:, 0].log(), loc, scale)
        self.logits.copy_((counts[:, 0] / len(z)).log())
        self.loc.copy_(loc)
        self.log_scale.copy_(scale.log())

    def shares(self, z: Tensor) -> Tensor:
        """The ``(components, rows)`` probabilities that each component drew each row of ``z``."""
        return _shares(z, self.logits, self.loc, self.log_scale.exp())

    def forward(self, env: Tensor | None = None) -> Distribution:
        return NormalMixture(self.logits, self.loc, torch.diag_embed((-self.log_scale).exp()))


def _shares(z: Tensor, logits: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return (logits[:, None] + dist.Normal(loc[:, None], scale[:, None]).log_prob(z).sum(2)).softmax(0)


class LogisticMixtures(dist.TorchDistribution):
    """Independent coordinates, each a mixture of logistic laws. Parameters are ``(components, dim)``."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor, batch_shape: tuple[int, ...] = ()) -> None:
        self.logits, self.loc, self.scale = logits, loc, scale
        super().__init__(torch.Size(batch_shape), loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogisticMixtures":
        return LogisticMixtures(self.logits, self.loc, self.scale, batch_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        chosen = dist.Categorical(logits=self.logits.T).sample(shape[:-1]), torch.arange(shape[-1])
        return self.loc[chosen] + self.scale[chosen] * torch.rand(shape, device=self.loc.device).logit(1e-7)

    def log_prob(self, value: Tensor) -> Tensor:
        standard = (value[..., None, :] - self.loc) / self.scale
        log_weight = self.logits.log_softmax(0) - self.scale.log()
        return (log_weight + standard - 2 * softplus(standard)).logsumexp(-2).sum(-1)


class IndependentPrior(nn.Module):
    """Independent factors of about unit scale, each with a learned, smooth density that may be skewed or multimodal.

    The components are logistic, so that a far row of a heavy-tailed factor pulls no harder than a near one.

    Parameters
    ----------
    latent_dim, num_components
        The number of factors, and of components in the density of each.

    Attributes
    ----------
    logits, loc, raw_scale
        The components' unnormalised log-weights, centres, and log of ``scale - 0.02``, each
        ``(num_components, latent_dim)``.

    Examples
    --------
    >>> crl.models.IndependentPrior(3)().log_prob(torch.randn(5, 3)).shape
    torch.Size([5])
    """

    def __init__(self, latent_dim: int, num_components: int = 6) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(num_components, latent_dim))
        self.loc = nn.Parameter(torch.linspace(-1, 1, num_components)[:, None].repeat(1, latent_dim))
        self.raw_scale = nn.Parameter(torch.full((num_components, latent_dim), math.log(0.4)))

    def start_from(self, z: Tensor) -> None:
        """Fit each density to factors ``z`` by maximum likelihood."""
        z, count = z.detach()[torch.randperm(len(z))[:FEW_ROWS]], len(self.logits)
        loc = z.quantile((torch.arange(count).to(z) + 0.5) / count, 0)
        start = torch.stack([torch.zeros_like(loc), loc, (0.25 * z.std(0) + 1e-6).log().expand_as(loc)])
        with torch.enable_grad():
            best, _ = minimize(lambda values: -self._law(*values).log_prob(z).mean(), start, 60, tolerance=3e-3)
        with torch.no_grad():
            for parameter, value in zip((self.logits, self.loc, self.raw_scale), best, strict=True):
                parameter.copy_(value)

    def forward(self, env: Tensor | None = None) -> Distribution:
        return self._law(self.logits, self.loc, self.raw_scale)

    @staticmethod
    def _law(logits: Tensor, loc: Tensor, raw_scale: Tensor) -> LogisticMixtures:
        return LogisticMixtures(logits, loc, _MIN_SCALE + raw_scale.exp())
