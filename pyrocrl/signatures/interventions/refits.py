"""The factors, targets and edges that the experiments give again on other blocks of rows."""

from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.inference.crossfit import NUM_FOLDS
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.refits import agreement, found_again, refit_rows, solver, standardize


def refit_evidence(signature: Signature, factors: Factors) -> dict[str, Any]:
    """Each factor's ``stability``, and masks of the targets and edges that most refits do not find.

    A refit has fewer rows, so it speaks of a label's targets only if it finds that label to act at all.
    """
    rows, dim = refit_rows(factors.rows, factors.z), len(factors.names)
    hits, edges = [torch.zeros(len(signature.setting.labels), dim).bool()], [torch.zeros(dim, dim).bool()]

    def note(found: Identification, fitted: Tensor) -> None:
        assert found.directions is not None
        order = linear_sum_assignment((normalize(fitted, dim=0).T @ found.directions.float()).abs(), maximize=True)[1]
        hits.append(found.evidence["kinds"][:, order] > 0)
        edges.append(found.evidence["parents"][order][:, order])

    z, solve = standardize(rows.get("z")), solver(signature, factors, note=note)
    again, votes = found_again(solve, z, rows.having(z=None), signature.found.groups), torch.stack(hits)
    return {
        "stability": agreement(z, again),
        "lost_targets": 2 * votes.sum(0) < votes.any(2, keepdim=True).sum(0),
        "lost_edges": 2 * torch.stack(edges).sum(0) < NUM_FOLDS,
    }
