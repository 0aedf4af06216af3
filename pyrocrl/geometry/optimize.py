"""Full-batch minimisation, for the small smooth problems that warm starts solve."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from scipy import optimize
from torch import Tensor


def minimize(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    max_iterations: int = 200,
    tolerance: float = 1e-4,
    patience: int = 12,
) -> tuple[Tensor, float]:
    """Run L-BFGS until ``patience`` evaluations gain less than ``tolerance``. Return the best point and its loss."""
    best, lowest = (start := start.detach()), [math.inf]

    def evaluate(point: Tensor) -> tuple[float, np.ndarray]:
        nonlocal best
        if not (value := loss(point.requires_grad_())).isfinite():
            raise FloatingPointError
        best = point.detach() if value.item() < lowest[-1] else best
        lowest.append(min(lowest[-1], value.item()))
        if len(lowest) > patience and lowest[-1 - patience] - lowest[-1] < tolerance:
            raise StopIteration
        return value.item(), torch.autograd.grad(value, point)[0].flatten().double().numpy()

    # If the line search leaves the domain, the best point so far stands.
    with suppress(FloatingPointError, torch.linalg.LinAlgError, StopIteration):
        first = evaluate(start.clone())
        # SciPy's first step has length 1. In this unit no entries of it add up to more than that.
        unit = float(np.linalg.norm(first[1]) / max(1, np.abs(first[1]).sum()))

        def at(step: np.ndarray) -> tuple[float, np.ndarray]:
            moved = start + torch.from_numpy(unit * step).to(start).view(start.shape)
            value, gradient = evaluate(moved) if step.any() else first
            return value, unit * gradient

        options = {"maxiter": max_iterations, "maxcor": 20, "ftol": 0, "gtol": 0}
        optimize.minimize(at, np.zeros(start.numel()), jac=True, method="L-BFGS-B", options=options)
    return best, lowest[-1]
