r"""Measured quantities as a Bayesian regression on the principal components of all rows, measured or not.

.. math:: y \sim GP\big(0, \; 10 + u^\top u' + a \, e^{-|u - u'|^2 / 2 w^2} + \sigma^2 \delta\big)

up to a scale, where :math:`u` holds the components, whitened down to some share of the largest variance. That share,
the amplitude :math:`a`, the width :math:`w` and the noise are averaged over a grid by their marginal likelihood
(Rasmussen and Williams, 2006, chapter 5). Ridge regression is the case of no whitening and :math:`a = 0`.
"""

from copy import deepcopy
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import group_means
from pyrocrl.inference.crossfit import cross_fit
from pyrocrl.inference.dependence import with_units
from pyrocrl.inference.readout import NUM_KERNELS, Readout, tamed
from pyrocrl.io.rows import Rows
from pyrocrl.io.side import MIN_ROWS

# The prior's grid: the variance down to which components are whitened, (amplitude, width), and the noise's variance.
_FLOORS = (1e6, 1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6)
_CURVES = ((0.0, 1.0), *product((0.3, 3.0), (0.5, 1.5, 5.0)))
_NOISES = torch.logspace(-6, 1, 15).double()
# The prior variance of the level.
_LEVEL = 10.0
# Budgets: the components, and the measured rows that weigh the grid and that enter the regression.
_MAX_COMPONENTS, _GRID_ROWS, _MAX_ROWS = 128, 150, 800


class Calibration(NamedTuple):
    """A fitted ``readout``, and each row's reading by one that did not see its unit, or NaN if it was not measured.

    It ``transfers`` if some domain had no measured rows.
    """

    readout: Readout
    unseen: Tensor
    transfers: bool


class Validation(NamedTuple):
    """For each quantity: how its readings of unseen rows agree with its values, and with the whole fit's readings.

    The ``error`` is a root mean square in standardised units, over so many independent ``units``.
    """

    correlation: Tensor
    error: Tensor
    units: Tensor
    stability: Tensor


def validation(unseen: Tensor, fitted: Tensor, rows: Rows) -> Validation:
    measured, figures = rows.get("measured"), []
    known = ~measured.isnan().all(1)
    unit = _specimens(rows)
    for values, own, whole in zip(*(each[known].T for each in (measured, unseen, fitted)), strict=True):
        seen = ~(values + own).isnan()
        error, count = float((own - values)[seen].square().mean().sqrt()), len(unit[seen].unique())
        figures.append([correlation(own[seen], values[seen]), error, count, correlation(own[seen], whole[seen])])
    return Validation(*torch.tensor(figures).double().T)


def correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.stack([first, second]).corrcoef()[0, 1].nan_to_num())


@torch.no_grad()
def calibrate(x: Tensor, rows: Rows, domain: Tensor | None = None) -> Calibration:
    """Regress the ``rows``' measured values on the complete table ``x``.

    The reading ignores the directions in which a ``domain`` without measured rows differs from the others.
    """
    measured = rows.get("measured")
    known = ~measured.isnan().all(1)
    values = tamed(x, mean := x.mean(0), spread := x.std(0).clamp_min(1e-6))
    blind = x.new_zeros(x.shape[1], 0) if domain is None else _sensor_directions(values, domain, measured)
    some = values[:: 1 + len(x) // FEW_ROWS]
    centre, axes, scale, _ = principal_components(some - some @ blind @ blind.T, _MAX_COMPONENTS)
    blank = Readout(x.shape[1], len(scale), measured.shape[1])
    blank.mean, blank.spread, blank.centre = mean, spread, centre
    blank.projection.copy_((axes - blind @ (blind.T @ axes)) / scale)
    components, values = blank.components(x[known]), measured[known]

    def predict(seen: Tensor) -> Tensor:
        return _regress(blank, components[seen], scale, values[seen]).read(components[~seen])

    folded = measured_units(rows, (x - mean) @ axes[:, :5])
    unseen = measured.index_put((known,), cross_fit(predict, folded, 10 if len(values) <= _GRID_ROWS else 3))
    readout = _regress(blank, components, scale, values)
    return Calibration(readout, unseen.masked_fill(measured.isnan(), torch.nan), bool(blind.shape[1]))


def measured_units(rows: Rows, codes: Tensor) -> Rows:
    """The measured rows, with the units that a fold keeps whole: their specimens, or else blocks in time."""
    known, unit = ~rows.get("measured").isnan().all(1), _specimens(rows)
    if len(unit.unique()) == len(unit) and "unit" in (blocks := with_units(Rows(x=codes), codes)).tensors:
        unit = blocks.get("unit")[known]
    return Rows(x=codes[known], unit=unit if len(unit.unique()) >= MIN_ROWS else torch.arange(len(unit)))


def _specimens(rows: Rows) -> Tensor:
    """The measured rows' groups. Without any, rows with the very same values are one, unless those are a few levels."""
    known = ~rows.get("measured").isnan().all(1)
    if "unit" in rows.tensors:
        return rows.get("unit")[known]
    alike = rows.get("measured")[known].nan_to_num(1e9).unique(dim=0, return_inverse=True)[1]
    return alike if alike.max() >= min(len(alike) / 2, 12) else torch.arange(len(alike))


def _sensor_directions(x: Tensor, domain: Tensor, measured: Tensor) -> Tensor:
    """The main differences of unmeasured domains' means from the others', which may all be their sensors'.

    Each one that is ignored costs signal. So beyond the largest, a difference must exceed the spread within domains.
    """
    domain, known = domain.unique(return_inverse=True)[1], ~measured.isnan().all(1)
    lacking = domain.bincount(known.double()) < MIN_ROWS
    if lacking.all() or not lacking.any():
        return x.new_zeros(x.shape[1], 0)
    means = group_means(x, domain)
    gaps = means[lacking] - x[~lacking[domain]].mean(0)
    axes = torch.linalg.svd(gaps, full_matrices=False).Vh[: x.shape[1] // 2].T
    apart = (gaps @ axes).square().mean(0) > ((x - means[domain]) @ axes).var(0)
    return axes[:, apart | (torch.arange(len(apart)) == 0)]


def _regress(blank: Readout, components: Tensor, scale: Tensor, measured: Tensor) -> Readout:
    """Average the regressions under evenly spaced quantiles of the grid's posterior."""
    readout, variances = deepcopy(blank), scale.double().square()
    priors = torch.stack([(variances / (variances + floor * variances[0])).sqrt() for floor in _FLOORS])
    priors = priors / priors.norm(dim=1, keepdim=True)
    masks, pattern = (~measured.isnan()).unique(dim=1, return_inverse=True)
    evidence = torch.zeros(measured.shape[1], len(_FLOORS), len(_CURVES), len(_NOISES)).double()
    for k, mask in enumerate(masks.T):
        if len(some := _spaced(mask, _GRID_ROWS)) > 2:
            evidence[pattern == k] = _log_evidence(components[some], priors, measured[some][:, pattern == k])
    # Quantities in the same rows are likely to need a like prior, so each borrows half of the others' evidence.
    evidence = evidence + (evidence.sum(0) - evidence) / max(1, len(evidence) - 1) / 2
    quantiles = (torch.arange(NUM_KERNELS) + 0.5) / NUM_KERNELS
    for j, column in enumerate(measured.T):
        if not len(some := _spaced(~column.isnan(), _MAX_ROWS)):
            continue
        chosen = torch.searchsorted(evidence[j].flatten().softmax(0).cumsum(0), quantiles.double())
        floor, curve, noise = torch.unravel_index(chosen, evidence.shape[1:])
        (amplitude, width), prior = torch.tensor(_CURVES)[curve].T[..., None], priors[floor]
        readout.bandwidths[j] = prior / width
        lines = components[some] * prior[:, None]
        curves = readout.features(components[some], readout.bandwidths[j]).double() * amplitude.sqrt()[..., None]
        gram = lines @ lines.mT + curves @ curves.mT + _LEVEL + _NOISES[noise, None, None] * torch.eye(len(some))
        mean = column[some].mean()
        dual = torch.linalg.solve(gram, (column[some] - mean).double().expand(NUM_KERNELS, -1))[:, None] / NUM_KERNELS
        readout.slopes[:, j] = ((dual @ lines)[:, 0] * prior).sum(0)
        readout.amplitudes[j] = (dual @ curves)[:, 0] * amplitude.sqrt()
        readout.levels[j] = mean + _LEVEL * dual.sum()
    return readout


def _log_evidence(components: Tensor, priors: Tensor, values: Tensor) -> Tensor:
    """``(quantities, floors, curves, noises)``, with the overall scale integrated out."""
    inputs, (amplitude, width) = components * priors[:, None], torch.tensor(_CURVES).T[..., None, None]
    curves = amplitude * (-torch.cdist(inputs, inputs).square()[:, None] / (2 * width**2)).exp()
    sizes, axes = torch.linalg.eigh((inputs @ inputs.mT)[:, None] + curves + _LEVEL)
    sizes = sizes.clamp_min(0)[:, :, None] + _NOISES[:, None]
    squares = sizes.reciprocal() @ (axes.mT @ (values - values.mean(0)).double()).square()
    return (-len(values) / 2 * squares.clamp_min(1e-30).log() - sizes.log().sum(-1, True) / 2).movedim(-1, 0)


def _spaced(mask: Tensor, count: int) -> Tensor:
    positions = mask.nonzero()[:, 0]
    return positions[torch.linspace(0, len(positions) - 1, min(count, len(positions))).long()]
