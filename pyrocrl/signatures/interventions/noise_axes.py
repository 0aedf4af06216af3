"""A first guess at the targets of interventions, from each environment's mean and covariance.

Whiten by the control. In a linear SCM the noises are then orthogonal axes, and an environment that replaces some
equations leaves all the other axes standard normal. We look for the axes and targets that make this so.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.linear import group_moments, inverse_root, random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.subspaces import orthonormal

# A misfit up to this many times chance counts as none.
UNCHANGED = 3.0
# What one more target must gain in the log of an environment's misfit.
_TARGET_COST = 1.0


class Moments(NamedTuple):
    """Each environment's moments after ``whitener`` has whitened the control, and its expected misfit by chance."""

    whitener: Tensor
    means: Tensor
    covariances: Tensor
    skewness: Tensor
    null_bound: Tensor

    def within(self, subspace: Tensor) -> "Moments":
        """The moments along some orthonormal directions."""
        skewness = self.skewness
        for _ in range(3):
            skewness = (skewness @ subspace).movedim(-1, 1)
        covariances = subspace.T @ self.covariances @ subspace
        return Moments(self.whitener @ subspace, self.means @ subspace, covariances, skewness, self.null_bound)

    def lack_of_fit(self, axes: Tensor, replaced: Tensor) -> Tensor:
        """The divergence from a standard normal of the axes that ``replaced`` spares, ``(..., environments, dim)``."""
        kept = ~replaced
        turned = axes.T @ self.covariances @ axes
        turned = torch.where(kept[..., None] & kept[..., None, :], turned, torch.eye(len(axes)))
        excess = turned.diagonal(dim1=-2, dim2=-1) - 1 + (self.means @ axes).square() * kept
        return (excess.sum(-1) - turned.logdet()).clamp_min(0) / 2

    def total_lack_of_fit(self) -> Tensor:
        """The misfit with no axis replaced."""
        excess = self.covariances.diagonal(dim1=1, dim2=2) - 1 + self.means.square()
        return (excess.sum(1) - self.covariances.logdet()) / 2

    def lack_of_fit_without(self, axes: Tensor) -> Tensor:
        """The misfit with each one of the unit columns of ``axes`` replaced in turn, ``(environments, columns)``."""
        second = (axes * (self.covariances @ axes)).sum(1) + (self.means[..., None] * axes).sum(1).square()
        gain = (
            second
            + (axes * torch.linalg.solve(self.covariances, axes.expand(len(self.means), -1, -1))).sum(1).log()
            - 1
        )
        return (self.total_lack_of_fit()[:, None] - gain / 2).clamp_min(0)

    def cost(self, axes: Tensor, replaced: Tensor) -> Tensor:
        """The log keeps one badly described environment from bending the axes of all others."""
        return (self.lack_of_fit(axes, replaced) + self.null_bound).log()

    def best_axes(self, start: Tensor, replaced: Tensor) -> Tensor:
        return orthonormal(minimize(lambda raw: self.cost(orthonormal(raw), replaced).sum(), start, 100, 1e-2)[0])


def control_moments(codes: Tensor, env: Tensor) -> Moments:
    counts, means, covariances = group_moments(codes, env)
    whitener, dim = inverse_root(covariances[0]), codes.shape[1]
    control = (codes[env == 0] - means[0]) @ whitener
    # The moments of heavy-tailed factors are noisier than a normal's.
    tails = (control.square().sum(1).square().mean() / (dim * (dim + 2))).clamp_min(1)
    null_bound = tails * dim * (dim + 3) / 4 * (1 / counts + 1 / counts[0])
    covariances = whitener @ covariances @ whitener + 1e-6 * torch.eye(dim)
    parts = [(codes[env == code] - mean) @ whitener for code, mean in enumerate(means)]
    third = torch.stack(
        [torch.stack([(part * column[:, None]).T @ part / len(part) for column in part.T]) for part in parts]
    )
    return Moments(whitener, (means - means[0]) @ whitener, covariances, third - third[0], null_bound)


def visible(moments: Moments) -> Tensor:
    """Mask the environments whose mean or covariance differs from the control's by clearly more than chance."""
    dim = moments.means.shape[1]
    terms = dim * (dim + 3) / 2
    bound = (1 - 2 / (9 * terms) + 4.5 * (2 / (9 * terms)) ** 0.5) ** 3  # a chi-square quantile over its mean
    return moments.total_lack_of_fit() > bound * moments.null_bound + 0.005


def single_targets(moments: Moments, replaced: Tensor, unknown: Tensor, num_starts: int = 6) -> tuple[Tensor, Tensor]:
    """Find the axes, and one target for each environment masked by ``unknown``. The others keep ``replaced``."""
    dim = replaced.shape[1]

    def each_target(axes: Tensor) -> Tensor:
        return (moments.lack_of_fit_without(axes) + moments.null_bound[:, None]).log()

    def loss(temperature: float, raw: Tensor) -> Tensor:
        axes = orthonormal(raw)
        value = -temperature * (-each_target(axes)[unknown] / temperature).logsumexp(1).sum()
        return value + moments.cost(axes, replaced)[~unknown].sum() if replaced.any() else value

    trials = []
    for start in range(num_starts):
        axes = _shift_start(moments, replaced, unknown) if start == 0 else random_rotation(dim).double()
        for temperature in (0.5, 0.05):
            raw, value = minimize(partial(loss, temperature), axes, 100, tolerance=1e-2)
            axes = orthonormal(raw)
        trials.append((value, axes))
        chosen = replaced | (torch.eye(dim).bool()[each_target(axes).argmin(1)] & unknown[:, None])
        if (moments.lack_of_fit(axes, chosen) < 2 * moments.null_bound).all():
            break
    axes = min(trials, key=lambda trial: trial[0])[1]
    return axes, replaced | (torch.eye(dim).bool()[each_target(axes).argmin(1)] & unknown[:, None])


def more_targets(moments: Moments, axes: Tensor, replaced: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor]:
    """Let the environments masked by ``unknown`` hit several factors, where that explains them much better."""
    dim = len(axes)
    for _ in range(4):
        growing = torch.zeros_like(replaced)
        best, best_cost = replaced, torch.full((len(replaced),), torch.inf).double()
        for size in range(1, max(2, dim)):
            options = growing | torch.eye(dim).bool()[:, None]
            cost, choice = moments.cost(axes, options).min(0)
            growing = options[choice, torch.arange(len(choice))]
            better = unknown & (cost + _TARGET_COST * size < best_cost)
            best, best_cost = torch.where(better[:, None], growing, best), best_cost.minimum(cost + _TARGET_COST * size)
        if torch.equal(best, replaced):
            break
        replaced = best
        axes = moments.best_axes(axes, replaced)
    return axes, replaced


def factor_directions(moments: Moments, axes: Tensor, replaced: Tensor, changed: Tensor) -> Tensor:
    """Turn noise axes into the factors' own directions on the codes. A factor never hit is taken to be its noise.

    Where its equation is replaced, a factor is the part of its axis that the axes not ``changed`` do not predict.
    """
    directions = axes.clone()
    for j in replaced.any(0).nonzero().flatten():
        env = int((replaced.sum(1) + moments.null_bound).where(replaced[:, j], torch.inf).argmin())
        kept, covariance = axes[:, ~changed[env]], moments.covariances[env]
        directions[:, j] -= kept @ torch.linalg.solve(kept.T @ covariance @ kept, kept.T @ covariance @ axes[:, j])
    return moments.whitener @ directions


def _shift_start(moments: Moments, replaced: Tensor, unknown: Tensor) -> Tensor:
    """An intervention shifts the mean along its target's axis only, so distinct shifts are a guess at the axes."""
    dim = replaced.shape[1]
    axes, taken = 1e-3 * torch.randn(dim, dim).double(), replaced.any(0)
    for j in taken.nonzero().flatten():
        axes[:, j] += moments.means[replaced.sum(1).where(replaced[:, j], dim + 1).argmin()]
    shifts = moments.means[unknown]
    for j in (~taken).nonzero().flatten() if len(shifts) else ():
        spanned = orthonormal(axes[:, taken])
        fresh = (shifts - shifts @ spanned @ spanned.T).norm(dim=1) / (1 + shifts.norm(dim=1))
        if fresh.max() > 0.15:
            axes[:, j] += shifts[fresh.argmax()]
            taken[j] = True
    left, _, right = torch.linalg.svd(axes / (axes.norm(dim=0) + 0.1))
    return left @ right
