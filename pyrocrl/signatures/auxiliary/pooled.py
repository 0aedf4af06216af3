"""Independence given a label, where the labels are too small to be measured one by one."""

import torch
from scipy.stats import chi2, norm
from torch import Tensor

from pyrocrl.diagnostics.tolerances import SIGNIFICANCE, STRICT_SIGNIFICANCE
from pyrocrl.geometry.linear import inverse_root, random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.small_groups import contrasts, pair_mean

_NUM_STARTS = 3
# The rows that the prior of a label's variances counts for. The frame barely depends on it.
_STRENGTH = 3.0
# The sum of squares that the prior adds where factors are compared. A small one lets narrow labels count.
_SHARP_SCALE = 0.3


def pooled_frame(codes: Tensor, env: Tensor) -> Tensor:
    """The frame of greatest likelihood once each label's variances, of inverse gamma prior, are integrated out."""
    steps, owners = contrasts(codes.double(), env)
    whitener, owners = inverse_root(steps.T @ steps / len(steps)), owners.unique(return_inverse=True)[1]
    steps, counts = steps @ whitener, owners.bincount().double()

    def loss(raw: Tensor) -> Tensor:
        frame = raw / raw.norm(dim=0)
        squares = steps.new_zeros(len(counts), len(frame)).index_add(0, owners, (steps @ frame).square())
        fit = (counts + _STRENGTH + 2) @ (squares + _STRENGTH).log().sum(1)
        return fit / (2 * len(steps)) - frame.slogdet().logabsdet

    trials = [minimize(loss, random_rotation(codes.shape[1]).double(), 200, 1e-6) for _ in range(_NUM_STARTS)]
    return (whitener @ min(trials, key=lambda trial: trial[1])[0]).float()


def pooled_contrast(z: Tensor, env: Tensor) -> Tensor:
    """For each pair of factors, the likelihood lost if they are turned half way into each other. Chance stays below 1.

    If their variances keep one ratio, no turn matters, and each label's loss is symmetric about 0.
    """
    steps, owners = _steps(z, env)
    weights = (owners.bincount().double()[:, None] + _STRENGTH + 2) / 2

    def cost(values: Tensor) -> Tensor:
        squares = values.new_zeros(len(weights), values.shape[1]).index_add(0, owners, values.square())
        return weights * (squares + _SHARP_SCALE).log()

    own = cost(steps)
    losses = [
        cost((steps + steps[:, [j]]) / 2**0.5) + cost((steps - steps[:, [j]]) / 2**0.5) - own - own[:, [j]]
        for j in range(z.shape[1])
    ]
    errors = torch.stack([loss.sum(0) / loss.norm(dim=0).clamp_min(1e-12) for loss in losses])
    # The frame was chosen to make this large, which gives chance two directions to work in.
    return errors.float() / chi2.isf(SIGNIFICANCE, 2) ** 0.5


def pooled_correlations(z: Tensor, env: Tensor) -> tuple[Tensor, float]:
    """Each pair's mean squared correlation within labels, and the most that chance would give."""
    steps, owners = _steps(z, env)
    signs = steps.sign()
    # Signs do not feel the labels' variances. Their mean product is 2 / pi times a small correlation.
    means, errors = zip(*(pair_mean(column[:, None] * signs, owners) for column in signs.T), strict=True)
    unit = (torch.pi / 2) ** 2
    return unit * torch.stack(means).float(), unit * float(errors[0].max()) * norm.isf(STRICT_SIGNIFICANCE)


def _steps(z: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
    steps, owners = contrasts(z.double(), env)
    return steps / steps.square().mean(0).sqrt().clamp_min(1e-12), owners
