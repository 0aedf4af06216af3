"""Priors: modules from environment codes, or ``None``, to a distribution over one row's factors."""

import math
import warnings
from typing import Any

import pyro.distributions as dist
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.models.latent import Frame


def triangular(raw: Tensor) -> Tensor:
    """Read unconstrained square matrices as lower triangular ones whose diagonal is stored as its logarithm."""
    return raw.tril(-1) + torch.diag_embed(raw.diagonal(dim1=-2, dim2=-1).exp())


def raw_triangular(matrix: Tensor) -> Tensor:
    """The inverse of `triangular`."""
    return matrix.tril(-1) + torch.diag_embed(matrix.diagonal(dim1=-2, dim2=-1).log())


def over_batch(log_prob: Tensor, law: Distribution) -> Tensor:
    """Repeat the density of a value that a law's batch shares, as vectorised particles share what is observed."""
    return log_prob.expand(torch.broadcast_shapes(log_prob.shape, law.batch_shape))


class NormalMixture(dist.TorchDistribution):
    """A mixture in which component k makes ``(value - loc[k]) @ whitener[k]`` standard normal.

    Scoring takes one matrix product and no solve, which makes it several times cheaper than `MixtureSameFamily`.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def __init__(self, logits: Tensor, loc: Tensor, whitener: Tensor, batch_shape: tuple[int, ...] = ()) -> None:
        self.logits, self.loc, self.whitener = logits, loc, whitener
        super().__init__(torch.Size(batch_shape), loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "NormalMixture":
        return NormalMixture(self.logits, self.loc, self.whitener, batch_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        component = dist.Categorical(logits=self.logits).sample(shape[:-1])
        noise = torch.randn(*shape[:-1], 1, shape[-1], device=self.loc.device)
        return self.loc[component] + (noise @ self.whitener.inverse()[component]).squeeze(-2)

    def log_prob(self, value: Tensor) -> Tensor:
        white = (value @ self.whitener.transpose(0, 1).flatten(1)).unflatten(-1, self.loc.shape)
        white = white - (self.loc[:, None] @ self.whitener).squeeze(1)
        log_weight = self.logits.log_softmax(0) + self.whitener.diagonal(dim1=1, dim2=2).log().sum(1)
        mixed = (log_weight - white.square().sum(-1) / 2).logsumexp(-1)
        return over_batch(mixed - value.shape[-1] * math.log(2 * math.pi) / 2, self)


class LabelledLaw(dist.TorchDistribution):
    """The distribution view of a prior that defines ``log_prob(z, env)`` and ``draw(num_rows, env)``.

    Any ``conditions`` have an entry for each row, and are handed on to both.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def __init__(
        self, prior: Any, env: Tensor | None, latent_dim: int, batch_shape: tuple[int, ...] = (), **conditions: Tensor
    ) -> None:
        self.prior, self.env, self.conditions = prior, env, conditions
        shape = torch.broadcast_shapes(batch_shape, () if env is None else env.shape)
        super().__init__(shape, torch.Size([latent_dim]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LabelledLaw":
        return LabelledLaw(self.prior, self.env, self.event_shape[0], batch_shape, **self.conditions)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        if self.env is None:
            return self.prior.draw(shape[:-1].numel(), None).reshape(shape)
        given = {"env": self.env, **self.conditions}
        given = {
            name: part.expand(*shape[:-1], *part.shape[-1:] * (part.dim() > self.env.dim()))
            for name, part in given.items()
        }
        return self.prior.draw(
            shape[:-1].numel(), **{name: part.flatten(0, len(shape) - 2) for name, part in given.items()}
        ).reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return over_batch(self.prior.log_prob(value, self.env, **self.conditions), self)


class MixturePrior(nn.Module):
    """A learned mixture of full-covariance normals.

    Given a frame, the mixture lives on the code and so has no preference among frames. A standard normal would pull
    towards uncorrelated factors, which is wrong when the true ones are correlated.

    Parameters
    ----------
    latent_dim, num_components
        The number of factors, and of normals.
    frame
        The model's `Frame`, or ``None`` for a mixture on the factors themselves.

    Attributes
    ----------
    logits, loc
        The components' unnormalised log-weights, ``(num_components,)``, and means, ``(num_components, latent_dim)``.
    raw_whitener
        The Cholesky factors of their precisions, with the log of the diagonal,
        ``(num_components, latent_dim, latent_dim)``.

    Examples
    --------
    >>> crl.models.MixturePrior(3, num_components=4)().sample((5,)).shape
    torch.Size([5, 3])
    """

    def __init__(self, latent_dim: int, num_components: int = 8, frame: Frame | None = None) -> None:
        super().__init__()
        self.frame = frame
        self.logits = nn.Parameter(torch.zeros(num_components))
        self.loc = nn.Parameter(0.3 * torch.randn(num_components, latent_dim))
        self.raw_whitener = nn.Parameter(torch.zeros(num_components, latent_dim, latent_dim))

    @torch.no_grad()
    def start_from(self, z: Tensor) -> None:
        """Fit the mixture to factors ``z`` by a few rounds of expectation maximisation."""
        rows = z if self.frame is None else self.frame.inverse(z)
        rows = rows[torch.randperm(len(rows))[:FEW_ROWS]].double()
        # Components beyond what the rows can support would memorise them; they start unused.
        used = max(1, min(len(self.logits), len(rows) // (30 * rows.shape[1])))
        seed = int(torch.randint(2**31, ()))
        mixture = GaussianMixture(used, reg_covar=1e-2, max_iter=15, init_params="k-means++", random_state=seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # SVI continues the fit
            mixture.fit(rows.numpy())
        self.logits.fill_(-20)
        self.logits[:used] = torch.from_numpy(mixture.weights_).log()
        self.loc[:used] = torch.from_numpy(mixture.means_)
        self.raw_whitener[:used] = raw_triangular(torch.linalg.cholesky(torch.from_numpy(mixture.precisions_)))

    def forward(self, env: Tensor | None = None) -> Distribution:
        mixture = NormalMixture(self.logits, self.loc, triangular(self.raw_whitener))
        return mixture if self.frame is None else self.frame.push(mixture)
