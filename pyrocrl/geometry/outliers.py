"""Rows that would wreck a least-squares fit or a bounding box."""

import torch
from torch import Tensor

from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import covariance, inverse_root


def typical_rows(x: Tensor, num_components: int) -> Tensor:
    """Mask the rows near the bulk, both within its principal subspace and across it. Errs towards leaving out."""
    size = (x - x.median(0).values).norm(dim=1)
    keep = size <= size.quantile(0.75)
    for _ in range(2):
        if keep.sum() < 2 * min(num_components, x.shape[1]):
            return size <= 5 * size.quantile(0.75)  # too few rows to trust a subspace
        components = principal_components(x[keep], num_components)
        scores = (x - components.centre) @ components.axes
        within = (scores / components.scale).norm(dim=1)
        across = (x - components.centre - scores @ components.axes.T).square().mean(1).sqrt()
        keep = (within <= 4 * within.quantile(0.75)) & (across <= 4 * across.quantile(0.75) + 0.01)
    return keep


def unexplained_rows(sizes: Tensor, errors: Tensor) -> Tensor:
    """Mask the rows whose mean squared residual is large both beside other rows' and beside their own mean square."""
    errors = errors.nan_to_num(torch.inf)
    return (errors > 36 * errors.median()) & (errors > 0.1 * sizes.clamp_min(1))


def remote_rows(codes: Tensor) -> Tensor:
    """Mask the rows whose codes lie twice as far out as nearly all others."""
    radius = (codes - codes.median(0).values).norm(dim=1)
    for _ in range(2):
        bulk = codes[radius <= 2 * radius.quantile(0.9)]
        radius = ((codes - bulk.mean(0)) @ inverse_root(covariance(bulk))).norm(dim=1)
    return radius > torch.minimum(2 * radius.quantile(0.98), 4 * radius.quantile(0.9))


def clustered_rows(x: Tensor, odd: Tensor, num_rows: int | None = None) -> Tensor:
    """Mask those of the ``odd`` rows that have many like them: they are a state of the system, and no glitch.

    Many is 1% of ``num_rows``, which is by default that of ``x``, and at least 10.
    """
    result, needed, rows = torch.zeros_like(odd), max(10, (num_rows or len(x)) // 100), x[odd]
    if needed < len(rows) < len(x):
        ordinary, step = x[~odd][:: 1 + len(x) // 2000], 1 + len(rows) // 2000
        rows = rows - ordinary.median(0).values
        # The factors may go on varying within the state, so rows are also compared without the leading components.
        _, scale, axes = torch.linalg.svd((ordinary - ordinary.mean(0)) / len(ordinary) ** 0.5, full_matrices=False)
        for each in (rows, rows - rows @ axes[scale > 1].T @ axes[scale > 1]):
            reach = [torch.cdist(part, each[::step]).kthvalue(1 + needed // step).values for part in each.split(2048)]
            result[odd] |= torch.cat(reach) < 0.5 * each.norm(dim=1)
    return result
