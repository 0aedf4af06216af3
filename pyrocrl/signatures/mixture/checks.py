"""Whether the factors are independent normals within clusters, each with its own pattern of variances."""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import chi2
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import (
    CLUSTER_SIGNIFICANCE,
    MAX_CLUSTER_CORRELATION,
    MIN_MIXTURE_GAIN,
    MIN_RATIO_CONTRAST,
)
from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.signatures.mixture.em import Components, fit_components, refine, row_products
from pyrocrl.signatures.refits import standardize, too_few_rows

_OTHERS = "Try Support or NonGaussian, or a signature that uses labels."
CAVEATS = [
    "Two clusters have diagonal covariances in some frame, whatever those are, and a few more may by chance. If the "
    "true factors are correlated within so few clusters, those found here are mixtures of them.",
]


def assess_mixture(z: Tensor, names: Sequence[str]) -> Assessment:
    """Test factors ``z``. The clusters are found again, and their variances are judged on other rows."""
    reason = "It is uncorrelated with the others within each cluster, and its variance has its own pattern."
    claims = [Claim(IDENTIFIED, reason)] * len(names)
    if failed := too_few_rows(z):
        return Assessment(claims, failed, list(CAVEATS))
    z = standardize(z[torch.randperm(len(z))[:FEW_ROWS]].double())
    whitener = inverse_root(covariance(z))
    white, everyone = z @ whitener, range(len(names))
    whole = fit_components(white)
    finding = "One normal law explains the factors as well as several clusters."
    checks = [Check("There are clusters", "clusters", len(whole.weights), 2, False, finding, _OTHERS, everyone)]
    if not checks[0].passed:
        return Assessment(claims, checks, list(CAVEATS))

    most, halves, losses = 2 * len(whole.weights) + 3, white.tensor_split(2), []
    for fitting, unseen in (halves, halves[::-1]):
        mixture = fit_components(fitting, most=most)
        frame = normalize(mixture.frame, dim=0)
        order = linear_sum_assignment((whitener.inverse() @ frame).abs().numpy(), maximize=True)[1]
        losses.append(_turning_losses(mixture._replace(frame=frame[:, order]), unseen))
    checks += _rivals(white, whole, most) + _correlations(z, whole.log_joint(row_products(white)).softmax(0), names)
    return Assessment(claims, checks + _orientation(torch.cat(losses, 2), names), list(CAVEATS))


def _rivals(white: Tensor, whole: Components, most: int) -> list[Check]:
    """Compare with mixtures that identify nothing. With its own number of clusters, ours can imitate either."""
    shared = fit_components(white, "shared", most=most)
    full = max(fit_components(white, "full", most=most).score, refine(whole, row_products(white), "full", 100).score)
    # Two clusters are always diagonal in some frame, so there the scores tie but for rounding.
    lead, deficit, tie = (whole.score - shared.score) / len(white), (full - whole.score) / len(white), 1 / len(white)
    everyone, subject = range(white.shape[1]), "nats a row"
    alike = "Clusters with one covariance explain the factors as well, and means alone leave an affine map."
    tilted = "Clusters that are tilted each in its own way explain the factors better."
    return [
        Check("The clusters differ in spread", subject, lead, MIN_MIXTURE_GAIN, False, alike, _OTHERS, everyone),
        Check("The clusters share their axes", subject, deficit, tie, True, tilted, _OTHERS, everyone),
    ]


def _correlations(z: Tensor, shares: Tensor, names: Sequence[str]) -> list[Check]:
    """For each factor, its largest mean squared correlation with another within clusters."""
    counts = shares.sum(1) + 1e-9
    centred = z - (shares @ z / counts[:, None])[:, None]
    scatter = (shares[..., None] * centred).mT @ centred
    variances = scatter.diagonal(dim1=1, dim2=2) + 1e-12
    squared = torch.tensordot(counts / len(z), scatter.square() / variances[:, None] / variances[..., None], 1)
    limit = MAX_CLUSTER_CORRELATION**2 + chi2.isf(CLUSTER_SIGNIFICANCE / len(names), len(counts)) / len(z)
    assumption, checks = "The factors are independent within clusters", []
    for j, i in enumerate(squared.fill_diagonal_(0).argmax(1).tolist()):
        finding, subject = f"{names[j]} and {names[i]} are correlated within clusters.", f"{names[j]} with {names[i]}"
        checks.append(Check(assumption, subject, float(squared[j, i]), limit, True, finding, _OTHERS, [j]))
    return checks


def _turning_losses(mixture: Components, rows: Tensor) -> Tensor:
    """The ``(dim, dim, rows)`` log likelihood lost when a pair's variances keep one ratio in all clusters."""
    variances, joint = mixture.variances(), mixture.log_joint(row_products(rows))
    pooled = (mixture.weights @ variances.log()).exp()
    relative = (variances / pooled).T[..., None]
    squares = (((rows - mixture.means[:, None]) @ mixture.frame).square() / pooled).permute(2, 0, 1)
    own, losses = (relative.log() + squares / relative) / 2, []
    for j in range(len(pooled)):
        tied = (relative[j] + relative) / 2
        turned = joint + own[j] + own - tied.log() - (squares[j] + squares) / (2 * tied)
        losses.append(joint.logsumexp(0) - turned.logsumexp(1))
    return torch.stack(losses)


def _orientation(losses: Tensor, names: Sequence[str]) -> list[Check]:
    contrast = (losses.sum(2) / losses.norm(dim=2).clamp_min(1e-3)).fill_diagonal_(math.inf)
    assumption, checks = "The clusters' variances differ enough", []
    for j, i in enumerate(contrast.argmin(1).tolist()):
        finding = f"The variances of {names[j]} and {names[i]} may keep one ratio in all clusters."
        advice, subject = "Add rows, or clusters in which they differ.", f"{names[j]} with {names[i]}"
        checks.append(
            Check(assumption, subject, float(contrast[j, i]), MIN_RATIO_CONTRAST, False, finding, advice, [j])
        )
    return checks
