"""Factors found again on other rows: for the verdict, and for the error of a frame that has no regular curvature."""

from collections.abc import Callable, Sequence
from copy import copy

import torch
from torch import Tensor

from pyrocrl.budgets import FEW_ROWS, MAX_CELLS
from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MIN_AGREEMENT
from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.inference.crossfit import cross_fit, folds
from pyrocrl.inference.dependence import with_units
from pyrocrl.io.rows import Rows
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.canonical import canonical_blocks

# Budgets: the refits behind a frame's error, and the rows of each.
NUM_REFITS, _REFIT_ROWS = 8, 1500

Blocks = Sequence[Sequence[int]]
# From white codes, their rows and the fitted directions, to the directions of each block that it finds.
Solver = Callable[[Tensor, Rows, Tensor], Sequence[Tensor]]


def solver(
    signature: Signature,
    factors: Factors | None = None,
    warm: bool = False,
    note: Callable[[Identification, Tensor], None] | None = None,
) -> Solver:
    """Solve again, from scratch or, if ``warm``, from the fitted frame. Among nuisance the subspace is as found.

    ``factors`` give the encoder's error. ``note`` is shown each result, with the fitted directions.
    """
    count, mixing, error = sum(map(len, signature.found.groups)), signature.setting.mixing, None
    if factors is not None and factors.error is not None:
        error = factors.error / (scale := factors.z.flatten(0, -2).std(0)).outer(scale)

    def solve(codes: Tensor, rows: Rows, fitted: Tensor) -> list[Tensor]:
        fixed = Identification(fitted[:, :0]).having(start=fitted if warm else None)
        fixed = fixed if error is None else fixed.having(error=fitted.inverse().T @ error @ fitted.inverse())
        proposed = codes @ fitted[:, :count] if mixing.width and count < mixing.latent_dim else None
        found = copy(signature).identify(codes, rows.having(proposed=proposed), fixed)
        if note is not None:
            note(found, fitted)
        return [] if found.directions is None else [found.directions[:, block] for block in found.groups]

    return solve


def standardize(z: Tensor) -> Tensor:
    return (z - z.mean(0)) / z.std(0, correction=0).clamp_min(1e-12)


def refit_rows(rows: Rows, z: Tensor) -> Rows:
    """As many of the rows as refits can afford, with their factors ``z`` and the units that a fold keeps whole."""
    rows = rows.having(z=z)
    rows = rows[rows.some(min(FEW_ROWS, MAX_CELLS // rows.x.shape[1:].numel()))]
    return with_units(rows, rows.get("z") if z.dim() == 2 else rows.get("z")[:, 0])


def found_again(solve: Solver, z: Tensor, rows: Rows, blocks: Blocks) -> Tensor:
    """Each row's standardised factors ``z``, in a frame that was solved for without that row's fold."""
    correlation = covariance(z.flatten(0, -2))
    return cross_fit(lambda seen: z[~seen] @ _refitted(solve, z[seen], rows[seen], correlation, blocks), rows)


def components_again(z: Tensor, rows: Rows, columns: list[int]) -> Tensor:
    """The `agreement` of those ``columns`` that are principal components of the cells, and 0 for the others."""
    own, found = standardize(z.flatten(0, -2)).reshape(z.shape)[..., columns], torch.zeros(z.shape[-1])

    def solve(codes: Tensor, some: Rows, fitted: Tensor) -> Sequence[Tensor]:
        return canonical_blocks(codes, some.x, 0)[0].split(1, 1)

    if columns:
        found[columns] = agreement(own, found_again(solve, own, rows, [[j] for j in range(len(columns))]))
    return found


def agreement(z: Tensor, again: Tensor) -> Tensor:
    """The correlation of each factor with itself as it was found on other rows."""
    return (standardize(z.flatten(0, -2)) * standardize(again.flatten(0, -2))).mean(0).nan_to_num()


def agreement_checks(agreements: Tensor, names: Sequence[str], columns: Sequence[int]) -> list[Check]:
    finding, advice = (
        "{} is not found again when the fit is repeated on other rows.",
        "Add rows, labels or measured rows.",
    )
    values, assumption = agreements.tolist(), "A refit finds the same factor"
    return [
        Check(assumption, names[j], values[j], MIN_AGREEMENT, False, finding.format(names[j]), advice, [j], True)
        for j in columns
    ]


def too_few_rows(z: Tensor) -> list[Check]:
    """A failed check if half of the rows could not bear a refit, and otherwise none."""
    needed = max(100, 10 * z.shape[1])
    finding, everyone = f"{len(z)} rows are too few to show the shape of the factors' law.", range(z.shape[1])
    check = Check("There are enough rows", "rows", len(z), needed, False, finding, "Add rows.", everyone)
    return [] if check.passed else [check]


def refit_errors(solve: Solver, z: Tensor, rows: Rows, blocks: Blocks) -> Tensor:
    """Draws of how much of standardised factor i the true factor j holds, ``(refits, i, j)``.

    This is subsampling (Politis and Romano, 1994): a fit to 1 / k of the rows deviates from the whole's by
    ``sqrt(k - 1)`` times that one's own error.
    """
    rows = with_units(rows, z if z.dim() == 2 else z[:, 0])
    labels = len(rows.env.unique()) if "env" in rows.tensors else 1
    count, errors = max(2, len(z) // max(_REFIT_ROWS, min(50 * labels, 4 * _REFIT_ROWS))), []
    correlation = covariance(z.flatten(0, -2))
    count = min(count, max(2, len(rows.get("unit").unique()) // (4 * labels))) if "unit" in rows.tensors else count
    for _ in range(NUM_REFITS):
        part = folds(rows, count) == 0
        frame = _refitted(solve, z[part], rows[part], correlation, blocks)
        errors.append((frame / frame.diagonal().clamp_min(0.3)).fill_diagonal_(0) / (count - 1) ** 0.5)
    return torch.stack(errors)


def _refitted(solve: Solver, z: Tensor, rows: Rows, correlation: Tensor, blocks: Blocks) -> Tensor:
    """The frame of a solve on these rows, matched to the fitted one.

    Each block is projected on the nearest one of its size, since turning within a block is no error.
    """
    whitener, frame = inverse_root(correlation), torch.eye(len(correlation))
    try:
        spans = [whitener @ span.float() for span in solve(z @ whitener, rows, whitener.inverse())]
    except (ValueError, torch.linalg.LinAlgError):  # so few rows fix nothing
        spans = []
    if not spans:
        return torch.randn_like(frame) if blocks else frame
    for block in map(list, blocks):
        gap, own = min(abs(span.shape[1] - len(block)) for span in spans), correlation[:, block]
        alike = [span for span in spans if abs(span.shape[1] - len(block)) == gap]
        options = [span @ torch.linalg.pinv(span.T @ correlation @ span) @ span.T @ own for span in alike]
        frame[:, block] = options[int(torch.stack([(each * own).sum() for each in options]).argmax())]
    return frame
