"""Which factors the experiments identify singly, and which only up to their ancestors."""

from typing import NamedTuple

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.tolerances import SIGNIFICANCE
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions.moments import Moments

# The share of a factor's treated rows that must be of a kind before that kind says anything of the factor.
_TELLING_SHARE = 0.2
# The least standard deviation of the labels' log variances that counts as a difference.
_LEAST_LOG_RATIO = 0.3


class Identifiability(NamedTuple):
    """Masks of the factors that the experiments identify singly, and up to their ancestors.

    The ``presumed`` ones among the latter look cut loose. They are fitted so, but soft changes would look the same.
    """

    identified: Tensor
    ancestral: Tensor
    presumed: Tensor


def identifiability(
    kinds: Tensor,
    counts: Tensor,
    alone: Tensor,
    declared: Tensor,
    solved: Tensor,
    varied: Tensor | bool = False,
    roots: Tensor | None = None,
) -> Identifiability:
    """``solved`` masks the factors that are identified if the labels that seem to cut them loose really do.

    Under linear mechanisms, some direction is independent of the causes after any change of a factor's noise. So that
    takes a pin, the user's word, or labels whose spreads are ``varied`` and which still agree on the direction (von
    Kügelgen et al., 2023). Known ``roots`` are their own noise.
    """
    kinds = kinds * (counts > 0)[:, None]
    said, cut, hit = declared[:, None], is_kind(kinds, Kind.HARD, Kind.PERFECT), kinds > 0

    def rows(mask: Tensor) -> Tensor:
        return (mask * counts[:, None]).sum(0)

    soft = rows((kinds == Kind.SOFT) | (kinds == Kind.PERFECT) & (said == Kind.SOFT))
    sure = (kinds == Kind.HARD) | (kinds == Kind.PERFECT) & (said == Kind.PERFECT)
    seen = (cut & alone[:, None]).any(0) | (rows(cut) >= _TELLING_SHARE * rows(hit)) & cut.any(0)
    undoubted = solved & seen & (soft <= _TELLING_SHARE * rows(cut))
    identified = solved & seen & ((sure & alone[:, None]).any(0) | (rows(sure) > soft)) | undoubted & varied
    marked = marking(kinds).any(0) & ~(kinds == Kind.IMPERFECT).any(0)
    identified |= marked & (False if roots is None else roots)
    return Identifiability(identified, (marked | undoubted) & ~identified, undoubted & ~identified)


def varied_spreads(moments: Moments, kinds: Tensor) -> Tensor:
    """Mask the factors whose variance clearly differs between the labels that draw them anew."""
    weights = (kinds == Kind.PERFECT) * (moments.counts[:, None] - 1).clamp_min(0) / 2
    logs, freedom = moments.variances.clamp_min(1e-12).log(), (weights.count_nonzero(0) - 1).clamp_min(1)
    scatter = (weights * (logs - (weights * logs).sum(0) / weights.sum(0).clamp_min(1e-12)).square()).sum(0)
    return scatter > torch.as_tensor(chi2.isf(SIGNIFICANCE, freedom)) + _LEAST_LOG_RATIO**2 * weights.sum(0)


def marking(kinds: Tensor) -> Tensor:
    """Mask the cells that mark a direction out: a label's only one, or its only one that is no shift."""
    hit, altered = kinds > 0, (kinds > 0) & (kinds != Kind.SHIFT)
    return hit & (hit.sum(1, keepdim=True) == 1) | altered & (altered.sum(1, keepdim=True) == 1)


def separable(kinds: Tensor) -> Tensor:
    """Mask the factors that the labels which cut them loose tell from every other.

    Factors that are always cut together could be rotated into each other. A pin shows only a span, so a pinned factor
    could also take in any other that is pinned whenever it is.
    """
    cut, pinned = is_kind(kinds, Kind.HARD, Kind.PERFECT), kinds == Kind.HARD
    distinct = (cut[:, :, None] == cut[:, None]).all(0).sum(0) == 1
    alone = (pinned[:, :, None] >= pinned[:, None]).all(0).sum(0) == 1
    return cut.any(0) & distinct & (alone | (kinds == Kind.PERFECT).any(0))
