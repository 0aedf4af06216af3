"""Expectation maximisation for mixtures of normals, with the number of components chosen by merging."""

import math
import warnings
from typing import Literal, NamedTuple

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from pyrocrl.geometry.linear import whiten

Covariances = Literal["diagonal", "shared", "full"]

_MAX_COMPONENTS = 20
# Each component borrows this many rows' worth of the pooled covariance, so that none collapses on a few rows.
_PRIOR_ROWS = 3
# Nats that a parameter must earn. BIC asks about twice as much, and merges clusters that overlap.
_PARAMETER_COST = 2.0


class Components(NamedTuple):
    """A mixture of normals. If its covariances are diagonal, they are so along the columns of ``frame``.

    ``score`` is the log likelihood of the rows that it was fitted to, less a cost for each parameter.
    """

    weights: Tensor
    means: Tensor
    covariances: Tensor
    frame: Tensor
    score: float = -math.inf

    def log_joint(self, products: Tensor) -> Tensor:
        """The ``(components, rows)`` log densities of a component and a row, given `row_products`."""
        root = torch.linalg.cholesky(self.covariances)
        precisions, dim = torch.cholesky_inverse(root), self.means.shape[1]
        linear = (precisions @ self.means[..., None]).squeeze(2)
        constant = self.weights.log() - root.diagonal(dim1=1, dim2=2).log().sum(1) - dim * math.log(2 * math.pi) / 2
        i, j = torch.triu_indices(dim, dim)
        quadratic = -precisions[:, i, j] / (1 + (i == j))
        return torch.column_stack([constant - (linear * self.means).sum(1) / 2, linear, quadratic]) @ products

    def variances(self) -> Tensor:
        """Each component's variance along each column of the frame."""
        return (self.frame * (self.covariances @ self.frame)).sum(1)


def row_products(rows: Tensor) -> Tensor:
    """The ``(terms, rows)`` monomials up to degree 2, with which each half of a round is one matrix product."""
    padded = torch.cat([rows.new_ones(1, len(rows)), rows.T]).double()
    i, j = torch.triu_indices(len(padded), len(padded))
    return padded[i] * padded[j]


def fit_components(
    rows: Tensor, kind: Covariances = "diagonal", num_components: int | None = None, most: int = _MAX_COMPONENTS
) -> Components:
    """Fit too many components, merge them a pair at a time, and keep the best or the one with ``num_components``.

    A spare component is easy to merge away, whereas no round of EM finds a cluster that the start missed.
    """
    products, dim, least = row_products(rows), rows.shape[1], num_components or 1
    count = max(min(most, _MAX_COMPONENTS, len(rows) // (4 * dim + 10)), least, min(2 * least, len(rows) // 10))
    mixture = _maximize(products, _k_means(rows, count), torch.eye(dim).double(), kind)
    path = [refine(mixture, products, kind, 30)]
    while len(path[-1].weights) > least:
        path.append(refine(_merge(path[-1], products), products, kind, 12))
    return refine(path[-1] if num_components else max(path, key=lambda each: each.score), products, kind, 100)


def refine(mixture: Components, products: Tensor, kind: Covariances, max_rounds: int) -> Components:
    """Run EM until a round gains next to nothing."""
    (count, dim), before = mixture.means.shape, -math.inf
    joint = mixture.log_joint(products)
    shares = joint.softmax(0)
    for _ in range(max_rounds):
        mixture = _maximize(products, shares, mixture.frame, kind)
        joint = mixture.log_joint(products)
        peak = joint.amax(0)
        # Single precision is enough once the largest term is taken out. The floor avoids slow denormal numbers.
        shares = (joint - peak).float().clamp_min(-60).exp()
        total = shares.sum(0)
        shares, likelihood = (shares / total).double(), float((peak + total.log()).sum())
        if abs(likelihood - before) < 0.1:
            break
        before = likelihood
    matrix = dim * (dim + 1) // 2
    spreads = {"diagonal": min(count * matrix, dim * (dim - 1 + count)), "shared": matrix, "full": count * matrix}
    return mixture._replace(score=likelihood - _PARAMETER_COST * (count * (dim + 1) + spreads[kind]))


def _maximize(products: Tensor, shares: Tensor, frame: Tensor, kind: Covariances) -> Components:
    sums, dim = shares @ products.T, len(frame)
    counts = sums[:, 0] + 1e-9
    i, j = torch.triu_indices(dim + 1, dim + 1)
    moments = sums.new_empty(len(sums), dim + 1, dim + 1)
    moments[:, i, j] = moments[:, j, i] = sums / counts[:, None]
    weights, means = counts / counts.sum(), moments[:, 0, 1:]
    own = moments[:, 1:, 1:] - means[:, None] * means[..., None] + 1e-6 * torch.eye(dim)
    borrowed = torch.ones_like(counts) if kind == "shared" else _PRIOR_ROWS / (counts + _PRIOR_ROWS)
    covariances = own.lerp(torch.tensordot(weights, own, 1), borrowed[:, None, None])
    if kind == "diagonal":
        frame = _diagonalize(weights, covariances, frame)
        inverse = frame.inverse()
        covariances = inverse.T * (frame * (covariances @ frame)).sum(1)[:, None] @ inverse
    return Components(weights, means, covariances, frame)


def _diagonalize(weights: Tensor, covariances: Tensor, frame: Tensor) -> Tensor:
    """One quasi-Newton step on Pham's criterion for joint diagonalisation, at the best of a few lengths."""
    turned = frame.T @ covariances @ frame
    variances = turned.diagonal(dim1=1, dim2=2)
    gradient = torch.tensordot(weights, turned / variances[..., None], 1).fill_diagonal_(0)
    # The damping bounds the step for two factors whose variances keep one ratio.
    curvature = 1.001 * (weights[:, None] / variances).T @ variances
    step = (curvature.T * gradient - gradient.T) / (curvature * curvature.T - 1)
    trials = frame - torch.tensor([1, 0.5, 0.2, 0.05, 0.0])[:, None, None] * (frame @ step.T)
    log_variances = (trials[:, None] * (covariances @ trials[:, None])).sum(2).log().sum(2)
    best = trials[(log_variances @ weights / 2 - trials.slogdet().logabsdet).nan_to_num(math.inf).argmin()]
    return best / best.norm(dim=0)


def _merge(mixture: Components, products: Tensor) -> Components:
    """Replace the pair of components whose union loses the least likelihood by one with their moments."""
    weights, means, covariances, frame, _ = mixture
    i, j = torch.triu_indices(len(weights), len(weights), 1)
    share, gap = (weights[j] / (weights[i] + weights[j]))[:, None, None], means[j] - means[i]
    spreads = covariances[i].lerp(covariances[j], share) + share * (1 - share) * gap[:, None] * gap[..., None]
    unions = Components(weights[i] + weights[j], means[i] + share[:, 0] * gap, spreads, frame)
    joint = mixture.log_joint(products)
    total = joint.logsumexp(0)
    own, joined = ((each - total).float().clamp(-60, 60).exp() for each in (joint, unions.log_joint(products)))
    best = int(((1 - own[i] - own[j]).clamp_min(0) + joined).log().sum(1).argmax())
    kept = [k for k in range(len(weights)) if k not in (i[best], j[best])]
    parts = zip((weights, means, covariances), unions[:3], strict=True)
    weights, means, covariances = (torch.cat([old[kept], new[[best]]]) for old, new in parts)
    return Components(weights, means, covariances, frame)


def _k_means(rows: Tensor, count: int) -> Tensor:
    """A ``(count, rows)`` indicator of clusters."""
    search = KMeans(count, n_init=1, max_iter=5, random_state=int(torch.randint(2**31, ())))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # discrete rows may have fewer distinct values
        return torch.eye(count).double()[search.fit_predict(whiten(rows.float()).numpy())].T
