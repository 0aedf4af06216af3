"""Working values: a complete table, with even noise, that a warm start can treat as the decoder's output.

Standardised rows are that already. Gaps are filled from the principal components, what covariates predict is taken
out, and counts become noisy log-rates, as in the iteratively reweighted least squares of a generalised linear model.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.components import Components, complete, noise_edge, principal_components
from pyrocrl.geometry.linear import affine_regression, group_means
from pyrocrl.inference.guides import Preparation
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import cached_blocks, read
from pyrocrl.models.likelihoods import has_gaps

# The share of the labels' means that a regression on covariates disregards.
_WITHIN = 0.99


class Working(NamedTuple):
    """``values * unit + centre`` is in the units of the decoder's output. ``excess`` is the counts' overdispersion."""

    values: Tensor
    unit: Tensor | float = 1.0
    centre: Tensor | float = 0.0
    slope: Tensor | None = None
    excess: Tensor | None = None

    @property
    def outputs(self) -> Tensor:
        return self.values if self.excess is None else self.values * self.unit + self.centre

    def select(self, rows: Tensor) -> "Working":
        return self._replace(values=self.values[rows])


def working_values(rows: Rows, counts: bool, rank: int) -> Working:
    """For ``rows`` whose signal spans at most ``rank`` directions. ``slope`` is the covariates' effect."""
    rows = rows.flat()
    x, given = read(rows.x), rows.given
    rank = max(1, min(rank, x.shape[1] - 1 - x.shape[1] // 4, len(x) // 2))
    if counts:
        return _log_rates(x, rows, rank)
    slope = None
    if "covariates" in given:
        slope = _effect(rows, x)[0]
        x = x - given["covariates"] @ slope
    return Working(_filled(x, rank) if has_gaps(x) else x, slope=slope)


@torch.no_grad()
def start_preparation(preparation: Preparation, rows: Rows, counts: bool) -> None:
    x, given = read(rows.x), rows.given
    if counts:
        preparation.shares.copy_(x.nanmean(0).nan_to_num() + 1e-6)
    if "covariates" in given:
        preparation.slope.copy_(_effect(rows, preparation(x, **given))[0])
    if counts:
        logs = preparation(x, **given)
        preparation.centre.copy_(logs.nanmean(0).nan_to_num())
        preparation.spread.copy_((logs - preparation.centre).square().nanmean(0).nan_to_num().sqrt().clamp_min(0.05))


def _effect(rows: Rows, values: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and bias of a regression on the covariates, within labels, so that it absorbs no label's effect.

    Differences between labels count only where a covariate never varies within one. A gap is given its own prediction,
    so that it does not pull the slope towards 0.
    """
    covariates, env = rows.get("covariates"), rows.env if "env" in rows.tensors else torch.zeros(len(rows)).long()
    inputs, missing, predicted = (
        covariates - _WITHIN * group_means(covariates, env)[env],
        values.isnan(),
        values.nanmean(0),
    )
    for _ in range(5 if missing.any() else 1):
        filled = torch.where(missing, predicted.nan_to_num(), values)
        slope = affine_regression(inputs, filled - _WITHIN * group_means(filled, env)[env], ridge=1e-4)[0]
        left = filled - covariates @ slope
        predicted = covariates @ slope + group_means(left, env)[env]
    return slope, left.mean(0)


def _filled(x: Tensor, rank: int) -> Tensor:
    filled, sample = x.nan_to_num(), torch.randperm(len(x))[:4000]
    rows, part = x[sample], filled[sample]
    for _ in range(8):
        size = part.norm(dim=1)
        components = principal_components(part[size <= 4 * size.quantile(0.9)], rank)
        noise = max(components.noise, 1e-4) ** 0.5
        loadings = components.axes * (components.scale.square() / noise**2 - 1).clamp_min(0).sqrt()
        part = noise * complete(rows / noise, components.centre / noise, loadings, 8)
    return noise * complete(x / noise, components.centre / noise, loadings)


def overdispersion(blocks: Iterable[tuple[Tensor, Tensor]], guess: Tensor) -> Tensor:
    """Each column's variance beyond its mean, over the squared mean. ``guess`` only weighs the cells.

    A block holds counts and their means, both of which are 0 in a gap.
    """
    beyond, squares = torch.zeros_like(guess), torch.zeros_like(guess)
    for x, mean in blocks:
        weight = (guess * mean).add_(1).square_().reciprocal_()
        beyond = beyond + (x - mean).square_().sub_(mean).mul_(weight).sum(0)
        squares = squares + mean.square().mul_(weight).sum(0)
    return (beyond / squares.clamp_min(1e-6)).clamp(1e-3, 20)


def _log_rates(x: Tensor, table: Rows, rank: int) -> Working:
    given = table.given
    x, seen = (x.nan_to_num(), (~x.isnan()).to(x)) if has_gaps(x) else (x, x.new_ones(()).expand_as(x))
    slope, blocks = None, cached_blocks(x)
    usual = (x.sum(0) + 0.5) / (seen.sum(0) + 1)
    size = given["size"] if "size" in given else x.sum(1).clamp_min(0.1) / (seen @ usual).clamp_min(0.1)
    centre = ((x.sum(0) + 0.5) / (size @ seen + 1)).log()
    excess = torch.full_like(usual, 0.1)
    weight, values, white, mean = usual / (1 + excess * usual), *(torch.empty_like(x) for _ in range(3))
    for rows in blocks:
        values[rows] = ((x[rows] + 1) / (size[rows, None] * centre.exp() + 1)).log() * seen[rows]
    for turn in range(8):
        baseline, unit = values.mean(0), weight.rsqrt()
        if "covariates" in given:
            slope, baseline = _effect(table, values)
        for rows in blocks:
            left = values[rows] - (baseline if slope is None else given["covariates"][rows] @ slope + baseline)
            if "size" not in given:  # a total mixes a row's size with its factors, so each keeps a free level instead
                left -= (left @ weight / weight.sum())[:, None]
            values[rows] -= left
            white[rows] = left / unit
        components, kept = _signal(white[:: 1 + len(x) // 6000], rank)
        if turn < 3:  # a column whose overdispersion is not yet known would become a component, and stay one
            kept = kept * (components.axes.square().amax(0) < max(0.15, 15 / x.shape[1]))
        for rows in blocks:
            white[rows] = (white[rows] @ components.axes * kept) @ components.axes.T
            values[rows] += white[rows] * unit
            mean[rows] = (values[rows] + centre + size[rows, None].log()).clamp_(-25, 25).exp_() * seen[rows]
        excess = overdispersion(((x[rows], mean[rows]) for rows in blocks), excess)
        curvatures = [(mean[rows] / (excess * mean[rows]).add_(1)).sum(0) for rows in blocks]
        weight = (torch.stack(curvatures).sum(0) / len(x)).clamp_min(1e-4)
        for rows in blocks:
            step = (x[rows] - mean[rows]) / (excess * mean[rows]).add_(1).mul_(weight).maximum(mean[rows])
            values[rows] += step.clamp_(-8, 8)
            white[rows] += step / unit
    if "size" not in given:  # the level took the noise out of one direction, which would then look perfectly known
        white.addr_(torch.randn(len(x)), (components.noise * weight / weight.sum()).sqrt())
    spread = white.std().clamp_min(1e-6)
    return Working(white.div_(spread), unit * spread, centre + baseline, slope, excess)


def _signal(white: Tensor, rank: int) -> tuple[Components, Tensor]:
    """The components, and the share of each to keep. Noise that was kept would feed on itself from round to round."""
    components = principal_components(white, rank)
    squares = torch.stack([(white[rows] - components.centre).square_().sum(0) for rows in cached_blocks(white)])
    strength = components.scale.square() / (squares.sum(0).median() / (len(white) - 1)).clamp_min(1e-6)
    return components, (1 - 1 / strength) * (strength > noise_edge(*white.shape))
