"""Full-batch minimisation, for the small smooth problems that warm starts solve."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def minimize(
    loss: Callable[[Tensor], Tensor], start: Tensor, max_iterations: int = 200, tolerance: float = 1e-4
) -> tuple[Tensor, float]:
    """Run L-BFGS until ten iterations gain less than ``tolerance``. Return the best point seen and its loss."""
    point = start.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    optimizer = torch.optim.LBFGS([point], max_iter=10, max_eval=25, history_size=20, line_search_fn="strong_wolfe")
    best, best_loss = start.detach(), math.inf

    def closure() -> Tensor:
        nonlocal best, best_loss
        optimizer.zero_grad()
        value = loss(point)
        if not value.isfinite():
            raise FloatingPointError
        value.backward()
        if value.item() < best_loss:
            best, best_loss = point.detach().clone(), value.item()
        return value.detach()

    for _ in range(math.ceil(max_iterations / 10)):
        before = best_loss
        try:
            optimizer.step(closure)
        except (FloatingPointError, torch.linalg.LinAlgError):
            break  # the line search left the domain; the best point so far stands
        if before - best_loss < tolerance:
            break
    return best, best_loss
