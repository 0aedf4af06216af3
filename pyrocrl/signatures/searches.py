"""The directions of a wide code in which labels differ."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.tolerances import MAX_PINNED, MIN_DIFFERENCE
from pyrocrl.geometry.linear import group_moments, inverse_root, least_squares
from pyrocrl.geometry.subspaces import complement
from pyrocrl.mixing.wide_code import Wide, curves_of, independent_columns

# The imagined noise in a direction that is compared between labels, over the smallest component's variance.
_SHRINKAGE = 1.0
# The share of what a line of other factors leaves of a new one, that their curves must leave too.
_NO_CURVE = 0.4


def differing_directions(wide: Wide, env: Tensor, count: int, control: bool = False) -> tuple[Tensor, Tensor]:
    """Up to ``count`` directions whose mean or spread differs between labels, and their evidence over its null bound.

    With a ``control``, which is label 0, each label is compared with that, and directions that a label pins come first.
    """
    env = env.unique(return_inverse=True)[1]
    pinned = _pinned(wide, env) if control else wide.codes.new_zeros(len(wide.scale), 0)
    values, directions = _differences(wide, env, control, pinned)
    if not len(values):
        return pinned[:, :count], torch.full((min(count, pinned.shape[1]),), torch.inf)
    shuffled = max(float(_differences(wide, env[torch.randperm(len(env))], control, pinned)[0][0]) for _ in range(2))
    # The noise in a label's moments grows with its real differences, which shuffling removes.
    evidence = torch.cat([torch.full((pinned.shape[1],), torch.inf), values / (2 * shuffled + MIN_DIFFERENCE)])
    kept = min(count, int((evidence > 1).sum()))
    return normalize(torch.cat([pinned, directions], 1)[:, :kept], dim=0), evidence[:kept]


def _moments(wide: Wide, env: Tensor, control: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each label's share, mean and covariance where the reference is white, and that whitener."""
    counts, means, covariances = group_moments(wide.codes.double(), env)
    shares, width = counts.double() / len(env), len(wide.scale)
    centre, reference = (
        (means[0], covariances[0]) if control else (shares @ means, torch.tensordot(shares, covariances, 1))
    )
    noise = (_SHRINKAGE * width / len(env) * (wide.scale[-1] / wide.scale).square()).diag().double()
    whitener = inverse_root(reference + noise + 1e-6 * torch.eye(width))
    return counts.double(), (means - centre) @ whitener, whitener @ (covariances + noise) @ whitener, whitener


def _pinned(wide: Wide, env: Tensor) -> Tensor:
    """The directions that some label holds far stiller than its few rows could by chance, the stillest first."""
    counts, _, covariances, whitener = _moments(wide, env, True)
    ratios, axes = torch.linalg.eigh(covariances)
    floor = (1 - (len(whitener) / counts).sqrt()).clamp_min(0).square()[:, None]
    still = ratios < 0.4 * MAX_PINNED * floor
    directions = (whitener @ axes).mT[still][(ratios / floor.clamp_min(1e-9))[still].argsort()].T
    return _without_curves(wide.codes[:: 1 + len(env) // 4000], independent_columns(directions.float(), 0.02))


def _without_curves(codes: Tensor, directions: Tensor) -> Tensor:
    """Pinning a factor also pins every curve of it. Drop the directions that are little but curves of earlier ones."""
    kept = directions[:, :1]
    for direction in directions.T[1:, :, None]:
        values, z = (codes @ direction).double(), codes @ kept
        straight, curved = (
            (values - f @ least_squares(f, values, ridge=1e-6)).var() for f in (z.double(), curves_of(z))
        )
        if curved > _NO_CURVE * straight:
            kept = torch.cat([kept, direction], 1)
    return kept


def _differences(wide: Wide, env: Tensor, control: bool, pinned: Tensor) -> tuple[Tensor, Tensor]:
    counts, means, covariances, whitener = _moments(wide, env, control)
    width = len(whitener)
    # A label with few rows says little of its covariance, and is drawn towards the reference.
    trust = (counts / (counts + 2 * width))[:, None, None]
    ratios, axes = torch.linalg.eigh(trust * covariances + (1 - trust) * torch.eye(width))
    changes = axes * (ratios.clamp_min(1e-3).log().square() / 2)[:, None] @ axes.mT + means[:, :, None] * means[:, None]
    weights = counts.clone()
    weights[0] *= not control
    # Each label counts for at most 1, so that the faint differences of one are not lost in the strong ones of another.
    weights = weights / weights.sum() / (1 + changes.diagonal(dim1=1, dim2=2).sum(1) / width).clamp_min(1)
    rest = complement(whitener.inverse() @ pinned.double())
    values, axes = torch.linalg.eigh(rest.T @ torch.tensordot(weights, changes, 1) @ rest)
    return values.flip(0).float(), (whitener @ rest @ axes.flip(1)).float()
