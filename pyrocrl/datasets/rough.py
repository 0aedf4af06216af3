"""The troubles of real measurements, laid over any simulation: nuisance, and sensors that differ by site."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pyrocrl.datasets.simulation import Simulation
from pyrocrl.io.labels import sorted_labels
from pyrocrl.io.options import check_choice, check_count, check_numbers

Kind = TypeVar("Kind", bound=Simulation)


def make_rough(
    simulation: Kind,
    *,
    shares: Sequence[float] | None = None,
    nuisance_dim: int = 20,
    nuisance: float = 0.2,
    nuisance_law: str = "normal",
    noise: float = 0.05,
    noise_correlation: float = 0.0,
    saturation: float = 0.0,
    drift: float = 0.0,
    curvature: float = 0.0,
    num_columns: int = 100,
    random_state: int | None = None,
) -> Kind:
    """Measure a simulation's factors anew, through a linear map and among nuisance. Its labels stay as they are.

    Parameters
    ----------
    shares
        Each factor's share of the variance. By default the first is dominant, the last holds 0.3%, and the rest lie
        evenly between on a log scale.
    nuisance_dim, nuisance, nuisance_law
        The number of further directions, their total share, which falls off as one over their rank, and their law:
        ``"normal"`` or ``"student_t"``.
    noise, noise_correlation
        The noise's standard deviation, as a share of each column's, and its correlation between neighbouring columns.
    saturation
        Each sensor reads ``tanh(saturation * value)``, of a standardised value. 0 leaves it linear.
    drift
        The share of the variance in three slow waves over the rows' order.
    curvature
        The share of the variance in the products of the first factor with itself and with each of the others.
    """
    Z, rng = simulation.Z, np.random.default_rng(random_state)
    check_count("nuisance_dim", nuisance_dim, minimum=0)
    check_count("num_columns", num_columns)
    check_choice("nuisance_law", nuisance_law, ("normal", "student_t"))
    check_numbers(nuisance=nuisance, noise=noise, saturation=saturation, drift=drift, curvature=curvature)
    if shares is None:
        ratios = np.geomspace(0.7, 0.003, Z.shape[1])
        shares = [max(0.05, 1 - nuisance - drift - curvature - ratios[1:].sum()), *ratios[1:]]
    if len(shares) != Z.shape[1] or min(shares) < 0 or not abs(noise_correlation) < 1:
        raise ValueError(f"Give {Z.shape[1]} shares of at least 0, and a noise_correlation between -1 and 1.")

    def loadings(parts: np.ndarray) -> np.ndarray:
        return np.sqrt(parts)[:, None] * rng.standard_normal((len(parts), num_columns))

    weight, centre, tail = loadings(np.array(shares)) / Z.std(0)[:, None], Z.mean(0), 1 / np.arange(1, nuisance_dim + 1)
    size = (len(Z), nuisance_dim)
    others = rng.standard_normal(size) if nuisance_law == "normal" else rng.standard_t(5, size) * 0.6**0.5
    waves = 2**0.5 * np.sin(np.linspace(0, np.pi, len(Z))[:, None] * rng.uniform(1, 6, 3) + rng.uniform(0, 6, 3))
    X = others @ loadings(nuisance * tail / max(tail.sum(), 1)) + waves @ loadings(np.full(3, drift / 3))
    bends = loadings(np.full(Z.shape[1], curvature / Z.shape[1])) if curvature else np.zeros_like(weight)

    def signal(values: np.ndarray) -> np.ndarray:
        standard = (values - centre) / Z.std(0)
        return (values - centre) @ weight + (standard[:, :1] * standard) @ bends

    X += signal(Z)
    spread = X.std(0)

    def sensors(values: np.ndarray) -> np.ndarray:
        return np.tanh(saturation * values / spread) if saturation else values

    X, errors = sensors(X), rng.standard_normal(X.shape)
    for column in range(1, num_columns):
        errors[:, column] = (
            noise_correlation * errors[:, column - 1] + (1 - noise_correlation**2) ** 0.5 * errors[:, column]
        )
    return replace(simulation, X=X + noise * X.std(0) * errors, mixing=lambda Z: sensors(signal(Z)))


def make_miscalibrated(
    simulation: Kind,
    *,
    gain: float = 0.3,
    offset: float = 0.3,
    noise: float = 0.0,
    domain: Any = None,
    random_state: int | None = None,
) -> Kind:
    """Give every column of a labelled table a gain and an offset under each label. ``mixing`` stays without them.

    Parameters
    ----------
    gain
        The standard deviation of the gains' logs.
    offset
        That of the offsets, as a share of each column's.
    noise
        That of further noise, in the same units, which is added afterwards and so does not grow with the gain.
    domain
        Each row's plate or site, if the sensors differ by that and not by the simulation's label.
    """
    check_numbers(gain=gain, offset=offset, noise=noise)
    X, env = simulation.X, getattr(simulation, "env", None) if domain is None else domain
    if env is None or X.ndim != 2:
        raise ValueError("simulation must be a table with a label env for each row, such as one from make_domains.")
    (codes, labels), rng = sorted_labels(env, len(X), "domain"), np.random.default_rng(random_state)
    gains, offsets = rng.standard_normal((2, len(labels), X.shape[1]))[:, codes.numpy()]
    added = offset * offsets + noise * rng.standard_normal(X.shape)
    return replace(simulation, X=X * np.exp(gain * gains) + added * X.std(0))
