"""Sensors that differ between the batches of a study of experiments, estimated so as to keep the experiments' effects.

Across the subspace in which rows vary within batches, a batch's mean is its offset. Within it, batches are compared
through the experiments that they share, and then by the curvature of the mixing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import EXPLAINED, LONE_OFFSET, MIN_OFFSET, MIN_OFFSET_SHARE, SHARED_DIRECTION
from pyrocrl.geometry.components import has_floor, noise_edge, signal_rank
from pyrocrl.geometry.gains import Subspace, fit_gains, pooled, subspace
from pyrocrl.geometry.linear import covariance, group_means, group_moments
from pyrocrl.geometry.two_way import TwoWay
from pyrocrl.mixing import calibration
from pyrocrl.mixing.sizing import MAX_AUTO_DEGREE, span, unexplained, usual_rows
from pyrocrl.models.sensors import Sensors

# The spread of log gains that stands for none.
_NO_GAINS = 1e-5
_MIN_SHARING = 3


class Survey(NamedTuple):
    """How the batches differ in the columns ``anchors``.

    ``floor`` says whether noise shows beyond the ``signal``. Batches' means leave it in ``offsets`` directions that
    look like offsets, and in ``kept`` ones that may be factors, and are counted with the signal.
    """

    anchors: Tensor
    log_gains: Tensor
    spread: float
    signal: Subspace
    floor: bool
    offsets: int = 0
    kept: int = 0


def survey(x: Tensor, batch: Tensor, dim: int | None, declared: bool) -> Survey:
    """Look at complete, standardised rows. Unless the batches were ``declared``, they are the experiments' labels."""
    count, varying = int(batch.max()) + 1, (x.std(0) > 0).nonzero()[:, 0]
    width = max(1, min(len(varying), calibration.MAX_COLUMNS, (len(x) - count) // 4))
    anchors = varying[torch.linspace(0, len(varying) - 1, width).round().long()]
    usual = calibration.usual_rows(x[:, anchors], batch) if width >= 4 else torch.ones(len(x), dtype=torch.bool)
    x, batch = x[:, anchors][usual].double(), batch[usual]

    def look(log_gains: Tensor, spread: float) -> Survey:
        undone = x * (-log_gains).exp()[batch]
        means = group_means(undone, batch)
        within = covariance(undone - means[batch]) * len(x) / (len(x) - count)
        signal = subspace(within, len(x) - count)
        found = Survey(anchors, log_gains, spread, signal, signal.rank > 0 and has_floor(signal.rank, width, len(x)))
        if declared or not found.floor:
            return found
        apart = _sort_directions(found, means, batch.bincount(), within, dim)
        return found if apart is found or _on_one_surface(undone.float(), signal.rank, dim) else apart

    found = look(x.new_zeros(count, width), _NO_GAINS)
    alike = found.floor and not (declared or found.offsets or found.kept)
    if alike or count * width**2 > calibration.MAX_MOMENTS or batch.bincount().median() < calibration.MIN_ROWS_EACH:
        return found
    counts, _, covariances = group_moments(x, batch)
    log_gains, spread = fit_gains(covariances, counts.double())
    before, after = (pooled(covariances, counts.double(), each) for each in (found.log_gains, log_gains))
    rank = subspace(after, len(x) - count).rank
    gained = has_floor(rank, width, len(x)) and calibration.differ(before, after, rank, counts)
    return look(log_gains, spread) if gained else found


def _sort_directions(found: Survey, means: Tensor, counts: Tensor, within: Tensor, dim: int | None) -> Survey:
    """Independent offsets give each label a direction of its own, all of about one size. Labels share a factor's."""
    signal, shares = found.signal, counts.double() / counts.sum()
    across = signal.axes[:, signal.rank :]
    scores = (means - shares @ means) / signal.noise @ across
    _, values, axes = torch.linalg.svd(scores * shares.sqrt()[:, None], full_matrices=False)
    values, sides = values[: len(counts) - 1].square(), sorted((len(counts) - 1, across.shape[1]))
    sampling = noise_edge(sides[1], sides[0]) * sides[1] / float(counts.sum())
    seen = values > MIN_OFFSET + 2 * sampling
    directions = signal.noise[:, None] * (across @ axes[: len(values)].T)
    variances = values * directions.square().sum(0) / len(within)
    if variances[seen].sum() < MIN_OFFSET_SHARE:
        return found
    # The means chose these directions, so a signal too faint to top the noise's spectrum still shows along them.
    readers = directions / signal.noise[:, None] ** 2
    faint = seen & ((readers.T @ within @ readers).diagonal() > 1.05 + 3 * (2 / float((counts - 1).sum())) ** 0.5)
    if faint.any() and values.median() < LONE_OFFSET:  # then the smaller ones may be fainter still
        return found
    moves = scores @ axes[: len(values)].T
    moves = (moves - moves.median(0).values).abs()
    shared = seen & (values > SHARED_DIRECTION * values.median()) & (values > LONE_OFFSET)
    shared &= (moves > 0.25 * moves.amax(0)).sum(0) >= _MIN_SHARING
    everywhere = len(values) >= _MIN_SHARING and bool(seen[len(values) // 2])
    own = seen & ~shared & ~faint & (everywhere | (values > LONE_OFFSET))
    if dim is not None:  # a given size may have room for them
        spans = [span(dim, degree) for degree in range(1, MAX_AUTO_DEGREE + 1) if span(dim, degree) >= signal.rank]
        if signal.rank < dim or (spans and not everywhere and signal.rank + int((own | shared).sum()) <= spans[0]):
            shared, own = shared | own, torch.zeros_like(own)
    if (added := shared | faint).any():
        spikes = directions[:, added] * values[added] @ directions[:, added].T
        found = found._replace(signal=subspace(within + spikes, int(counts.sum()) - len(counts)))
    if not (own | shared).any():
        return found
    return found._replace(offsets=int(own.sum()), kept=int((shared & ~faint).sum()))


def _on_one_surface(x: Tensor, rank: int, dim: int | None) -> bool:
    """Whether the rows as they are fit a polynomial in no more factors than the ``rank`` within labels needs.

    A strong experiment moves rows along powers of its factor that are lost in the noise within any one label.
    """
    x = usual_rows(x)
    total = signal_rank(x)
    for degree in range(2, MAX_AUTO_DEGREE + 1):
        size = dim or next(size for size in range(1, rank + 1) if span(size, degree) >= rank)
        if size < rank and total <= span(size, degree) < len(x) / 4 and unexplained(x, size, degree) <= EXPLAINED:
            return True
    return False


def batch_sensors(
    x: Tensor, design: TwoWay, seen: Survey, origin: Tensor, dim: int | None, degree: int | None
) -> tuple[Sensors, bool]:
    """Fit the sensors. Also return whether curvature settled the offsets, even between batches that nothing links."""
    x, batch, log_gains, signal = x.double(), design.batch, seen.log_gains, seen.signal
    if not seen.floor:  # then no direction is known to be free of the experiments
        signal = signal._replace(rank=len(signal.variances))
    if len(seen.anchors) < x.shape[1]:
        log_gains, signal = calibration.extend(x, batch, seen.anchors, log_gains, signal, seen.spread)
    found, doubt, scale_variance = calibration.least_offsets(x, batch, origin.double(), log_gains, signal, seen.spread)
    if seen.spread == _NO_GAINS:
        found, doubt = _shrunk(found, doubt, batch.bincount())
    shifts, shares = design.shifts(found.undo(x, batch) @ signal.reader, doubt), batch.bincount().double() / len(x)
    found = found.moved(torch.ones_like(shares), shifts - shares @ shifts)
    doubt = doubt + torch.eye(signal.rank) / design.information.clamp_min(len(x) / len(shares)).mean()
    settled = calibration.settle(x, batch, found, doubt, scale_variance, dim, degree, None)
    sensors = calibration.as_sensors(x, batch, settled)
    if seen.spread == _NO_GAINS:
        sensors.log_gain.zero_()
        sensors.gain_spread.zero_()
    return sensors, settled is not found


def _shrunk(found: calibration.Estimate, doubt: Tensor, counts: Tensor) -> tuple[calibration.Estimate, Tensor]:
    """The mean of a few rows is partly their noise."""
    signal, offsets = found.signal, found.offsets - counts.double() @ found.offsets / counts.sum()
    errors = signal.noise.square().mean() / counts
    total = offsets.square().sum() / max(1, (len(counts) - 1) * (offsets.shape[1] - signal.rank))
    variance = (total - errors.mean()).clamp_min(0)
    offsets = offsets * (variance / (variance + errors))[:, None]
    return found._replace(offsets=offsets, pivot=0 * found.pivot), doubt * variance / total.clamp_min(1e-30)
