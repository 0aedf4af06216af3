"""Whether factors fill a box: each has ends, every corner is reached, and no turned box fits as well."""

import math
from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
import torch
from scipy.stats import norm
from torch import Tensor

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import MAX_TAIL, MIN_CONTRAST, MIN_CORNER
from pyrocrl.geometry.outliers import remote_rows

_MIN_ROWS = 300
_MAX_PARTNER_SETS = 45

_LABELS = "With labels, Interventional, MultiDomain and AuxiliaryICA need no box."
CAVEAT = (
    "A linear causal model with bounded noises looks exactly like independent support. If the factors cause each "
    "other linearly, those found here are their noises."
)


def assess_support(z: Tensor, names: Sequence[str], again: Tensor | None = None) -> Assessment:
    """Test factors ``z``. The limits are set against what independent copies, or a normal law, would show.

    With many factors, a search finds faces in the very rows that it sees, even if their law is normal. So faces must
    also show in the factors ``again``, whose box was fitted to other rows.
    """
    claims = [Claim(IDENTIFIED, "It is bounded, and its range does not depend on the other factors.")] * z.shape[1]
    some = torch.randperm(len(z))[:SOLVER_ROWS]
    if len(z) < _MIN_ROWS:
        finding, advice = f"{len(z)} rows are too few to show the edges of the support.", "Add rows."
        check = Check("There are enough rows", "rows", len(z), _MIN_ROWS, False, finding, advice, range(z.shape[1]))
        return Assessment(claims, [check], [CAVEAT])
    some = some[~remote_rows(z[some])]
    columns = _standardized(z[some])
    checks = _faces(columns, names)
    if again is not None:
        # A refit may find a better box than the fit did, which would say nothing for the factors as they are.
        pairs = zip(checks, _faces(_standardized(again[some]), names), strict=True)
        checks = [min(pair, key=lambda check: check.margin) for pair in pairs]
    dim = len(columns)
    return Assessment(claims, checks[:dim] + (_corners(columns, names) + checks[dim:] if dim > 1 else []), [CAVEAT])


def _standardized(z: Tensor) -> np.ndarray:
    return ((z - z.mean(0)) / z.std(0).clamp_min(1e-12)).T.contiguous().numpy()


def _faces(columns: np.ndarray, names: Sequence[str]) -> list[Check]:
    """The checks that the search for a box can overfit. It never seeks to fill corners."""
    return [_ends(columns, j, names) for j in range(len(columns))] + _frames(columns, names)


def _ends(columns: np.ndarray, j: int, names: Sequence[str]) -> Check:
    """How far the longer tail reaches beyond the middle 90%, over how far a normal's would."""
    ordered, skipped = np.sort(columns[j]), max(2, columns.shape[1] // 1000 - 1)
    low, high = np.quantile(ordered, [0.05, 0.95])
    reach = max(low - ordered[skipped], ordered[-1 - skipped] - high) / max(high - low, 1e-6)
    tail = float(reach / ((norm.isf((skipped + 0.7) / len(ordered)) / norm.isf(0.05) - 1) / 2))
    finding = f"{names[j]} shows no edge: its tail is {tail:.2f} times as long as a normal's."
    advice = f"It is unbounded or too noisy. {_LABELS}"
    return Check("The support is bounded", names[j], tail, MAX_TAIL, True, finding, advice, [j])


def _corners(columns: np.ndarray, names: Sequence[str]) -> list[Check]:
    """For each factor, the rows in its emptiest corner with one or two others, over those there if it is shuffled.

    Triples matter because every pairwise projection of a tetrahedron can be a full square.
    """
    dim, size = columns.shape
    low, high = np.quantile(columns, [0.002, 0.998], axis=1, keepdims=True)
    unit = ((2 * columns - low - high) / np.maximum(high - low, 1e-6)).astype(np.float32)
    expected, rng, checks = max(40, size // 50), np.random.default_rng(0), []
    shares: list[dict[tuple[int, ...], float]] = [{} for _ in range(dim)]
    for j, own in enumerate(shares):
        others = [i for i in range(dim) if i != j]
        pairs, shuffled = list(combinations(others, 2)), rng.permutation(unit[j])
        for partners in [(i,) for i in others] + [pairs[i] for i in rng.permutation(len(pairs))[:_MAX_PARTNER_SETS]]:
            rest = np.array(list(product([1, -1], repeat=len(partners))), np.float32) @ unit[list(partners)]
            real, free = (np.concatenate([rest + column, rest - column]) for column in (unit[j], shuffled))
            # The slack keeps a slightly tilted cluster of a discrete factor inside its corner.
            edge = np.partition(free, -expected, axis=1)[:, [-expected]] - 0.02
            own[partners] = float(((real >= edge).sum(1) / (free >= edge).sum(1)).min())
    for i, j in combinations(range(dim), 2):  # an empty corner belongs to both
        shares[i][j,] = shares[j][i,] = min(shares[i][j,], shares[j][i,])
    for j, own in enumerate(shares):
        worst = min(own, key=own.__getitem__)
        partners_named = " and ".join(names[i] for i in worst)
        finding = f"The range of {names[j]} depends on {partners_named}: a corner of their box is empty."
        advice = f"If that combination is only rare, add rows. {_LABELS}"
        assumption, subject = "The support is a product", f"{names[j]} with {partners_named}"
        checks.append(Check(assumption, subject, own[worst], MIN_CORNER, False, finding, advice, [j], True))
    return checks


def _frames(columns: np.ndarray, names: Sequence[str]) -> list[Check]:
    """For each factor, the least growth in the log area of a pair's box when the box is turned. A ball's has none."""
    dim, size = columns.shape
    count, contrast = max(8, size // 250), np.full((dim, dim), np.inf)
    for i, j in combinations(range(dim), 2):
        correlation = float(np.clip(columns[i] @ columns[j] / size, -0.999, 0.999))
        white = np.stack([columns[i], (columns[j] - correlation * columns[i]) / math.sqrt(1 - correlation**2)])
        angles = np.radians([0, 30, 45, 60])[:, None] + [0, math.acos(correlation)]
        along = np.partition(np.stack([np.cos(angles), np.sin(angles)], -1) @ white, [count, size - count - 1])
        areas = np.log(along[..., -count:].mean(-1) - along[..., :count].mean(-1) + 1e-9).sum(1)
        contrast[i, j] = contrast[j, i] = areas[1:].min() - areas[0]
    checks = []
    for j, i in enumerate(contrast.argmin(1)):
        finding = f"{names[j]} and {names[i]} could be turned into each other: a turned box fits them as well."
        assumption, subject = "The box has one orientation", f"{names[j]} with {names[i]}"
        checks.append(
            Check(assumption, subject, float(contrast[j, i]), MIN_CONTRAST, False, finding, _LABELS, [j], True)
        )
    return checks
