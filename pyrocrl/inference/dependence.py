"""How many independent rows a table is worth, when rows share a well or an animal, or are stored in time order.

A design effect (Kish, 1965) is the variance of a mean over what independent rows would give. It is measured from the
rows' ``unit``, if the user named groups, and always from the likeness of neighbouring rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.linear import covariance, group_means, inverse_root
from pyrocrl.io.rows import Rows

# The standard errors by which summed autocorrelations must exceed 0, over all windows, to count.
_SURE_ERRORS = 3.5
# Values beyond this many standard deviations count as lying there.
_CLIP = 3.0


class DesignEffects(NamedTuple):
    """By label and column, the design ``effects`` of means and those that follow for ``squared`` normal values.

    ``freedom`` is the degrees of freedom behind them.
    """

    effects: Tensor
    squared: Tensor
    freedom: float


def design_effects(values: Tensor, rows: Rows, compared: bool = False) -> DesignEffects:
    """For ``values``, ``(rows, columns)``, within the ``rows``' labels.

    Where the labels are to be ``compared``, a drift matters only as far as they were not interleaved in time.
    """
    env = _labels(rows)
    left, counts = residuals(values, env), env.bincount()[:, None].clamp_min(1)
    left = residuals((left / left.std(0).clamp_min(1e-12)).clamp(-_CLIP, _CLIP), env)
    effects, squared, freedom = _autocorrelation_times(left, env)
    if compared and effects.max() > 1:
        effects = 1 + (effects - 1) * _runs(env, min(float(effects.max()), len(env) / len(counts) / 2) / 4)
    if "unit" in rows.tensors:
        grouped = _between_units(left, env, rows.get("unit"))
        effects, squared = effects.maximum(grouped.effects), squared.maximum(grouped.squared)
        freedom = min(freedom, grouped.freedom)
    return DesignEffects(effects.minimum(counts), squared.minimum(counts), freedom)


def second_moment_effect(values: Tensor, rows: Rows) -> Tensor:
    """Each label's design effect for covariances: the upper quartile over pairs of the slowest directions."""
    axes = residuals(values, _labels(rows)) @ slow_axes(values, rows)[:, :6]
    first, second = torch.triu_indices(axes.shape[1], axes.shape[1])
    seen, implied = design_effects(axes[:, first] * axes[:, second], rows).effects, design_effects(axes, rows).squared
    return seen.maximum((implied[:, first] * implied[:, second]).sqrt()).quantile(0.75, dim=1)


def label_effects(values: Tensor, rows: Rows, num_labels: int) -> tuple[Tensor, Tensor]:
    """For comparing labels: the design effects of means, widened as Student's t would, and of covariances."""
    means, spreads = torch.ones(num_labels, values.shape[1]).double(), torch.ones(num_labels).double()
    effects, _, freedom = design_effects(values, rows, compared=True)
    means[: len(effects)] = 1 + (effects - 1) * (1 + 2 / freedom)
    spreads[: len(effects)] = second_moment_effect(values, rows)
    return means, spreads


def slow_axes(values: Tensor, rows: Rows) -> Tensor:
    """Maximum autocorrelation factors (Switzer and Green, 1984): white within labels, and the slowest first."""
    left = residuals(values, _labels(rows))[by_unit(rows)]
    whitener = inverse_root(covariance(left))
    return whitener @ torch.linalg.eigh(covariance(left.diff(dim=0) @ whitener)).eigenvectors


def with_units(rows: Rows, values: Tensor) -> Rows:
    """Without groups, cut each label's rows into blocks as long as their ``values`` depend on each other."""
    env = _labels(rows)
    if "unit" in rows.tensors or (length := 2 * float(design_effects(values, rows).effects.max())) < 4:
        return rows
    return rows.having(unit=time_blocks(rows, (env.bincount() / length).clamp_min(12)[env]))  # every fold needs several


def time_blocks(rows: Rows, count: Tensor | int) -> Tensor:
    """Number ``count`` unbroken stretches of each label's rows."""
    counts = (env := _labels(rows)).bincount()
    place = env.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[env]
    return (place * count / counts[env]).long() * len(counts) + env


def by_unit(rows: Rows) -> Tensor:
    """The order that brings each label's rows together, and within it each unit's, and otherwise keeps theirs."""
    order = rows.get("unit").argsort(stable=True) if "unit" in rows.tensors else torch.arange(len(rows))
    return order[_labels(rows)[order].argsort(stable=True)]


def residuals(values: Tensor, env: Tensor) -> Tensor:
    return values.double() - group_means(values.double(), env)[env]


def _labels(rows: Rows) -> Tensor:
    return rows.env if "env" in rows.tensors else torch.zeros(len(rows), dtype=torch.long)


def _autocorrelation_times(left: Tensor, env: Tensor) -> DesignEffects:
    """Integrated autocorrelation times (Sokal, 1997), over the window in which the sum is surest to be positive.

    Removing a label's mean also removes the slowest part of its series. The sum is corrected for that, and is never
    less than that of a first-order autoregression with the same first lag.
    """
    size = len(env) / len(env.unique())
    left, lags = left[env.argsort(stable=True)], torch.arange(1, max(2, int(size) // 2))
    covariances = torch.fft.irfft(torch.fft.rfft(left, 2 * len(left), dim=0).abs().square(), dim=0)
    correlations = covariances[lags] / covariances[0].clamp_min(1e-12)
    sizes, numbers = env.bincount().clamp_min(1).unique(return_counts=True)
    bias = (1 - lags[:, None] / sizes).clamp_min(0) @ numbers.float() / max(1, len(env) - len(env.unique()))
    sums = 1 + 2 * (correlations + bias[:, None]).cumsum(0)
    error = 2 * (lags / len(left)).sqrt()[:, None]  # that of the sum, in its own units or else under independence
    least, window = (
        (sums - _SURE_ERRORS * error).amax(0),
        (sums - error * (1.5 * sums).clamp_min(_SURE_ERRORS)).argmax(0),
    )
    time, span = sums.gather(0, window[None])[0], 2 * lags[window] + 1
    first = (correlations[0] + (1 + 3 * correlations[0]) * bias[0]).clamp_max(1 - 1 / len(left))
    time = (time / (1 - (span - time).clamp_min(0) / size).clamp_min(0.1)).maximum((1 + first) / (1 - first))
    lost, spans = (time / size).clamp_max(0.5), span[least > 1].tolist()
    squares = (correlations * (1 - lost) + lost).square() - 1 / len(left)
    squared = (1 + 2 * squares.cumsum(0)).gather(0, window[None])[0].clamp_min(1)
    freedom = max(2.0, len(left) / max(spans)) if spans else torch.inf
    return DesignEffects(time.where(least > 1, 1), squared.where(least > 1, 1), freedom)


def _runs(env: Tensor, reach: float) -> float:
    """How much likelier than chance two rows within ``reach`` of each other are to share their label, from 0 to 1."""
    lags = torch.linspace(1, max(1, min(reach, len(env) - 1)), 20).long().tolist()
    shared, chance = (sum((env[k:] == env[:-k]).double().mean() for k in lags) / len(lags), _chance(env))
    return float(((shared - chance) / (1 - chance).clamp_min(1e-12)).clamp(0, 1))


def _chance(env: Tensor) -> Tensor:
    return (env.bincount() / len(env)).square().sum()


def _between_units(left: Tensor, env: Tensor, unit: Tensor) -> DesignEffects:
    """From the intraclass correlation, by analysis of variance. A unit's rows under two labels count as two units."""
    cell = (unit * (env.max() + 1) + env).unique(return_inverse=True)[1]
    sizes, counts = cell.bincount().double(), env.bincount().clamp_min(1)
    usual = env.bincount(sizes[cell]) / counts
    if (freedom := len(sizes) - len(env.unique())) < 1:
        return DesignEffects(usual[:, None], usual[:, None], 1)
    between = sizes @ group_means(left, cell).square()
    within = (left.square().sum(0) - between) / max(1, len(env) - len(sizes))
    variance = ((between - freedom * within) / (len(env) - usual.sum())).clamp_min(0)
    share, others = variance / (variance + within).clamp_min(1e-12), (usual[:, None] - 1).clamp_min(0)
    return DesignEffects(1 + others * share, 1 + others * share.square(), freedom)
