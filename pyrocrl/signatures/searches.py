"""The directions of a wide code in which labels differ."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.tolerances import MIN_DIFFERENCE
from pyrocrl.geometry.linear import group_moments, inverse_root
from pyrocrl.geometry.subspaces import complement
from pyrocrl.mixing.wide_code import Wide

# The imagined noise in a direction that is compared between labels, over the smallest component's variance.
_SHRINKAGE = 1.0


def differing_directions(
    wide: Wide, env: Tensor, count: int, control: bool = False, taken: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Up to ``count`` directions whose mean or spread differs between labels, and their evidence over its null bound.

    With a ``control``, which is label 0, each label is compared with that. None is correlated with those ``taken``.
    """
    env, taken = (
        env.unique(return_inverse=True)[1],
        wide.codes.new_zeros(len(wide.scale), 0) if taken is None else taken,
    )
    values, directions = _differences(wide, env, control, taken)
    if not len(values):
        return directions, values
    shuffled = max(float(_differences(wide, env[torch.randperm(len(env))], control, taken)[0][0]) for _ in range(2))
    # The noise in a label's moments grows with its real differences, which shuffling removes.
    evidence = values / (2 * shuffled + MIN_DIFFERENCE)
    kept = min(count, int((evidence > 1).sum()))
    return normalize(directions[:, :kept], dim=0), evidence[:kept]


def imagined_noise(wide: Wide) -> Tensor:
    """A covariance that, added to a label's, shrinks its directions towards the larger components."""
    return (_SHRINKAGE * len(wide.scale) / len(wide.codes) * (wide.scale[-1] / wide.scale).square()).diag().double()


def white_moments(wide: Wide, env: Tensor, control: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each label's share, mean and covariance where the reference is white, and that whitener."""
    counts, means, covariances = group_moments(wide.codes.double(), env)
    shares, width = counts.double() / len(env), len(wide.scale)
    centre, reference = (
        (means[0], covariances[0]) if control else (shares @ means, torch.tensordot(shares, covariances, 1))
    )
    noise = imagined_noise(wide)
    whitener = inverse_root(reference + noise + 1e-6 * torch.eye(width))
    return counts.double(), (means - centre) @ whitener, whitener @ (covariances + noise) @ whitener, whitener


def _differences(wide: Wide, env: Tensor, control: bool, taken: Tensor) -> tuple[Tensor, Tensor]:
    counts, means, covariances, whitener = white_moments(wide, env, control)
    width = len(whitener)
    # A label with few rows says little of its covariance, and is drawn towards the reference.
    trust = (counts / (counts + 2 * width))[:, None, None]
    ratios, axes = torch.linalg.eigh(trust * covariances + (1 - trust) * torch.eye(width))
    changes = axes * (ratios.clamp_min(1e-3).log().square() / 2)[:, None] @ axes.mT + means[:, :, None] * means[:, None]
    weights = counts.clone()
    weights[0] *= not control
    # Each label counts for at most 1, so that the faint differences of one are not lost in the strong ones of another.
    weights = weights / weights.sum() / (1 + changes.diagonal(dim1=1, dim2=2).sum(1) / width).clamp_min(1)
    rest = complement(whitener.inverse() @ taken.double())
    values, axes = torch.linalg.eigh(rest.T @ torch.tensordot(weights, changes, 1) @ rest)
    return values.flip(0).float(), (whitener @ rest @ axes.flip(1)).float()
