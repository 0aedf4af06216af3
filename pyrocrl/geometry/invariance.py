"""How much rows differ between domains.

Each measure is an average over pairs of domains, so it means the same for 2 as for 100, but is computed from
deviations about the domains' centre, so it costs time linear in their number. ``z`` has shape ``(rows, dim)``, and
``env`` holds a non-negative integer for each row.
"""

import torch
from torch import Tensor

from pyrocrl.geometry.linear import covariance


def decorrelate(z: Tensor) -> Tensor:
    """Whiten rows differentiably. A measure of the result cannot be lowered by shrinking or duplicating a column."""
    centred = z - z.mean(0)
    centred = centred / centred.square().mean(0).clamp_min(1e-20).sqrt()
    root = torch.linalg.cholesky_ex(covariance(centred) + 1e-5 * torch.eye(z.shape[1]).to(z)).L
    return torch.linalg.solve_triangular(root.T, centred, upper=True, left=False)


def mmd(z: Tensor, env: Tensor, *, bandwidth: float | None = None, num_features: int = 96) -> Tensor:
    """An unbiased estimate of the squared maximum mean discrepancy between two domains, by random Fourier features.

    The kernel averages Gaussians of width 1/4, 1/2 and 1 times ``bandwidth``, by default the median distance between
    rows. Domains with a single row are left out.
    """
    z, env, counts = _present(z, env)
    if len(counts) < 2:
        return z.sum() * 0
    if bandwidth is None:
        bandwidth = float((z - z[torch.randperm(len(z))]).detach().norm(dim=1).median().clamp_min(1e-6))
    widths = bandwidth * z.new_tensor([0.25, 0.5, 1.0]).repeat(num_features)[:num_features]
    phases = z @ (torch.randn(z.shape[1], num_features).to(z) / widths)
    waves = torch.cat([phases.cos(), phases.sin()], 1) / num_features**0.5
    means = waves.new_zeros(len(counts), waves.shape[1]).index_add(0, env, waves) / counts[:, None]
    sampling = (1 - means.square().sum(1)) / (counts - 1)  # every row's features have norm 1
    return 2 * (means.var(0).sum() - sampling.mean())


def range_gaps(z: Tensor, env: Tensor, *, trim: float = 0.005) -> Tensor:
    """For each column, the mean squared difference between two domains' lower ends and between their upper ends.

    An end leaves out the share ``trim`` of a domain's rows, and at least one if there are 32. It is the same quantile
    in every domain, since a larger sample would otherwise look wider.
    """
    z, env, counts = _present(z, env)
    if len(counts) < 2:
        return z.sum(0) * 0
    fewest = int(counts.min())
    level = (max(int(trim * fewest), fewest >= 32) + 1) / (fewest + 1)
    inset = (level * (counts + 1)).round().long() - 1
    columns = z.T.contiguous()
    by_value = columns.argsort(1)
    order = by_value.gather(1, env[by_value].argsort(dim=1, stable=True))
    last = counts.cumsum(0) - 1
    ends = torch.stack([columns.gather(1, order[:, place]) for place in (last - counts + 1 + inset, last - inset)])
    return 2 * ends.var(2).mean(0)


def _present(z: Tensor, env: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keep = env.bincount()[env] > 1
    _, codes, counts = env[keep].unique(return_inverse=True, return_counts=True)
    return z[keep], codes, counts


def balanced_rows(groups: Tensor, strata: Tensor) -> Tensor:
    """Mask rows such that every group has the same mix of strata. If no stratum is in all groups, mask all rows.

    Groups can then be compared without the strata passing for a difference between them.
    """
    groups, width = groups.unique(return_inverse=True)[1], int(strata.max()) + 1
    cells = groups * width + strata
    counts = cells.bincount(minlength=(int(groups.max()) + 1) * width).reshape(-1, width)
    shares = (counts / counts.sum(1, keepdim=True)).amin(0)
    if not shares.any():
        return torch.ones_like(groups, dtype=torch.bool)
    quotas = (counts / shares).where(shares > 0, torch.inf).amin(1, keepdim=True) * shares
    order, starts = cells.argsort(stable=True), counts.flatten().cumsum(0) - counts.flatten()
    return order.argsort() - starts[cells] < quotas.round().flatten()[cells]
