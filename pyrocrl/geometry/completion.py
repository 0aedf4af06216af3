"""Fill the missing cells of rows that lie near a subspace."""

import torch
from torch import Tensor


def complete(x: Tensor, centre: Tensor, loadings: Tensor, num_steps: int = 15) -> Tensor:
    """Replace NaN by its expectation if rows are ``centre + normal @ loadings.T`` plus noise of variance 1.

    The columns of ``loadings`` must be orthogonal. Conjugate gradients solve for all rows at once, each with its own
    pattern of gaps, at the cost of two matrix products a step.
    """
    seen = ~x.isnan()
    diagonal = 1 + seen.to(x).mean(1, keepdim=True) * loadings.square().sum(0)
    residual = (x - centre).nan_to_num() @ loadings
    scores, direction = torch.zeros_like(residual), residual / diagonal
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(num_steps):
        image = direction + ((direction @ loadings.T) * seen) @ loadings
        step = size / (direction * image).sum(1, keepdim=True).clamp_min(1e-20)
        scores, residual, before = scores + step * direction, residual - step * image, size
        size = (residual.square() / diagonal).sum(1, keepdim=True)
        direction = residual / diagonal + size / before.clamp_min(1e-20) * direction
    return torch.where(seen, x, centre + scores @ loadings.T)
