"""Working values: a complete table, with even noise, that a warm start can treat as the decoder's output.

Standardised rows are that already. Gaps are filled from the principal components, what covariates predict is taken
out, and counts become noisy log-rates, as in the iteratively reweighted least squares of a generalised linear model.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.completion import complete
from pyrocrl.geometry.components import noise_edge, principal_components
from pyrocrl.geometry.linear import affine_regression
from pyrocrl.inference.row_guide import Preparation
from pyrocrl.models.gaps import has_gaps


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


def working_values(x: Tensor, given: dict[str, Tensor], counts: bool, rank: int) -> Working:
    """For rows ``x`` whose signal spans at most ``rank`` directions. ``slope`` is the covariates' effect."""
    rank = max(1, min(rank, x.shape[1] - 1 - x.shape[1] // 4, len(x) // 2))
    if counts:
        return _log_rates(x, given, rank)
    slope = None
    if "covariates" in given:
        slope = _effect(given["covariates"], x)
        x = x - given["covariates"] @ slope
    return Working(_filled(x, rank) if has_gaps(x) else x, slope=slope)


@torch.no_grad()
def start_preparation(preparation: Preparation, x: Tensor, given: dict[str, Tensor], counts: bool) -> None:
    if counts:
        preparation.shares.copy_(x.nanmean(0).nan_to_num() + 1e-6)
    if "covariates" in given:
        preparation.slope.copy_(_effect(given["covariates"], preparation(x, **given)))
    if counts:
        logs = preparation(x, **given)
        preparation.centre.copy_(logs.nanmean(0).nan_to_num())
        preparation.spread.copy_((logs - preparation.centre).square().nanmean(0).nan_to_num().sqrt().clamp_min(0.05))


def _effect(covariates: Tensor, values: Tensor) -> Tensor:
    """Regress on the covariates. A gap is given its own prediction, so that it does not pull the slope towards 0."""
    missing, predicted = values.isnan(), values.nanmean(0).nan_to_num()
    for _ in range(5 if missing.any() else 1):
        slope, bias = affine_regression(covariates, torch.where(missing, predicted, values), ridge=1e-4)
        predicted = covariates @ slope + bias
    return slope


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


def overdispersion(x: Tensor, seen: Tensor, mean: Tensor, guess: Tensor) -> Tensor:
    """Each column's variance beyond its ``mean``, over the squared mean. ``guess`` only weighs the cells."""
    weight = seen / (1 + guess * mean).square()
    return ((((x - mean).square() - mean) * weight).sum(0) / (mean.square() * weight).sum(0).clamp_min(1e-6)).clamp(
        1e-3, 20
    )


def _log_rates(x: Tensor, given: dict[str, Tensor], rank: int) -> Working:
    seen, x, slope = ~x.isnan(), x.nan_to_num(), None
    usual = (x.sum(0) + 0.5) / (seen.sum(0) + 1)
    size = given["size"] if "size" in given else x.sum(1).clamp_min(0.1) / (usual * seen).sum(1).clamp_min(0.1)
    centre = ((x.sum(0) + 0.5) / (size @ seen.to(x) + 1)).log()
    offset, excess = size.log()[:, None] + centre, torch.full_like(usual, 0.1)
    values, weight = ((x + 1) / (offset.exp() + 1)).log() * seen, usual / (1 + excess * usual)
    for _ in range(8):
        explained = values.mean(0).expand_as(values)
        if "covariates" in given:
            slope, bias = affine_regression(given["covariates"], values, ridge=1e-4)
            explained = given["covariates"] @ slope + bias
        # A total mixes a row's size with its factors, so each row keeps a free level instead.
        level = 0 if "size" in given else ((values - explained) @ weight / weight.sum())[:, None]
        unit, known = weight.rsqrt(), explained + level
        white = (values - known) / unit
        some = white[:: 1 + len(x) // 6000]
        components = principal_components(some, rank)
        # A component of noise that was kept would feed on itself from round to round.
        strength = components.scale.square() / some.var(0).median().clamp_min(1e-6)
        kept = (1 - 1 / strength) * (strength > noise_edge(*some.shape))
        signal = known + (white @ components.axes * kept) @ components.axes.T * unit
        mean = (offset + signal).clamp(-25, 25).exp()
        excess = overdispersion(x, seen, mean, excess)
        curvature = mean / (1 + excess * mean) * seen
        weight = curvature.mean(0).clamp_min(1e-4)
        values = signal + ((x - mean) / (1 + excess * mean) * seen / curvature.maximum(weight)).clamp(-8, 8)
    white = (values - known) / unit
    if "size" not in given:  # the level took the noise out of one direction, which would then look perfectly known
        white = white + torch.randn(len(x), 1) * (components.noise * weight / weight.sum()).sqrt()
    spread, baseline = white.std().clamp_min(1e-6), explained[0] if slope is None else bias
    return Working(white / spread, unit * spread, centre + baseline, slope, excess)
