"""Which noise axis each label of a screen hits, and how, when no label has the rows for a covariance.

The labels that cut one factor loose share its direction, whatever their means and spreads. So a mixture over the
labels, fitted by EM, finds that direction from all their rows together.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.models.equations import Kind

_KINDS = (Kind.SHIFT, Kind.PERFECT, Kind.HARD)
# The prior of a label's variance, as a share of its factor's in the control, and the rows that this prior is worth.
_VARIANCES = ((0.7, 2.0), (0.005, 4.0))
# The prior spread of a move, in the control's standard deviations.
_MOVE = 2.0
_ROUNDS = 15


class Hits(NamedTuple):
    """Each label's likeliest ``axis`` and ``kind``, and its factor's ``spread``; and the factors' ``directions``."""

    axis: Tensor
    kind: Tensor
    spread: Tensor
    directions: Tensor


def hits_of(means: Tensor, within: Tensor, env: Tensor, usable: Tensor) -> Hits:
    """``means`` by label and the rows ``within`` their labels are on noise axes, on which the control is white."""
    (num_labels, dim), counts = means.shape, env.bincount(minlength=len(means)).double()[:, None]
    scatter = torch.stack([torch.zeros_like(means).index_add(0, env, within * each[:, None]) for each in within.T], 1)
    own, freedom = scatter.diagonal(dim1=1, dim2=2), (counts - 1).clamp_min(0)
    unhit = own + counts * means.square()
    directions, shares = torch.eye(dim).double(), torch.tensor([0.01, 1, 0.01]).double().expand(dim, -1) / dim
    for _ in range(_ROUNDS):
        left, usual = (directions * (scatter @ directions)).sum(1), directions.square().sum(0)
        costs, precisions = [own + _move_cost(means, counts, torch.ones(()), usual)], []
        for share, worth in _VARIANCES:
            prior, total = worth * share * usual, freedom + worth
            precisions.append(total / (left + prior))
            constant = 2 * math.lgamma(worth / 2) - 2 * (total / 2).lgamma() - freedom * math.log(2)
            spread = total * (left + prior).log() - worth * prior.log() + constant
            costs.append(spread + _move_cost(means @ directions, counts, 1 / precisions[-1], usual))
        odds = shares.log() + (unhit[..., None] - torch.stack(costs, -1)) / 2
        chance = torch.cat([odds.flatten(1), torch.zeros_like(counts)], 1).softmax(1) * usable[:, None]
        missed, chance = chance[:, -1].sum(), chance[:, :-1].view(num_labels, dim, -1)
        shares = (chance.sum(0) + 0.1) / (missed + 0.1 * num_labels)
        weights = (chance[..., 1:] * torch.stack(precisions, -1)).sum(-1)
        columns = (torch.einsum("lj,lab->jab", weights, scatter) + torch.eye(dim)).inverse().diagonal(dim1=0, dim2=2)
        directions = columns / columns.diagonal()
    labels, axis = torch.arange(num_labels), chance.sum(-1).argmax(1)
    sure, kind = chance[labels, axis].max(1)
    return Hits(axis, torch.tensor(_KINDS)[kind] * (sure > 0.5), precisions[0][labels, axis].rsqrt(), directions)


def _move_cost(means: Tensor, counts: Tensor, variance: Tensor, usual: Tensor) -> Tensor:
    total = variance + counts * _MOVE**2 * usual
    return counts * means.square() / total + total.log()
