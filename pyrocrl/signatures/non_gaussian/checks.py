"""Whether factors are independent, and would stop being so if they were turned into each other."""

import math
from collections.abc import Sequence

import torch
from scipy.stats import chi2, rankdata
from torch import Tensor

from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import INDEPENDENCE_SIGNIFICANCE, MAX_SCORE_DEPENDENCE, MIN_TURN_CONTRAST
from pyrocrl.signatures.non_gaussian.ica import independent_frame
from pyrocrl.signatures.refits import agreement_checks, align, standardize, too_few_rows

_MAX_ROWS = 10_000
_NUM_FOLDS = 4
_JITTER = 0.15
_ORDERS = torch.arange(1, 5)
# Pairs of orders that move together: skewness, kurtosis (where symmetric dependence shows), and the next. Products of
# still higher orders are mostly noise.
_GROUPS = torch.stack([torch.isin(_ORDERS[:, None] + _ORDERS, torch.tensor(total)) for total in ([3], [2, 4], [5])])

CAVEATS = [
    "A linear causal model with non-normal noises looks exactly like independent factors. If the factors cause each "
    "other linearly, those found here are their noises.",
    "Strongly correlated factors with heavy tails come close to such a model, and telling them apart can take more "
    "than 10,000 rows. Dependence that leaves every pair of factors independent is not tested.",
]


def assess_independence(z: Tensor, names: Sequence[str], held: Tensor) -> Assessment:
    """Test factors ``z``. ``held`` masks the rows that did not shape them. The directions are found again."""
    if z.shape[1] == 1:
        return Assessment([Claim(IDENTIFIED, "A single factor has nothing to be mixed with.")])
    claims = [Claim(IDENTIFIED, "It is independent of each other factor, and a mixture of the two is not.")] * len(
        names
    )
    fresh = bool(held.float().mean() > 0.5)
    z = z[held] if fresh else z
    if failed := too_few_rows(z):
        return Assessment(claims, failed, list(CAVEATS))
    z = standardize(z[torch.randperm(len(z))[:_MAX_ROWS]])
    # Rows that pass for fresh may be some of the training rows, so even they are cross-fitted.
    folds = torch.arange(len(z)) % _NUM_FOLDS
    refits = [align(independent_frame(z[folds != fold], num_starts=2), z) for fold in range(_NUM_FOLDS)]
    unseen = torch.cat([z[folds == fold] @ directions for fold, directions in enumerate(refits)])
    checks = _independence(z, names) + _orientation(unseen, names)
    checks += agreement_checks(z, [align(independent_frame(z), z)] if fresh else refits, names)
    return Assessment(claims, checks, list(CAVEATS))


def _independence(z: Tensor, names: Sequence[str]) -> list[Check]:
    """For each factor, its strongest dependence of any kind on another."""
    # Ranks magnify a sharp edge or a discrete level until a harmless tilt of a degree looks like dependence.
    features, checks = _rank_features(z.T + _JITTER * torch.randn(z.T.shape)), []
    limit = MAX_SCORE_DEPENDENCE + chi2.isf(
        INDEPENDENCE_SIGNIFICANCE / len(names) ** 2, int(_GROUPS.sum((1, 2)).max())
    ) / len(z)
    for j, name in enumerate(names):
        values = _dependence(features[j], features).amax(1).index_fill(0, torch.tensor(j), 0)
        value, i = float(values.max()), int(values.argmax())
        finding = f"{name} and {names[i]} depend on each other."
        advice = "Support, Mixture and Interventions allow dependent factors."
        subject = f"{name} with {names[i]}"
        checks.append(Check("The factors are independent", subject, value, limit, True, finding, advice, [j]))
    return checks


def _orientation(z: Tensor, names: Sequence[str]) -> list[Check]:
    """For each factor, the least gain in dependence, in standard errors, when it and another turn by 45 degrees.

    Only two normals stay independent (Darmois and Skitovich). Unlike a test of each factor's normality, this accepts
    one normal factor, and refuses a round law such as a multivariate t, whose every direction is non-normal.
    """
    dim, columns = len(names), z.T.contiguous()
    features, contrast = _rank_features(columns), torch.full((dim, dim), math.inf)
    for j in range(dim - 1):
        own, others = columns[j], columns[j + 1 :]
        turned = _dependence(_rank_features(own + others), _rank_features(own - others)).sum(1)
        gain = math.sqrt(len(z)) * (turned.sqrt() - _dependence(features[j], features[j + 1 :]).sum(1).sqrt())
        contrast[j, j + 1 :] = contrast[j + 1 :, j] = gain
    assumption, checks = "At most one factor is normal", []
    for j, i in enumerate(contrast.argmin(1).tolist()):
        finding = f"{names[j]} and {names[i]} could be turned into each other, as two normal factors can."
        advice, subject = "Add rows, or labels that change them.", f"{names[j]} with {names[i]}"
        checks.append(Check(assumption, subject, float(contrast[j, i]), MIN_TURN_CONTRAST, False, finding, advice, [j]))
    return checks


def _rank_features(columns: Tensor) -> Tensor:
    """Orthonormal polynomials of normal scores, as ``(columns, rows, orders)``. Ranks give all laws one null."""
    size = columns.shape[1]
    # Clipping keeps one extreme row from passing for dependence.
    scores = torch.special.ndtri((torch.arange(size) + 0.5) / size).clamp(-2.0, 2.0)
    basis = torch.linalg.qr(torch.linalg.vander(scores, N=len(_ORDERS) + 1)).Q[:, 1:]
    return basis[torch.from_numpy(rankdata(columns.numpy(), "ordinal", axis=1)).long() - 1]


def _dependence(first: Tensor, second: Tensor) -> Tensor:
    """Squared correlations between features, summed in each group. All add to about twice the mutual information."""
    return torch.tensordot((first.mT @ second).square(), _GROUPS.to(first), ([-2, -1], [1, 2]))
