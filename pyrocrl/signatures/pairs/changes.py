"""Directions that pairs of rows share, and those along which they change one at a time."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.tolerances import ON_A_LINE
from pyrocrl.geometry.linear import affine_regression, covariance, inverse_root


def rank_by_agreement(codes: Tensor) -> tuple[Tensor, Tensor]:
    """For codes ``(pairs, 2, dim)``, return directions, most shared first, and 1 minus each one's correlation."""
    whitener = inverse_root(covariance(codes.flatten(0, 1)))
    change = (codes[:, 1] - codes[:, 0]) @ whitener
    values, axes = torch.linalg.eigh(change.T @ change / (2 * len(change)))
    return whitener @ axes, values.clamp_min(0)


def change_axes(change: Tensor) -> tuple[Tensor, bool]:
    """Return a frame in which each row of ``change`` has one large coordinate, and whether that holds."""
    dim = change.shape[1]
    whitener = inverse_root(change.T @ change / len(change))
    white = change @ whitener
    size = white.norm(dim=1)
    white = white[size > 0.3 * size.quantile(0.9)]  # the direction of a small change is mostly noise
    unit, found = normalize(white), []
    remaining = unit[torch.randperm(len(unit))[:2000]]
    for _ in range(dim):
        crowded = remaining[(remaining @ remaining.T).abs().clamp_min(0.5).pow(50).sum(1).argmax()]
        found.append(crowded)
        apart = remaining[(remaining @ crowded).abs() < 0.7]
        remaining = apart if len(apart) else normalize(torch.randn(1, dim))
    lines = torch.stack(found)
    for _ in range(5):
        closeness, nearest = (unit @ lines.T).square().max(1)
        weights = (nearest[:, None] == torch.arange(dim)) * closeness[:, None].pow(4)
        lines = normalize(((white @ lines.T) * weights).T @ white + 1e-6 * lines)
    on_lines = float(closeness.median()) > ON_A_LINE and float(torch.linalg.cond(lines)) < 10
    return whitener @ torch.linalg.pinv(lines), on_lines


def causal_directions(noises: Tensor, shared_dim: int) -> Tensor:
    """The matrix from coordinates that change one at a time, ``(pairs, 2, dim)``, to the factors.

    In a linear SCM those coordinates are the noises. An intervention sets a factor without regard to its parents, so
    its new noise is the new value less the parents' part, which a regression on the earlier state reveals. Without
    causal links the regression finds nothing, and the matrix is the identity.
    """
    before, after = noises.double().unbind(1)
    change = (after - before)[:, shared_dim:]
    size, target = (change / change.square().mean(0).sqrt()).abs().max(1)
    matrix = torch.eye(noises.shape[2]).double()
    for j in range(shared_dim, len(matrix)):
        rows = (target == j - shared_dim) & (size > 0.1 * size.quantile(0.9))
        if rows.sum() < 5 * len(matrix):
            continue
        inputs, output = before[rows], after[rows][:, [j]]
        weight, bias = affine_regression(inputs, output)
        variances = (
            (output - inputs @ weight - bias).var() * torch.linalg.pinv(covariance(inputs)).diagonal() / len(inputs)
        )
        parents = (weight[:, 0].square() > 9 * variances) & (torch.arange(len(matrix)) != j)
        matrix[parents, j] = -weight[parents, 0]
    return matrix.float()
