"""Simulated rows with the truth attached."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pyrocrl.datasets.mixing import MLPMixing, PolynomialMixing
from pyrocrl.io.options import check_choice, check_count, check_number


@dataclass(frozen=True)
class Simulation:
    """Observations ``X``, the factors ``Z`` behind them, and the noise-free map ``mixing`` from one to the other."""

    X: np.ndarray
    Z: np.ndarray
    mixing: Callable[[np.ndarray], np.ndarray]

    def split(self, num_test: int) -> tuple[Self, Self]:
        """Split into training rows and the last ``num_test`` rows. Simulators return rows in random order."""
        if not 0 < num_test < len(self.X):
            raise ValueError(f"num_test must be between 1 and {len(self.X) - 1}, got {num_test!r}.")
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        training: dict[str, Any] = {name: value[:-num_test] for name, value in arrays.items()}
        test: dict[str, Any] = {name: value[-num_test:] for name, value in arrays.items()}
        return replace(self, **training), replace(self, **test)


def observe(
    Z: np.ndarray, num_columns: int, degree: int, noise: float, rng: np.random.Generator, kind: str = "polynomial"
) -> Simulation:
    """Mix factors at random, and add normal noise of ``noise`` times each column's standard deviation."""
    check_count("num_columns", num_columns)
    check_count("degree", degree)
    check_number("noise", noise)
    check_choice("mixing", kind, ("polynomial", "mlp"))
    mixing = PolynomialMixing(Z, num_columns, degree, rng) if kind == "polynomial" else MLPMixing(Z, num_columns, rng)
    X = mixing(Z)
    if noise:
        X += noise * X.std(0) * rng.standard_normal(X.shape)
    return Simulation(X, Z, mixing)
