"""Pairs of rows."""

from dataclasses import dataclass

import numpy as np
import torch

from pyrocrl.datasets.observational import LAWS
from pyrocrl.datasets.scms import SCMS, draw
from pyrocrl.datasets.simulation import Simulation, observe
from pyrocrl.docstrings import documented
from pyrocrl.io.options import check_choice, check_counts


@documented(Simulation)
@dataclass(frozen=True)
class Pairs(Simulation):
    """A simulation in which each row has a partner.

    Parameters
    ----------
    X_other, Z_other
        The partners' observations and factors, in the shapes of ``X`` and ``Z``.

    Examples
    --------
    >>> data = crl.datasets.make_pairs(100, 3, shared_dim=2, num_columns=10, random_state=0)
    >>> np.isclose(data.Z, data.Z_other).all(0).tolist()
    [True, True, False]
    """

    X_other: np.ndarray
    Z_other: np.ndarray


def make_pairs(
    num_rows: int = 10_000,
    latent_dim: int = 6,
    *,
    shared_dim: int | None = None,
    law: str = "linear",
    mixing: str = "polynomial",
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Pairs:
    """Simulate pairs of rows, with factors from any law of `make_interventions`.

    With ``shared_dim``, the second view keeps that many factors, the first ones, and adds half a standard deviation
    or more of noise to each of the others. Without it, one factor in each pair is set to another row's value, and its
    descendants respond.
    """
    check_counts(num_rows=num_rows, latent_dim=latent_dim)
    check_choice("law", law, {**LAWS, **SCMS})
    if shared_dim is not None and shared_dim not in range(latent_dim):
        raise ValueError(f"shared_dim must be between 0 and latent_dim - 1 = {latent_dim - 1}, got {shared_dim!r}.")
    rng = np.random.default_rng(random_state)
    scm = SCMS[law](latent_dim, rng) if law in SCMS else None
    Z = LAWS[law](num_rows, latent_dim, rng) if scm is None else draw(scm, num_rows, rng)
    if shared_dim is not None:
        jitter = Z.std(0) * rng.uniform(0.5, 1, latent_dim) * rng.standard_normal(Z.shape)
        other = Z + jitter * (np.arange(latent_dim) >= shared_dim)
    else:
        held, values = rng.integers(latent_dim, size=(num_rows, 1)) == np.arange(latent_dim), rng.permutation(Z)
        other = np.where(held, values, Z)
        if scm is not None:
            other = scm.counterfactual(
                torch.tensor(Z).float(), torch.tensor(held), torch.tensor(values).float()
            ).numpy()
    seen = observe(np.concatenate([Z, other]), num_columns, degree, noise, rng, mixing)
    return Pairs(seen.X[:num_rows], Z, seen.mixing, seen.X[num_rows:], seen.Z[num_rows:])
