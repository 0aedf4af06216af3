"""Rows from several domains."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pyrocrl.datasets.scms import SCMS, draw
from pyrocrl.datasets.simulation import Simulation, observe
from pyrocrl.docstrings import documented
from pyrocrl.io.options import check_choice, check_count, check_counts


@documented(Simulation)
@dataclass(frozen=True)
class Domains(Simulation):
    """A simulation whose rows come from several domains.

    Parameters
    ----------
    env
        Each row's domain, as an integer, ``(rows,)``.
    stable_dim
        How many factors, the first ones, are stable.

    Examples
    --------
    >>> data = crl.datasets.make_domains(90, 4, num_domains=3, num_columns=20, random_state=0)
    >>> np.bincount(data.env).tolist(), data.stable_dim
    ([30, 30, 30], 2)
    """

    env: np.ndarray
    stable_dim: int


def _intervals(env: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
    low, high = np.sort(rng.uniform(-5, 5, (2, env.max() + 1, dim)), 0)
    return rng.uniform(low[env], high[env])


def _independent(env: np.ndarray, stable: int, unstable: int, rng: np.random.Generator) -> np.ndarray:
    return np.column_stack([rng.random((len(env), stable)), _intervals(env, unstable, rng)])


def _dynamic(env: np.ndarray, stable: int, unstable: int, rng: np.random.Generator) -> np.ndarray:
    Z = _independent(env, stable, unstable, rng)
    Z[:, stable:] += Z[:, np.arange(unstable) % stable] * rng.integers(2, size=(len(env), unstable))
    return Z


def _scale_matched(env: np.ndarray, stable: int, unstable: int, rng: np.random.Generator) -> np.ndarray:
    Z = _dynamic(env, stable, unstable, rng)
    return (Z - Z.mean(0)) / Z.std(0)


def _shapes(env: np.ndarray, stable: int, unstable: int, rng: np.random.Generator) -> np.ndarray:
    # Each factor goes through the shapes from its own start, so that it differs between any two neighbouring domains.
    shapes = np.array([(0.3, 0.3), (0.7, 4), (5, 5), (4, 0.7)])
    a, b = shapes[(env[:, None] + rng.integers(4, size=unstable)) % 4].transpose(2, 0, 1)
    standard = (rng.beta(a, b) - a / (a + b)) / np.sqrt(a * b / (a + b) ** 2 / (a + b + 1))
    return np.column_stack([rng.uniform(-(3**0.5), 3**0.5, (len(env), stable)), standard])


def _densities(env: np.ndarray, stable: int, unstable: int, rng: np.random.Generator) -> np.ndarray:
    a, b = rng.uniform(0.4, 1.6, (2, env.max() + 1, stable))
    low, high = rng.uniform(-0.25, 0.25, (2, env.max() + 1, unstable))
    return np.column_stack([rng.beta(a[env], b[env]), rng.uniform(low[env], 1 + high[env])])


def _multi_node(coupled: bool, env: np.ndarray, stable: int, unstable: int, rng: np.random.Generator) -> np.ndarray:
    scm = SCMS["nonlinear"](stable + unstable, rng)
    order, Z = scm.causal_order(), np.empty((len(env), stable + unstable))
    if not coupled:
        scm.mechanisms.adjacency[np.ix_(order[:stable], order[stable:])] = False
    turns = np.resize(rng.permutation(order[stable:]), (env.max() + 1, max(2, -(-unstable // max(1, env.max())))))

    def altered(j: int) -> Callable[[torch.Tensor], torch.distributions.Distribution]:
        gain, shift, spread = rng.uniform(0.5, 1.5), rng.normal(), rng.uniform(0.4, 2)
        return lambda z: torch.distributions.Normal(gain * scm.expected(z)[:, j] + shift, spread)

    for code, hit in enumerate(turns):
        changes = {scm.names[j]: altered(j) for j in (hit if code else [])}
        Z[env == code] = draw(scm, int((env == code).sum()), rng, changes)
    return Z[:, order]


_LAWS: dict[str, Callable[[np.ndarray, int, int, np.random.Generator], np.ndarray]] = {
    "independent": _independent,
    "dynamic": _dynamic,
    "scale_matched": _scale_matched,
    "shapes": _shapes,
    "densities": _densities,
    "multi_node": partial(_multi_node, False),
    "multi_node_coupled": partial(_multi_node, True),
}


def make_domains(
    num_rows: int = 10_000,
    latent_dim: int = 6,
    *,
    stable_dim: int | None = None,
    num_domains: int = 16,
    law: str = "dynamic",
    mixing: str = "polynomial",
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Domains:
    """Simulate equal domains in which the first ``stable_dim`` factors, half by default, do not change.

    Parameters
    ----------
    law
        ``"independent"`` and ``"dynamic"`` follow Ahuja, Mansouri and Wang (AISTATS 2024): stable factors are uniform
        on (0, 1), and unstable ones on an interval within (-5, 5) drawn for each domain; in the dynamic law a coin
        adds a stable factor to each unstable one. Variance alone nearly separates those blocks, so
        ``"scale_matched"`` standardises the dynamic law. ``"multi_node"`` is a non-linear SCM in which every domain
        but the first alters the mechanism and noise of two or more unstable factors; in ``"multi_node_coupled"`` stable
        factors may be their parents. In ``"shapes"`` domains have the same mean and covariance. In ``"densities"``
        stable factors keep their support but not their density.
    """
    env, rng = _labels(num_rows, latent_dim, num_domains, random_state)
    stable_dim = latent_dim // 2 if stable_dim is None else stable_dim
    check_choice("law", law, _LAWS)
    if stable_dim not in range(1, latent_dim):
        raise ValueError(f"stable_dim must be between 1 and latent_dim - 1 = {latent_dim - 1}, got {stable_dim!r}.")
    seen = observe(_LAWS[law](env, stable_dim, latent_dim - stable_dim, rng), num_columns, degree, noise, rng, mixing)
    return Domains(seen.X, seen.Z, seen.mixing, env, stable_dim)


def make_modulated(
    num_rows: int = 10_000,
    latent_dim: int = 5,
    *,
    num_domains: int = 20,
    mixing: str = "polynomial",
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Domains:
    """Simulate independent normal factors with a mean in (-2, 2) and a deviation in (0.3, 2) for each label.

    ``mixing`` is ``"polynomial"`` or ``"mlp"``.
    """
    env, rng = _labels(num_rows, latent_dim, num_domains, random_state)
    means, spreads = rng.uniform(-2, 2, (num_domains, latent_dim)), rng.uniform(0.3, 2, (num_domains, latent_dim))
    seen = observe(rng.normal(means[env], spreads[env]), num_columns, degree, noise, rng, mixing)
    return Domains(seen.X, seen.Z, seen.mixing, env, 0)


def _labels(
    num_rows: int, latent_dim: int, num_domains: int, seed: int | None
) -> tuple[np.ndarray, np.random.Generator]:
    check_counts(latent_dim=latent_dim, num_domains=num_domains)
    check_count("num_rows", num_rows, minimum=num_domains)
    rng = np.random.default_rng(seed)
    return rng.permutation(num_rows) % num_domains, rng
