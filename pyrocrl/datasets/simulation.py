"""Simulated rows with the truth attached."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pyrocrl.datasets.mixing import MLPMixing, PolynomialMixing
from pyrocrl.io.options import check_choice, check_counts, check_number


@dataclass(frozen=True)
class Simulation:
    """Observations, with the truth behind them.

    Parameters
    ----------
    X
        The observations: ``(rows, columns)``, or images ``(rows, height, width[, channels])``.
    Z
        The true factors, ``(rows, latent_dim)``.
    mixing
        The noise-free map from factors to observations.

    Examples
    --------
    >>> training, test = crl.datasets.make_factors(100, 2, num_columns=10, random_state=0).split(20)
    >>> training.X.shape, test.Z.shape, test.mixing(test.Z).shape
    ((80, 10), (20, 2), (20, 10))
    """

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

    def as_counts(self, mean_count: float = 3.0, excess: float = 0.2, random_state: int | None = None) -> Self:
        """The same factors seen as negative-binomial counts, whose variance is ``mean + excess * mean**2``.

        A column's log-rate is its noise-free mixing, scaled to a standard deviation of 0.5, plus a level drawn from a
        standard normal about ``log(mean_count)``. Each row has a log-normal size, of log deviation 0.4. ``mixing``
        becomes the rates at size 1.
        """
        check_number("mean_count", mean_count)
        check_number("excess", excess)
        rng, signal = np.random.default_rng(random_state), self.mixing(self.Z)
        centre, spread, level = signal.mean(0), 2 * signal.std(0), mean_count * rng.lognormal(size=signal.shape[1])

        def rates(Z: np.ndarray) -> np.ndarray:
            return level * np.exp((self.mixing(Z) - centre) / spread)

        means = rates(self.Z) * rng.lognormal(0, 0.4, (len(signal), 1))
        return replace(self, X=rng.poisson(rng.gamma(1 / excess, excess * means) if excess else means), mixing=rates)


def observe(
    Z: np.ndarray, num_columns: int, degree: int, noise: float, rng: np.random.Generator, kind: str = "polynomial"
) -> Simulation:
    """Mix factors at random, and add normal noise of ``noise`` times each column's standard deviation."""
    check_counts(num_columns=num_columns, degree=degree)
    check_number("noise", noise)
    check_choice("mixing", kind, ("polynomial", "mlp"))
    mixing = PolynomialMixing(Z, num_columns, degree, rng) if kind == "polynomial" else MLPMixing(Z, num_columns, rng)
    X = mixing(Z)
    if noise:
        X += noise * X.std(0) * rng.standard_normal(X.shape)
    return Simulation(X, Z, mixing)
