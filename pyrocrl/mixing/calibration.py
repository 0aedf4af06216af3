"""Whether the domains' sensors differ and, if so, their most probable gains and offsets.

Gains, and the offsets' share across the signal's subspace, follow from the domains' moments. The share within it is
settled by the curvature of the mixing, by the directions that a signature holds to be steady, or else by the prior.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_SENSOR_SHARE, SENSOR_RATIO, SENSOR_RATIO_WITH_RANK
from pyrocrl.geometry.gains import Subspace, fit_gains, pooled, subspace
from pyrocrl.geometry.linear import covariance, group_means, group_moments, least_squares
from pyrocrl.geometry.outliers import typical_rows
from pyrocrl.mixing.surfaces import find_surface
from pyrocrl.models.sensors import Sensors

# From codes, their labels, the covariance of a domain's shift and the variance of its log scale, to directions.
Steady = Callable[[Tensor, Tensor, Tensor, float], Tensor]

MAX_COLUMNS = 256
MAX_MOMENTS = 4_000_000
# With fewer rows than this in a typical domain, its gains would be mostly their prior.
MIN_ROWS_EACH = 10
_SURFACE_ROWS = 3000
_SPARE_DIRECTIONS = 3


class Estimate(NamedTuple):
    """``x * exp(-log_gains) - offsets`` is calibrated, and varies within domains in the subspace ``signal``."""

    log_gains: Tensor
    offsets: Tensor
    signal: Subspace
    pivot: Tensor

    def undo(self, x: Tensor, env: Tensor) -> Tensor:
        return x * (-self.log_gains).exp()[env] - self.offsets[env]

    def moved(self, scales: Tensor, shifts: Tensor) -> "Estimate":
        """The estimate under which scores are divided by ``scales``, and then lose ``shifts``."""
        offsets = self.offsets / scales[:, None] + shifts @ self.signal.loadings.T
        return self._replace(log_gains=self.log_gains + scales.log()[:, None], offsets=offsets)


def find_sensors(
    x: Tensor, env: Tensor, origin: Tensor, dim: int | None, degree: int | None, steady: Steady | None
) -> Sensors | None:
    """Fit sensors to complete, standardised rows, or return ``None`` if there is no evidence that they differ.

    ``origin`` is where each column's zero in the user's units lies. ``dim`` and ``degree`` are the mixing's, if known.
    """
    count, varying = int(env.max()) + 1, (x.std(0) > 0).nonzero()[:, 0]
    width = min(len(varying), MAX_COLUMNS, (len(x) - count) // 4, int((MAX_MOMENTS / count) ** 0.5))
    if width < 4:
        return None
    anchors = varying[torch.linspace(0, len(varying) - 1, width).round().long()]
    usual = usual_rows(x[:, anchors], env)
    x, env = x[usual].double(), env[usual]
    counts, _, covariances = group_moments(x[:, anchors], env)
    log_gains, spread = fit_gains(covariances, counts.double())
    within = pooled(covariances, counts.double(), log_gains)
    signal = subspace(within, len(x) - count)
    if not differ(covariance(x[:, anchors]), within, signal.rank, counts):
        return None
    if width < x.shape[1]:
        log_gains, signal = extend(x, env, anchors, log_gains, signal, spread)
    found, shifts, scale_variance = least_offsets(x, env, origin.double(), log_gains, signal, spread)
    return as_sensors(x, env, settle(x, env, found, shifts, scale_variance, dim, degree, steady))


def usual_rows(x: Tensor, env: Tensor) -> Tensor:
    """A domain that looks like outliers as a whole is just a wide one."""
    order = env.argsort(stable=True)
    medians = torch.stack([part.median(0).values for part in x[order].split(env.bincount().tolist())])
    usual = typical_rows(x - medians[env], min(100, x.shape[1] - 1))
    return usual | (env.bincount(usual.double()) < 0.8 * env.bincount())[env]


def differ(total: Tensor, within: Tensor, rank: int, counts: Tensor) -> bool:
    """Compare what the best subspace of this rank leaves of the rows as they are, and of the calibrated ones."""
    width, num_rows = len(total), int(counts.sum())
    if not rank or (width - rank) * rank < width or num_rows <= 4 * len(counts):  # the gains would fit anything
        return False
    # Gains can also stand in for the last few curves of one shared mixing, so the raw rows get those directions free.
    spare = min(_SPARE_DIRECTIONS, len(counts) - 2, (width - rank) // 3)
    raw = float(torch.linalg.eigvalsh(total)[: -rank - spare].mean())
    left = float(torch.linalg.eigvalsh(within)[:-rank].mean()) * num_rows / (num_rows - 2 * len(counts))
    ratio = SENSOR_RATIO_WITH_RANK if subspace(total, num_rows).rank > rank + _SPARE_DIRECTIONS else SENSOR_RATIO
    return raw > ratio * left + MIN_SENSOR_SHARE


def extend(
    x: Tensor, env: Tensor, anchors: Tensor, log_gains: Tensor, signal: Subspace, spread: float
) -> tuple[Tensor, Subspace]:
    """Regress all columns on the scores that the ``anchors`` give, with a gain for each domain."""
    x, counts = x - group_means(x, env)[env], env.bincount()[:, None]
    scores, gains = x[:, anchors] * (-log_gains).exp()[env] @ signal.reader, x.new_ones(len(counts), x.shape[1])
    for _ in range(6):
        fitted = scores @ least_squares(scores, x / gains[env])
        noise = (x / gains[env] - fitted).square().mean(0) + 1e-6
        pull = noise / (spread**2 * counts)
        logs = ((group_means(x * fitted, env) + pull) / (group_means(fitted**2, env) + pull)).clamp(0.1, 10).log()
        logs = logs - counts[:, 0].double() @ logs / len(x)
        gains = logs.exp()
    logs = (logs - logs.mean(1, keepdim=True)) * (x.std(0) > 0)
    loadings = least_squares(scores, x / gains[env]).T
    axes, strengths, _ = torch.linalg.svd(loadings / noise.sqrt()[:, None], full_matrices=False)
    return logs, Subspace(noise.sqrt(), axes, strengths**2, signal.rank)


def least_offsets(
    x: Tensor, env: Tensor, origin: Tensor, log_gains: Tensor, signal: Subspace, spread: float
) -> tuple[Estimate, Tensor, float]:
    """The least offsets that bring every domain's mean into the subspace, and the doubt that remains.

    That is the covariance of a domain's shift in the white scores, and the variance of the log of its scale.
    """
    shares, width = env.bincount().double() / len(x), x.shape[1]
    basis, undo = torch.linalg.qr(signal.loadings).Q, (-log_gains).exp()

    def across(rows: Tensor) -> Tensor:
        rows = rows - shares @ rows
        return rows - rows @ basis @ basis.T

    # A gain that acts about the user's zero moves a standardised column too. The data say how far that holds.
    means, implied = across(group_means(x, env) * undo), (undo - 1) * origin
    weight = float(((means * across(implied)).sum() / across(implied).square().sum().clamp_min(1e-12)).clamp(0, 1))
    rest = means - weight * across(implied)
    variance = float(rest.square().sum()) / ((len(shares) - 1) * max(1, width - signal.rank))
    scale_variance, lever = spread**2 / width, weight * origin @ signal.reader
    shifts = variance * signal.reader.T @ signal.reader + scale_variance * lever.outer(lever)
    offsets = rest + weight * (implied - shares @ implied) + shares @ (group_means(x, env) * undo)
    return Estimate(log_gains, offsets, signal, weight * origin), shifts, scale_variance


def settle(
    x: Tensor,
    env: Tensor,
    found: Estimate,
    shifts: Tensor,
    scale_variance: float,
    dim: int | None,
    degree: int | None,
    steady: Steady | None,
) -> Estimate:
    """Add what can be known of the offsets within the subspace, and of each domain's common gain."""
    signal, counts = found.signal, env.bincount()
    white, shares = found.undo(x, env) @ signal.reader, counts.double() / len(x)
    each = max(_SURFACE_ROWS, 3 * signal.rank * min(16, len(counts))) // len(counts) + 2
    some = torch.cat([part[torch.randperm(len(part))[:each]] for part in env.argsort().split(counts.tolist())])
    noise = 1 / signal.variances[: signal.rank]
    if (surface := find_surface(white[some], env[some], noise, shifts, scale_variance, dim, degree)) is not None:
        for _ in range(0 if steady is None else 2):
            assert steady is not None
            codes, doubt = surface.project(white, env, noise)[0], surface.encoder.T @ shifts @ surface.encoder
            block = steady(codes, env, doubt, scale_variance)
            surface = surface._replace(shifts=surface.shifts + _levelling(codes, env, block, doubt))
        offsets = surface.regress(white, env)[1]
        return found.moved(surface.scales, offsets - shares @ offsets)
    for _ in range(0 if steady is None else 2):
        assert steady is not None
        if not (block := steady(white, env, shifts, scale_variance)).numel():
            break
        stable = white @ block
        logs = group_means((stable - group_means(stable, env)[env]) ** 2, env).mean(1).clamp_min(1e-12).log() / 2
        scales = ((logs - shares @ logs) * scale_variance / (scale_variance + 0.5 / (counts * block.shape[1]))).exp()
        found = found.moved(scales, _levelling(white / scales[env, None], env, block, shifts))
        white = found.undo(x, env) @ signal.reader
    return found


def _levelling(codes: Tensor, env: Tensor, block: Tensor, doubt: Tensor) -> Tensor:
    """Each domain's most probable shift, of prior covariance ``doubt``, if the white ``block`` has one mean in all."""
    means, counts = group_means((codes - codes.mean(0)) @ block, env), env.bincount()
    if not block.numel():
        return codes.new_zeros(len(counts), codes.shape[1])
    # What sampling alone would give is left as it is.
    values, axes = torch.linalg.eigh(means.T * counts @ means / (len(counts) - 1))
    means = means @ (axes * (1 - 1 / values.clamp_min(1))) @ axes.T
    return means @ torch.linalg.solve(block.T @ doubt @ block + 1e-12 * torch.eye(block.shape[1]), block.T @ doubt)


def as_sensors(x: Tensor, env: Tensor, found: Estimate) -> Sensors:
    signal, calibrated = found.signal, found.undo(x, env)
    centre = calibrated.mean(0)
    scores = (calibrated - centre) @ signal.reader
    sensors = Sensors(len(found.offsets), x.shape[1], signal.rank)
    sensors.log_gain[:-1], sensors.offset[:-1] = found.log_gains, found.offsets
    sensors.gain_spread.copy_(found.log_gains.square().mean().sqrt())
    # A few domains say little of one column's offsets, so each column's variance is drawn towards that of all.
    own = found.offsets - ((-found.log_gains).exp() - 1) * found.pivot
    squares, count = (own - own.mean(0)).square(), len(own)
    sensors.offset_spread.copy_(((squares.sum(0) + 10 * squares.mean()) / (count - 1 + 10)).sqrt())
    sensors.pivot.copy_(found.pivot)
    sensors.centre.copy_(centre)
    sensors.loadings.copy_(signal.loadings @ torch.linalg.cholesky(covariance(scores) + 1e-9 * torch.eye(signal.rank)))
    sensors.noise.copy_(signal.noise.clamp_min(2e-3))
    return sensors
