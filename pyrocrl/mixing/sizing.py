"""The number of factors and the degree, chosen as the smallest that explain the rows down to their noise.

A polynomial of degree p in d factors spans C(d + p, p) - 1 directions. The directions that stand above the noise rule
out the sizes that span fewer, and often leave one candidate. Others are fitted, and judged by their residuals.
"""

import math
from itertools import product
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import EXPLAINED
from pyrocrl.geometry.components import (
    RANK_COLUMNS,
    distinct_columns,
    has_floor,
    noise_edge,
    principal_components,
    signal_rank,
    some_columns,
)
from pyrocrl.geometry.linear import least_squares
from pyrocrl.geometry.outliers import typical_rows
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.inference.residuals import lack_of_fit
from pyrocrl.mixing.codes import affine_codes, gauss_newton

MAX_AUTO_DEGREE = 3
MAX_AUTO_DIM = 32
_MAX_TERMS = 700
# The most terms of a polynomial for each direction in which the rows vary. With more, it can bend them at will.
MAX_TERMS_EACH = 2.5
# A curve with terms enough that leaves this share of the signal is more than one factor short.
_HOPELESS = 0.2


class Size(NamedTuple):
    """The choice, and a row of ``evidence`` for each candidate."""

    latent_dim: int
    degree: int
    evidence: pd.DataFrame


def span(latent_dim: int, degree: int) -> int:
    return num_monomials(latent_dim, degree) - 1


def unexplained(x: Tensor, latent_dim: int, degree: int) -> float:
    """Fit a polynomial to rows ``x``, and return the structure in its residuals as a share of the signal."""
    x = x[: max(1500, 5 * span(latent_dim, degree))]
    try:
        codes = affine_codes(x, torch.ones(len(x), dtype=torch.bool), latent_dim, degree)
    except ValueError:  # the rows vary in fewer directions than that
        return math.inf
    x, values = x[codes.inliers], codes.values[codes.inliers]
    if codes.linear is not None and degree > 1:
        values = gauss_newton(x, values, least_squares(monomials(values, degree), x), degree, 2)[0]
    features = monomials(values.double(), degree)
    signal = (features @ least_squares(features, x.double())).float()
    return lack_of_fit(values, signal, x - signal, degree).share


def usual_rows(x: Tensor) -> Tensor:
    """Shuffle the rows and leave out gross ones, each of which would count as a direction. Keep `some_columns`."""
    x = some_columns(x)[torch.randperm(len(x))[:3000]]
    x = x[:, distinct_columns(x)]
    return x[typical_rows(x, min(100, x.shape[1] - 1))] if x.shape[1] > 1 else x


def directions_seen(x: Tensor) -> int:
    """Those above the noise or, where too few columns are left to show the noise, all."""
    width = int((x.std(0) > 0).sum())
    rank = signal_rank(x) if width > 1 else width
    return max(1, rank if has_floor(rank, width, len(x)) else width)


def _rank_in_even_noise(x: Tensor) -> int:
    """A faint factor may show only in all columns together, of which `signal_rank` takes a sample.

    Log-rates are only approximate, and leave components just above the edge of the noise. So it must clear that well.
    """
    found = principal_components(x, MAX_AUTO_DIM)
    return int((found.scale.square() > 4 / 3 * found.noise * noise_edge(*x.shape)).sum())


class _Candidates:
    """The sizes that rows ``x`` could have. Each is fitted once, when its share of misfit is first asked for."""

    def __init__(self, x: Tensor, counts: bool) -> None:
        least = _rank_in_even_noise(x) if counts and x.shape[1] > RANK_COLUMNS else 0
        self.x, self.shares = usual_rows(x), dict[tuple[int, int], float]()
        self.width = int((self.x.std(0) > 0).sum())
        self.rank = max(least, signal_rank(self.x)) if self.width > 1 else self.width
        self.clear = has_floor(self.rank, self.width, len(self.x))
        self.most = self.rank if self.clear else self.width
        self.tolerance = (15 if counts else 1) * EXPLAINED  # log-rates are only approximate

    def share(self, dim: int, degree: int) -> float:
        if (dim, degree) not in self.shares:
            self.shares[dim, degree] = unexplained(self.x, dim, degree)
        return self.shares[dim, degree]

    def usable(self, dim: int, degree: int) -> bool:
        """With few spare columns or rows, a higher degree fits whatever the truth."""
        terms, roomy = span(dim, degree), self.width >= (degree - 0.5) * dim + 1
        return degree == 1 or (roomy and terms < min(_MAX_TERMS, len(self.x) / 4, MAX_TERMS_EACH * self.most + 1))

    def lowest_degree(self, dim: int) -> int:
        """The degree that the rank points to, or else the last that clearly cuts the misfit."""
        powers, best = [power for power in range(2, MAX_AUTO_DEGREE + 1) if self.usable(dim, power)], 1
        for power in powers if self.clear else ():
            if max(span(dim, power - 1), 0.75 * span(dim, power)) < self.rank <= span(dim, power):
                self.shares.setdefault((dim, power), math.nan)
                return power
        for power in powers:
            # A small share may still be most of what shows a faint factor, so the rank has a say too.
            # With few columns a straight fit hides curvature in the codes, so it must be nearly exact.
            fits = self.share(dim, best) <= self.tolerance * (1 if self.clear or best > 1 else 0.01)
            if self._spans(dim, power - 1) if fits else power > 2 and self.rank <= span(dim, power - 1):
                break
            best = power if self.share(dim, power) < 0.6 * self.share(dim, best) else best
        if not powers:
            self.share(dim, 1)
        return best

    def smallest(self, degree: int | None, max_dim: int) -> tuple[int, int]:
        """The simplest size that explains the rows. If none does, the components that are more signal than noise."""
        top, powers = max(1, min(max_dim, self.most)), [degree] if degree else range(1, MAX_AUTO_DEGREE + 1)
        sizes = [size for size in product(range(1, top + 1), powers) if degree or self.usable(*size)]
        sizes = [size for size in sizes if self.rank <= span(*size) < max(_MAX_TERMS, top + 1)]
        sizes.sort(key=lambda size: size[0] + 1.5 * (size[1] > 1))  # a curve must save two factors on a line
        # A curve that spans just what is seen is nearly always right, and spares the other fits.
        exact = [size for size in sizes if self.clear and size[1] > 1 and span(*size) == self.rank]
        for dim, power in exact + sizes:
            # The misfit of a true polynomial falls steeply to its size. That of a curve through other rows dwindles.
            tried = [share for size, share in self.shares.items() if size[1] == power > 1 and size[0] < dim]
            dwindles = len(tried) > 1 and (self.clear or tried[-1] > 0.75 * tried[-2])
            if dwindles or (self.clear and min(tried, default=0) > _HOPELESS):
                continue
            if self.share(dim, power) <= min(self.tolerance, tried[-1] / 2 if tried and self.clear else math.inf):
                dim, power = self._unbeaten((dim, power), sizes)
                lower = power - 1 in powers and self._spans(dim, power - 1)
                return dim, power - (lower and self.share(dim, power - 1) <= self.tolerance)
        if 1 in powers:
            self.share(dim := max(1, min(top, signal_rank(self.x, least=3.0) if self.width > 1 else 1)), 1)
            return dim, 1
        return min(self.shares, key=self.shares.__getitem__) if self.shares else (1, powers[0])

    def _spans(self, dim: int, degree: int) -> bool:
        """Columns with a little noise in common add a direction or two that is no factor's."""
        return self.rank <= span(dim, degree) + 2 * self.clear

    def _unbeaten(self, size: tuple[int, int], sizes: list[tuple[int, int]]) -> tuple[int, int]:
        """The tolerance can hide a factor, or let a curve stand in for one. The true size then removes the misfit.

        More factors always absorb some noise, so unless they spare a degree the misfit must be one that matters.
        """
        for rival in sizes[sizes.index(size) + 1 :]:
            more, spared = rival[0] - size[0], size[1] - rival[1]
            least = EXPLAINED / 10 if more <= spared else EXPLAINED
            if spared >= max(0, more - 1) and self.share(*size) > least and self.share(*size) > 4 * self.share(*rival):
                size = rival
        return size


def choose_size(
    x: Tensor, latent_dim: int | None, degree: int | None, counts: bool = False, max_dim: int = MAX_AUTO_DIM
) -> Size:
    """Decide whichever of the two is ``None``, from standardised rows ``x`` or the working values of ``counts``."""
    tried = _Candidates(x, counts)
    if latent_dim is not None:
        chosen = latent_dim, tried.lowest_degree(latent_dim)
    elif not len(principal_components(tried.x, 1).scale):
        chosen = 1, degree or 1
    else:
        chosen = tried.smallest(degree, min(MAX_AUTO_DIM, max_dim))
    rows = [(*size, span(*size), tried.rank, share, size == chosen) for size, share in sorted(tried.shares.items())]
    names = ["latent_dim", "degree", "directions", "directions_seen", "unexplained", "chosen"]
    return Size(*chosen, pd.DataFrame(rows, columns=names))
