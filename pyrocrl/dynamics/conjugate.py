"""Each regime's regression and noise, shrunk towards what all regimes share by as much as the evidence asks.

The prior is matrix-normal inverse-Wishart. Its two strengths count as so many steps of the pooled data.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_RANGE = (1e-4, 1e4)
_TRIALS = torch.tensor([1.0, 0.4, 2.5], dtype=torch.float64)


class Strengths(NamedTuple):
    """How many steps' worth of weight the shared coefficients and the shared noise have in each regime."""

    coefficients: float = 1.0
    noise: float = 4.0


class Solution(NamedTuple):
    """``log_evidence`` is the log-density of the weighted steps, with the coefficients and noise integrated out."""

    coefficients: Tensor
    covariances: Tensor
    log_evidence: float
    strengths: Strengths


def solve(grams: Tensor, counts: Tensor, floor: Tensor, covariance: str, strengths: Strengths, adapt: bool) -> Solution:
    """Solve each regime's regression of targets on white features, whose pooled coefficients are 0.

    Parameters
    ----------
    grams
        Each regime's weighted products of the features and then the targets, ``(regimes, width, width)``.
    floor
        The least variance of each target.
    adapt
        Whether the strengths take one step towards a higher evidence.
    """
    dim = len(floor)
    trials = _TRIALS if adapt else _TRIALS[:1]
    ridges, weights = ((strength * trials).clamp(*_RANGE) for strength in strengths)
    coefficients, scatter, occam = _regress(grams, dim, ridges)
    if covariance == "shared":
        scatter, counts = scatter.sum(1, keepdim=True), counts.sum(0, keepdim=True)
    if covariance == "diagonal":
        scatter = scatter * torch.eye(dim)
    scatter = scatter + counts[:, None, None] * floor.diag()
    prior = weights[:, None, None, None, None] * (scatter[0].sum(0) / counts.sum())
    evidence = occam.sum(1) + _noise_evidence(scatter, counts, prior, weights, covariance == "diagonal").sum(2)
    row, column = divmod(int(evidence.argmax()), len(trials))
    covariances = (scatter[column] + prior[row, 0]) / (counts + weights[row])[:, None, None]
    chosen = Strengths(float(ridges[column]), float(weights[row]))
    return Solution(coefficients[column], covariances, float(evidence[row, column]), chosen)


def similar_pairs(grams: Tensor, counts: Tensor, floor: Tensor, strengths: Strengths) -> Tensor:
    """All pairs of regimes, from the one that loses least evidence by becoming one regime."""
    ridge, weight = (torch.tensor([strength], dtype=torch.float64) for strength in strengths)
    prior = weight * (_regress(grams, len(floor), ridge)[1][0].sum(0) / counts.sum() + floor.diag())

    def evidence(groups: Tensor) -> Tensor:
        (_, scatter, occam), count = _regress(grams[groups].sum(1), len(floor), ridge), counts[groups].sum(1)
        scatter = scatter + count[:, None, None] * floor.diag()
        return (occam + _noise_evidence(scatter, count, prior[None, None, None], weight, False))[0, 0]

    singles = torch.arange(len(grams))
    pairs = torch.combinations(singles)
    costs = evidence(singles[:, None])[pairs].sum(1) - torch.cat([evidence(some) for some in pairs.split(256)])
    return pairs[costs.argsort()]


def _regress(grams: Tensor, dim: int, ridges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each ridge, the coefficients, the residual scatter and the evidence's price for the coefficients."""
    terms = grams.shape[1] - dim
    factor = torch.linalg.cholesky(grams[:, :terms, :terms] + ridges[:, None, None, None] * torch.eye(terms))
    half = torch.linalg.solve_triangular(factor, grams[:, :terms, terms:], upper=False)
    occam = dim * (terms * ridges[:, None].log() / 2 - factor.diagonal(dim1=2, dim2=3).log().sum(2))
    coefficients = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return coefficients, grams[:, terms:, terms:] - half.mT @ half, occam


def _noise_evidence(scatter: Tensor, counts: Tensor, prior: Tensor, weights: Tensor, diagonal: bool) -> Tensor:
    """Shape ``(weights, ridges, regimes)``. Diagonal noise is so many problems of one dimension."""
    dim = scatter.shape[-1]
    block = 1 if diagonal else dim
    before = (weights + block + 1)[:, None, None] / 2
    after = before + counts / 2
    gammas = (torch.mvlgamma(after, block) - torch.mvlgamma(before, block)) * (dim // block)
    return gammas + before * _logdet(prior) - after * _logdet(prior + scatter) - counts * dim * math.log(math.pi) / 2


def _logdet(matrices: Tensor) -> Tensor:
    return 2 * torch.linalg.cholesky(matrices).diagonal(dim1=-2, dim2=-1).log().sum(-1)
