"""The map between the user's units and the standardised ones that models work in."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pyrocrl.io.stored import Observations, StoredRows, chunk_rows

_MAX_ROWS = 20_000
# A standardised value is clipped here, so that its powers stay finite in float32.
_LIMIT = 1e6


@dataclass(frozen=True)
class Scaling:
    """A centre and a spread for each column, in float64. A constant column has spread 0 and standardises to 0.

    Images have one centre and spread for all pixels, which take them to between 0 and 1, and are flattened. With
    ``bounded`` the values are probabilities, and any outside that range are refused.
    """

    centre: np.ndarray
    spread: np.ndarray
    image_shape: tuple[int, ...] | None = None
    bounded: bool = False

    @classmethod
    def of(cls, X: np.ndarray, bounded: bool = False) -> "Scaling":
        """Measure columns with their outer 2.5% pulled in, so that gross rows do not set the units."""
        if X.ndim > 2:
            low, high = float(X.min()), float(X.max())
            if bounded or X.dtype == np.uint8:
                low, high = 0.0, 255.0 if X.dtype.kind in "iu" and high > 1 else 1.0
            return cls(np.array([low]), np.array([high - low]), X.shape[1:], bounded)
        if bounded:
            return cls(np.zeros(X.shape[1]), np.ones(X.shape[1]), bounded=True)
        rows = X[:: -(-len(X) // _MAX_ROWS)].astype(float)
        low, high = np.quantile(rows, [0.025, 0.975], axis=0)
        mostly_constant = np.asarray(high - low <= 1e-13 * np.abs(high))
        rows = np.clip(rows, np.where(mostly_constant, -np.inf, low), np.where(mostly_constant, np.inf, high))
        size = np.abs(rows).max(0)
        rows /= np.where(size > 0, size, 1)  # squares of very large or small units would overflow
        spread = rows.std(0)
        varies = spread > 1e-13
        return cls(np.where(varies, rows.mean(0) * size, X[0]), np.where(varies, spread * size, 0))

    @property
    def log_volume(self) -> float:
        """What to subtract from a standardised row's log-density to have it in the user's units."""
        return self.log_volume_of(np.ones(len(self.spread)))

    def log_volume_of(self, counts: np.ndarray) -> float:
        """As `log_volume`, for so many cells of each column, or so many images."""
        pixels, varies = math.prod(self.image_shape or ()), self.spread > 0
        return 0.0 if self.bounded else pixels * float(counts[varies] @ np.log(self.spread[varies]))

    def observations(self, X: np.ndarray, name: str = "X") -> Observations:
        """Check the range of ``X``. Return its rows standardised or, if they are images, waiting to be."""
        if self.bounded or self.image_shape:
            self._check_range(float(X.min()), float(X.max()), name)
        return StoredRows((X,), self.standardize, torch.arange(len(X))) if self.image_shape else self.standardize(X)

    def standardize(self, X: np.ndarray) -> torch.Tensor:
        X, divisor = X.reshape(len(X), -1), np.where(self.spread > 0, self.spread, np.inf)
        if X.dtype == np.uint8:
            return torch.tensor(X).float().sub_(float(self.centre[0])).div_(float(divisor[0]))
        result, size = np.empty(X.shape, np.float32), chunk_rows(X.shape[1])
        for start in range(0, len(X), size):
            chunk = slice(start, start + size)
            result[chunk] = np.clip((X[chunk] - self.centre) / divisor, -_LIMIT, _LIMIT)
        return torch.from_numpy(result)

    def restore(self, x: torch.Tensor) -> np.ndarray:
        """Return rows in the user's units. Images are floats, kept within the range of the training images."""
        if self.image_shape is None:
            return x.detach().numpy() * self.spread + self.centre
        images = x.detach().clamp(0, 1).mul_(float(self.spread[0])).add_(float(self.centre[0]))
        return images.reshape(len(x), *self.image_shape).numpy()

    def _check_range(self, low: Any, high: Any, name: str) -> None:
        top, span = float(self.centre[0] + self.spread[0]), float(self.spread[0])
        if self.bounded and (low < 0 or high > top):
            raise ValueError(
                f"{name} has values from {low:g} to {high:g}, but likelihood='bernoulli' needs them between 0 and "
                f"{top:g} (integer images may run to 255). Rescale them, or use likelihood='normal'."
            )
        if self.image_shape and (high - low > 20 * span > 0 or 0 < high - low < span / 100):
            warnings.warn(
                f"{name} has pixels from {low:g} to {high:g}, but the training images ran from {top - span:g} to "
                f"{top:g}. Pass images on the same scale.",
                stacklevel=5,
            )
