"""The labels' means and covariances, which are all that a normal SCM asks of the rows."""

from typing import NamedTuple

import torch
from torch import Tensor

# The centres of the radial features of a standardised factor.
_CENTRES = torch.linspace(-2.5, 2.5, 6)
# Beyond this many factors, products of two different ones are left out of the features.
_MAX_INTERACTING = 12


class Moments(NamedTuple):
    """Each label's ``counts``, ``means`` and maximum-likelihood ``covariances``. Label 0 is the control."""

    counts: Tensor
    means: Tensor
    covariances: Tensor

    @classmethod
    def of(cls, values: Tensor, env: Tensor, weights: Tensor, num_labels: int) -> "Moments":
        """Of rows that count by their ``weights``. A label without rows gets zeros."""
        values, weights = values.double(), weights.double()
        counts = env.bincount(weights, num_labels)
        shares = (weights / counts[env].clamp_min(1e-12))[:, None]
        means = values.new_zeros(num_labels, values.shape[1]).index_add(0, env, shares * values)
        centred = ((values - means[env]) * shares.sqrt())[env.argsort(stable=True)]
        parts = centred.split(env.bincount(minlength=num_labels).tolist())
        return cls(counts, means, torch.stack([part.T @ part for part in parts]))

    def turned(self, frame: Tensor) -> "Moments":
        """Those of ``(values - the control's mean) @ frame``."""
        return Moments(self.counts, (self.means - self.means[0]) @ frame, frame.T @ self.covariances @ frame)

    def unit(self, frame: Tensor) -> Tensor:
        """Scale the columns of ``frame`` to unit variance in the control."""
        return frame / (frame * (self.covariances[0] @ frame)).sum(0).clamp_min(1e-20).sqrt()

    def select(self, labels: Tensor) -> "Moments":
        return Moments(*(part[labels] for part in self))

    @property
    def variances(self) -> Tensor:
        return self.covariances.diagonal(dim1=1, dim2=2)

    @property
    def errors(self) -> Tensor:
        """The variance of a label's mean less the control's, for a value of unit variance."""
        return 1 / self.counts.clamp_min(1e-12) + 1 / self.counts[0]


def features(z: Tensor, nonlinear: bool) -> Tensor:
    """The standardised factors ``z`` and, if ``nonlinear``, radial functions of each, squares and products."""
    if not nonlinear:
        return z
    factors, (first, second) = z.T.contiguous(), _products(z.shape[1])
    radial = (-(factors - _CENTRES.to(z)[:, None, None]).square().clamp_max(50) / 1.5).exp()
    return torch.cat([factors, radial.flatten(0, 1), factors[first] * factors[second]]).T


def feature_inputs(dim: int, nonlinear: bool) -> Tensor:
    """A mask, features by factors, of the factors that each feature reads."""
    one, (first, second) = torch.eye(dim).bool(), _products(dim)
    return torch.cat([one, one.repeat(len(_CENTRES), 1), one[first] | one[second]]) if nonlinear else one


def _products(dim: int) -> Tensor:
    return torch.triu_indices(dim, dim) if dim <= _MAX_INTERACTING else torch.arange(dim).repeat(2, 1)
