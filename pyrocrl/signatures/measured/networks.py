"""Curved regression from few rows: small networks, each of which is denied one fold of them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from pyrocrl.geometry.optimize import minimize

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
