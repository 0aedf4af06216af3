"""Unlabelled rows whose factors form clusters, or are independent and not normal."""

from collections.abc import Callable, Sequence

import numpy as np

from pyrocrl.datasets.simulation import Simulation, observe
from pyrocrl.io.options import check_choice, check_counts, check_number

_SHAPES: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "laplace": lambda rng, size: rng.laplace(0, 0.5**0.5, size),
    "uniform": lambda rng, size: rng.uniform(-(3**0.5), 3**0.5, size),
    "exponential": lambda rng, size: rng.exponential(size=size) - 1,
    "student_t": lambda rng, size: rng.standard_t(df := rng.uniform(3, 5), size) * np.sqrt(1 - 2 / df),
    "bimodal": lambda rng, size: rng.normal(rng.choice([-0.9, 0.9], size), 0.19**0.5),
    "skewed": lambda rng, size: (rng.gamma(4, size=size) - 4) / 2,
    "normal": lambda rng, size: rng.standard_normal(size),
}
_DEPENDENCES = ("none", "scale", "pairs")


def make_mixture(
    num_rows: int = 10_000,
    latent_dim: int = 6,
    *,
    num_components: int = 5,
    separation: float = 2.0,
    covariance: str = "diagonal",
    mixing: str = "polynomial",
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Simulation:
    """Simulate factors from a mixture of normals whose weights differ by up to four times. No label is returned.

    Parameters
    ----------
    separation
        The standard deviation of the components' means along each factor. Within a component, a factor's deviation
        is log-uniform between 0.4 and 2.
    covariance
        ``"diagonal"`` identifies the factors. With ``"shared"`` all components have one diagonal covariance, and with
        ``"rotated"`` each is turned at random; both leave an affine map.
    noise
        The standard deviation of the observation noise, as a share of each column's.
    """
    check_counts(num_rows=num_rows, latent_dim=latent_dim, num_components=num_components)
    check_number("separation", separation)
    check_choice("covariance", covariance, ("diagonal", "shared", "rotated"))
    rng, shape = np.random.default_rng(random_state), (num_components, latent_dim)
    weights, means = rng.uniform(1, 4, num_components), rng.normal(0, separation, shape)
    spreads = 0.4 * 5 ** rng.random(shape)
    labels = rng.choice(num_components, num_rows, p=weights / weights.sum())
    Z = spreads[0 if covariance == "shared" else labels] * rng.standard_normal((num_rows, latent_dim))
    for k in range(num_components) if covariance == "rotated" else ():
        Z[labels == k] = Z[labels == k] @ np.linalg.qr(rng.standard_normal((latent_dim, latent_dim))).Q
    return observe(Z + means[labels], num_columns, degree, noise, rng, mixing)


def make_non_gaussian(
    num_rows: int = 10_000,
    latent_dim: int = 6,
    *,
    law: str | Sequence[str] = "mixed",
    dependence: str = "none",
    mixing: str = "polynomial",
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Simulation:
    """Simulate independent factors of mean 0 and variance 1.

    Parameters
    ----------
    law
        ``"laplace"``, ``"uniform"``, ``"exponential"``, ``"student_t"`` (3 to 5 degrees of freedom), ``"bimodal"``,
        ``"skewed"`` (a gamma law of shape 4) or ``"normal"``, or a list with one of them for each factor. ``"mixed"``
        takes the first six in a random order.
    dependence
        A way to break independence. ``"scale"`` divides each row by a common scale, which turns normal factors into a
        multivariate t with 5 degrees of freedom. ``"pairs"`` joins neighbours by a normal copula of correlation 0.7.
    noise
        The standard deviation of the observation noise, as a share of each column's.
    """
    check_counts(num_rows=num_rows, latent_dim=latent_dim)
    check_choice("dependence", dependence, _DEPENDENCES)
    rng = np.random.default_rng(random_state)
    if isinstance(law, str):
        check_choice("law", law, [*_SHAPES, "mixed"])
        kinds = rng.permutation([kind for kind in _SHAPES if kind != "normal"]) if law == "mixed" else [law]
        law = np.resize(kinds, latent_dim).tolist()
    if len(law) != latent_dim:
        raise ValueError(f"law must name one law, or one for each of the {latent_dim} factors, got {len(law)}.")
    for kind in law:
        check_choice("law", kind, _SHAPES)
    Z = np.column_stack([_SHAPES[kind](rng, num_rows) for kind in law])
    if dependence == "scale":
        Z /= np.sqrt(rng.chisquare(5, (num_rows, 1)) / 3)
    if dependence == "pairs":
        copula = rng.standard_normal(Z.shape)
        copula[:, 1::2] = 0.7 * copula[:, : latent_dim - 1 : 2] + 0.51**0.5 * copula[:, 1::2]
        Z = np.take_along_axis(np.sort(Z, 0), copula.argsort(0).argsort(0), 0)
    return observe(Z, num_columns, degree, noise, rng, mixing)
