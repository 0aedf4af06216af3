"""Regressions of each factor on any set of others, in any set of environments, from one pass over the rows."""

import math

import torch
from torch import Tensor

_BUMPS = torch.linspace(-2.5, 2.5, 6)
_MAX_INTERACTING = 12
# A share of a factor's variance below which a residual is rounding error.
MIN_VARIANCE = 1e-6


def features(z: Tensor, nonlinear: bool) -> Tensor:
    """A constant and the standardised factors; if ``nonlinear``, also bumps of each, squares and products."""
    factors = z.T.contiguous()
    rows = [torch.ones_like(factors[:1]), factors]
    if nonlinear:
        first, second = _products(len(factors))
        bumps = (-(factors - _BUMPS.to(z)[:, None, None]).square().clamp_max(50) / 1.5).exp()
        rows += [bumps.flatten(0, 1), factors.index_select(0, first) * factors.index_select(0, second)]
    return torch.cat(rows).T


def feature_inputs(dim: int, nonlinear: bool) -> Tensor:
    """A mask, features by factors, of the factors that each feature reads."""
    one = torch.eye(dim).bool()
    rows = [torch.zeros(1, dim).bool(), one]
    if nonlinear:
        first, second = _products(dim)
        rows += [one.repeat(len(_BUMPS), 1), one[first] | one[second]]
    return torch.cat(rows)


def _products(dim: int) -> Tensor:
    return torch.triu_indices(dim, dim) if dim <= _MAX_INTERACTING else torch.arange(dim).repeat(2, 1)


class Regressions:
    """Gaussian regressions among factors ``z``, whose rows are sorted by environment with ``counts`` rows in each.

    Sets of parents and of environments are boolean masks.
    """

    def __init__(self, z: Tensor, counts: Tensor, nonlinear: bool) -> None:
        self.counts, self.dim = counts, z.shape[1]
        self.inputs = feature_inputs(self.dim, nonlinear)
        self.features = features(z, nonlinear)
        self.grams = torch.stack([part.T @ part for part in self.features.detach().split(counts.tolist())])
        rows = counts.clamp_min(1)[:, None]
        self.means = self.grams[:, 0, 1 : self.dim + 1] / rows
        squares = self.grams.diagonal(dim1=1, dim2=2)[:, 1 : self.dim + 1] / rows
        self.variances = squares - self.means.square() + MIN_VARIANCE

    def allowed(self, parents: Tensor) -> Tensor:
        """Mask the features that read nothing but ``parents``."""
        return ~(self.inputs & ~parents).any(1)

    def fit(self, j: int, parents: Tensor, environments: Tensor) -> tuple[Tensor, float]:
        """Return coefficients on all features, zero on those not allowed, and the residual variance."""
        gram, used = self._gram(environments), self.allowed(parents).nonzero().flatten()
        # The ridge tames bumps that few rows reach, and spares the linear terms.
        ridge = torch.where(used <= self.dim, 1e-7, 1e-2).diag()
        coefficients = gram.new_zeros(len(gram))
        coefficients[used] = torch.linalg.solve(gram[used][:, used] + ridge, gram[used, j + 1])
        return coefficients, self._error(j, coefficients, gram)

    def cost(self, j: int, parents: Tensor, environments: Tensor) -> float:
        """Twice the negative log-likelihood of factor j's fitted equation, up to a constant for each row."""
        return int(self.counts[environments].sum()) * math.log(self.fit(j, parents, environments)[1])

    def transfer_cost(self, j: int, parents: Tensor, source: Tensor, destination: Tensor) -> float:
        """As `cost`, in the ``destination`` environments, of the equation fitted in the ``source`` ones."""
        coefficients, variance = self.fit(j, parents, source)
        error = self._error(j, coefficients, self._gram(destination))
        return int(self.counts[destination].sum()) * (math.log(variance) + error / variance - 1)

    def total_cost(self, j: int, parents: Tensor, replaced: Tensor, softened: Tensor | None = None) -> float:
        """As `cost`, over all environments.

        Where ``replaced`` the factor has its own mean and spread, and where ``softened`` its own equation.
        """
        alone = torch.eye(len(replaced)).bool()[torch.zeros_like(replaced) if softened is None else softened]
        shared = ~replaced if softened is None else ~replaced & ~softened
        cut = float((self.counts * self.variances[:, j].log())[replaced].sum())
        return self.cost(j, parents, shared) + cut + sum(self.cost(j, parents, one) for one in alone)

    def _gram(self, environments: Tensor) -> Tensor:
        return torch.tensordot(environments.to(self.grams), self.grams, 1)

    def _error(self, j: int, coefficients: Tensor, gram: Tensor) -> float:
        residual = -coefficients
        residual[j + 1] += 1
        return max(float(residual @ gram @ residual / gram[0, 0].clamp_min(1)), 0) + MIN_VARIANCE
