"""Factors that two experiments hold still at different levels, however much noise and drift blur them.

In a wide code one experiment holds many directions still: its factor, every curve of that, and products of those with
anything else. The gap between two levels picks out the factor, and a mean needs far fewer rows than a covariance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MAX_BLUR, MAX_PINNED, MIN_LEVEL_GAP
from pyrocrl.geometry.linear import covariance, group_moments, inverse_root
from pyrocrl.io.labels import MIN_LABEL_ROWS
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.signatures.searches import imagined_noise

# The shares of the covariance within all labels that are tried as an addition to a pair's own.
_POOLING = (0.003, 0.03, 0.2, 0.6)
_NUM_FOLDS = 4
_MAX_ROWS = 500
# Among more labels, many share a factor, and pooling them all is better than any pair.
_MAX_LABELS = 32
# How many times as much a label may vary on a shared direction as on its own, beyond _SHARP.
_SLACK = 8
_SHARP = 0.03


class _Contrasts(NamedTuple):
    """For each pair of labels: a direction, both variances on it and their squared gap, over the control's variance."""

    directions: Tensor
    variances: Tensor
    gaps: Tensor


def level_directions(wide: Wide, env: Tensor) -> tuple[Tensor, Tensor]:
    """A direction for each of some disjoint pairs of labels, the clearest first, and a mask of those labels.

    Label 0 is the control.
    """
    counts, found = env.bincount(), wide.codes.new_zeros(len(wide.scale), 0)
    paired = torch.zeros(len(counts), dtype=torch.bool)
    labels = (counts[1:] >= MIN_LABEL_ROWS).nonzero()[:, 0] + 1
    if not 2 <= len(labels) <= _MAX_LABELS or counts[0] < MIN_LABEL_ROWS:
        return found, paired
    parts = [wide.codes[env == label].double() for label in (0, *labels.tolist())]
    parts, noise = [part[torch.randperm(len(part))[:_MAX_ROWS]] for part in parts], imagined_noise(wide)
    others = torch.arange(1, len(parts))
    own = _contrasts(parts, torch.stack([others, 0 * others], 1), noise).variances[:, 0]
    still = (own < 2 * MAX_BLUR).nonzero()[:, 0]
    if len(still) < 2:
        return found, paired
    pairs = torch.combinations(still)
    directions, variances, gaps = _contrasts(parts, pairs + 1, noise)
    clarity = gaps / variances.mean(1)
    # Pinning a cause also calms its effect, but less than the cause itself.
    sound = (variances < (_SHARP + _SLACK * own[pairs]).clamp_max(MAX_BLUR)).all(1)
    sound &= (variances.mean(1) < MAX_PINNED) & (clarity > MIN_LEVEL_GAP**2)
    while sound.any():
        best = int((clarity * sound).argmax())
        found = torch.cat([found, directions[best, :, None].float()], 1)
        paired[labels[pairs[best]]] = True
        sound &= ~torch.isin(pairs, pairs[best]).any(1)
    return found, paired


def _contrasts(parts: list[Tensor], pairs: Tensor, noise: Tensor) -> _Contrasts:
    """Fisher's discriminant of each pair of ``parts``, shrunk as far as serves rows that did not help to find it."""
    codes, env = torch.cat(parts), torch.cat([torch.full((len(part),), k) for k, part in enumerate(parts)])
    folds = torch.cat([torch.arange(len(part)) % _NUM_FOLDS for part in parts])
    values = codes.new_zeros(len(_POOLING), len(pairs), len(codes))
    for fold in range(_NUM_FOLDS):
        unseen = folds == fold
        values[..., unseen] = _discriminants(codes[~unseen], env[~unseen], pairs, noise) @ codes[unseen].T
    each = values.split([len(part) for part in parts], -1)
    means, spreads = (torch.stack(side, -1) for side in zip(*map(winsorised, each), strict=True))
    index, unit = pairs.expand(len(_POOLING), -1, -1), spreads[..., :1].clamp_min(1e-12)
    variances, gaps = spreads.gather(2, index) / unit, (means.gather(2, index).diff().square() / unit)[..., 0]
    left = (variances * (pairs > 0)).sum(2) + 1e-9
    # A direction that is still in the pair can be wild in other rows, which only their whole variance shows.
    wild = torch.cat([part - part.mean(-1, True) for part in each], -1).square().mean(-1) / unit[..., 0]
    rated = gaps / (left + wild) * (left < 2 * left.amin(0) + _SHARP)
    stillest, best = ((score.argmax(0), torch.arange(len(pairs))) for score in (gaps / left, rated))
    return _Contrasts(_discriminants(codes, env, pairs, noise)[best], variances[stillest], gaps[stillest])


def _discriminants(codes: Tensor, env: Tensor, pairs: Tensor, noise: Tensor) -> Tensor:
    """``(poolings, pairs, width)``, each of unit variance within labels. The control is not asked to be still."""
    _, means, covariances = group_moments(codes, env)
    within = _tail_weighted(codes - means[env], noise)
    first, second = pairs.T
    own = (covariances[first] + covariances[torch.where(second > 0, second, first)]) / 2 + noise
    found = torch.stack([torch.linalg.solve(own + share * within, means[first] - means[second]) for share in _POOLING])
    return found / (found @ within * found).sum(2, keepdim=True).sqrt().clamp_min(1e-12)


def _tail_weighted(residuals: Tensor, noise: Tensor) -> Tensor:
    """A covariance in which each row counts by its squared distance. Among normal rows it is nearly the plain one.

    The unusual rows of all labels show where a direction could go wild, which a pair has too few rows to see.
    """
    weights = (residuals @ inverse_root(covariance(residuals) + noise)).square().sum(1)
    return residuals.T * weights @ residuals / weights.sum().clamp_min(1e-12) + noise


def winsorised(values: Tensor, share: float = 0.02) -> tuple[Tensor, Tensor]:
    """The mean and variance along the last axis, with a ``share`` of the rows at each end drawn in."""
    ordered, cut = values.sort().values, int(share * values.shape[-1])
    ordered = ordered.clamp(ordered[..., cut, None], ordered[..., -1 - cut, None])
    return ordered.mean(-1), ordered.var(-1)
