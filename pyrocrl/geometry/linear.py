"""Least squares, covariances and whitening."""

from collections.abc import Callable

import torch
from torch import Tensor


def least_squares(features: Tensor, targets: Tensor, ridge: float = 1e-7) -> Tensor:
    """Solve ``features @ result = targets``. The ridge is relative to each feature's size, so collinearity is safe."""
    gram = (features.T @ features).double()
    gram = gram + torch.diag(ridge * gram.diagonal() + 1e-12)
    return torch.linalg.solve(gram, (features.T @ targets).double()).to(features.dtype)


def affine_regression(inputs: Tensor, targets: Tensor, ridge: float = 1e-7) -> tuple[Tensor, Tensor]:
    """Return the weight and bias with which ``inputs @ weight + bias`` best predicts ``targets``."""
    centre = inputs.mean(0)
    weight = least_squares(inputs - centre, targets - targets.mean(0), ridge)
    return weight, targets.mean(0) - centre @ weight


def covariance(rows: Tensor) -> Tensor:
    """The maximum-likelihood covariance of ``(rows, dim)``, a matrix even when ``dim`` is 1."""
    centred = rows - rows.mean(0)
    return centred.T @ centred / len(rows)


def inverse_root(matrix: Tensor) -> Tensor:
    """The symmetric inverse square root of a covariance, with vanishing directions floored."""
    values, vectors = torch.linalg.eigh(matrix.double())
    values = values.clamp_min(1e-10 * values[..., -1:] + 1e-30)
    return (vectors * values.rsqrt()[..., None, :] @ vectors.mT).to(matrix.dtype)


def whiten(rows: Tensor) -> Tensor:
    """Centre rows and give them the identity covariance."""
    return (rows - rows.mean(0)) @ inverse_root(covariance(rows))


def random_rotation(dim: int) -> Tensor:
    """Draw an orthogonal matrix uniformly."""
    q, r = torch.linalg.qr(torch.randn(dim, dim))
    return q * r.diagonal().sign()


def group_means(rows: Tensor, groups: Tensor) -> Tensor:
    """The mean of each group, differentiably; groups are numbered from 0."""
    counts = groups.bincount()
    return rows.new_zeros(len(counts), rows.shape[1]).index_add(0, groups, rows) / counts.clamp_min(1)[:, None]


def group_moments(rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row count, mean and covariance of each group; groups are numbered from 0 and none is empty."""
    counts = groups.bincount()
    parts = rows[groups.argsort(stable=True)].split(counts.tolist())
    return counts, torch.stack([part.mean(0) for part in parts]), torch.stack([covariance(part) for part in parts])


def each_particle(statistic: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """Apply a scalar statistic of ``(rows, dim)`` across any leading axes, such as vectorised ELBO particles."""
    return torch.stack([statistic(rows) for rows in z.reshape(-1, *z.shape[-2:])]).reshape(z.shape[:-2])


def block_frame(codes: Tensor, directions: Tensor, size: int) -> Tensor:
    """A frame that makes the codes white, and whose first ``size`` columns span the first ``size`` directions."""
    whitener = inverse_root(covariance(codes))
    return whitener @ torch.linalg.qr(whitener.inverse() @ directions[:, :size], mode="complete").Q
