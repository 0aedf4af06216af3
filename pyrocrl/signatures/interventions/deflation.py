"""Starts that need no linear SCM with independent noises: for curved mechanisms, and for hidden common causes.

An intervention on a sink, a factor without children, leaves the law of all the others as it was, so it shows as one
changed axis. Remove that axis and another factor is a sink. All moments here are in units that make the control white.
"""

from dataclasses import dataclass

import pyro
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.subspaces import complement, orthonormal
from pyrocrl.inference.frame import find_mode
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.signatures.interventions.moments import Moments

# A divergence of up to this many times its value by chance counts as none.
UNCHANGED = 3.0


def chance(white: Moments) -> Tensor:
    dim = white.means.shape[1]
    return dim * (dim + 3) / 4 * white.errors


def divergence(white: Moments, kept: Tensor | None = None) -> Tensor:
    """Each label's Kullback-Leibler divergence from the control, on all axes or on those masked by ``kept``."""
    kept = torch.ones_like(white.means).bool() if kept is None else kept
    identity = torch.eye(kept.shape[1])
    covariances = torch.where(kept[:, None] & kept[..., None], white.covariances + 1e-6 * identity, identity)
    return (((white.variances - 1 + white.means.square()) * kept).sum(1) - covariances.logdet()).clamp_min(0) / 2


@dataclass(frozen=True, eq=False)
class Unchanged(Evidence):
    """Orthogonal axes, of which each label leaves those masked by ``kept`` standard normal."""

    white: Moments
    kept: Tensor

    def __call__(self, temperature: float) -> None:
        turned = self.white.turned(orthonormal(sample_frame(self.kept.shape[1], dtype=torch.float64)))
        pyro.factor("labels", -30 * (divergence(turned, self.kept) + chance(self.white)).log().sum())


def frame_for_order(white: Moments, start: Tensor, cut: Tensor, order: list[int]) -> Tensor:
    """The frame in which each label leaves the factors before its targets as they were, and independent of those."""
    place = torch.tensor(order).argsort()
    kept = cut.double() @ (place[:, None] <= place).double() == 0
    axes = orthonormal(find_mode(Unchanged(white, kept), start={"frame": orthonormal(start[:, order])[:, place]}).frame)
    frame = axes.clone()
    for j in cut.any(0).nonzero()[:, 0]:
        before = axes[:, place < place[j]]
        spread = torch.tensordot(white.counts * cut[:, j], white.covariances, 1)
        frame[:, j] -= before @ torch.linalg.solve(before.T @ spread @ before, before.T @ spread @ axes[:, j])
    return frame


def deflate(white: Moments, waiting: Tensor, caution: float) -> tuple[Tensor, Tensor]:
    """Return a frame in causal order, and a target for each label masked by ``waiting``.

    ``caution`` weighs signs that a factor has children against how cleanly its label changes one axis.
    """
    dim, waiting = white.means.shape[1], waiting.clone()
    rest, found, cut = torch.eye(dim).double(), list[Tensor](), torch.zeros(white.means.shape).bool()
    while waiting.any() and rest.shape[1]:
        before = white.turned(rest)
        axes, directions, misfits = lone_axes(before, waiting)
        # A parent through a straight mechanism also changes one axis only, but its noise enters the child's direction.
        enters = (axes @ directions.T).square()
        score = (misfits / chance(white) + 1).log() + caution * ((enters - enters.T).clamp_min(0) * waiting).sum(1)
        sink = int(score.where(waiting, torch.inf).argmin())
        found, rest = [rest @ axes[sink, :, None], *found], rest @ complement(axes[sink, :, None])
        same = divergence(white.turned(rest)) < (UNCHANGED * chance(white)).maximum(0.03 * divergence(before))
        same[sink] = True
        cut[:, -len(found)], waiting = waiting & same, waiting & ~same
    return frame_for_order(white, torch.cat([rest, *found], 1), cut, list(range(dim))), cut


def lone_axes(white: Moments, asked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each label by itself: the one axis that it changes, its target's direction, and the divergence left."""
    covariances, total = white.covariances + 1e-6 * torch.eye(white.means.shape[1]), divergence(white)[:, None]
    precisions, extremes = covariances.inverse(), torch.linalg.eigh(covariances).eigenvectors[..., [0, -1]]
    starts = [white.means[..., None] + 1e-6, extremes, extremes @ torch.tensor([[1.0, 1.0], [1.0, -1.1]]).double()]

    def misfits(raw: Tensor) -> Tensor:
        axes = normalize(raw, dim=1)
        second = (axes * (covariances @ axes)).sum(1) + (white.means[..., None] * axes).sum(1).square()
        return (total - (second + (axes * (precisions @ axes)).sum(1).log() - 1) / 2).clamp_min(0)

    start = normalize(torch.cat(starts, -1), dim=1)
    found = minimize(lambda raw: (misfits(raw) + chance(white)[:, None])[asked].log().sum(), start, 80, 1e-2)[0]
    left, best = misfits(found).min(1)
    axes = normalize(found[torch.arange(len(found)), :, best], dim=1)
    return axes, normalize((precisions @ axes[..., None])[..., 0], dim=1), left


def with_oblique_noises(white: Moments, asked: Tensor) -> tuple[Tensor, Tensor] | None:
    """The frame and targets if each label changes one axis, whether or not those axes are orthogonal."""
    axes, directions, misfits = lone_axes(white, asked)
    if (misfits > UNCHANGED * chance(white))[asked].any():
        return None
    firsts, cut = list[int](), torch.zeros(white.means.shape).bool()
    for label in asked.nonzero()[:, 0].tolist():
        likeness = (directions[firsts] @ directions[label]).abs().minimum((axes[firsts] @ axes[label]).abs()).square()
        if len(firsts) < cut.shape[1] and not (likeness > 0.95).any():
            firsts, likeness = [*firsts, label], torch.cat([likeness, torch.ones(1)])
        cut[label, likeness.argmax()] = True
    frame = torch.cat([directions[firsts].T, complement(axes[firsts].T)], 1)
    return (frame, cut) if torch.linalg.cond(frame) < 100 else None
