"""The discrete choices of an SCM under experiments, given its factors: the causal order, the edges and the kinds."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions.moments import Moments

if TYPE_CHECKING:
    from pyrocrl.signatures.interventions.evidence import Equations

# The prior odds of each `Kind` against none, for a label's main target, before the labels are seen.
_ODDS = torch.tensor([1.0, 0.1, 0.1, 0.0, 0.2, 0.05], dtype=torch.float64)
# Least effects, since with many rows any misfit is significant. A change of spread or slopes must gain this many nats
# a row, on a label's main target and on any other.
_LEAST_GAIN, _LEAST_FURTHER_GAIN = 0.01, 0.15
# A shift must be this many standard deviations, plus this share of the move that the usual equation predicts.
_LEAST_SHIFT = 0.12
# A parent must explain this share of its child's noise, which under curved mechanisms only features approximate.
_LEAST_SHARE, _LEAST_CURVED_SHARE = 0.002, 0.01


class Said(NamedTuple):
    """What is known beforehand: each label's ``kinds`` or 0, its ``targets``, the ``idle`` labels, and edges.

    ``tails`` is how many times noisier each factor's sample variance is than a normal's. Labels that surely ``act``
    have a target, even if their rows are too dependent to show which.
    """

    kinds: Tensor
    targets: Tensor
    idle: Tensor
    required: Tensor
    forbidden: Tensor
    tails: Tensor
    act: Tensor

    @classmethod
    def nothing(cls, num_labels: int, dim: int) -> "Said":
        no, edges = torch.zeros(num_labels, dim).bool(), torch.zeros(dim, dim).bool()
        return cls(no[:, 0].long(), no, no[:, 0], edges, edges, torch.ones(dim), no[:, 0])


def grams(moments: Moments, within: Tensor, between: Tensor) -> Tensor:
    """The features' scatter for each factor's equation, ``(factors, features, features)``.

    ``within`` and ``between`` are labels by factors: the rows for which a label's covariance and its mean count.
    """
    centred = moments.means - (between.T @ moments.means / between.sum(0)[:, None])[:, None]
    scatter = torch.tensordot(within.T, moments.covariances, 1) + (between.T[..., None] * centred).mT @ centred
    return torch.cat([scatter, within.sum(0)[:, None, None].expand(-1, 1, scatter.shape[2])], 1)


def regress(scatter: Tensor, inputs: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regressions on the features of ``parents``, ``(..., factors, factors)``, from their `grams`.

    Returns the weights, features by factors, and each equation's cost in twice the negative log-likelihood.
    """
    dim, (scatter, counts) = parents.shape[-1], (scatter[:, :-1], scatter[:, -1, 0])
    used = (~parents).mT.to(scatter) @ inputs.T.to(scatter) == 0
    each = torch.arange(dim)
    across = scatter[each, each] * used
    found = torch.linalg.solve(scatter * (used[..., None] & used[..., None, :]) + 0.01 * torch.eye(len(inputs)), across)
    left = (scatter[each, each, each] - (found * across).sum(-1)) / counts
    return found.mT, counts * (left.clamp_min(0) + 1e-3).log()


@torch.no_grad()
def best_order(scatter: Tensor, inputs: Tensor, parents: Tensor, allowed: Tensor, required: Tensor) -> Tensor:
    """Move single factors to their best place until none gains a nat. Every earlier factor becomes a parent.

    This is the ordering search of Teyssier and Koller (2005), with insertions in place of swaps.
    """
    dim, order = len(parents), causal_order(parents)

    def before(orders: list[list[int]]) -> Tensor:
        place = torch.tensor(orders).argsort(1)
        return (place[:, :, None] < place[:, None]) & allowed

    for _ in range(dim):
        start = order
        for j in start:
            rest = [i for i in order if i != j]
            orders = [order] + [[*rest[:place], j, *rest[place:]] for place in range(dim)]
            graphs = before(orders)
            costs = regress(scatter, inputs, graphs)[1].sum(1) + 1e9 * (required & ~graphs).sum((1, 2))
            order = orders[int(costs.argmin())] if costs.min() < costs[0] - 2 else order
        if order == start:
            break
    return before([order])[0]


def causal_order(parents: Tensor) -> list[int]:
    return ancestors(parents).sum(0).argsort(stable=True).tolist()


def ancestors(parents: Tensor) -> Tensor:
    """The transitive closure: entry (i, j) says that a directed path leads from i to j."""
    for _ in range(len(parents).bit_length()):
        parents = parents | (parents.float() @ parents.float() > 0)
    return parents


@torch.no_grad()
def edge_odds(scatter: Tensor, inputs: Tensor, parents: Tensor, required: Tensor) -> Tensor:
    """Drop parents, the weakest of each factor first. Return the log odds by BIC of each edge left, and else -inf."""
    dim, counts, curved = len(parents), scatter[:, -1, 0], len(inputs) > len(parents)
    while True:
        graphs = torch.cat([parents[None], parents & ~torch.eye(dim).bool()[..., None]])
        costs = regress(scatter, inputs, graphs)[1]
        terms = ((~graphs).mT.double() @ inputs.T.double() == 0).sum(2)
        # Beyond the first, an edge's terms are overlapping features that are far from free, and are charged less.
        charge = (
            counts.log() + 3 * (terms[0] - terms[1:] - 1) + counts * (_LEAST_CURVED_SHARE if curved else _LEAST_SHARE)
        )
        odds = ((costs[1:] - costs[0] - charge) / 2).masked_fill(required | ~parents, math.inf)
        weakest = (odds == odds.amin(0)) & (odds < 0)
        if not weakest.any():
            return odds.masked_fill(~parents, -math.inf)
        parents = parents & ~weakest


def best_kinds(cells: Tensor, equations: "Equations", said: Said, curved: bool) -> tuple[Tensor, Tensor]:
    """Enumerate each label's effect on each factor, under a prior whose rates are learned from all labels.

    Returns the likeliest kinds, and the log prior of all, which includes the least effects.
    """
    moments, left, dim = equations.moments, equations.residuals, cells.shape[1]
    counts, means = moments.counts[:, None], moments.means[:, :dim]
    alters = ~is_kind(torch.arange(len(Kind)), Kind.NONE, Kind.SHIFT)
    discount = (cells - cells[..., [Kind.SHIFT]]).clamp_min(0) * (1 - 1 / said.tails[:, None])
    least = -(discount + _LEAST_GAIN * counts[..., None]) * alters
    least[..., Kind.SOFT] -= _LEAST_GAIN * counts
    slight = left.means.abs() < _LEAST_SHIFT * (1 + curved) * (1 + (means - left.means).abs())
    least[..., Kind.SHIFT].masked_fill_(slight, -math.inf)
    least[..., Kind.SOFT].masked_fill_(~equations.weight.any(0), -math.inf)
    least[..., Kind.IMPERFECT] = -math.inf
    gains = (cells + least)[..., 1:].amax(2) - cells[..., 0]
    main = torch.where(said.targets.any(1, keepdim=True), said.targets, gains == gains.amax(1, keepdim=True))
    least -= _LEAST_FURTHER_GAIN * counts[..., None] * (~main[..., None] & alters)
    least[..., 1:].masked_fill_((said.idle | (counts[:, 0] == 0))[:, None, None], -math.inf)
    least[0, :, 1:] = -math.inf
    log_prior = least + _shared_odds(cells + least, main, said.targets)
    kinds = (cells + log_prior).argmax(2)
    lacking = (said.act & ~kinds.any(1))[:, None] & main
    return _as_said(kinds.where(~lacking, (cells + log_prior)[..., 1:].argmax(2) + 1), said.kinds, main), log_prior


def _shared_odds(cells: Tensor, main: Tensor, declared: Tensor) -> Tensor:
    """Empirical Bayes for the log odds of each kind on a label's ``main`` target, and on its other factors."""
    dim, odds = cells.shape[1], _ODDS.expand_as(cells) / cells.shape[1]
    for _ in range(10):
        chance = (odds.log() + cells).softmax(2)[1:]
        first, others = ((chance * mask[1:, :, None]).sum((0, 1)) for mask in (main, ~main))
        first, others = (first + 10 * _ODDS) / (first[0] + 10) / dim, (others + _ODDS) / (others[0] + 100)
        odds = torch.where(declared[..., None], 30 * _ODDS, torch.where(main[..., None], first, others))
        odds[..., 0] = 1
    return odds.log()


def _as_said(kinds: Tensor, declared: Tensor, main: Tensor) -> Tensor:
    """Give a label's ``main`` targets its ``declared`` kind. Soft may look perfect, and perfect hard."""
    said = declared[:, None].expand(kinds.shape)
    stays = (said == Kind.NONE) | (said == Kind.SOFT) & (kinds == Kind.PERFECT) | ~main | (kinds == Kind.NONE)
    return torch.where(stays | (said == Kind.PERFECT) & (kinds == Kind.HARD), kinds, said)
