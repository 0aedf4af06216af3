"""The part of each group's offset that lies inside the signal's subspace, where it looks like a shift of the factors.

Three things can identify it: conditions that groups share, the curvature of the mixing, and factors that are stable
across groups. Without them it stays at its prior mean.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pyrocrl.geometry.linear import group_means, inverse_root
from pyrocrl.mixing.design import Design, site_mode
from pyrocrl.mixing.surfaces import Surface

# From codes, their groups, the covariance of a group's shift and the variance of its log scale, to stable directions.
Steady = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def linked_groups(group: Tensor, condition: Tensor) -> Tensor:
    """Number the groups, so that those which a chain of shared conditions links have the same number."""
    count = int(group.max()) + 1
    size = count + int(condition.max()) + 1
    links = coo_array((np.ones(len(group)), (group.numpy(), count + condition.numpy())), (size, size))
    return torch.from_numpy(connected_components(links, directed=False)[1][:count]).long()


class TwoWay:
    """The additive model ``row = mean[condition] + shift[group] + noise``, which keeps the conditions' effects.

    A group is compared with another only through the conditions that they share. ``information`` is the number of
    rows that each group's shift in effect rests on. No code may be unused.
    """

    def __init__(self, group: Tensor, condition: Tensor) -> None:
        self.group, self.condition, count = group, condition, int(group.max()) + 1
        cells, self._cell, self._sizes = (condition * count + group).unique(return_inverse=True, return_counts=True)
        self._group, self._condition = cells % count, cells // count
        self._shares = self._sizes.double() / condition.bincount()[self._condition]
        self.information = self._group.bincount(self._sizes * (1 - self._shares))

    def model(self, means: Tensor, spread: Tensor) -> None:
        """The Pyro program of the ``means`` of white rows under each group and condition, with the site ``shift``.

        Each condition's mean is set to its maximum-likelihood value. ``spread`` is the prior's, for each direction.
        """
        with pyro.plate("groups", len(self.information)):
            shift = pyro.sample("shift", dist.Normal(0.0, spread).to_event(1))
        shifted = means - shift[self._group]
        expected = torch.zeros_like(means).index_add(0, self._condition, shifted * self._shares[:, None])
        pyro.factor("means", -(self._sizes * (shifted - expected[self._condition]).square().sum(1)).sum() / 2)

    def mode(self, white: Tensor, spread: Tensor) -> Tensor:
        """The most probable shifts, ``(groups, directions)``."""
        model = partial(self.model, group_means(white, self._cell), spread)
        unit = (self.information[:, None] + spread**-2).rsqrt()
        return site_mode(model, "shift", torch.zeros_like(unit), unit * (self.information[:, None] > 0), 1e-4)

    def excess(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The covariance of least-squares shifts beyond what chance would give, and that of the residuals."""
        shifts, linked = self.mode(rows, torch.full_like(rows[0], 1e3)), self.information > 0
        residuals = rows - shifts[self.group]
        residuals = residuals - group_means(residuals, self.condition)[self.condition]
        # With few residuals to spare, their covariance leans on the identity.
        free = max(0, len(rows) - int(self.condition.max()) - int(linked.sum()))
        within = (residuals.T @ residuals + torch.eye(rows.shape[1])) / (free + 1)
        if not linked.any():
            return torch.zeros_like(within), within
        whitener, information = inverse_root(within), self.information[linked]
        errors = shifts[linked] @ whitener * information.sqrt()[:, None]
        values, axes = torch.linalg.eigh(errors.T @ errors / len(errors))
        # Beyond the edge of a chance spectrum. If any shift is real, the directions that show none may have some too.
        real = values > (1 + (rows.shape[1] ** 0.5 + 2) / len(errors) ** 0.5) ** 2
        axes = whitener.inverse() @ axes
        return axes * (values * real).clamp_min(real.any().item()) @ axes.T / information.mean(), within


def by_conditions(design: Design, x: Tensor, group: Tensor, condition: Tensor) -> Design:
    """Add the shifts under which rows of one ``condition`` have one mean. Their prior widens by what they show."""
    layout, scores, shares = TwoWay(group, condition), design.scores(x, group), group.bincount().double() / len(x)
    excess, within = layout.excess(scores)
    whitener = inverse_root(within)
    variances, axes = torch.linalg.eigh(whitener @ (design.shift_covariance + excess) @ whitener)
    shifts = layout.mode(scores @ whitener @ axes, variances.clamp_min(1e-9).sqrt()) @ axes.T @ whitener.inverse()
    sampling = torch.eye(len(within)) / layout.information.clamp_min(len(x) / len(shares)).mean()
    design = design.moved(torch.ones_like(shares), shifts - shares @ shifts)
    return design._replace(shift_covariance=design.shift_covariance + sampling)


def by_curvature(design: Design, x: Tensor, group: Tensor, surface: Surface, steady: Steady | None) -> Design:
    """Add the scales and shifts that put all groups on one ``surface``, and give its stable factors one mean."""
    scores, shares = design.scores(x, group), group.bincount().double() / len(x)
    prior = surface.encoder.T @ design.shift_covariance @ surface.encoder
    for _ in range(2):
        if steady is not None:
            codes = surface.project(scores, group, design.signal.score_noise)[0]
            block = steady(codes, group, prior, design.scale_variance)
            surface = surface._replace(shifts=surface.shifts + _equalising_shifts(codes, group, block, prior))
    offsets = surface.regress(scores, group)[1]
    return design.moved(surface.scales, offsets - shares @ offsets)


def by_stable_factors(design: Design, x: Tensor, group: Tensor, steady: Steady) -> Design:
    """Add the most probable scales and shifts under which the stable factors have one spread and one mean."""
    counts, variance = group.bincount().double(), design.scale_variance
    for _ in range(2):
        scores = design.scores(x, group)
        if not (block := steady(scores, group, design.shift_covariance, variance)).numel():
            break
        stable = scores @ block
        logs = group_means((stable - group_means(stable, group)[group]) ** 2, group).mean(1).clamp_min(1e-12).log() / 2
        scales = ((logs - counts @ logs / len(x)) * variance / (variance + 0.5 / (counts * block.shape[1]))).exp()
        shifts = _equalising_shifts(scores / scales[group, None], group, block, design.shift_covariance)
        design = design.moved(scales, shifts)
    return design


def _equalising_shifts(codes: Tensor, group: Tensor, block: Tensor, prior: Tensor) -> Tensor:
    """Each group's most probable shift, of covariance ``prior``, if the white ``block`` has one mean in all."""
    means, counts = group_means((codes - codes.mean(0)) @ block, group), group.bincount()
    if not block.numel():
        return codes.new_zeros(len(counts), codes.shape[1])
    # What sampling alone would give is left as it is.
    values, axes = torch.linalg.eigh(means.T * counts @ means / (len(counts) - 1))
    means = means @ (axes * (1 - 1 / values.clamp_min(1))) @ axes.T
    return means @ torch.linalg.solve(block.T @ prior @ block + 1e-12 * torch.eye(block.shape[1]), block.T @ prior)
