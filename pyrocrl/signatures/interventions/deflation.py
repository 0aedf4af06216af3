"""Directions of the factors under perfect interventions, whatever the mechanisms.

An intervention on a sink, a factor without children, leaves the law of all the others as it was, so it shows as one
changed axis. Remove that axis and another factor is a sink. Unlike a joint fit of all axes, this needs no linear SCM.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.subspaces import complement
from pyrocrl.signatures.interventions.noise_axes import UNCHANGED, Moments


def deflate(moments: Moments, replaced: Tensor, unknown: Tensor, caution: float) -> tuple[Tensor, Tensor, Tensor]:
    """Find the axes, and a target for each environment masked by ``unknown``. The others keep ``replaced``.

    ``caution`` weighs signs that a factor has children against how cleanly its environment changes one axis.
    Returns the axes, the targets, and a wider mask of all the axes that each environment may change.
    """
    dim, replaced = replaced.shape[1], replaced.clone()
    waiting, rest = unknown | (replaced.sum(1) == 1), torch.eye(dim).double()
    axes, removed = torch.zeros(dim, dim).double(), list[int]()
    while waiting.any() and rest.shape[1]:
        before = moments.within(rest)
        env, axis = _sink(before, waiting, caution)
        axis, rest = rest @ axis, rest @ complement(axis[:, None])
        left = moments.within(rest).total_lack_of_fit()
        same = waiting & (left < (UNCHANGED * moments.null_bound).maximum(0.03 * before.total_lack_of_fit()))
        same[env] = True
        # A factor that one of these environments is known to hit; otherwise one that nothing hits yet.
        j = min(set(range(dim)) - set(removed), key=lambda j: (not replaced[same, j].any(), bool(replaced[:, j].any())))
        replaced[same & unknown, j], axes[:, j] = True, axis
        waiting &= ~replaced[:, j] & (torch.arange(len(waiting)) != env)
        removed.append(j)
    axes[:, [j for j in range(dim) if j not in removed]] = rest
    changed = replaced.clone()
    for place, j in enumerate(removed):
        changed[:, removed[:place]] |= replaced[:, [j]]
    return moments.best_axes(axes, changed), replaced, changed


def lone_axes(moments: Moments, waiting: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each waiting environment by itself: the axis it changes, its target's direction, and the misfit left."""
    extremes = torch.linalg.eigh(moments.covariances).eigenvectors[..., [0, -1]]
    starts = [moments.means[..., None] + 1e-6, extremes, extremes @ torch.tensor([[1.0, 1.0], [1.0, -1.1]]).double()]

    def loss(raw: Tensor) -> Tensor:
        return (moments.lack_of_fit_without(normalize(raw, dim=1)) + moments.null_bound[:, None])[waiting].log().sum()

    found = normalize(minimize(loss, normalize(torch.cat(starts, -1), dim=1), 80, tolerance=1e-2)[0], dim=1)
    # Without a shift in the mean two axes explain the covariance equally well, and only third moments can choose.
    others = torch.eye(found.shape[1]) - torch.einsum("eis,ejs->esij", found, found)
    skew = moments.skewness[:, None]
    for _ in range(3):
        skew = (skew @ others[:, :, None]).movedim(-1, 2)
    divergences = moments.lack_of_fit_without(found)
    choice = (divergences + skew.square().sum((2, 3, 4)) / 100).argmin(1)
    each = torch.arange(len(found))
    axes = found[each, :, choice]
    return axes, normalize(torch.linalg.solve(moments.covariances, axes), dim=1), divergences[each, choice]


def _sink(moments: Moments, waiting: Tensor, caution: float) -> tuple[int, Tensor]:
    """Choose the waiting environment whose target is likeliest to have no children, and return its axis."""
    axes, directions, divergences = lone_axes(moments, waiting)
    # A parent through a straight mechanism also changes one axis only, but its noise enters the child's direction.
    enters = (axes @ directions.T).square()
    ancestry = ((enters - enters.T).clamp_min(0) * waiting).sum(1)
    score = (divergences / moments.null_bound + 1).log() + caution * ancestry
    env = int(score.where(waiting, torch.inf).argmin())
    return env, axes[env]
