"""A reproducible order, sign and scale for factors, which the data leave free."""

import torch
from torch import Tensor

from pyrocrl.inference.starts.stable import block_frame


def canonical_form(z: Tensor, x: Tensor, reorder: bool = True, flip: bool = True) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that standardise factors ``z``, order them and fix their signs.

    The factor that correlates most with the columns ``x`` comes first, and each correlates positively on balance.
    """
    centre, spread = z.mean(0), z.std(0).clamp_min(1e-12)
    loadings = ((z - centre) / spread).T @ (x - x.mean(0)) / len(z)
    sign = torch.where((loadings.pow(3).sum(1) < 0) & flip, -1.0, 1.0)
    weight = torch.diag(sign / spread)
    if reorder:
        weight = weight[:, loadings.square().sum(1).argsort(descending=True)]
    return weight, -centre @ weight


def canonical_blocks(z: Tensor, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """As `canonical_form`, when only the span of the first ``size`` factors means anything.

    The result is white, and within each block the factors are the principal axes of their effect on the columns.
    """
    weight = block_frame(z, torch.eye(z.shape[1]), size)
    loadings = ((z - z.mean(0)) @ weight).T @ (x - x.mean(0))
    axes = [torch.linalg.eigh(part @ part.T).eigenvectors.flip(1) for part in (loadings[:size], loadings[size:])]
    weight = weight @ torch.block_diag(*axes)
    signs, bias = canonical_form(z @ weight, x, reorder=False)
    return weight @ signs, bias
