"""One polynomial surface through rows that each domain has shifted and scaled.

Within the signal's subspace an offset cannot be seen by linear means. A curved surface shows it, since a shifted
copy of the surface is another surface. ``white`` rows are in double precision, and white within domains.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.diagnostics.tolerances import MAX_SURFACE_MISFIT
from pyrocrl.geometry.linear import group_means, least_squares
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.mixing.affine import linear_encoder
from pyrocrl.mixing.codes import gauss_newton
from pyrocrl.mixing.design import Design
from pyrocrl.mixing.sizing import MAX_AUTO_DEGREE, span

# The share of a component's variance that a surface may miss even without noise.
_SLACK = 0.003
# Between these misfits another start is worth its time.
_SURE, _HOPELESS = 0.6, 50.0


class Surface(NamedTuple):
    """A row of domain e has the codes ``white / scales[e] @ encoder - shifts[e]``."""

    encoder: Tensor
    shifts: Tensor
    scales: Tensor
    degree: int

    def codes(self, white: Tensor, env: Tensor) -> Tensor:
        return white / self.scales[env, None] @ self.encoder - self.shifts[env]

    def regress(self, white: Tensor, env: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The coefficients, each domain's offset after its scale is undone, and the residuals."""
        features, targets = monomials(self.codes(white, env), self.degree)[:, 1:], white / self.scales[env, None]
        centres = group_means(features, env), group_means(targets, env)
        features, targets = features - centres[0][env], targets - centres[1][env]
        # At the least-squares optimum the residual's gradient through the coefficients is zero.
        coefficients = least_squares(features.detach(), targets.detach(), ridge=1e-9)
        return coefficients, centres[1] - centres[0] @ coefficients, targets - features @ coefficients

    def project(self, white: Tensor, env: Tensor, noise: Tensor, every: int = 1) -> tuple[Tensor, Tensor]:
        """The codes of the nearest points on the surface, and the mean squared distances in units of the ``noise``."""
        (coefficients, offsets, _), unit = self.regress(white, env), (noise + _SLACK).sqrt()
        targets = (white / self.scales[env, None] - offsets[env])[::every] / unit
        coefficients = torch.cat([torch.zeros_like(coefficients[:1]), coefficients]) / unit
        codes, errors = gauss_newton(targets, self.codes(white, env)[::every], coefficients, self.degree)
        return codes.double(), errors


def find_surface(design: Design, x: Tensor, group: Tensor, dim: int | None, degree: int | None) -> Surface | None:
    """The smallest curved surface that explains a sample of the rows' scores down to their noise, if there is one."""
    counts, noise = group.bincount(), design.signal.score_noise
    each = max(3000, 3 * design.signal.rank * min(16, len(counts))) // len(counts) + 2
    some = torch.cat([part[torch.randperm(len(part))[:each]] for part in group.argsort().split(counts.tolist())])
    white, env = design.scores(x[some], group[some]), group[some]
    for size, power in _candidates(white.shape[1], dim, degree):
        if len(white) < 4 * span(size, power):
            continue
        trials = []
        for start in _starts(white, env, size, power):
            found = _fit(white, env, noise, design.shift_covariance, design.scale_variance, start, power)
            trials.append((_misfit(found, white, env, noise), found))
            if not _SURE < trials[-1][0] < _HOPELESS:
                break
        misfit, found = min(trials, key=lambda trial: trial[0])
        if misfit <= MAX_SURFACE_MISFIT:
            return found
    return None


def _candidates(rank: int, dim: int | None, degree: int | None) -> list[tuple[int, int]]:
    """Noise may hide some of a polynomial's directions, but too large a polynomial would fit anything."""
    sizes = [
        (size, power)
        for power in (range(2, MAX_AUTO_DEGREE + 1) if degree is None else [degree])
        for size in (range(1, rank) if dim is None else [dim])
        if power > 1 and size < rank <= span(size, power)
    ]
    if dim is None:
        sizes = [each for each in sizes if span(*each) <= 1.7 * rank]
    # A cubic's squares can pass for further factors of a quadratic, so fewer factors come first.
    return sorted(sizes, key=lambda each: (span(*each) > rank, each))[:3]


def _fit(
    white: Tensor, env: Tensor, noise: Tensor, shifts: Tensor, scale_variance: float, start: Tensor, degree: int
) -> Surface:
    (rank, dim), count, weights = start.shape, int(env.max()) + 1, 1 / (noise + _SLACK)
    precision = (start.T @ shifts @ start + 1e-8 * torch.eye(dim)).inverse()
    # Each kind of unknown is in units that give it about the same curvature.
    shift_unit = (precision.diagonal().rsqrt() * count**0.5).clamp_max(count**0.5)
    scale_unit = min(1.0, 10 * scale_variance**0.5)

    def unpack(raw: Tensor) -> Surface:
        encoder, moves, logs = raw.split([rank * dim, count * dim, count])
        moves, logs = moves.reshape(count, dim) * shift_unit, logs * scale_unit
        return Surface(encoder.reshape(rank, dim), moves - moves.mean(0), (logs - logs.mean()).exp(), degree)

    def loss(raw: Tensor) -> Tensor:
        surface = unpack(raw)
        left = (surface.regress(white, env)[2] * surface.scales[env, None]).square().mean(0) @ weights
        prior = (
            surface.shifts @ precision * surface.shifts
        ).sum() + surface.scales.log().square().sum() / scale_variance
        return (left / weights.sum() + 1e-6).log() + prior / (len(white) * (rank - dim))

    return unpack(minimize(loss, torch.cat([start.flatten(), start.new_zeros(count * (dim + 1))]), 300, 0.003)[0])


def _misfit(surface: Surface, white: Tensor, env: Tensor, noise: Tensor) -> float:
    """The typical squared distance of a row from the surface, over that which noise would give."""
    errors = surface.project(white, env, noise, 1 + len(white) // 600)[1]
    return float(errors.median()) * len(noise) / (len(noise) - surface.encoder.shape[1])


def _starts(white: Tensor, env: Tensor, dim: int, degree: int) -> Iterator[Tensor]:
    counts, rank = env.bincount(), white.shape[1]
    largest = counts.argsort(descending=True)[: budgets.MAX_CELLS // rank**3]
    if parts := [white[env == code].float() for code in largest if counts[code] > 1.5 * rank]:
        yield _closed_under_products([part - part.mean(0) for part in parts], dim).double()
    yield torch.linalg.qr(linear_encoder(white.float(), dim, degree)[0]).Q.double()


def _closed_under_products(parts: list[Tensor], dim: int) -> Tensor:
    """The directions whose products are linear in the rows, each domain having a linear map of its own."""
    rank, rows = parts[0].shape[1], torch.cat(parts)
    bases = [torch.linalg.qr(torch.cat([torch.ones_like(part[:, :1]), part], 1)).Q for part in parts]
    third = torch.stack(
        [
            torch.cat([basis.T @ (part * part[:, [i]]) for part, basis in zip(parts, bases, strict=True)])
            for i in range(rank)
        ]
    ).flatten(1)
    sizes, directions = [rank], torch.eye(rank)
    while sizes[-1] > dim:
        sizes.append(max(dim, int(0.85 * sizes[-1])))
    for size in sizes[1:] + [dim] * 5:
        products = (rows * (rows @ directions).square().sum(1, keepdim=True)).T @ rows
        explained = (directions.T @ third).reshape(-1, rank)
        directions = torch.linalg.eigh(products - explained.T @ explained).eigenvectors[:, :size]
    return directions
