"""The additive model ``row = condition's mean + batch's shift + residual``, which keeps the conditions' effects.

A batch is compared with another only through the conditions that they share. Codes are numbered from 0, and none is
unused. Rows are in double precision.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pyrocrl.geometry.linear import group_means, inverse_root

_MAX_OWN_PRECISIONS = 64
# The least variance that a condition is taken to have in any direction, as a share of the pooled one.
_MIN_VARIANCE = 1e-3


def linked_groups(batch: Tensor, condition: Tensor) -> Tensor:
    """Number the batches, so that those which a chain of shared conditions links have the same number."""
    count = int(batch.max()) + 1
    size = count + int(condition.max()) + 1
    links = coo_array((np.ones(len(batch)), (batch.numpy(), count + condition.numpy())), (size, size))
    return torch.from_numpy(connected_components(links, directed=False)[1][:count]).long()


class TwoWay:
    """The cells of a design. ``information`` is the number of rows that each batch's shift in effect rests on."""

    def __init__(self, batch: Tensor, condition: Tensor) -> None:
        self.batch, self.condition, count = batch, condition, int(batch.max()) + 1
        cells, self._cell, sizes = (condition * count + batch).unique(return_inverse=True, return_counts=True)
        self._batch, self._condition, self._sizes = cells % count, cells // count, sizes.double()
        self._shares = self._sizes / condition.bincount()[self._condition]
        self.information = self._batch.bincount(self._sizes * (1 - self._shares))

    def plain_shifts(self, rows: Tensor) -> Tensor:
        """Least squares."""
        return self._solve(rows, torch.full((rows.shape[1],), 1e-6), {})

    def excess(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The covariance of the shifts beyond what chance would give, and that of the residuals."""
        shifts, linked = self.plain_shifts(rows), self.information > 0
        within = self._pooled(self._residuals(rows, shifts))
        if not linked.any():
            return torch.zeros_like(within), within
        whitener, information = inverse_root(within), self.information[linked]
        errors = shifts[linked] @ whitener * information.sqrt()[:, None]
        values, axes = torch.linalg.eigh(errors.T @ errors / len(errors))
        # Beyond the edge of a chance spectrum. If any shift is real, the directions that show none may have some too.
        real = values > (1 + (rows.shape[1] ** 0.5 + 2) / len(errors) ** 0.5) ** 2
        axes = whitener.inverse() @ axes
        return axes * (values * real).clamp_min(real.any().item()) @ axes.T / information.mean(), within

    def shifts(self, rows: Tensor, doubt: Tensor) -> Tensor:
        """The most probable shifts under a normal prior, of covariance ``doubt`` and whatever more they show.

        A large condition has its own covariance, so one that holds a direction still settles the shifts along it.
        """
        excess, within = self.excess(rows)
        whitener = inverse_root(within)
        variances, axes = torch.linalg.eigh(whitener @ (doubt + excess) @ whitener)
        white, pull = rows @ whitener @ axes, 1 / variances.clamp_min(1e-9)
        found = self._solve(white, pull, {})
        for _ in range(2):
            found = self._solve(white, pull, self._precisions(self._residuals(white, found)))
        return found @ axes.T @ whitener.inverse()

    def _residuals(self, rows: Tensor, shifts: Tensor) -> Tensor:
        rows = rows - shifts[self.batch]
        return rows - group_means(rows, self.condition)[self.condition]

    def _pooled(self, residuals: Tensor) -> Tensor:
        """With few residuals to spare, it leans on the identity."""
        free = max(0, len(residuals) - int(self.condition.max()) - int((self.information > 0).sum()))
        return (residuals.T @ residuals + torch.eye(residuals.shape[1])) / (free + 1)

    def _precisions(self, residuals: Tensor) -> dict[int, Tensor]:
        counts, dim = self.condition.bincount() * (self._condition.bincount() > 1), residuals.shape[1]
        largest = counts.argsort(descending=True, stable=True)[:_MAX_OWN_PRECISIONS].tolist()
        parts = {code: residuals[self.condition == code] for code in largest if counts[code] >= 5 * dim + 20}
        return {k: (part.T @ part / len(part) + _MIN_VARIANCE * torch.eye(dim)).inverse() for k, part in parts.items()}

    def _solve(self, rows: Tensor, pull: Tensor, precisions: dict[int, Tensor]) -> Tensor:
        """The normal equations, with the conditions' means eliminated. ``pull`` is the prior's diagonal precision."""
        own = [((self._condition == code).nonzero()[:, 0], precision) for code, precision in precisions.items()]

        def scores(cells: Tensor) -> Tensor:
            means = torch.zeros_like(cells).index_add(0, self._condition, cells * self._shares[:, None])
            weighted = (cells - means[self._condition]) * self._sizes[:, None]
            for positions, precision in own:
                weighted[positions] = weighted[positions] @ precision
            return cells.new_zeros(len(self.information), cells.shape[1]).index_add(0, self._batch, weighted)

        return _conjugate_gradients(
            lambda shifts: scores(shifts[self._batch]) + pull * shifts,
            scores(group_means(rows, self._cell)),
            self.information[:, None] + pull,
        )


def _conjugate_gradients(apply: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor) -> Tensor:
    solution, residual, direction = torch.zeros_like(target), target, target / diagonal
    size = first = float((residual * direction).sum())
    for _ in range(300):
        if size <= 1e-12 * first + 1e-20:
            break
        image = apply(direction)
        step = size / float((direction * image).sum())
        solution, residual = solution + step * direction, residual - step * image
        size, before = float((residual.square() / diagonal).sum()), size
        direction = residual / diagonal + size / before * direction
    return solution
