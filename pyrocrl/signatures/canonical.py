"""A reproducible order, sign and scale for factors, which the data leave free."""

import torch
from torch import Tensor

from pyrocrl.geometry.linear import block_frame
from pyrocrl.io.stored import Observations, chunks


def canonical_form(z: Tensor, x: Observations, reorder: bool = True, flip: bool = True) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that standardise factors ``z``, order them and fix their signs.

    The factor that correlates most with the columns ``x`` comes first, and each correlates positively on balance.
    """
    centre, spread = z.flatten(0, -2).mean(0), z.flatten(0, -2).std(0).clamp_min(1e-12)
    loadings = _loadings(z / spread, x)
    sign = torch.where((loadings.pow(3).sum(1) < 0) & flip, -1.0, 1.0)
    weight = torch.diag(sign / spread)
    if reorder:
        weight = weight[:, loadings.square().sum(1).argsort(descending=True)]
    return weight, -centre @ weight


def canonical_blocks(z: Tensor, x: Observations, size: int) -> tuple[Tensor, Tensor]:
    """As `canonical_form`, when only the span of the first ``size`` factors means anything.

    The result is white, and within each block the factors are the principal axes of their effect on the columns.
    """
    weight = block_frame(z.flatten(0, -2), torch.eye(z.shape[-1]), size)
    loadings = _loadings(z @ weight, x)
    axes = [torch.linalg.eigh(part @ part.T).eigenvectors.flip(1) for part in (loadings[:size], loadings[size:])]
    weight = weight @ torch.block_diag(*axes)
    signs, bias = canonical_form(z @ weight, x, reorder=False)
    return weight @ signs, bias


def _loadings(z: Tensor, x: Observations) -> Tensor:
    """The covariance of each factor with each column, over all rows and views."""
    z = z.flatten(0, -2)
    z, start, total = (z - z.mean(0)) / len(z), 0, torch.zeros(z.shape[1], x.shape[-1])
    for chunk in chunks(x):
        rows = chunk.flatten(0, -2).nan_to_num()
        total, start = total + z[start : start + len(rows)].T @ rows, start + len(rows)
    return total
