"""The law of a step given the steps before it, in each regime."""

import math

import torch
from torch import Tensor, nn

from pyrocrl.budgets import CHUNK_CELLS
from pyrocrl.geometry.polynomial import monomials, num_monomials, polynomial_jacobian
from pyrocrl.models.priors import triangular

COVARIANCES = ("full", "diagonal", "shared")


def lagged(z: Tensor, lags: int) -> Tensor:
    """For ``(..., steps, dim)``, the ``lags`` steps before each, the latest first, and zeros before the beginning."""
    padded, steps = nn.functional.pad(z, (0, 0, lags, 0)), z.shape[-2]
    return torch.cat([z[..., :0], *(padded[..., lags - k : lags - k + steps, :] for k in range(1, lags + 1))], -1)


def past_of(z: Tensor, lags: int, covariates: Tensor | None) -> Tensor:
    """`lagged`, followed by each step's own covariates."""
    return (
        lagged(z, lags)
        if covariates is None
        else torch.cat([lagged(z, lags), covariates.expand(*z.shape[:-1], -1)], -1)
    )


class Transitions(nn.Module):
    """A noisy step whose mean is a polynomial of the past plus, with ``hidden_dim``, a tanh network.

    Both are analytic, as identification of the regimes requires (Balsells-Rodas, Wang and Li, ICML 2024). `anchor`
    sets the coefficients and the noise; the parameters are corrections to them in units of that noise, so that one
    learning rate suits any data. Methods take ``past`` as ``(rows, lags * dim + covariate_dim)``, and put regimes on
    the first axis.

    Parameters
    ----------
    num_regimes, dim
        The number of regimes, and the width of a step.
    lags
        How many earlier steps the mean reads. With 0 it is a constant, and ``degree`` and ``hidden_dim`` become 0.
    degree, hidden_dim
        The polynomial's degree, and the network's width, 0 for no network.
    covariance
        ``"full"`` or ``"diagonal"`` for each regime, or one full matrix that is ``"shared"``.
    covariate_dim
        The number of covariates of a step, which end its ``past``.
    df
        The degrees of freedom of multivariate Student noise, or ``None`` for normal noise.
    resolution
        The deviation of an error in every cell, below which differences do not count. The density is then the lower
        bound that follows from guessing each true value to be its reading, give or take that error.

    Attributes
    ----------
    coefficients, scale_tril
        The polynomial, ``(regimes, monomials, dim)``, and the noise's Cholesky factor, ``(regimes, dim, dim)``.
    base, unit
        Those two as `anchor` set them.
    correction, raw_scale
        The learned corrections to each.
    whitener
        ``(lags * dim, lags * dim)``. The linear correction and the network read ``past @ whitener``.
    hidden_weight, hidden_bias, output_weight
        Each regime's network.

    Examples
    --------
    >>> crl.models.Transitions(3, dim=2, lags=2)(torch.randn(5, 4)).shape
    torch.Size([3, 5, 2])
    """

    covariate_dim = 0
    df: float | None = None
    resolution = 0.0

    def __init__(
        self,
        num_regimes: int,
        dim: int,
        lags: int = 1,
        degree: int = 1,
        hidden_dim: int = 0,
        covariance: str = "full",
        *,
        covariate_dim: int = 0,
        df: float | None = None,
        resolution: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_regimes, self.dim, self.lags, self.covariance = num_regimes, dim, lags, covariance
        self.covariate_dim, self.df, self.resolution, width = covariate_dim, df, resolution, lags * dim + covariate_dim
        self.degree, self.hidden_dim = (degree, hidden_dim) if width else (0, 0)
        if resolution and (self.degree > 1 or self.hidden_dim):
            raise ValueError("A resolution needs linear transitions. Set degree=1 and hidden_dim=0.")
        terms = num_monomials(width, self.degree)
        self.base = nn.Buffer(torch.zeros(num_regimes, terms, dim))
        self.unit = nn.Buffer(torch.eye(dim).repeat(num_regimes, 1, 1))
        self.whitener = nn.Buffer(torch.eye(width))
        self.correction = nn.Parameter(torch.zeros(num_regimes, terms, dim))
        self.raw_scale = nn.Parameter(torch.zeros(1 if covariance == "shared" else num_regimes, dim, dim))
        self.hidden_weight = nn.Parameter(torch.randn(num_regimes, width, self.hidden_dim) / math.sqrt(2 * width + 1))
        self.hidden_bias = nn.Parameter(0.7 * torch.randn(num_regimes, 1, self.hidden_dim))
        self.output_weight = nn.Parameter(torch.zeros(num_regimes, self.hidden_dim, dim))

    @property
    def coefficients(self) -> Tensor:
        """The polynomial, ``(regimes, monomials, dim)``. The constant comes first, then the lags, the latest first."""
        constant, slope, rest = self.correction.tensor_split([1, 1 + len(self.whitener)], 1)
        return self.base + torch.cat([constant, self.whitener @ slope, rest], 1) @ self.unit.mT

    @property
    def scale_tril(self) -> Tensor:
        """The Cholesky factor of each regime's noise."""
        raw = self.raw_scale * torch.eye(self.dim).to(self.unit) if self.covariance == "diagonal" else self.raw_scale
        return self.unit @ triangular(raw)

    def features(self, past: Tensor) -> Tensor:
        return monomials(past, self.degree) if past.shape[1] else past.new_ones(len(past), 1)

    def network(self, past: Tensor) -> Tensor:
        hidden = torch.baddbmm(
            self.hidden_bias, past.expand(self.num_regimes, -1, -1), self.whitener @ self.hidden_weight
        )
        return hidden.tanh() @ (self.output_weight @ self.unit.mT)

    def forward(self, past: Tensor) -> Tensor:
        """The mean of the next step, ``(regimes, rows, dim)``."""
        mean = self.features(past) @ self.coefficients
        return mean + self.network(past) if self.hidden_dim else mean

    def slopes(self, past: Tensor) -> Tensor:
        """The Jacobian of the mean, ``(regimes, rows, width of the past, dim)``."""
        from_polynomial = torch.stack([polynomial_jacobian(past, each, self.degree) for each in self.coefficients])
        if not self.hidden_dim:
            return from_polynomial
        inner, outer = self.whitener @ self.hidden_weight, self.output_weight @ self.unit.mT
        paths = (inner.mT[..., None] * outer[:, :, None]).flatten(2)
        steepness = 1 - (past @ inner + self.hidden_bias).tanh().square()
        return from_polynomial + (steepness @ paths).unflatten(2, (-1, self.dim))

    def log_prob(self, past: Tensor, z: Tensor, observed: Tensor | None = None, doubt: Tensor | None = None) -> Tensor:
        """The log-density of steps ``z`` in each regime, ``(rows, regimes)``.

        Cells that are not ``observed`` are integrated out. ``doubt`` is the variance of each cell of ``past``, where
        it was filled in, and widens the step through the mean's slope.
        """
        residual, scale = z - self(past), self.scale_tril
        inverse = torch.linalg.solve_triangular(scale, torch.eye(self.dim).to(scale), upper=False)
        squares = (residual @ inverse.mT).square().sum(2)
        if self.resolution:
            squares = squares + (self.errors() @ inverse.mT).square().sum((1, 2))[:, None]
        result = (log_kernel(squares, self.dim, self.df) - _log_normalizer(scale).sum(1, keepdim=True)).T
        observed = torch.ones_like(z, dtype=torch.bool) if observed is None else observed
        doubt = torch.zeros_like(past) if doubt is None else nn.functional.pad(doubt, (0, self.covariate_dim))
        partial = (observed.any(1) & (~observed.all(1) | doubt.any(1))).nonzero().squeeze(1)
        result = result * observed.any(1, keepdim=True)
        if not len(partial):
            return result
        parts = [
            self._partial(past[rows], residual[:, rows], observed[rows], doubt[rows])
            for rows in partial.split(1 + CHUNK_CELLS // (self.num_regimes * (self.lags + 1) * self.dim**2))
        ]
        return result.index_put((partial,), torch.cat(parts).to(result))

    def draw(self, past: Tensor) -> Tensor:
        """Draw the step after each ``past`` in each regime, ``(regimes, rows, dim)``."""
        return self(past) + self.noise(len(past))

    def noise(self, num_rows: int) -> Tensor:
        """Draw the noise of each regime, ``(regimes, rows, dim)``."""
        white = torch.randn(num_rows, self.dim).to(self.unit)
        if self.df is not None:
            white = white * (self.df / torch.distributions.Chi2(self.df).sample((num_rows, 1)).to(white)).sqrt()
        return white @ self.scale_tril.mT

    @torch.no_grad()
    def anchor(self, coefficients: Tensor, covariances: Tensor) -> None:
        """Set the polynomial and the noise. The network's function stays as it is."""
        unit = torch.linalg.cholesky(covariances.double()).to(self.unit).expand_as(self.unit)
        outer = self.unit @ self.output_weight.mT
        self.output_weight.copy_(torch.linalg.solve_triangular(unit, outer, upper=False).mT)
        self.base.copy_(coefficients)
        self.unit.copy_(unit)
        self.correction.zero_()
        self.raw_scale.zero_()

    @torch.no_grad()
    def reorder(self, order: Tensor) -> None:
        for name, tensor in self.state_dict().items():
            if name != "whitener" and len(tensor) == len(order):
                tensor.copy_(tensor[order])

    def _partial(self, past: Tensor, residual: Tensor, observed: Tensor, doubt: Tensor) -> Tensor:
        scale = self.scale_tril.double()
        covariance = (scale @ scale.mT)[:, None]
        if doubt.any():
            reach = (self.slopes(past) * doubt.sqrt()[..., None]).double()
            covariance = covariance + reach.mT @ reach
        covariance = torch.where(observed[:, None] & observed[..., None], covariance, torch.eye(self.dim).to(scale))
        scale = torch.linalg.cholesky_ex(covariance).L
        white = torch.linalg.solve_triangular(scale, (residual * observed).double()[..., None], upper=False)[..., 0]
        squares, count = (white.square() * observed).sum(2), observed.sum(1)
        if self.resolution:
            errors = (self.errors().double()[:, None] * observed[:, None]).mT
            squares = squares + torch.linalg.solve_triangular(scale, errors, upper=False).square().sum((2, 3))
        return (log_kernel(squares, count, self.df) - (_log_normalizer(scale) * observed).sum(2)).T

    def errors(self) -> Tensor:
        """What the error of each cell, of the past and then of the step, adds to a residual."""
        own = torch.eye(self.dim).to(self.unit).expand(self.num_regimes, -1, -1)
        return self.resolution * torch.cat([self.coefficients[:, 1 : 1 + self.lags * self.dim], own], 1)


def log_kernel(squares: Tensor, dim: Tensor | int, df: float | None) -> Tensor:
    """The log-density of white noise with this sum of ``squares``, less the constant of the normal's."""
    if df is None:
        return -squares / 2
    half = torch.as_tensor((df + dim) / 2).to(squares)
    return half.lgamma() - math.lgamma(df / 2) - (half - df / 2) * math.log(df / 2) - half * (squares / df).log1p()


def step_precision(squares: Tensor, dim: int, df: float) -> Tensor:
    """The weight under which Student noise with this sum of ``squares`` counts as normal."""
    return (df + dim) / (df + squares)


def _log_normalizer(scale: Tensor) -> Tensor:
    return scale.diagonal(dim1=-2, dim2=-1).log() + math.log(2 * math.pi) / 2
