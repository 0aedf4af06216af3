"""Smooth surfaces through rows, as Gaussian processes of their codes."""

import torch
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression, whiten
from pyrocrl.geometry.neighbours import spread_rows
from pyrocrl.geometry.optimize import minimize

_KNOTS_PER_DIM = 30


def _bumps(codes: Tensor, knots: Tensor) -> Tensor:
    squared = codes.square().sum(1, keepdim=True) + knots.square().sum(1) - 2 * codes @ knots.T
    return (-squared.clamp(0, 60) / 2).exp()


def _knots(white: Tensor) -> Tensor:
    return spread_rows(white, _KNOTS_PER_DIM * white.shape[1])


def relaxed(codes: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Move the codes to where a smooth surface explains ``targets`` best. Return them and the loss for each cell.

    The loss is the negative evidence bound of a sparse Gaussian process, so it compares starts without held-out rows.
    The codes come on their principal axes, scaled by how fast the surface changes along each.
    """
    start, targets = whiten(codes.double()), targets.double() - targets.mean(0)
    (rows, dim), knots, targets = start.shape, _knots(start), targets / targets.std()
    eye = torch.eye(len(knots))

    # The small multipliers put the few shared numbers on the footing of one row's code, which L-BFGS needs.
    def placed(point: Tensor) -> Tensor:
        free = point[: rows * dim].view(rows, dim)
        free = free - free.mean(0)
        white = free @ torch.linalg.cholesky(free.T @ free / rows).inverse().T
        return white @ (torch.eye(dim) + 0.05 * point[rows * dim : -2].view(dim, dim))

    def loss(point: Tensor) -> Tensor:
        z, signal, noise = placed(point), (0.1 * point[-2]).exp(), 0.05 * (0.1 * point[-1]).exp()
        cross = _bumps(z[knots], z)
        root = torch.linalg.cholesky(cross[:, knots] + 1e-5 * eye)
        features = torch.linalg.solve_triangular(root, cross, upper=False) * (signal / noise).sqrt()
        gram = features @ features.T
        posterior = torch.linalg.cholesky(gram + eye)
        explained = torch.linalg.solve_triangular(posterior, features @ targets, upper=False).square().sum()
        misfit = (1 - explained / targets.numel() + signal) / noise - gram.trace() / rows
        return 100 * ((noise.log() + misfit) / 2 + posterior.diagonal().log().sum() / rows)

    point, value = minimize(loss, torch.cat([start.flatten(), start.new_zeros(dim**2 + 2)]), 60, tolerance=0.1)
    left, lengths, _ = torch.linalg.svd(placed(point), full_matrices=False)
    return (left * lengths).float(), value / 100


def surface_metric(white: Tensor, targets: Tensor) -> Tensor:
    """At each row, the inner products of the surface's slopes along the ``white`` codes, up to a multiple."""
    dim, knots = white.shape[1], white[_knots(white)]
    bumps = _bumps(white, knots)
    weight = affine_regression(torch.cat([white, bumps], 1).double(), targets.double(), 1e-4)[0].float()
    slopes = weight[:dim] + (bumps[:, None] * (knots.T - white[..., None])) @ weight[dim:]
    metric = slopes @ slopes.mT / slopes.square().sum((1, 2), keepdim=True).clamp_min(1e-20)
    return metric + 0.1 * metric.mean(0) + 1e-5 * torch.eye(dim)
