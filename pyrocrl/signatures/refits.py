"""Factors found again from scratch, so that no row judges a direction that it helped to choose."""

from collections.abc import Callable, Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MAX_REFIT_ERROR
from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.io.rows import Rows

NUM_REFITS = 12
_MAX_REFIT_ROWS = 1500
_MIN_LABEL_ROWS = 50

Blocks = Sequence[Sequence[int]]
# From white codes, their rows and the fitted directions, to the directions of each block that it finds.
Solver = Callable[[Tensor, Rows, Tensor], Sequence[Tensor]]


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


def refit_errors(solve: Solver, rows: Rows, blocks: Blocks, rate: float = 0.5) -> Tensor:
    """Draws of the error in the shears of standardised factors ``rows.x``, from refits on random parts of the rows.

    That error falls as the number of rows to the power of ``rate``, so a part's deviation is scaled to the whole's.
    """
    errors, dim = [], rows.x.shape[-1]
    for _ in range(NUM_REFITS):
        part = _part(rows)
        try:
            errors.append(shear_of(solve, rows, part, blocks) / ((len(rows) / len(part)) ** (2 * rate) - 1) ** 0.5)
        except (ValueError, torch.linalg.LinAlgError):  # so few rows fix nothing
            errors.append(torch.randn(dim, dim).fill_diagonal_(0))
    return torch.stack(errors)


def _part(rows: Rows) -> Rows:
    """Half of the rows at most, with its share of the measured ones and of each label. Tiny labels go whole."""
    order, size = torch.randperm(len(rows)), min(len(rows) // 2, _MAX_REFIT_ROWS)
    if "measured" in rows.tensors:
        return rows[order[rows.get("measured")[order].isnan().all(1).int().argsort(stable=True)][::2]]
    if "env" not in rows.tensors:
        return rows[order[:size]]
    counts = rows.env.bincount()
    if len(counts) > _MAX_REFIT_ROWS // _MIN_LABEL_ROWS and counts.median() < 2 * _MIN_LABEL_ROWS:
        part = rows[torch.randperm(len(counts))[rows.env].argsort()[: min(len(rows) // 2, 4 * size)]]
    else:
        size = min(len(rows) // 2, max(size, _MIN_LABEL_ROWS * len(counts)))
        part = rows[order[rows.env[order].argsort(stable=True)][torch.linspace(0, len(rows) - 1, size).long()]]
    return part.having(env=part.env.unique(return_inverse=True)[1])


def shear_of(solve: Solver, rows: Rows, part: Rows, blocks: Blocks) -> Tensor:
    """How much of the others each factor takes in when it is solved for in a ``part`` of the rows.

    It is matched to the nearest block of the same size as its own, since turning within a block is no error.
    """
    correlation = covariance(rows.get("x").flatten(0, -2))
    whitener, shear = inverse_root(correlation), torch.zeros_like(correlation)
    spans = [whitener @ span.float() for span in solve(part.get("x") @ whitener, part, whitener.inverse())]
    for block in map(list, blocks if spans else ()):
        gap, own = min(abs(span.shape[1] - len(block)) for span in spans), correlation[:, block]
        alike = [span for span in spans if abs(span.shape[1] - len(block)) == gap]
        options = [span @ torch.linalg.pinv(span.T @ correlation @ span) @ span.T @ own for span in alike]
        best = options[int(torch.stack([(each * own).sum() for each in options]).argmax())]
        shear[:, block] = best / best[block].diagonal().clamp_min(0.3)
    return shear.fill_diagonal_(0)
