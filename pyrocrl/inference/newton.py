"""Move each row's code and nuisance to the mode of their posterior, and measure the curvature there."""

from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.geometry.polynomial import polynomial_jacobian
from pyrocrl.models.decoders import NuisanceDecoder, PolynomialDecoder
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import NormalLikelihood, PoissonLikelihood, has_gaps

# A row is done once its step is this short, in posterior standard deviations, squared.
_CLOSE = 0.05
_NUM_STEPS = 3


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
    equations = _Equations(model, code, x.shape[1])
    if equations.shared is not None and type(model.likelihood) is NormalLikelihood and max_steps and not has_gaps(x):
        return _exact(model, equations.shared, code, x, given, dim)
    parts = [
        _descend(equations, code[rows].clone(), x[rows], {name: part[rows] for name, part in given.items()}, max_steps)
        for rows in (slice(start, start + equations.num_rows) for start in range(0, len(x), equations.num_rows))
    ]
    mean, precision = (torch.cat(part) for part in zip(*parts, strict=True))
    # Reversing the factors turns the Cholesky factor of a precision into the inverse of its covariance's.
    root = torch.linalg.cholesky_ex(precision.flip(1, 2)).L.flip(1, 2).mT
    identity = torch.eye(code.shape[1]).to(root)
    return Laplace(mean[:, :dim], torch.linalg.solve_triangular(root, identity, upper=False)[:, :dim, :dim].to(code))


def _exact(model: LatentModel, slopes: Tensor, code: Tensor, x: Tensor, given: dict[str, Tensor], dim: int) -> Laplace:
    """A linear normal model has one curvature for all rows, and one step reaches each mode."""
    (gradient, curvature), pull = model.likelihood.slopes(model.output(code, x, **given), x), _pull(code)
    values, axes = torch.linalg.eigh((slopes * curvature[0]).double() @ slopes.T.double())
    scaled = axes[:dim] / (values.clamp_min(0) + pull)[:, None]
    step = scaled @ ((gradient @ slopes.T - pull * code).double() @ axes)[..., None]
    return Laplace(code[:, :dim] + step[..., 0].to(code), torch.linalg.cholesky_ex(scaled @ axes[:dim].T).L.to(code))


def _pull(code: Tensor) -> Tensor:
    """The precision of each row's prior."""
    return (4 * code.shape[1] / code.square().sum(1, keepdim=True)).clamp_max(1)


class _Equations:
    """The normal equations of a step. Under a linear decoder, those of all rows are one matrix product."""

    def __init__(self, model: LatentModel, code: Tensor, num_columns: int) -> None:
        decoder, likelihood, dim = model.decoder, model.likelihood, code.shape[1]
        self.model, self.num_rows = model, max(1, budgets.CHUNK_CELLS // (dim * num_columns))
        self.keeps_total = isinstance(likelihood, PoissonLikelihood) and bool(likelihood.usual_total)
        self.shared: Tensor | None = None
        if isinstance(decoder, PolynomialDecoder) and decoder.degree == 1:
            self.shared = decoder_slopes(model, code[:1].nan_to_num())[0]
            if self.keeps_total:  # a last row for the level, which is then eliminated
                self.shared = torch.cat([self.shared - self.shared.mean(1, True), torch.ones_like(self.shared[:1])])
            self.num_rows = max(16, min(4 * budgets.CACHE_CELLS // num_columns, budgets.CHUNK_CELLS // dim**2))

    @cached_property
    def products(self) -> tuple[Tensor, Tensor]:
        """The distinct products of two slopes in each column, and their places in a symmetric matrix."""
        assert self.shared is not None
        first, second = torch.triu_indices(len(self.shared), len(self.shared))
        places = torch.empty(len(self.shared), len(self.shared), dtype=torch.long)
        places[first, second] = places[second, first] = torch.arange(len(first))
        return (self.shared[first] * self.shared[second]).T.contiguous(), places

    def __call__(self, code: Tensor, output: Tensor, x: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
        """The curvature and the gradient of each row's log-likelihood in its code."""
        likelihood, shares = self.model.likelihood, None
        gradient, curvature = likelihood.slopes(output, x)
        if seen is not None:
            gradient, curvature = gradient.nan_to_num() * seen, curvature.nan_to_num() * seen
        if self.keeps_total:
            shares = likelihood.mean(output) if seen is None else likelihood.mean(output) * seen
        if (slopes := self.shared) is None:
            slopes = decoder_slopes(self.model, code)
            if shares is not None:
                slopes = slopes - slopes @ (shares / shares.sum(1, keepdim=True).clamp_min(1e-20))[..., None]
            return ((slopes * curvature[:, None]) @ slopes.mT).double(), (slopes @ gradient[..., None])[..., 0]
        if len(slopes) * slopes.numel() <= budgets.MAX_CELLS:
            system = (curvature @ self.products[0])[:, self.products[1]]
        else:
            system = torch.stack([(slopes * row) @ slopes.T for row in curvature])
        system, gradient = system.double(), gradient @ slopes.T
        if shares is None:
            return system, gradient
        sums, identity = shares @ slopes.T, torch.eye(len(slopes)).to(slopes)
        centring = identity[:-1] - (sums[:, :-1] / sums[:, -1:].clamp_min(1e-20))[..., None] * identity[-1]
        return centring.double() @ system @ centring.double().mT, (centring @ gradient[..., None])[..., 0]


def _descend(
    equations: _Equations, code: Tensor, x: Tensor, given: dict[str, Tensor], max_steps: int
) -> tuple[Tensor, Tensor]:
    model, dim, seen = equations.model, code.shape[1], ~x.isnan() if has_gaps(x) else None
    pull = _pull(code)
    precision, reach = code.new_empty(len(x), dim, dim, dtype=torch.float64), torch.ones_like(pull)

    def cost(at: Tensor, output: Tensor, which: Tensor) -> Tensor:
        cells = x[which] if seen is None else x[which].nan_to_num()
        fits = model.likelihood.log_kernel(output[which], cells)
        return (pull[rows] * at.square())[which].sum(1) / 2 - (fits if seen is None else fits * seen[which]).sum(1)

    rows, output = torch.arange(len(x), device=x.device), model.output(code, x, **given)
    for left in reversed(range(max_steps)):
        system, gradient = equations(at := code[rows], output, x, seen)
        system = system + (pull[rows] + 1e-6 * system.diagonal(dim1=1, dim2=2)).diag_embed()
        gradient = gradient - pull[rows] * at
        step = torch.linalg.solve_ex(system, gradient.double()).result.to(code) * reach[rows]
        gain = (step * gradient).sum(1)
        # A gain under 1 can be lost in the rounding of the cost, and so short a step is safe.
        precision[rows], better, going = system, gain < 1, gain > _CLOSE
        code[rows] = torch.where(better[:, None], at + step, at)
        if not (going := going if left else going & ~better).any():
            break
        if not going.all():
            rows, at, step, better, output, x = (each[going] for each in (rows, at, step, better, output, x))
            given, seen = {name: part[going] for name, part in given.items()}, None if seen is None else seen[going]
        moved = model.output(at + step, x, **given)
        if (doubted := ~better).any():
            better[doubted] = cost(at + step, moved, doubted) < cost(at, output, doubted)
            moved[~better] = output[~better]
        code[rows], output = torch.where(better[:, None], at + step, at), moved
        reach[rows] = (reach[rows] * torch.where(better, 2.0, 0.25)[:, None]).clamp_max(1)
    identity = torch.eye(dim).to(precision)
    return code, torch.where(precision.isfinite().all(2, keepdim=True).all(1, keepdim=True), precision, identity)


@torch.no_grad()
def nuisance_dist(model: LatentModel, code: Tensor, x: Tensor, given: dict[str, Tensor]) -> dist.MultivariateNormal:
    """Exact under a normal likelihood, and Laplace's approximation under another.

    No gradient flows through it, and none need: the ELBO is flat in the mean and spread of an exact posterior.
    """
    decoder: Any = model.decoder
    loadings, likelihood, gappy = decoder.loadings, model.likelihood, has_gaps(x)
    is_normal, mean = type(likelihood) is NormalLikelihood, code.new_zeros(*code.shape[:-1], len(loadings))
    for _ in range(1 if is_normal else _NUM_STEPS):
        gradient, curvature = likelihood.slopes(model.output(torch.cat([code, mean], -1), x, **given), x.nan_to_num())
        if gappy:
            gradient, curvature = gradient * ~x.isnan(), curvature * ~x.isnan()
        elif is_normal:
            curvature = likelihood.scale.pow(-2).expand(x.shape[-1])
        precision = ((loadings * curvature[..., None, :]) @ loadings.T).double() + torch.eye(len(loadings)).to(x)
        covariance = torch.cholesky_inverse(torch.linalg.cholesky_ex(precision).L)
        mean = mean + ((gradient @ loadings.T - mean).double()[..., None, :] @ covariance)[..., 0, :].to(mean)
    return dist.MultivariateNormal(
        mean, scale_tril=torch.linalg.cholesky_ex(covariance).L.to(mean), validate_args=False
    )
