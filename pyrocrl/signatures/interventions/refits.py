"""The factors, targets and edges that the experiments give again on other blocks of rows."""

from collections.abc import Callable
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.inference.crossfit import NUM_FOLDS
from pyrocrl.io.rows import Rows
from pyrocrl.signatures.base import Factors, Identification
from pyrocrl.signatures.refits import agreement, found_again, refit_rows, standardize

Identify = Callable[[Tensor, Rows, Identification], Identification]


def refit_evidence(identify: Identify, factors: Factors, blocks: list[list[int]], num_labels: int) -> dict[str, Any]:
    """Each factor's ``stability``, and masks of the targets and edges that most refits do not find.

    A refit has fewer rows, so it speaks of a label's targets only if it finds that label to act at all.
    """
    rows, scale = refit_rows(factors.rows, factors.z), factors.z.std(0)
    dim, error = len(scale), factors.error / scale.outer(scale)
    hits, edges = [torch.zeros(num_labels, dim).bool()], [torch.zeros(dim, dim).bool()]

    def solve(codes: Tensor, some: Rows, fitted: Tensor) -> list[Tensor]:
        found = identify(codes, some, Identification().having(error=fitted.inverse().T @ error @ fitted.inverse()))
        assert found.directions is not None
        order = linear_sum_assignment((normalize(fitted, dim=0).T @ found.directions.float()).abs(), maximize=True)[1]
        hits.append(found.evidence["kinds"][:, order] > 0)
        edges.append(found.evidence["parents"][order][:, order])
        return [found.directions[:, block] for block in found.groups]

    z = standardize(rows.get("z"))
    stability, votes = agreement(z, found_again(solve, z, rows.having(z=None), blocks)), torch.stack(hits)
    return {
        "stability": stability,
        "lost_targets": 2 * votes.sum(0) < votes.any(2, keepdim=True).sum(0),
        "lost_edges": 2 * torch.stack(edges).sum(0) < NUM_FOLDS,
    }
