"""Move each row's code to the mode of its posterior, and measure the curvature there."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.polynomial import polynomial_jacobian
from pyrocrl.inference.nuisance import nuisance_dist
from pyrocrl.models.decoders import NuisanceDecoder, PolynomialDecoder
from pyrocrl.models.gaps import has_gaps
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import PoissonLikelihood

_CHUNK_CELLS = 2**21
# A row is done once its step is this short, in posterior standard deviations, squared.
_CLOSE = 0.05


class Laplace(NamedTuple):
    """A normal approximation to each row's posterior over codes."""

    mean: Tensor
    scale_tril: Tensor


def decoder_slopes(model: LatentModel, code: Tensor, step: float = 0.02) -> Tensor:
    """The decoder's Jacobian, ``(rows, latent_dim, columns)``."""
    decoder = model.decoder
    if isinstance(decoder, NuisanceDecoder):
        slopes = polynomial_jacobian(code[:, : decoder.latent_dim], decoder.coefficients, decoder.degree)
        return torch.cat([slopes, decoder.loadings.expand(len(code), -1, -1)], 1)[:, : code.shape[1]]
    if isinstance(decoder, PolynomialDecoder):
        return polynomial_jacobian(code, decoder.coefficients, decoder.degree)
    shifts = step * torch.eye(code.shape[1]).to(code)
    return torch.stack([decoder(code + shift) - decoder(code - shift) for shift in shifts], 1) / (2 * step)


@torch.no_grad()
def laplace(model: LatentModel, code: Tensor, x: Tensor, given: dict[str, Tensor], max_steps: int) -> Laplace:
    """Take Gauss-Newton steps from ``code``, ``(rows, latent_dim)``.

    The prior is a standard normal, since codes are white and no label may be used. It is widened for a row that
    starts far out, as those of a strong experiment do. Any nuisance moves too, and is then integrated out.
    """
    dim = code.shape[1]
    if model.nuisance_dim:
        code = torch.cat([code, nuisance_dist(model, code, x, given).mean], 1)
    size = max(1, _CHUNK_CELLS // (code.shape[1] * x.shape[1]))
    parts = [
        _descend(model, code[rows].clone(), x[rows], {name: part[rows] for name, part in given.items()}, max_steps)
        for rows in (slice(start, start + size) for start in range(0, len(x), size))
    ]
    mean, precision = (torch.cat(part) for part in zip(*parts, strict=True))
    # Reversing the factors turns the Cholesky factor of a precision into the inverse of its covariance's.
    root = torch.linalg.cholesky_ex(precision.flip(1, 2)).L.flip(1, 2).mT
    identity = torch.eye(code.shape[1]).to(root)
    return Laplace(mean[:, :dim], torch.linalg.solve_triangular(root, identity, upper=False)[:, :dim, :dim].to(code))


def _descend(
    model: LatentModel, code: Tensor, x: Tensor, given: dict[str, Tensor], max_steps: int
) -> tuple[Tensor, Tensor]:
    dim, likelihood, gappy = code.shape[1], model.likelihood, has_gaps(x)
    pull = (4 * dim / code.square().sum(1, keepdim=True)).clamp_max(1)
    precision, reach = code.new_empty(len(x), dim, dim, dtype=torch.float64), torch.ones_like(pull)

    def measure(rows: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        cells = x[rows]
        output = model.output(at, cells, **{name: part[rows] for name, part in given.items()})
        density = likelihood(output).base_dist.log_prob(cells.nan_to_num() if gappy else cells)
        density = density * ~cells.isnan() if gappy else density
        return output, (pull[rows] * at.square()).sum(1) / 2 - density.sum(1)

    rows = torch.arange(len(x), device=x.device)
    output, cost = measure(rows, code)
    for _ in range(max_steps):
        gradient, curvature = likelihood.slopes(output, x[rows])
        seen, slopes = ~x[rows].isnan() if gappy else 1, decoder_slopes(model, code[rows])
        if gappy:
            gradient, curvature = gradient.nan_to_num(), curvature.nan_to_num() * seen
        if isinstance(likelihood, PoissonLikelihood) and likelihood.usual_total:  # the row's total does not move
            shares = likelihood.mean(output) * seen
            slopes = slopes - slopes @ (shares / shares.sum(1, keepdim=True).clamp_min(1e-20))[..., None]
        system = ((slopes * curvature[:, None]) @ slopes.mT).double()
        system = system + (pull[rows] + 1e-6 * system.diagonal(dim1=1, dim2=2)).diag_embed()
        gradient = (slopes @ gradient[..., None])[..., 0] - pull[rows] * code[rows]
        step = torch.linalg.solve_ex(system, gradient.double()).result.to(code) * reach[rows]
        moved, moved_cost = measure(rows, code[rows] + step)
        gain = (step * gradient).sum(1)
        # A gain under 1 can be lost in the rounding of the cost, and so short a step is safe.
        better = (moved_cost < cost) | (gain < 1)
        precision[rows], code[rows] = system, torch.where(better[:, None], code[rows] + step, code[rows])
        reach[rows] = (reach[rows] * torch.where(better, 2.0, 0.25)[:, None]).clamp_max(1)
        going = gain > _CLOSE
        output, cost = torch.where(better[:, None], moved, output)[going], torch.where(better, moved_cost, cost)[going]
        if not len(rows := rows[going]):
            break
    identity = torch.eye(dim).to(precision)
    return code, torch.where(precision.isfinite().all(2, keepdim=True).all(1, keepdim=True), precision, identity)
