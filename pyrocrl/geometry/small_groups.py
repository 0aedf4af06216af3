"""What many small groups say together, though none has the rows for a covariance of its own.

Two rows of one group are alike only in what groups differ in. So the mean product over such pairs estimates the
variance between groups without bias, however small they are.
"""

import torch
from torch import Tensor

from pyrocrl.geometry.linear import group_means, inverse_root


def pair_weights(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The weight of each group's ordered pairs, which sum to 1 and favour no size, and their number."""
    counts = groups.bincount().double()
    pairs = counts * (counts - 1)
    return 1 / counts.clamp_min(1) / (pairs / counts.clamp_min(1)).sum().clamp_min(1e-12), pairs


def pair_mean(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each column, the mean product of two values from one group, and its standard error if they are unrelated."""
    weights, pairs = pair_weights(groups)
    sums = values.new_zeros(len(weights), values.shape[1]).index_add(0, groups, values)
    mean = weights @ sums.square() - weights[groups] @ values.square()
    return mean, (2 * weights.square() @ pairs).sqrt() * values.square().mean(0)


def between_groups(white: Tensor, groups: Tensor) -> Tensor:
    """A quadratic form: how much a direction's mean, and its products with all others, differ between groups."""
    (weights, _), dim = pair_weights(groups), white.shape[1]
    counts, own = groups.bincount().double(), weights[groups, None]
    sums = group_means(white, groups) * counts[:, None]
    means = sums.T * weights @ sums - white.T @ (own * white)
    # Far rows are drawn in, since their fourth powers would be most of the noise.
    tamed = white / (1 + white.square().sum(1, keepdim=True) / (4 * dim)).sqrt()
    tamed = tamed @ inverse_root(tamed.T @ tamed / len(tamed))
    products = -counts[:, None, None] * torch.eye(dim)
    for part, codes in zip(tamed.split(2000), groups.split(2000), strict=True):
        products.index_add_(0, codes, part[:, :, None] * part[:, None])
    selves = tamed.T @ (own * (tamed.square().sum(1, keepdim=True) - 2) * tamed) + own.sum() * torch.eye(dim)
    return means + (torch.tensordot(weights, products @ products, 1) - selves) / (2 * (dim + 2) ** 0.5)


def contrasts(rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Helmert's contrasts and their groups: a row fewer than each group has, uncorrelated and free of its mean."""
    order, counts = groups.argsort(stable=True), groups.bincount()
    rows, groups = rows[order], groups[order]
    first = (counts.cumsum(0) - counts)[groups]
    place, before = (torch.arange(len(rows)) - first)[:, None].to(rows), rows.cumsum(0) - rows
    values = (rows - (before - before[first]) / place.clamp_min(1)) * (place / (place + 1)).sqrt()
    return values[place[:, 0] > 0], groups[place[:, 0] > 0]


def predictive_moments(rows: Tensor, groups: Tensor, num_groups: int, diagonal: bool) -> tuple[Tensor, Tensor]:
    """The mean and covariance of each group's next row, under priors that are estimated from all the groups.

    Means are normal about the common one, and covariances are inverse Wishart about the pooled one.
    """
    dim, counts = rows.shape[1], groups.bincount(minlength=num_groups).to(rows)
    mask = torch.eye(dim) if diagonal else torch.ones(dim, dim)
    centre, ridge = rows.mean(0), torch.diag(1e-4 * rows.var(0) + 1e-12)
    means = rows.new_zeros(num_groups, dim).index_add(0, groups, rows - centre) / counts.clamp_min(1)[:, None]
    residuals, free = rows - centre - means[groups], (counts - 1).clamp_min(0)
    parts = residuals[groups.argsort(stable=True)].split(counts.long().tolist())
    scatter = torch.stack([part.T @ part for part in parts]) * mask
    within = scatter.sum(0) / free.sum().clamp_min(1) + ridge
    values, axes = torch.linalg.eigh(means.T * counts @ means / len(rows) * mask - within * num_groups / len(rows))
    between = axes * values.clamp_min(0) @ axes.T
    # The prior counts for as many rows as would, by sampling alone, spread the variances as widely as they are.
    steps, owners = contrasts(rows, groups)
    spread = pair_mean(steps.square() / within.diagonal() - 1, owners)[0].mean() if len(steps) else torch.zeros(())
    strength = 2 + 2 / spread.clamp_min(0.01) + (0 if diagonal else dim)
    covariances = (scatter + strength * within) / (free + strength)[:, None, None]
    trust = counts[:, None, None] * between @ (counts[:, None, None] * between + covariances).inverse()
    predictive = covariances + between - trust @ between
    return centre + (trust @ means[..., None])[..., 0], (predictive + predictive.mT) / 2
