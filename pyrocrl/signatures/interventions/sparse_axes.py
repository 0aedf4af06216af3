"""The noise axes along which experiments move, when they may also shift factors that they do not target.

Whitened by the control, a linear SCM's noises are orthogonal. A label's mean has a component on each axis that it hits,
and its covariance changes only through the axes whose mechanism it alters. Both are sparse in the right rotation.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.geometry.linear import random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.signatures.interventions import noise_axes

_NUM_STARTS = 6
# The weight of the log of a covariance's misfit. It outweighs one more shift, which is no misfit at all.
_SPREAD_WEIGHT = 5.0
# A label's mean is off an axis's zero if it exceeds this, in the noise's standard deviations, and chance.
_MIN_SHIFT = 0.2


class SparseAxes(NamedTuple):
    """The ``directions`` of the factors and of their ``noises``, and which cells are ``altered`` or ``shifted``."""

    directions: Tensor
    noises: Tensor
    altered: Tensor
    shifted: Tensor

    def in_order(self, order: Tensor) -> "SparseAxes":
        return SparseAxes(*(part[:, order] for part in self))


def sparsest(
    means: Tensor, errors: Tensor, misfit: Callable[[Tensor], Tensor] | None = None, guess: Tensor | None = None
) -> Tensor:
    """The rotation in which ``means``, with these standard ``errors``, are sparsest. ``misfit`` adds to its cost."""

    def loss(blur: float, raw: Tensor) -> Tensor:
        axes, floor = orthonormal(raw), 4 * errors.square() + blur**2 * means.square().sum(1)
        return ((means @ axes).square() / floor[:, None]).log1p().sum() + (0 if misfit is None else misfit(axes))

    def settled(axes: Tensor, blurs: tuple[float, ...]) -> tuple[float, Tensor]:
        for blur in blurs:
            raw, value = minimize(partial(loss, blur), axes, 100, tolerance=0.02 + 1e-4 * len(means))
            axes = orthonormal(raw)
        return value, axes

    trials = [] if guess is None else [settled(guess, (0.1, 0.04))]
    for start in range(_NUM_STARTS):
        axes = random_rotation(means.shape[1]).double() if start else _distinct(means)
        trials.append(settled(axes, (0.3, 0.04) if start % 2 == 0 else (0.1, 0.04)))
        if start >= 2 and sum(other < min(trial[0] for trial in trials) + 0.1 for other, _ in trials) >= 3:
            break
    return min(trials, key=lambda trial: trial[0])[1]


def shifted_axes(means: Tensor, errors: Tensor) -> Tensor:
    """Mask the components of the labels' means that are not zero."""
    return means.abs() > (4 * errors[:, None]).clamp_min(_MIN_SHIFT).maximum(0.05 * means.norm(dim=1, keepdim=True))


def sparse_axes(codes: Tensor, env: Tensor, trusted: Tensor | None = None) -> SparseAxes:
    """For labels with the rows for a covariance. A factor takes its direction from a ``trusted`` one, if any."""
    moments, counts = noise_axes.control_moments(codes, env), env.bincount()
    errors, centred = (
        (1 / counts + 1 / counts[0]).sqrt().double(),
        moments._replace(means=torch.zeros_like(moments.means)),
    )
    changed = noise_axes.visible(centred)

    def each_target(axes: Tensor) -> Tensor:
        return (centred.lack_of_fit_without(axes) + centred.null_bound[:, None]).log()

    def misfit(axes: Tensor) -> Tensor:
        return -_SPREAD_WEIGHT * 0.2 * (-each_target(axes)[changed] / 0.2).logsumexp(1).sum()

    guess = _from_covariances(moments, changed) if changed.any() else None
    axes = sparsest(moments.means, errors, misfit, guess)
    altered = torch.eye(len(axes)).bool()[each_target(axes).argmin(1)] & changed[:, None]
    if changed.any():
        axes, altered = noise_axes.more_targets(centred, axes, altered, changed)
    ranked = moments if trusted is None else moments._replace(null_bound=moments.null_bound - len(axes) * trusted)
    directions = noise_axes.factor_directions(ranked, axes, altered, altered)
    return SparseAxes(
        directions, moments.whitener @ axes, altered, shifted_axes(moments.means @ axes, errors) & ~altered
    )


def _from_covariances(moments: noise_axes.Moments, changed: Tensor) -> Tensor:
    """A rotation from the ``changed`` covariances, which no shift of other factors disturbs.

    One that differs from the identity through a single axis allows just two such axes. They are chosen so that any
    two labels' are orthogonal or the same, and so that they lie along the labels' means.
    """
    values, vectors = torch.linalg.eigh(moments.covariances[changed])
    wider, narrower = (
        vectors[..., -1] * (values[:, -1:] - 1).relu().sqrt(),
        vectors[..., 0] * (1 - values[:, :1]).relu().sqrt(),
    )
    options = normalize(torch.stack([wider + narrower, wider - narrower], 1), dim=-1)
    overlap = torch.einsum("aid,bjd->aibj", options, options).square()
    clash = (overlap * (1 - overlap)).sqrt() * (1 - torch.eye(len(options)))[:, None, :, None]
    away = 1 - (options @ normalize(moments.means[changed], dim=1)[..., None])[..., 0].square()
    labels, trials = torch.arange(len(options)), []
    for start in range(20):
        choice = torch.randint(2, labels.shape) if start else away.argmin(1)
        for label in labels.repeat(3):
            choice[label] = (clash[label][:, labels, choice].sum(1) + 0.3 * away[label]).argmin()
        cost = clash[labels, choice][:, labels, choice].sum() / 2 + 0.3 * away[labels, choice].sum()
        trials.append((float(cost), options[labels, choice]))
    axes = min(trials, key=lambda trial: trial[0])[1]
    return _distinct(torch.cat([100 * axes, moments.means[~changed]]))


def _distinct(means: Tensor) -> Tensor:
    """The rotation nearest to means that are large and unlike each other."""
    dim = means.shape[1]
    chosen, rest = 1e-3 * torch.randn(dim, dim).double(), means / (1 + means.norm(dim=1, keepdim=True))
    for j in range(min(dim, len(means))):
        best = rest.norm(dim=1).argmax()
        if rest[best].norm() > 0.15:
            chosen[:, j], axis = means[best] / means[best].norm(), rest[best] / rest[best].norm()
            rest = rest - (rest @ axis).outer(axis)
    left, _, right = torch.linalg.svd(chosen)
    return left @ right
