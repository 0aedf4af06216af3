"""The map between the user's units and the standardised ones that models work in."""

from dataclasses import dataclass

import numpy as np
import torch

_MAX_ROWS = 20_000
_CHUNK_ROWS = 8192
# A standardised value is clipped here, so that its powers stay finite in float32.
_LIMIT = 1e6


@dataclass(frozen=True)
class Scaling:
    """A centre and a spread for each column, in float64. A constant column has spread 0 and standardises to 0."""

    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, X: np.ndarray) -> "Scaling":
        """Measure columns with their outer 2.5% pulled in, so that gross rows do not set the units."""
        rows = X[:: -(-len(X) // _MAX_ROWS)].astype(float)
        low, high = np.quantile(rows, [0.025, 0.975], axis=0)
        mostly_constant = high - low <= 1e-13 * np.abs(high)
        rows = np.clip(rows, np.where(mostly_constant, -np.inf, low), np.where(mostly_constant, np.inf, high))
        size = np.abs(rows).max(0)
        rows /= np.where(size > 0, size, 1)  # squares of very large or small units would overflow
        spread = rows.std(0)
        varies = spread > 1e-13
        return cls(np.where(varies, rows.mean(0) * size, X[0]), np.where(varies, spread * size, 0))

    @property
    def log_volume(self) -> float:
        """What to subtract from a standardised row's log-density to have it in the user's units."""
        return float(np.log(self.spread[self.spread > 0]).sum())

    def standardize(self, X: np.ndarray) -> torch.Tensor:
        divisor = np.where(self.spread > 0, self.spread, np.inf)
        result = np.empty(X.shape, np.float32)
        for start in range(0, len(X), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            result[chunk] = np.clip((X[chunk] - self.centre) / divisor, -_LIMIT, _LIMIT)
        return torch.from_numpy(result)

    def restore(self, x: torch.Tensor) -> np.ndarray:
        return x.detach().numpy() * self.spread + self.centre
