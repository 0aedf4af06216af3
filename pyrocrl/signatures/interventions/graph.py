"""Which edges the data support."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.signatures.interventions.structure import Structure

# The log prior odds against an edge.
_SPARSITY = 2.0
# The share of a factor's noise variance that a parent must explain, by whether mechanisms are non-linear. With many
# rows, anything smaller is significant but more likely an error of the decoder or the features than a cause.
_MIN_GAIN = {False: 0.002, True: 0.01}
# Likewise the share of its whole variance, which matters where an equation has almost no noise.
_MIN_SHARE = 3e-4
# What curved mechanisms must gain, in twice the log-likelihood of a row, beyond their cost in parameters.
_MIN_CURVATURE = 0.02


class Graph(NamedTuple):
    """Each edge's ``probability``, 0 where there is none, and the covariance of the frame's shears given the edges."""

    probability: Tensor
    shear_covariance: Tensor


def is_nonlinear(structure: Structure) -> bool:
    """Whether non-linear mechanisms explain these factors clearly better than linear ones."""
    straight = replace(structure, nonlinear=False).with_best_order()
    curved = replace(straight, nonlinear=True)
    terms = sum(int(curved.regressions.allowed(parents).sum()) for parents in curved.parents.T)

    def log_noise(fit: Structure) -> float:
        # Without the floor, the encoder's slight errors would pass for curvature in nearly exact equations.
        variances = [fit.regressions.fit(j, fit.parents[:, j], ~hit)[1] for j, hit in enumerate(fit.own.T)]
        return sum(math.log(variance + 100 * _MIN_SHARE) for variance in variances)

    return log_noise(straight) - log_noise(curved) > _MIN_CURVATURE + 2 * terms / len(structure.codes)


def without_weak_edges(structure: Structure) -> Structure:
    """Drop, one at a time, the parents that do not pay for their parameters even if the frame is exact."""
    regressions, parents = structure.regressions, structure.parents.clone()
    without, optional = ~torch.eye(len(parents)).bool(), ~_required(structure)

    def cost(j: int, candidates: Tensor) -> float:
        natural = ~structure.own[:, j]
        variance = regressions.fit(j, candidates, natural)[1] + _MIN_SHARE * int(candidates.sum())
        return int(structure.counts[natural].sum()) * math.log(variance) + 4 * int(
            regressions.allowed(candidates).sum()
        )

    for j in range(len(parents)):
        while (spare := parents[:, j] & optional[:, j]).any():
            fewer = min((parents[:, j] & others for others in without[spare]), key=lambda rest: cost(j, rest))
            if cost(j, fewer) > cost(j, parents[:, j]):
                break
            parents[:, j] = fewer
    return replace(structure, parents=parents)


def learn_graph(structure: Structure, forbidden: Tensor | None = None) -> Graph:
    """Order the factors, then prune by Wald tests that allow for the uncertainty of the frame.

    An error in the frame looks exactly like a weak edge, so tests that took the factors as known would find many.
    An edge's probability is its approximate posterior against the same graph without it.
    """
    structure = structure.with_best_order()
    if forbidden is not None:
        structure = replace(structure, parents=structure.parents & ~forbidden)
    structure = without_weak_edges(structure)
    values, covariance, terms = structure.estimates()
    count, rows = int(structure.shears.sum()), len(structure.codes)
    parents, alive = structure.parents.clone(), torch.ones(len(terms), dtype=torch.bool)

    cost = structure.regressions.cost

    def members(i: int, j: int) -> Tensor:
        return (alive & (terms[:, 0] == j) & structure.regressions.inputs[terms[:, 1], i]).nonzero().flatten() + count

    def log_odds(i: int, j: int) -> float:
        if _required(structure)[i, j]:
            return math.inf
        group = members(i, j)
        wald = float(values[group] @ torch.linalg.solve(covariance[group][:, group], values[group]))
        others, natural = parents[:, j] & (torch.arange(len(parents)) != i), ~structure.own[:, j]
        given_frame = cost(j, others, natural) - cost(j, parents[:, j], natural)
        # Beyond the first, an edge's terms are overlapping bumps that are far from free, and are charged less.
        charge = math.log(rows) + 3 * (len(group) - 1)
        return (min(wald, given_frame - rows * _MIN_GAIN[structure.nonlinear]) - charge) / 2 - _SPARSITY

    while odds := {(i, j): log_odds(i, j) for i, j in parents.nonzero().tolist()}:
        weakest = min(odds, key=lambda edge: odds[edge])
        if odds[weakest] > 0:
            break
        group = members(*weakest)
        gain = torch.linalg.solve(covariance[group][:, group], covariance[group]).T
        values, covariance = values - gain @ values[group], covariance - gain @ covariance[group]
        parents[weakest], alive[group - count] = False, False

    probability = torch.zeros(parents.shape).double()
    for (i, j), value in odds.items():
        probability[i, j] = torch.tensor([value, _responds(structure, parents[:, j], i, j)]).sigmoid().prod()
    probability[_required(structure) & parents] = 1
    free = structure.shears.flatten()
    shear_covariance = torch.zeros(len(free), len(free)).double()
    shear_covariance.masked_scatter_(free[:, None] & free, covariance[:count, :count])
    return Graph(probability * (probability > 0.5), shear_covariance)


def _required(structure: Structure) -> Tensor:
    return torch.zeros_like(structure.parents) if structure.required is None else structure.required


def _responds(structure: Structure, parents: Tensor, i: int, j: int) -> float:
    """The log odds that j follows i when i is intervened on, rather than sharing a hidden cause with it."""
    natural = ~structure.own[:, j]
    moved = natural & structure.own[:, i]
    if not moved.any():
        return math.inf
    regressions, others, elsewhere = (
        structure.regressions,
        parents & (torch.arange(len(parents)) != i),
        natural & ~moved,
    )
    confounded = regressions.cost(j, parents, elsewhere) + regressions.transfer_cost(j, others, elsewhere, moved)
    return (confounded - regressions.cost(j, parents, natural)) / 2
