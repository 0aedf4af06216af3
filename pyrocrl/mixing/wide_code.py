"""A linear code that is wide enough to keep a faint factor."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.components import (
    RANK_COLUMNS,
    clearest_components,
    distinct_columns,
    leading_rank,
    principal_components,
)
from pyrocrl.geometry.outliers import unexplained_rows
from pyrocrl.geometry.subspaces import complement, orthonormal
from pyrocrl.io.rows import Rows

MAX_WIDTH = 64
_ROWS_EACH = 10
# A glitch in one cell would otherwise be a component of its own.
CLIP = 6.0


class Wide(NamedTuple):
    """White principal components ``codes``, ``(rows[, 2], width)``, and the standard deviation that each had.

    A direction on them is reliable if it leans on components of large ``scale``, so searches shrink towards those.

    Attributes
    ----------
    codes
        The white components of each row.
    scale
        Their standard deviations before whitening, the largest first.

    Examples
    --------
    >>> wide = crl.signatures.Wide(torch.randn(100, 3), torch.tensor([4.0, 2.0, 1.0]))
    >>> wide.leading(torch.eye(3)[:, :1], 2).abs().argmax(0).tolist()
    [0, 1]
    """

    codes: Tensor
    scale: Tensor

    def of(self, rows: Rows) -> "Wide":
        """With the two views of each pair among the ``rows`` side by side again."""
        return Wide(self.codes.reshape(*rows.x.shape[:-1], -1), self.scale)

    def select(self, rows: Tensor) -> "Wide":
        return Wide(self.codes[rows], self.scale)

    def leading(self, taken: Tensor, count: int) -> Tensor:
        """Complete the directions ``taken`` to ``count`` by the uncorrelated ones that explain most of the rows."""
        rest = complement(taken)
        axes = torch.linalg.eigh(rest.T * self.scale.square() @ rest).eigenvectors.flip(1)
        return torch.cat([taken, rest @ axes], 1)[:, :count]


def wide_width(x: Tensor) -> int:
    """The directions above the noise. Few columns leave none to measure the noise by, and then all count."""
    x = x[:, distinct_columns(x)]
    varying = int((x.std(0) > 0).sum())
    rank = leading_rank(x.clamp(-CLIP, CLIP)) if varying > 1 else varying
    return min(MAX_WIDTH, len(x) // _ROWS_EACH, rank if rank <= varying - 6 and varying > 12 else varying)


def widen(x: Tensor, fitting: Tensor, width: int, labelled: bool = False) -> tuple[Wide, Tensor, Tensor]:
    """Code all rows ``x`` from the masked ones. Also return the map ``x @ weight``, and a mask of the ordinary rows.

    For ``labelled`` rows the code reaches the faint signal of precise columns, in place of the noise of rough ones.
    Without labels, a search would go astray among the many curves of strong factors that lie there too.
    """
    ordinary, clipped = torch.ones_like(fitting), x.clamp(-CLIP, CLIP)
    # A sensor that rests on one value has a tiny spread, in which a single count looks enormous.
    steady = (x == x.median(0).values).float().mean(0) < 0.8
    for _ in range(2):
        components = principal_components(used := clipped[fitting & ordinary], width)
        centred = torch.where(steady, x, clipped) - components.centre
        scores = centred @ components.axes
        radius, sizes = (scores / components.scale).norm(dim=1), centred.square().mean(1)
        ordinary = ~unexplained_rows(sizes, (centred - scores @ components.axes.T).square().mean(1))
        ordinary &= (radius < 6 * radius[: 2**20].quantile(0.75)) | (sizes < 4 * sizes[: 2**20].quantile(0.9))
        if ordinary.all():
            break
    weight, scale = components.axes / components.scale, components.scale
    if labelled and components.noise and x.shape[1] <= min(RANK_COLUMNS, len(used) // 3):
        weight, scale = clearest_components(used, len(scale))
    return Wide((clipped - components.centre) @ weight, scale), weight, ordinary


def wide_code_of(x: Tensor) -> Wide:
    return widen(x, torch.ones(len(x), dtype=torch.bool), max(1, wide_width(x[:: 1 + len(x) // 3000])))[0]


def independent_columns(directions: Tensor, least: float) -> Tensor:
    """Keep, in order, the directions with a squared sine of at least ``least`` to the span of those kept before."""
    kept = directions[:, :0]
    for direction in torch.nn.functional.normalize(directions, dim=0).T:
        if 1 - (direction @ orthonormal(kept)).square().sum() >= least:
            kept = torch.cat([kept, direction[:, None]], 1)
    return kept


def curves_of(z: Tensor) -> Tensor:
    """Features that span smooth curves of each standardised column, and products of two."""
    first, second = torch.triu_indices(z.shape[1], z.shape[1], 1)[:, : len(z) // 20]
    bumps = (-(z[:, None] - torch.linspace(-2, 2, 7)[:, None]).square() / 0.6).exp().flatten(1)
    return torch.cat([torch.ones_like(z[:, :1]), z, bumps, z[:, first] * z[:, second]], 1).double()
