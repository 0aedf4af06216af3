"""Affine identification with a linear encoder.

If ``x`` is a polynomial of ``z`` and has at least as many columns as there are monomials, ``z`` is a linear function
of ``x``. So we look among the principal components for directions whose monomials predict all the others.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyrocrl.geometry.components import Components, principal_components
from pyrocrl.geometry.linear import least_squares
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.polynomial import monomials, num_monomials

# A share of the variance below which a residual is rounding error.
EXACT = 1e-6
# Fitting free codes jointly with the polynomial solves a dense system with one unknown for each coefficient.
MAX_COEFFICIENTS = 2500
# The algebraic start holds a cube of this side.
_MAX_ALGEBRAIC_DIM = 256


def linear_encoder(x: Tensor, latent_dim: int, degree: int, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Find the weight and bias for which a polynomial of ``x @ weight + bias`` best reconstructs ``x``.

    ``start`` is a weight to refine. Without one, several starts compete.
    """
    components = principal_components(x, num_monomials(latent_dim, degree) - 1)
    whitener = components.axes / components.scale
    white = (x - components.centre) @ whitener
    rank = white.shape[1]
    if rank < latent_dim:
        raise ValueError(
            f"latent_dim={latent_dim}, but apart from outlying rows the data vary in only {rank} directions. "
            f"Lower latent_dim to {rank} or less."
        )
    directions = torch.eye(rank, latent_dim)
    if rank > latent_dim:
        start = None if start is None else torch.linalg.qr(components.scale[:, None] * (components.axes.T @ start)).Q
        directions = _directions(white, components, latent_dim, degree, start)
    weight = whitener @ torch.linalg.qr(directions).Q
    return weight, -components.centre @ weight


def _directions(white: Tensor, components: Components, latent_dim: int, degree: int, start: Tensor | None) -> Tensor:
    (columns, rank), terms, targets = components.axes.shape, num_monomials(latent_dim, degree), white * components.scale

    def loss(directions: Tensor) -> Tensor:
        return log_residual(white @ directions, targets, degree)

    def even_loss(directions: Tensor) -> Tensor:
        """Faint factors show only if all components count alike. Noise misleads this, so `loss` has the last word."""
        return log_residual(white @ directions, white, degree)

    def starts() -> Iterator[Tensor]:
        yield algebraic
        yield torch.eye(rank, latent_dim)
        if rank == terms - 1:
            yield minimize(even_loss, algebraic, 60, tolerance=0.02)[0]

    algebraic = _algebraic_start(white, latent_dim) if start is None else start
    if columns < terms - 1 and terms * columns > MAX_COEFFICIENTS:  # no encoder is exact, and no surface affordable
        start = minimize(loss, torch.eye(rank, latent_dim), 30, tolerance=0.02)[0] if start is None else start
        even = minimize(even_loss, algebraic, 120, tolerance=0.005)[0]
        if loss(even) < loss(start) + 0.3:
            return even
    if start is None:
        floor, trials = components.noise * (rank - latent_dim) / float(components.scale.square().sum()), []
        for candidate in starts():
            trials.append(minimize(loss, candidate, 30, tolerance=0.02))
            if trials[-1][1] < math.log(2 * floor + 10 * EXACT):
                break
        start = min(trials, key=lambda trial: trial[1])[0]
    # Where no linear encoder is exact, it need only come close enough for the codes to be freed.
    return minimize(loss, torch.linalg.qr(start).Q, 150 if columns >= terms - 1 else 50, tolerance=0.02)[0]


def log_residual(codes: Tensor, targets: Tensor, degree: int) -> Tensor:
    """The log of the share of ``targets`` that the best polynomial of ``codes`` leaves unexplained."""
    features = monomials(codes, degree)
    # At the least-squares optimum the residual's gradient through the coefficients is zero.
    coefficients = least_squares(features.detach(), targets, ridge=1e-6)
    return (
        torch.addmm(targets, features, coefficients, alpha=-1).square().sum() / targets.square().sum() + EXACT
    ).log()


def explains(codes: Tensor, x: Tensor, degree: int) -> bool:
    """Whether a polynomial of ``codes`` leaves no more of ``x`` than the noise in its smaller components."""
    codes, x = codes[:4000], x[:4000] - x[:4000].mean(0)
    noise = principal_components(x, max(codes.shape[1], min(x.shape) // 2)).noise / float(x.square().mean())
    return float(log_residual(codes, x, degree).exp()) < 2 * noise + 0.002


def _algebraic_start(white: Tensor, latent_dim: int) -> Tensor:
    """Find the directions whose products with each other stay closest to the span of the components.

    A product of two factors is itself a monomial and so a linear function of the data; a product of two higher
    monomials is not. Starting from all directions, the worst are dropped until ``latent_dim`` remain.
    """
    rank = white.shape[1]
    u = white[:, : max(_MAX_ALGEBRAIC_DIM, latent_dim)]
    dim = u.shape[1]
    third = torch.stack([(u * u[:, [i]]).T @ u for i in range(dim)]) / len(u)
    sizes = [dim]
    while sizes[-1] > latent_dim:
        sizes.append(max(latent_dim, int(0.85 * sizes[-1])))
    directions = torch.eye(dim)
    for size in sizes[1:] + [latent_dim] * 10:
        products = (u * (u @ directions).square().sum(1, keepdim=True)).T @ u / len(u)
        explained = (directions.T @ third.flatten(1)).reshape(-1, dim)
        unexplained = products - explained.T @ explained - directions @ directions.T
        directions = torch.linalg.eigh(unexplained).eigenvectors[:, :size]
    return torch.cat([directions, torch.zeros(rank - dim, latent_dim)])
