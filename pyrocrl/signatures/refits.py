"""Factors found again from scratch, so that no row judges a direction that it helped to choose."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MAX_REFIT_ERROR


def standardize(z: Tensor) -> Tensor:
    return (z - z.mean(0)) / z.std(0, correction=0).clamp_min(1e-12)


def align(directions: Tensor, z: Tensor) -> Tensor:
    """Order, flip and scale ``directions`` so that ``z @ directions`` resembles the standardised factors ``z``."""
    directions = directions / (z @ directions).std(0, correction=0).clamp_min(1e-12)
    correlations = z.T @ z @ directions / len(z)
    order = linear_sum_assignment(correlations.abs().numpy(), maximize=True)[1]
    return directions[:, order] * torch.where(correlations[:, order].diagonal() < 0, -1, 1)


def agreement_checks(z: Tensor, refits: Sequence[Tensor], names: Sequence[str]) -> list[Check]:
    """Test the jackknife estimate of how far each factor's correlation with the truth falls short of 1.

    ``refits`` are aligned directions, each found without one fold of the rows. A single one is from unseen rows.
    """
    agreement = torch.stack([(z * (z @ directions)).mean(0) for directions in refits]).mean(0).tolist()
    assumption, advice, checks = "A refit finds the same factor", "Add rows, or use another signature.", []
    for j, (name, value) in enumerate(zip(names, agreement, strict=True)):
        finding, error = f"{name} moves when it is fitted again on other rows.", max(1, len(refits) - 1) * (1 - value)
        checks.append(Check(assumption, name, error, MAX_REFIT_ERROR, True, finding, advice, [j], True))
    return checks


def too_few_rows(z: Tensor) -> list[Check]:
    """A failed check if half of the rows could not bear a refit, and otherwise none."""
    needed = max(100, 10 * z.shape[1])
    finding, everyone = f"{len(z)} rows are too few to show the shape of the factors' law.", range(z.shape[1])
    check = Check("There are enough rows", "rows", len(z), needed, False, finding, "Add rows.", everyone)
    return [] if check.passed else [check]
