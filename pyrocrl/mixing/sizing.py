"""The number of factors and the degree, chosen as the smallest that explain the rows down to their noise.

A polynomial of degree p in d factors spans C(d + p, p) - 1 directions. The directions that stand above the noise rule
out the sizes that span fewer, and often leave one candidate. Others are fitted, and judged by their residuals.
"""

import math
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


def choose_size(
    x: Tensor, latent_dim: int | None, degree: int | None, counts: bool = False, max_dim: int = MAX_AUTO_DIM
) -> Size:
    """Decide whichever of the two is ``None``, from standardised rows ``x`` or the working values of ``counts``."""
    tolerance = (15 if counts else 1) * EXPLAINED  # log-rates are only approximate
    least = _rank_in_even_noise(x) if counts and x.shape[1] > RANK_COLUMNS else 0
    x = usual_rows(x)
    width = int((x.std(0) > 0).sum())
    rank = max(least, signal_rank(x)) if width > 1 else width
    clear = has_floor(rank, width, len(x))
    shares: dict[tuple[int, int], float] = {}

    def usable(dim: int, power: int) -> bool:
        # With few spare columns or rows, a higher degree fits whatever the truth.
        roomy = width >= (power - 0.5) * dim + 1 and span(dim, power) < min(_MAX_TERMS, len(x) / 4)
        shown = span(dim, power) <= MAX_TERMS_EACH * (rank if clear else width)
        return power == 1 or power == degree or (roomy and shown)

    def explains(dim: int, power: int) -> bool:
        if (dim, power) not in shares:
            shares[dim, power] = unexplained(x, dim, power)
        return shares[dim, power] <= tolerance

    def lacks_factor(dim: int, power: int) -> bool:
        """A loose ``tolerance`` can hide a faint factor. Unlike the error that it allows for, one more removes that."""
        left = shares[dim, power]
        return left > EXPLAINED and explains(dim + 1, power) and shares[dim + 1, power] < left / 4

    def for_dim(dim: int) -> int:
        powers = [power for power in range(1, MAX_AUTO_DEGREE + 1) if usable(dim, power)]
        for power in powers[1:] if clear else ():
            if max(span(dim, power - 1), 0.75 * span(dim, power)) < rank <= span(dim, power):
                shares[dim, power] = math.nan
                return power
        best = 1
        for power in powers:
            # Under the limit a share may still be most of what shows a faint factor, so the rank has a say too.
            # With few columns a straight fit hides curvature in the codes, so it must be nearly exact.
            fits = explains(dim, power) and (clear or power > 1 or shares[dim, power] < 0.01 * tolerance)
            stray = 0.15 * (span(dim, power + 1) - span(dim, power)) * clear  # directions that no polynomial owns
            if fits and (rank <= span(dim, power) + stray or power == powers[-1]):
                return power if shares[dim, power] < 0.5 * shares[dim, best] else best
            if shares[dim, power] < 0.6 * shares[dim, best]:
                best = power
            if power > 1 and rank <= span(dim, power) and (clear or best < power):
                break
        return best

    def search(powers: list[int]) -> tuple[int, int]:
        top = max(1, min(MAX_AUTO_DIM, max_dim, rank if clear else width))
        candidates = [(dim, power) for dim in range(1, top + 1) for power in powers if usable(dim, power)]
        candidates = [size for size in candidates if span(*size) >= rank and span(*size) < max(_MAX_TERMS, top + 1)]
        # A curved candidate that spans just what is seen is nearly always right, and spares the other fits.
        exact = [size for size in candidates if clear and size[1] > 1 and span(*size) == rank]
        for dim, power in exact + candidates:
            tried = [share for size, share in shares.items() if size[1] == power]
            # Where the rank is in doubt, more factors are tried for as long as each one helps much.
            hopeful = len(tried) < 2 or (not clear and tried[-1] < 0.75 * tried[-2])
            if (hopeful or power == 1) and explains(dim, power):
                while (dim + 1, power) in candidates and lacks_factor(dim, power):
                    dim += 1
                # A curve with directions that nothing shows gives way to the line that spans just what is seen.
                lavish = 1 in powers and dim + 1 == rank < min(span(dim, power), top + 1)
                if lavish and explains(rank, 1):
                    return rank, 1
                # Columns with a little noise in common add a direction or two that is no factor's.
                lower = power - 1 in powers and rank <= span(dim, power - 1) + 2 and explains(dim, power - 1)
                return dim, power - lower
        if 1 in powers:  # nothing fits, so take the components that are clearly more signal than noise
            dim = max(1, min(top, signal_rank(x, least=3.0) if width > 1 else 1))
            explains(dim, 1)
            return dim, 1
        return min(shares, key=shares.__getitem__) if shares else (1, powers[0])

    if latent_dim is not None:
        chosen = latent_dim, for_dim(latent_dim)
    elif not len(principal_components(x, 1).scale):
        chosen = 1, degree or 1
    else:
        chosen = search([degree] if degree else list(range(1, MAX_AUTO_DEGREE + 1)))
    rows = [(*size, span(*size), rank, share, size == chosen) for size, share in sorted(shares.items())]
    names = ["latent_dim", "degree", "directions", "directions_seen", "unexplained", "chosen"]
    return Size(*chosen, pd.DataFrame(rows, columns=names))
