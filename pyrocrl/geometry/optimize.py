"""Full-batch minimisation, for the small smooth problems that warm starts solve."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def minimize(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    max_iterations: int = 200,
    tolerance: float = 1e-4,
    patience: int | None = None,
) -> tuple[Tensor, float]:
    """Run L-BFGS until ten iterations gain less than ``tolerance``. Return the best point seen and its loss.

    A well-scaled problem may also stop once ``patience`` evaluations in a row gain less than a third of that.
    """
    point = start.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    optimizer = torch.optim.LBFGS([point], max_iter=10, max_eval=25, history_size=20, line_search_fn="strong_wolfe")
    best, lowest = start.detach(), [math.inf]

    def closure() -> Tensor:
        nonlocal best
        optimizer.zero_grad()
        value = loss(point)
        if not value.isfinite():
            raise FloatingPointError
        if value.item() < lowest[-1]:
            best = point.detach().clone()
        lowest.append(min(lowest[-1], value.item()))
        if patience and len(lowest) > patience and lowest[-1 - patience] - lowest[-1] < tolerance / 3:
            raise StopIteration
        value.backward()
        return value.detach()

    for _ in range(math.ceil(max_iterations / 10)):
        before = lowest[-1]
        try:
            optimizer.step(closure)
        except (FloatingPointError, torch.linalg.LinAlgError, StopIteration):
            break  # if the line search left the domain, the best point so far stands
        if before - lowest[-1] < tolerance:
            break
    return best, lowest[-1]
