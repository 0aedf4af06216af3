"""Mixing functions, from factors to observations."""

import numpy as np
import torch

from pyrocrl.geometry.polynomial import monomials


class PolynomialMixing:
    """The random polynomial of Ahuja, Mahajan, Wang and Bengio (ICML 2023).

    Every ordered product of up to ``degree`` factors has a standard normal coefficient in each column. The terms of
    degree 2 and up are scaled so that their largest value on the rows ``Z`` is twice that of the rest. The scale is
    then fixed, so every later call applies the same function.
    """

    def __init__(self, Z: np.ndarray, num_columns: int, degree: int, rng: np.random.Generator) -> None:
        dim = Z.shape[1]
        self.degree = degree
        # A monomial stands for this many ordered products, so its coefficient has this variance.
        orderings = [
            np.unique(np.sort(np.indices((dim,) * order).reshape(order, -1), 0), axis=1, return_counts=True)[1]
            for order in range(1, degree + 1)
        ]
        spread = np.sqrt(np.concatenate([[1], *orderings]))
        self.coefficients = rng.standard_normal((len(spread), num_columns)) * spread[:, None]
        if degree > 1:
            features = self._features(Z)
            low = features[:, : dim + 1] @ self.coefficients[: dim + 1]
            high = features[:, dim + 1 :] @ self.coefficients[dim + 1 :]
            self.coefficients[dim + 1 :] *= 2 * np.abs(low).max() / np.abs(high).max()

    def _features(self, Z: np.ndarray) -> np.ndarray:
        return monomials(torch.tensor(np.ascontiguousarray(Z, dtype=float)), self.degree).numpy()

    def __call__(self, Z: np.ndarray) -> np.ndarray:
        return self._features(Z) @ self.coefficients


class MLPMixing:
    """A random invertible network, as in the non-linear ICA literature, then a random linear map into the columns.

    Two square, orthogonal layers each end in a leaky ReLU of slope 0.2, and are standardised on the rows ``Z``.
    """

    def __init__(self, Z: np.ndarray, num_columns: int, rng: np.random.Generator) -> None:
        self.layers: list[tuple[np.ndarray, np.ndarray]] = []
        dim = Z.shape[1]
        for _ in range(2):
            hidden = self._hidden(Z)
            weight = np.linalg.qr(rng.standard_normal((dim, dim))).Q / hidden.std(0)[:, None]
            self.layers.append((weight, -hidden.mean(0) @ weight))
        self.output = rng.standard_normal((dim, num_columns))

    def _hidden(self, Z: np.ndarray) -> np.ndarray:
        for weight, bias in self.layers:
            Z = Z @ weight + bias
            Z = np.maximum(Z, 0.2 * Z)
        return Z

    def __call__(self, Z: np.ndarray) -> np.ndarray:
        return self._hidden(Z) @ self.output
