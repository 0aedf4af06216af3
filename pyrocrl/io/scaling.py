"""The map between the user's units and the standardised ones that models work in."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pyrocrl import budgets
from pyrocrl.io.arrays import blocks
from pyrocrl.io.matrices import Matrix, all_values
from pyrocrl.io.stored import Observations, StoredRows, chunk_blocks
from pyrocrl.notices import warn

# A standardised value is clipped here, so that its powers stay finite in float32.
_LIMIT = 1e6


@dataclass(frozen=True)
class Scaling:
    """A centre and a spread for each column, in float64. A constant column has spread 0 and standardises to 0.

    Images have one centre and spread for all pixels, which take them to between 0 and 1, and are flattened. With
    ``bounded`` the values are probabilities, and with ``counts`` whole numbers. Those are left as they are, and any
    other value is refused. A missing cell stays NaN.
    """

    centre: np.ndarray
    spread: np.ndarray
    image_shape: tuple[int, ...] | None = None
    bounded: bool = False
    counts: bool = False

    @classmethod
    def of(cls, X: Any, bounded: bool = False, counts: bool = False) -> "Scaling":
        """Measure columns with their outer 2.5% pulled in, so that gross rows do not set the units.

        In a column that rests on one value, such as 0, that is a share of the other cells. They are its signal.
        """
        if X.ndim > 2:
            ends = [(block.min(), block.max()) for _, block in blocks(X)]
            low, high = float(np.min(ends)), float(np.max(ends))
            if bounded or X.dtype == np.uint8:
                low, high = 0.0, 255.0 if X.dtype.kind in "iu" and high > 1 else 1.0
            return cls(np.array([low]), np.array([high - low]), X.shape[1:], bounded)
        if bounded or counts:
            return cls(np.zeros(X.shape[1]), np.ones(X.shape[1]), None, bounded, counts)
        rows = np.array(
            X[:: -(-len(X) // min(budgets.SOLVER_ROWS, max(500, budgets.MAX_CELLS // X.shape[1])))], float, order="F"
        )
        rows[:, np.isnan(rows).all(0)] = 0
        rows.sort(0)
        seen, columns = (~np.isnan(rows)).sum(0), np.arange(X.shape[1])
        median = rows[seen // 2, columns]
        moves = np.abs(rows - median)
        # A reading that now and then flickers by one count, or by under 1%, would be blown up to gross outliers.
        flickers = np.nanmax(moves, 0) <= np.maximum(0.01 * np.abs(median), np.abs(median) >= 10)
        cut = np.rint(0.025 * np.where(flickers, seen - 1, (moves > 1e-13 * np.abs(median)).sum(0))).astype(int)
        rows = np.clip(rows, rows[cut, columns], rows[seen - 1 - cut, columns])
        size = np.nanmax(np.abs(rows), 0)
        rows /= np.where(size > 0, size, 1)  # squares of very large or small units would overflow
        spread = np.nanstd(rows, 0)
        varies = spread > 1e-13
        return cls(np.where(varies, np.nanmean(rows, 0) * size, median), np.where(varies, spread * size, 0))

    def log_volumes(self, x: torch.Tensor) -> torch.Tensor:
        """What to subtract from each standardised row's log-density to have it in the user's units."""
        logs = torch.from_numpy(np.log(np.where((self.spread > 0) & (not self.bounded), self.spread, 1)))
        return (~x.isnan()).double() @ logs.expand(x.shape[-1])

    def log_volume_of(self, counts: np.ndarray) -> float:
        """The total of `log_volumes`, for so many cells of each column, or so many images."""
        pixels, varies = math.prod(self.image_shape or ()), self.spread > 0
        return 0.0 if self.bounded else pixels * float(counts[varies] @ np.log(self.spread[varies]))

    def observations(self, X: Matrix, name: str = "X") -> Observations:
        """Check the range of ``X``. Return its rows standardised or, if they are many or large, waiting to be."""
        if self.bounded or self.image_shape:
            ends = [(np.fmin.reduce(block, None), np.fmax.reduce(block, None)) for _, block in blocks(X)]
            self._check_range(float(np.fmin.reduce(ends, None)), float(np.fmax.reduce(ends, None)), name)
        for start, block in blocks(X) if self.counts and not all_values(X, _is_count) else ():
            if (bad := ~_is_count(block)).any():
                row, column = np.argwhere(bad)[0]
                raise ValueError(
                    f"{name} has {block[row, column]:g} at row {start + row}, column {column}, but this likelihood "
                    "needs raw counts. Pass them before any normalisation, or use likelihood='normal'."
                    # No logarithm of a count is as large.
                    + " If these are estimated counts, or counts less a background, round them to whole numbers."
                    * bool(np.nanmin(block) >= 0 and np.nanmax(block) > 20)
                )
        if self.image_shape or math.prod(X.shape) > budgets.MAX_CELLS:
            return StoredRows((X,), self.standardize, torch.arange(len(X)))
        return self.standardize(X[:])

    def standardize(self, X: np.ndarray) -> torch.Tensor:
        X, divisor = X.reshape(len(X), -1), np.where(self.spread > 0, self.spread, np.inf)
        if self.counts:
            return torch.from_numpy(np.rint(X, out=np.empty(X.shape, np.float32), casting="unsafe"))
        if X.dtype == np.uint8 and self.image_shape:
            return torch.tensor(X).float().sub_(float(self.centre[0])).div_(float(divisor[0]))
        result = np.empty(X.shape, np.float32)
        for chunk in chunk_blocks(X.shape):
            cells = X[chunk] - self.centre
            np.clip(np.divide(cells, divisor, out=cells), -_LIMIT, _LIMIT, out=result[chunk], casting="unsafe")
        return torch.from_numpy(result)

    def restore(self, x: torch.Tensor, clip: bool = True) -> np.ndarray:
        """Return rows in the user's units. Images are floats, which ``clip`` keeps within the training range."""
        if self.image_shape is None:
            return x.detach().numpy() * self.spread + self.centre
        images = (x.clamp(0, 1) if clip else x).detach().mul(float(self.spread[0])).add_(float(self.centre[0]))
        return images.reshape(len(x), *self.image_shape).numpy()

    def _check_range(self, low: Any, high: Any, name: str) -> None:
        top, span = float(self.centre[0] + self.spread[0]), float(self.spread[0])
        if self.bounded and (low < 0 or high > top):
            raise ValueError(
                f"{name} has values from {low:g} to {high:g}, but likelihood='bernoulli' needs them between 0 and "
                f"{top:g} (integer images may run to 255). Rescale them, or use likelihood='normal'."
            )
        if self.image_shape and (high - low > 20 * span > 0 or 0 < high - low < span / 100):
            warn(
                f"{name} has pixels from {low:g} to {high:g}, but the training images ran from {top - span:g} to "
                f"{top:g}. Pass images on the same scale."
            )


def _is_count(cells: np.ndarray) -> np.ndarray:
    """A missing cell may be one."""
    return ~((cells < 0) | (np.abs(cells - np.rint(cells)) > 1e-3))
