"""Unlabelled rows from the five latent laws of Ahuja, Mahajan, Wang and Bengio (ICML 2023), and discrete factors."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pyrocrl.datasets.scms import SCMS, draw
from pyrocrl.datasets.simulation import Simulation, observe
from pyrocrl.io.options import check_choice, check_counts


def _uniform(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(-5, 5, (num_rows, dim))


def _correlated(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    Z = _uniform(num_rows, dim, rng)
    shape = (num_rows, dim // 2)
    agree = np.where(rng.random(shape) < 0.9, 1, -1)
    Z[:, 1::2] = np.sign(Z[:, : dim - 1 : 2]) * agree * rng.uniform(0, 3, shape)
    return Z


def _gaussian_mixture(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    second = rng.integers(2, size=(num_rows, 1))
    return second + (1 + second) * rng.standard_normal((num_rows, dim))


def _discrete(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    levels = rng.integers(3, 9, dim)
    return np.floor((_correlated(num_rows, dim, rng) / np.resize([10, 6], dim) + 0.5) * levels) / (levels - 1) * 10 - 5


def _bell(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    shape = rng.uniform(2, 3, dim)
    return 10 * rng.beta(shape, shape, (num_rows, dim)) - 5


def _gaussian(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    return 2 * rng.standard_normal((num_rows, dim))


def _ball(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    Z = rng.standard_normal((num_rows, dim + 2))
    return 5 * Z[:, :dim] / np.linalg.norm(Z, axis=1, keepdims=True)


def _simplex(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    return 2 * ((dim + 1) * rng.dirichlet(np.ones(dim + 1), num_rows)[:, :dim] - 1)


def _triangle(num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    groups = np.split(rng.uniform(-5, 5, (num_rows, dim)), range(2, dim - 1, 2), axis=1)  # an odd one joins a pair
    return np.hstack([np.sort(group) for group in groups])


def _from_scm(law: str, num_rows: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    return draw(SCMS[law](dim, rng), num_rows, rng)


LAWS: dict[str, Callable[[int, int, np.random.Generator], np.ndarray]] = {
    "uniform": _uniform,
    "correlated": _correlated,
    "gaussian_mixture": _gaussian_mixture,
    "scm_sparse": partial(_from_scm, "scm_sparse"),
    "scm_dense": partial(_from_scm, "scm_dense"),
    "discrete": _discrete,
    "bell": _bell,
    "gaussian": _gaussian,
    "ball": _ball,
    "simplex": _simplex,
    "triangle": _triangle,
}


def make_factors(
    num_rows: int = 10_000,
    latent_dim: int = 6,
    *,
    law: str = "correlated",
    mixing: str = "polynomial",
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Simulation:
    """Simulate unlabelled rows that are a random polynomial of latent factors or, with ``mixing="mlp"``, a network.

    Parameters
    ----------
    law
        ``"uniform"``: independent on (-5, 5). ``"correlated"``: pairs with correlation 0.6 that still fill a
        rectangle. ``"discrete"``: those pairs cut into 3 to 8 levels. ``"bell"``: beta laws with shapes from 2 to 3.
        These four have independent support. ``"gaussian"``, ``"gaussian_mixture"``, ``"scm_sparse"`` and
        ``"scm_dense"`` (linear SCMs with 0.5 and 1 edges a node) are unbounded, and ``"ball"``, ``"simplex"`` and
        ``"triangle"`` (in each pair) fill no box, so without labels they are identified only up to an affine map.
    noise
        The standard deviation of the observation noise, as a share of each column's.
    """
    check_counts(num_rows=num_rows, latent_dim=latent_dim)
    check_choice("law", law, LAWS)
    rng = np.random.default_rng(random_state)
    return observe(LAWS[law](num_rows, latent_dim, rng), num_columns, degree, noise, rng, mixing)
