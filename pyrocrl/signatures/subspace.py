"""The factors' subspace among nuisance: a signature proposes and scores directions, and a null says when to stop."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.geometry.subspaces import complement
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.wide_code import Wide, curves_of

# A direction of which the factors found so far explain this share, by curves and products, is no new factor.
_EXPLAINED = 0.8

# From a wide code and its rows to directions on it, as columns.
Proposal = Callable[[Wide, Rows], Tensor]


class Searcher(Protocol):
    """The part of `pyrocrl.signatures.Signature` that a search uses."""

    def proposals(self, wide: Wide, rows: Rows) -> Sequence[Proposal]: ...
    def contrast(self, values: Tensor, rows: Rows) -> Tensor: ...
    def null(self, wide: Wide, rows: Rows) -> tuple[Wide, Rows]: ...


def select_subspace(signature: Searcher, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
    """Projection pursuit with deflation (Friedman, 1987). Return up to ``count`` directions, less those ``taken``.

    Each round asks the proposals in turn, among the directions that are no functions of those found. A direction is
    kept if its contrast exceeds 1, the least that matters, and clearly what the same proposal reaches under the null.
    The null is drawn once for each proposal, at the widest, where chance does best.
    """
    some, found, bounds = rows.some(SOLVER_ROWS), normalize(taken, dim=0), dict[int, float]()
    wide, rows = wide.select(some), rows[some]

    def scored(proposal: Proposal, wide: Wide, rows: Rows) -> tuple[Tensor, Tensor]:
        directions = normalize(proposal(wide, rows), dim=0)
        return directions, signature.contrast(wide.codes @ directions, rows)

    while found.shape[1] < count and (rest := without_functions_of(found, wide.codes)).shape[1]:
        costs, axes = torch.linalg.eigh(rest.T / wide.scale.square() @ rest)
        inner = Wide(wide.codes @ rest @ axes, costs.rsqrt())
        for k, proposal in enumerate(signature.proposals(inner, rows)):
            directions, scores = scored(proposal, inner, rows)
            if (scores > 1).any() and k not in bounds:
                bounds[k] = 1.2 * float(scored(proposal, *signature.null(inner, rows))[1].max()) + 0.3
            if (kept := scores > max(1, bounds.get(k, 1))).any():
                break
        else:
            break
        found = torch.cat([found, rest @ axes @ directions[:, kept][:, scores[kept].argsort(descending=True)]], 1)
    return found[:, taken.shape[1] : count]


def without_functions_of(found: Tensor, codes: Tensor) -> Tensor:
    """An orthonormal basis of the directions that are not those ``found``, nor mostly curves or products of them."""
    rest = complement(found)
    if not found.shape[1] or not rest.shape[1]:
        return rest
    features = curves_of(codes @ found)
    sizes, axes = torch.linalg.eigh(features.T @ features)
    kept = sizes > 1e-6 * sizes[-1]
    predicted = ((features @ (axes[:, kept] / sizes[kept].sqrt())).T @ (codes @ rest).double()).float()
    shares, axes = torch.linalg.eigh(predicted.T @ predicted / len(codes))
    return rest @ axes[:, shares < _EXPLAINED]
