"""The design: how groups of rows, such as sites, plates or subjects, change their readings.

    x = exp(log_gain[group]) * (value + offset[group]),    value = loadings @ scores + noise

Groups may differ in any way in their scores, so only what lies across the subspace of the loadings is evidence of a
sensor. That gives the gains and part of each offset. `pyrocrl.mixing.offsets` adds the part inside the subspace, which
is not identified without shared conditions, curvature or stable factors. Rows are complete, standardised and in double
precision, and groups are numbered from 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.diagnostics.tolerances import MIN_OFFSET_SHARE, SENSOR_RATIO, SENSOR_RATIO_WITH_RANK
from pyrocrl.geometry.components import MIN_NOISE, Subspace, has_floor, some_columns, subspace
from pyrocrl.geometry.linear import covariance, group_means, group_moments, least_squares
from pyrocrl.geometry.optimize import minimize
from pyrocrl.inference.frame import Potential
from pyrocrl.models.sensors import Sensors

# The columns whose covariances are taken. The others are regressed on the scores that these give.
MAX_COLUMNS = 256
# With fewer rows than this in a typical group, its gains would be mostly their prior.
MIN_GROUP_ROWS = 10


class Design(NamedTuple):
    """``x * exp(-log_gains) - offsets`` is calibrated, and varies within groups in the subspace ``signal``.

    Attributes
    ----------
    log_gains, offsets
        ``(groups, columns)``.
    pivot
        The value in each column that a gain leaves alone.
    across
        ``(groups, columns)``: the part of each group's mean across the subspace that its gains do not explain.
    shift_covariance, scale_variance
        The prior of what is left open: a group's offset in the white scores, and the log of a gain on all its columns.
    has_floor
        Whether enough directions lie across the subspace to be sure that they hold only noise.
    sensors_differ
        Whether calibration removes clearly more variance than a few further factors would.
    """

    log_gains: Tensor
    offsets: Tensor
    signal: Subspace
    pivot: Tensor
    across: Tensor
    shift_covariance: Tensor
    scale_variance: float
    has_floor: bool
    sensors_differ: bool

    def calibrate(self, x: Tensor, group: Tensor) -> Tensor:
        return x * (-self.log_gains).exp()[group] - self.offsets[group]

    def scores(self, x: Tensor, group: Tensor) -> Tensor:
        return self.calibrate(x, group) @ self.signal.reader

    def moved(self, scales: Tensor, shifts: Tensor) -> "Design":
        """The design under which each group's scores are divided by its ``scales``, and then lose its ``shifts``."""
        offsets = self.offsets / scales[:, None] + shifts @ self.signal.loadings.T
        return self._replace(log_gains=self.log_gains + scales.log()[:, None], offsets=offsets)


def gain_model(covariances: Tensor, counts: Tensor, spread: float) -> None:
    """The Pyro program of the groups' ``covariances``, ``(groups, columns, columns)``, with the site ``log_gain``.

    Calibrated rows are normal with one covariance, which is set to its maximum-likelihood value::

        log p = -N / 2 * logdet(sum_g n_g / N * D_g S_g D_g) - sum_g n_g * sum(log_gain[g]),  D_g = exp(-log_gain[g])

    The determinant is small only if all groups share one subspace, and needs no rank.
    """
    with pyro.plate("groups", len(counts)):
        log_gain = pyro.sample("log_gain", dist.Normal(torch.zeros_like(covariances[0, 0]), spread).to_event(1))
        pyro.factor("jacobian", -counts * log_gain.sum(-1))
    pyro.factor("covariances", -counts.sum() / 2 * _pooled(covariances, counts, log_gain).logdet())


def site_mode(model: Callable[[], None], site: str, start: Tensor, unit: Tensor, tolerance: float) -> Tensor:
    """The mode of a program's one latent site. ``unit`` is about each entry's posterior standard deviation.

    The search ends when ten iterations gain less than ``tolerance`` nats for each entry.
    """
    potential, zero, least = Potential(model, {site: start}), torch.zeros_like(start), tolerance * start.numel()
    with torch.enable_grad():
        return start + unit * minimize(lambda point: potential((start + unit * point).flatten()), zero, 100, least)[0]


def fit_gains(covariances: Tensor, counts: Tensor) -> tuple[Tensor, float]:
    """The mode of `gain_model`, and its prior's spread, which is learned by empirical Bayes.

    A gain on all of a group's columns cannot be told from a wider spread of its factors, nor one on a column of all
    groups from the column's unit. So the logs have mean 0 along both axes.
    """
    log_gains, spread = covariances.new_zeros(covariances.shape[:2]), 0.5
    for _ in range(3):
        pooled = _pooled(covariances, counts, log_gains)
        curvature = counts[:, None] * (1 + pooled.inverse().diagonal() * pooled.diagonal()) + spread**-2
        model = partial(gain_model, covariances, counts, spread)
        log_gains = site_mode(model, "log_gain", log_gains, curvature.rsqrt(), 0.1)
        log_gains = log_gains - log_gains.mean(1, keepdim=True)
        log_gains = log_gains - counts / counts.sum() @ log_gains
        spread = float((log_gains.square() + 1 / curvature).mean().sqrt())
    return log_gains, spread


def fit_design(x: Tensor, group: Tensor, origin: Tensor, *, gains: bool = True, cautious: bool = False) -> Design:
    """Fit the ``gains``, if they differ, and the least offsets that bring every group's mean into the subspace.

    ``origin`` is where each column's zero in the user's units lies. Where no floor of noise shows, a ``cautious`` fit
    takes every direction for signal, since an experiment may have moved it.
    """
    counts, varying = group.bincount().double(), (x.std(0) > 0).nonzero().T
    degrees_of_freedom = len(x) - len(counts)
    anchors = some_columns(varying, max(1, min(MAX_COLUMNS, degrees_of_freedom // 4)))[0]
    log_gains, spread = x.new_zeros(len(counts), len(anchors)), 0.0
    within = covariance(x[:, anchors] - group_means(x[:, anchors], group)[group])
    if gains and counts.median() >= MIN_GROUP_ROWS:
        fewer = some_columns(anchors[None], int((budgets.CHUNK_CELLS / len(counts)) ** 0.5))[0]
        covariances = group_moments(x[:, fewer], group)[2]
        found = fit_gains(covariances, counts)
        before, after = (_pooled(covariances, counts, logs) for logs in (0 * found[0], found[0]))
        if _removes_variance(before, after, counts):
            anchors, within, (log_gains, spread) = fewer, after, found
    differ = _removes_variance(covariance(x[:, anchors]), within, counts)
    signal = subspace(within * len(x) / degrees_of_freedom, degrees_of_freedom)
    floor = signal.rank > 0 and has_floor(signal.rank, len(anchors), len(x))
    if cautious and not floor:
        signal = signal._replace(rank=len(anchors))
    if len(anchors) < x.shape[1]:
        log_gains, signal = _all_columns(x, group, anchors, log_gains, signal, spread)
    offsets, pivot, across, variance = _least_offsets(group_means(x, group), counts, origin, log_gains, signal)
    scale_variance, lever = spread**2 / x.shape[1] + 1e-12, pivot @ signal.reader
    shifts = variance * signal.reader.T @ signal.reader + scale_variance * lever.outer(lever)
    return Design(log_gains, offsets, signal, pivot, across, shifts, scale_variance, floor, differ)


def independent_offsets(design: Design, counts: Tensor, level: float = 1e-4) -> int:
    """The number of directions in which the groups have offsets that are unlike effects, or 0 if there are none.

    Offsets are drawn anew for each group and column. So across the subspace every group, the control included, is
    about equally far from the centre, and the groups' means have no preferred direction: the sphericity test of John
    (Biometrika, 1971). Effects are alike between experiments, differ in size, and leave the control in place.
    """
    num_groups, noise = len(counts), design.signal.noise.square().mean()
    width = int(design.across.any(0).sum()) - design.signal.rank
    if not design.has_floor or num_groups < 3:
        return 0
    distances = design.across.square().sum(1) * num_groups / (num_groups - 1)
    variance = float((distances / width - noise / counts).mean())
    if variance < max(MIN_OFFSET_SHARE, float(noise * (0.1 + (1 / counts).mean()))):
        return 0
    centred = (design.across - design.across.mean(0)) / (variance + noise / counts).sqrt()[:, None]
    distances = centred.square().sum(1)
    if distances.min() / distances.mean() < chi2.ppf(level / num_groups, width) / width:
        return 0
    small, large = sorted((num_groups - 1, width))
    values = torch.linalg.svdvals(centred)[:small].square()
    unevenness = float(values.var(correction=0) / values.mean() ** 2)
    null_bound = 2 * chi2.isf(level, small * (small + 1) / 2 - 1) / (small * large)
    # Among few groups and columns, means on one line would pass too.
    return small if unevenness <= max(null_bound, 0.1) < (small - 1) / 2 else 0


def constant_directions(design: Design, counts: Tensor) -> int:
    """The number of directions in which no group's rows vary, but their means do, by over three times the noise."""
    spreads = torch.linalg.svdvals(design.across * (counts / counts.sum()).sqrt()[:, None])
    return int((spreads > 3 * design.signal.noise.square().mean().sqrt()).sum()) if design.has_floor else 0


def as_sensors(design: Design, x: Tensor, group: Tensor) -> Sensors:
    """Fill the buffers of `Sensors` with the design's mode."""
    signal, calibrated = design.signal, design.calibrate(x, group)
    scores = covariance(calibrated @ signal.reader) + 1e-9 * torch.eye(signal.rank)
    sensors = Sensors(len(design.offsets), x.shape[1], signal.rank)
    sensors.log_gain[:-1], sensors.offset[:-1] = design.log_gains, design.offsets
    sensors.gain_spread.copy_(design.log_gains.square().mean().sqrt())
    # A few groups say little of one column's offsets, so each column's variance is drawn towards that of all.
    own = design.offsets - ((-design.log_gains).exp() - 1) * design.pivot
    squares = (own - own.mean(0)).square()
    sensors.offset_spread.copy_(((squares.sum(0) + 10 * squares.mean()) / (len(own) - 1 + 10)).sqrt())
    sensors.pivot.copy_(design.pivot)
    sensors.centre.copy_(calibrated.mean(0))
    sensors.loadings.copy_(signal.loadings @ torch.linalg.cholesky(scores))
    sensors.noise.copy_(signal.noise.clamp_min(2e-3))
    return sensors


def _pooled(covariances: Tensor, counts: Tensor, log_gains: Tensor) -> Tensor:
    """The covariance within groups once their gains are undone. A gain acts on the least noise too."""
    undo = (-log_gains).exp() * (counts / counts.sum()).sqrt()[:, None]
    return (covariances * undo[:, None] * undo[..., None]).sum(0) + MIN_NOISE * undo.square().sum(0).diag()


def _removes_variance(before: Tensor, after: Tensor, counts: Tensor) -> bool:
    """Compare what the best subspace leaves of two covariances: before and ``after`` a step of calibration."""
    width, num_rows = len(before), int(counts.sum())
    rank = subspace(after, num_rows - len(counts)).rank
    if not rank or (width - rank) * rank < width or num_rows <= 4 * len(counts):  # the gains would fit anything
        return False
    # Sensors can also stand in for the last few curves of one shared mixing, so the raw rows get those directions free.
    spare = min(3, len(counts) - 2, (width - rank) // 3)
    raw = float(torch.linalg.eigvalsh(before)[: width - rank - spare].mean())
    left = float(torch.linalg.eigvalsh(after)[:-rank].mean()) * num_rows / (num_rows - 2 * len(counts))
    ratio = SENSOR_RATIO_WITH_RANK if subspace(before, num_rows).rank > rank + 3 else SENSOR_RATIO
    return raw > ratio * left + 10 * MIN_NOISE


def _all_columns(
    x: Tensor, group: Tensor, anchors: Tensor, log_gains: Tensor, signal: Subspace, spread: float
) -> tuple[Tensor, Subspace]:
    """Regress all columns on the scores that the ``anchors`` give, with gains if their ``spread`` is above 0."""
    x, counts = x - group_means(x, group)[group], group.bincount().double()
    scores = x[:, anchors] * (-log_gains).exp()[group] @ signal.reader
    log_gains = x.new_zeros(len(counts), x.shape[1])
    for _ in range(6 if spread else 0):
        undone = x * (-log_gains).exp()[group]
        fitted = scores @ least_squares(scores, undone)
        pull = ((undone - fitted).square().mean(0) + MIN_NOISE) / (spread**2 * counts[:, None])
        gains = (group_means(x * fitted, group) + pull) / (group_means(fitted**2, group) + pull)
        log_gains = gains.clamp(0.1, 10).log()
        log_gains = log_gains - counts @ log_gains / len(x)
    log_gains = (log_gains - log_gains.mean(1, keepdim=True)) * (x.std(0) > 0)
    undone = x * (-log_gains).exp()[group]
    loadings = least_squares(scores, undone)
    noise = ((undone - scores @ loadings).square().mean(0) + MIN_NOISE).sqrt()
    axes, strengths, _ = torch.linalg.svd(loadings.T / noise[:, None], full_matrices=False)
    return log_gains, Subspace(noise, axes, strengths**2, signal.rank)


def _least_offsets(
    means: Tensor, counts: Tensor, origin: Tensor, log_gains: Tensor, signal: Subspace
) -> tuple[Tensor, Tensor, Tensor, float]:
    """The offsets' posterior mean, the pivot, the ``means`` across the subspace, and the offsets' learned variance.

    Across the subspace ``mean[g] ~ Normal(offset[g], noise / n_g)`` and ``offset[g] ~ Normal(implied[g], variance)``,
    where a gain that acts about the user's zero implies an offset of a standardised column.
    """
    shares, basis, undo = counts / counts.sum(), torch.linalg.qr(signal.loadings).Q, (-log_gains).exp()

    def project(rows: Tensor) -> Tensor:
        rows = rows - shares @ rows
        return rows - rows @ basis @ basis.T

    seen, implied = project(means * undo), project((undo - 1) * origin)
    weight = ((seen * implied).sum() / implied.square().sum().clamp_min(1e-12)).clamp(0, 1)
    pivot, across, errors = weight * origin, seen - weight * implied, signal.noise.square().mean() / counts
    total = across.square().sum() / max(1, (len(counts) - 1) * (len(origin) - signal.rank))
    variance = (total - errors.mean()).clamp_min(0)
    offsets = across * (variance / (variance + errors))[:, None] + (undo - 1) * pivot
    return offsets + shares @ (means * undo - offsets), pivot, across, float(variance)
