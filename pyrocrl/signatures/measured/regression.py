"""Regressions of measured factors on codes, from few rows: Bayesian lines, and small networks for curves."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.geometry.optimize import minimize
from pyrocrl.mixing.wide_code import Wide

# From the codes and values of measured rows to a function that predicts the value from any codes.
Regression = Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]


def wide_priors(wide: Wide) -> list[Tensor]:
    """Square roots of prior covariances for a direction on a wide code. The unmeasured rows shape them.

    A direction is likelier if it leans on large components, and if neighbouring rows agree on it.
    """
    cost = (wide.scale.median() / wide.scale).square().diag().double()
    roughness, identity = neighbour_covariance(wide.codes).double(), torch.eye(len(cost))
    precisions = [identity + a * cost + b * roughness for a in (0, 1, 10, 100, 1000) for b in (0, 10, 100, 1000)]
    return [torch.linalg.cholesky(precision).inverse().T for precision in precisions]


def averaged_ridge(codes: Tensor, values: Tensor, priors: Sequence[Tensor]) -> Tensor:
    """The posterior mean of the weights, averaged over ``priors`` and noise levels by their marginal likelihoods."""
    inputs, values = (codes - codes.mean(0)).double(), (values - values.mean()).double()
    gram, moment, weights, evidence = inputs.T @ inputs, inputs.T @ values, [], []
    for root in priors:
        sizes, axes = torch.linalg.eigh(root.T @ gram @ root)
        sizes, projected = sizes.clamp_min(0), axes.T @ root.T @ moment
        ridges = torch.logspace(-7, 1, 17).double()[:, None] * sizes.max().clamp_min(1e-30)
        left = (values @ values - (projected.square() / (sizes + ridges)).sum(1)).clamp_min(1e-12)
        evidence.append(-(len(values) - 1) / 2 * left.log() - (sizes / ridges).log1p().sum(1) / 2)
        weights.append(projected / (sizes + ridges) @ (root @ axes).T)
    return (torch.cat(evidence).softmax(0) @ torch.cat(weights)).float()


def linear(priors: Sequence[Tensor]) -> Regression:
    def regress(codes: Tensor, values: Tensor) -> Callable[[Tensor], Tensor]:
        weight = averaged_ridge(codes, values, priors)
        return lambda new: (new - codes.mean(0)) @ weight + values.mean()

    return regress


def cross_validated(regress: Regression, codes: Tensor, values: Tensor, num_folds: int = 10) -> Tensor:
    """Each measured row's value, as a regression without its fold predicts it."""
    folds, predicted = torch.arange(len(values)) % num_folds, torch.empty_like(values)
    for fold in folds.unique():
        predicted[folds == fold] = regress(codes[folds != fold], values[folds != fold])(codes[folds == fold])
    return predicted


NUM_FOLDS = 8
_HIDDEN = 32
_DECAY = 2e-4
_MAX_ROWS = 600


class Curve(NamedTuple):
    """The mean prediction for every row, and the squared error and correlation of each factor on unseen rows."""

    values: Tensor
    errors: Tensor
    correlations: list[float]


def fit_curve(codes: Tensor, measured: Tensor) -> Curve:
    """Predict the standardised ``measured``, which is mostly NaN, from ``codes`` of at most unit spread."""
    known = (~measured.isnan()).any(1).nonzero()[:, 0]
    known = known[torch.randperm(len(known))[:_MAX_ROWS]]
    inputs, targets, seen = codes[known], measured[known].nan_to_num(), ~measured[known].isnan()
    folds, (width, count) = torch.arange(len(known)) % NUM_FOLDS, (codes.shape[1], measured.shape[1])
    trained = seen & (folds != torch.arange(NUM_FOLDS)[:, None])[:, :, None]
    shapes = [(width, _HIDDEN), (_HIDDEN, _HIDDEN), (_HIDDEN, count), (width, count), (1, 2 * _HIDDEN + count)]
    sizes = [rows * columns for rows, columns in shapes]

    def predict(weights: Tensor, x: Tensor) -> Tensor:
        parts = zip(weights.split(sizes, 1), shapes, strict=True)
        first, second, last, straight, biases = (part.reshape(NUM_FOLDS, *shape) for part, shape in parts)
        biases = biases.split([_HIDDEN, _HIDDEN, count], -1)
        return leaky_relu(leaky_relu(x @ first + biases[0]) @ second + biases[1]) @ last + x @ straight + biases[2]

    def loss(weights: Tensor) -> Tensor:
        errors = ((predict(weights, inputs) - targets).square() * trained).sum(1) / trained.sum(1).clamp_min(1)
        return errors.mean(1).sum() + _DECAY * weights[:, : sum(sizes[:4])].square().sum()

    with torch.enable_grad():
        weights = minimize(loss, 0.15 * torch.randn(NUM_FOLDS, sum(sizes)), 500, tolerance=1e-5)[0].detach()
    unseen = predict(weights, inputs)[folds, torch.arange(len(known))]
    pairs = [torch.stack([unseen[mask, j], targets[mask, j]]) for j, mask in enumerate(seen.T)]
    return Curve(
        torch.cat([predict(weights, part).mean(0) for part in codes.split(4096)]),
        torch.stack([pair.diff(dim=0).square().mean() for pair in pairs]),
        [float(pair.corrcoef()[0, 1].nan_to_num()) for pair in pairs],
    )


def neighbour_covariance(white: Tensor) -> Tensor:
    """The covariance of white rows about their three nearest neighbours, which is small where those agree."""
    white = white[:: 1 + len(white) // FEW_ROWS]
    nearest = torch.cdist(white, white).topk(min(4, len(white)), largest=False).indices[:, 1:]
    gaps = (white[:, None] - white[nearest]).flatten(0, 1)
    return gaps.T @ gaps / (2 * len(gaps))
