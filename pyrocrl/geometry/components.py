"""Principal components, how many of them stand above the noise, and the missing cells that they predict."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.geometry.linear import covariance

# With more rows and columns than this, a few leading components are found by a randomised SVD.
_MAX_EXACT = 800
_ENOUGH_COLUMNS = 5000
# A budget: the columns whose own noises `signal_rank` measures.
RANK_COLUMNS = 600
# The variance that rounding and the likelihood's floor leave in a standardised column.
MIN_NOISE = 1e-6


class Components(NamedTuple):
    """Principal components: ``(x - centre) @ axes / scale`` is white. ``noise`` is the mean variance beyond them."""

    centre: Tensor
    axes: Tensor
    scale: Tensor
    noise: float


class Subspace(NamedTuple):
    """Rows divided by ``noise`` have these ``variances`` along these ``axes``. The first ``rank`` hold signal."""

    noise: Tensor
    axes: Tensor
    variances: Tensor
    rank: int

    @property
    def loadings(self) -> Tensor:
        """From white scores to the signal, ``(columns, rank)``."""
        return self.noise[:, None] * self.axes[:, : self.rank] * self.variances[: self.rank].sqrt()

    @property
    def reader(self) -> Tensor:
        """From rows to white scores, ``(columns, rank)``."""
        return self.axes[:, : self.rank] / self.noise[:, None] / self.variances[: self.rank].sqrt()

    @property
    def score_noise(self) -> Tensor:
        """The variance of the noise in each white score."""
        return 1 / self.variances[: self.rank]


def principal_components(x: Tensor, max_components: int) -> Components:
    """Find the leading components of ``x``, leaving out those in which it does not vary."""
    centre = x.mean(0)
    if min(x.shape) > max(_MAX_EXACT, 2 * max_components + 20):
        return _randomized(x - centre, centre, max_components)
    wide = x.shape[1] > len(x)
    variances, vectors = torch.linalg.eigh(_gram(x, centre) / len(x))
    variances, vectors = variances.flip(0), vectors.flip(1)
    rank = int((variances > 1e-10 * variances[0]).sum())
    count = min(max_components, rank)
    scale = variances[:count].sqrt()
    axes = vectors[:, :count]
    if wide:
        axes = torch.cat([part @ axes / (scale * len(x) ** 0.5) for part in _long_side(x, centre)])
    noise = float(variances[count:rank].mean()) if rank > count else 0.0
    return Components(centre, axes.to(x), scale.to(x), noise)


def _long_side(x: Tensor, centre: Tensor) -> Iterator[Tensor]:
    """Centred blocks, in double precision, with the longer of the two axes first."""
    size = max(1, budgets.CHUNK_CELLS // max(1, min(x.shape)))
    if x.shape[1] <= len(x):
        return ((rows - centre).double() for rows in x.split(size))
    return ((part - mean).double().T for part, mean in zip(x.split(size, 1), centre.split(size), strict=True))


def _gram(x: Tensor, centre: Tensor) -> Tensor:
    return reduce(torch.add, (part.T @ part for part in _long_side(x, centre)))


def row_space(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Turn wide rows into as many columns as there are rows, keeping their products and their mean squares.

    Also returns the function that takes weights on those columns to the same weights on the old ones.
    """
    origin, shrink = torch.zeros_like(x[0]), (len(x) / x.shape[1]) ** 0.5
    values, vectors = torch.linalg.eigh(_gram(x, origin))
    lengths = values.clamp_min(0).sqrt() * (values > 1e-13 * values[-1])
    # Turned once more, so that each new column has its share of the signal, as the old ones do.
    turn = torch.linalg.qr(torch.randn(len(x), len(x), generator=torch.Generator().manual_seed(0)).double()).Q
    back = shrink * vectors * torch.where(lengths > 0, 1 / lengths, 0) @ turn

    def widened(weight: Tensor) -> Tensor:
        return torch.cat([part @ (back @ weight.double()) for part in _long_side(x, origin)]).to(x)

    return (shrink * vectors * lengths @ turn).to(x), widened


def some_columns(x: Tensor, count: int = _ENOUGH_COLUMNS) -> Tensor:
    """At most ``count`` evenly spaced columns: by default, enough to count a very wide table's directions by."""
    return x if x.shape[1] <= count else x[:, torch.linspace(0, x.shape[1] - 1, count).long()]


def distinct_columns(x: Tensor) -> Tensor:
    """Mask the standardised columns that copy no earlier one. Among very many, a copy changes nothing."""
    if x.shape[1] > RANK_COLUMNS:
        return x.new_ones(x.shape[1], dtype=torch.bool)
    centred = (x - x.mean(0))[:: 1 + len(x) // 500].double()
    gram = centred.T @ centred
    return ~(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram.abs() < 1e-10 * gram.diagonal()).triu(1).any(0)


def _randomized(centred: Tensor, centre: Tensor, count: int) -> Components:
    """Subspace iteration (Halko, Martinsson and Tropp, 2011), from a fixed start so that it is a function."""
    basis = torch.randn(centred.shape[1], count + 20, generator=torch.Generator().manual_seed(0)).to(centred)
    for _ in range(3):
        basis = torch.linalg.qr(centred.T @ torch.linalg.qr(centred @ basis).Q).Q
    inner = principal_components(centred @ basis, count)
    axes = basis @ inner.axes
    left = sum(float((rows - rows @ axes @ axes.T).square().sum()) for rows in centred.split(256))
    return Components(centre, axes, inner.scale, left / len(centred) / (min(centred.shape) - len(inner.scale)))


def noise_edge(num_rows: int, num_columns: int) -> float:
    """The largest variance, with a margin, that a component of independent unit noise reaches by chance."""
    return 1.1 * (1 + (num_columns / num_rows) ** 0.5) ** 2


def has_floor(rank: int, num_columns: int, num_rows: int) -> bool:
    """Whether enough directions are left beyond a signal of this rank for a floor of noise to show."""
    return rank <= min(0.58 * min(num_columns, num_rows // 3), num_columns - 6)


def own_noise(second: Tensor, num_rows: int) -> Tensor:
    """The variance of each column that the others cannot predict, from their covariance over so many rows."""
    noise = num_rows / max(1, num_rows - len(second)) / second.inverse().diagonal()
    # A duplicated column looks free of noise, and would count as a signal of its own.
    return torch.where(noise < 0.01 * noise.median(), 3 * noise.median(), noise)


def subspace(covariance: Tensor, num_rows: int) -> Subspace:
    """Split a covariance over so many rows into signal and each column's `own_noise`."""
    covariance = covariance + MIN_NOISE * torch.eye(len(covariance))
    noise = own_noise(covariance, num_rows).sqrt()
    variances, axes = torch.linalg.eigh(covariance / noise / noise[:, None])
    rank = int((variances > noise_edge(num_rows, len(covariance))).sum())
    return Subspace(noise, axes.flip(1), variances.flip(0), rank)


def clearest_components(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ``count`` directions that stand highest above the columns' own noises, as `signal_rank` counts them.

    Returns the map that whitens them, and the standard deviation that each explains in ``x``, the largest first.
    """
    centred = (x - x.mean(0)).double()
    second, varies = centred.T @ centred / len(x), centred.std(0) > 0
    noise = own_noise(second[varies][:, varies] + MIN_NOISE * torch.eye(int(varies.sum())), len(x))
    gains = torch.zeros_like(second[0]).masked_scatter(varies, noise.rsqrt())
    values, axes = torch.linalg.eigh(second * gains * gains[:, None])
    weight = gains[:, None] * axes[:, -count:] / values[-count:].sqrt()
    turn, scale, _ = torch.linalg.svd(weight.T @ second, full_matrices=False)
    return (weight @ turn).to(x), scale.to(x)


def signal_rank(x: Tensor, least: float = 1.0) -> int:
    """Count the components above the noise, and ``least`` times its variance. With few columns to spare it errs low.

    A column's noise is what the other columns cannot predict, so columns need not be equally noisy.
    """
    found = _subspace_of(x)[0]
    return min(found.rank, int((found.variances > least).sum()))


def leading_rank(x: Tensor) -> int:
    """The principal components that it takes to hold the signal. A column that shares nothing uses one up."""
    found, variances = _subspace_of(x)
    shares = found.noise.square() / variances
    return found.rank + int((shares > (10 * shares.median()).clamp_min(0.9)).sum())


def _subspace_of(x: Tensor) -> tuple[Subspace, Tensor]:
    x = x[:, x.std(0) > 0]
    second = covariance(some_columns(x, min(RANK_COLUMNS, max(2, len(x) // 3))).double())
    return subspace(second, len(x)), second.diagonal()


def complete(x: Tensor, centre: Tensor, loadings: Tensor, num_steps: int = 15) -> Tensor:
    """Replace NaN by its expectation if rows are ``centre + normal @ loadings.T`` plus noise of variance 1.

    The columns of ``loadings`` must be orthogonal. Conjugate gradients solve for all rows at once, each with its own
    pattern of gaps, at the cost of two matrix products a step.
    """
    seen = ~x.isnan()
    diagonal = 1 + seen.to(x).mean(1, keepdim=True) * loadings.square().sum(0)
    residual = (x - centre).nan_to_num() @ loadings
    scores, direction = torch.zeros_like(residual), residual / diagonal
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(num_steps):
        image = direction + ((direction @ loadings.T) * seen) @ loadings
        step = size / (direction * image).sum(1, keepdim=True).clamp_min(1e-20)
        scores, residual, before = scores + step * direction, residual - step * image, size
        size = (residual.square() / diagonal).sum(1, keepdim=True)
        direction = residual / diagonal + size / before.clamp_min(1e-20) * direction
    return torch.where(seen, x, centre + scores @ loadings.T)
