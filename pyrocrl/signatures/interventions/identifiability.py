"""Which factors the experiments identify singly, and which only up to their ancestors."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression
from pyrocrl.models.equations import Kind, is_kind

# The share of a factor's treated rows that must be of a kind before that kind says anything of the factor.
_TELLING_SHARE = 0.2
# The log odds at which a graph counts as its own transitive closure.
_CLOSED_ODDS = 2.3
# The weight of a chain of two edges below which the edge that closes it could go unseen.
_VISIBLE_CHAIN = 0.05


class Identifiability(NamedTuple):
    """Masks of the factors that the experiments identify singly, and up to their ancestors."""

    identified: Tensor
    ancestral: Tensor


def identifiability(
    kinds: Tensor,
    counts: Tensor,
    alone: Tensor,
    declared: Tensor,
    solved: Tensor,
    closed: bool = False,
    roots: Tensor | None = None,
) -> Identifiability:
    """``solved`` masks the factors that are identified if the labels that seem to cut them loose really do.

    They are doubted where other labels are soft, or the graph is ``closed``. Known ``roots`` are their own noise.
    """
    kinds = kinds * (counts > 0)[:, None]
    said, cut, hit = declared[:, None], is_kind(kinds, Kind.HARD, Kind.PERFECT), kinds > 0

    def rows(mask: Tensor) -> Tensor:
        return (mask * counts[:, None]).sum(0)

    soft = rows((kinds == Kind.SOFT) | (kinds == Kind.PERFECT) & (said == Kind.SOFT))
    sure = (kinds == Kind.HARD) | (kinds == Kind.PERFECT) & (said == Kind.PERFECT)
    seen = (cut & alone[:, None]).any(0) | (rows(cut) >= _TELLING_SHARE * rows(hit)) & cut.any(0)
    undoubted = (soft <= _TELLING_SHARE * rows(cut)) & (not closed)
    identified = solved & seen & ((sure & alone[:, None]).any(0) | (rows(sure) > soft) | undoubted)
    marked = marking(kinds).any(0) & ~(kinds == Kind.IMPERFECT).any(0)
    identified |= marked & (False if roots is None else roots)
    return Identifiability(identified, marked & ~identified)


def marking(kinds: Tensor) -> Tensor:
    """Mask the cells that mark a direction out: a label's only one, or its only one that is no shift."""
    hit, altered = kinds > 0, (kinds > 0) & (kinds != Kind.SHIFT)
    return hit & (hit.sum(1, keepdim=True) == 1) | altered & (altered.sum(1, keepdim=True) == 1)


def is_closed(control: Tensor, edges: Tensor, kinds: Tensor) -> bool:
    """Whether far more chains i -> j -> k, whose j seems cut loose, have the edge i -> k than chance would give.

    Interventions that only weaken a factor's causes, if taken for perfect ones, leave the transitive closure in place
    of the graph, and each edge that they add has the sign of its chains. ``control`` holds standardised factors.
    """
    dim, weights = len(edges), torch.zeros(edges.shape).to(control)
    for j, parents in enumerate(edges.T):
        weights[parents, j] = affine_regression(control[:, parents], control[:, [j]])[0][:, 0]
    chains = (weights * ((kinds == Kind.PERFECT).any(0) & ~(kinds == Kind.HARD).any(0))) @ weights
    density = (int(edges.sum()) + 1) / (dim * (dim - 1) / 2 + 2)
    # The log odds of an edge against its chains' sign, of none, and of one with that sign.
    odds = torch.tensor([0.1 / (density / 2), 0.1 / (1 - density), 0.8 / (density / 2)]).log()
    seen = (weights * chains).sign().long()[chains.abs() > _VISIBLE_CHAIN]
    return density < 0.9 and float(odds[seen + 1].sum()) > _CLOSED_ODDS


def separable(kinds: Tensor) -> Tensor:
    """Mask the factors that the labels which cut them loose tell from every other.

    Factors that are always cut together could be rotated into each other. A pin shows only a span, so a pinned factor
    could also take in any other that is pinned whenever it is.
    """
    cut, pinned = is_kind(kinds, Kind.HARD, Kind.PERFECT), kinds == Kind.HARD
    distinct = (cut[:, :, None] == cut[:, None]).all(0).sum(0) == 1
    alone = (pinned[:, :, None] >= pinned[:, None]).all(0).sum(0) == 1
    return cut.any(0) & distinct & (alone | (kinds == Kind.PERFECT).any(0))
