"""Penalties, and the one way they enter a Pyro program."""

from collections.abc import Sequence
from typing import Any

import pyro
from pyro import poutine
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from pyrocrl.docstrings import documented
from pyrocrl.geometry.invariance import balanced_rows, decorrelate, mmd
from pyrocrl.geometry.linear import each_particle
from pyrocrl.geometry.support import ioss_penalty

# Those of a vectorised ELBO, and of a parallel `Predictive`.
_PARTICLE_PLATES = ("num_particles_vectorized", "_num_predictive_samples")


def penalty_factor(name: str, penalty: Tensor, *, weight: float, num_rows: int, in_guide: bool = False) -> None:
    """Add ``weight * penalty`` to the loss per row, as a `pyro.factor`.

    Parameters
    ----------
    penalty
        A statistic of the batch, lower being better: a scalar, or one value for each vectorised ELBO particle.
    num_rows
        The size of the plate over rows: the whole data set's if the plate subsamples, otherwise the batch's.
    in_guide
        Set this when calling from a guide, where a factor has the opposite sign.
    """
    shape: tuple[int, ...] = ()
    for plate in get_plates():
        if plate.name not in _PARTICLE_PLATES:
            raise ValueError(
                f"Penalty {name!r} is inside plate {plate.name!r}, which would count it once for every row. "
                "Call penalty_factor after the plate's `with` block."
            )
        shape = (-1,) + (1,) * (-(plate.dim or -1) - 1)
    if not shape and penalty.numel() != 1:
        raise ValueError(f"Penalty {name!r} has shape {tuple(penalty.shape)}. Reduce it to a scalar, with .mean() say.")
    total = weight * num_rows * penalty.reshape(shape)
    with poutine.infer_config(config_fn=lambda _: {"sums_rows": True}):  # type: ignore[typeddict-unknown-key]
        if in_guide:
            pyro.factor(name, total, has_rsample=True)
        else:
            pyro.factor(name, -total)


def ioss_factor(name: str, z: Tensor, *, weight: float = 100.0, num_rows: int | None = None) -> None:
    """State that the factors ``z``, ``(rows, latent_dim)``, have independent support.

    This subtracts ``weight`` times their pairwise IOSS from each row's log density, inside the plate over rows or after
    it. If it stands after a plate that subsamples, give that plate's full size as ``num_rows``.
    """
    _statement(name, "support", z, weight * ioss_penalty(z), num_rows)


def invariance_factor(name: str, z: Tensor, env: Tensor, *, weight: float = 10.0, num_rows: int | None = None) -> None:
    """State that the block ``z``, ``(rows, stable_dim)``, has one law under all the whole numbers in ``env``.

    The penalty is the squared maximum mean discrepancy of the whitened block, and is scaled as `ioss_factor`'s is.
    """
    z = z[..., None] if z.shape == env.shape else z
    _statement(name, "invariance", z, weight * each_particle(lambda rows: mmd(decorrelate(rows), env), z), num_rows)


def _statement(name: str, signature: str, z: Tensor, penalty: Tensor, num_rows: int | None) -> None:
    """A plate over rows repeats and rescales a factor by itself. The tags tell a warm start what is meant."""
    inside = any(plate.name not in _PARTICLE_PLATES for plate in get_plates())
    tags: Any = {"sums_rows": True, "signature": signature, "values": z}
    with poutine.infer_config(config_fn=lambda _: tags):
        pyro.factor(
            name, -(penalty[..., None] if penalty.dim() else penalty) * (1 if inside else num_rows or z.shape[-2])
        )


class Penalty(nn.Module):
    """A weighted statistic of a batch of factors. Subclasses define ``forward(z, env)``.

    ``z`` is ``(rows, latent_dim)``, after any axis of ELBO particles, and ``env`` has each row's label code.

    Parameters
    ----------
    weight
        The model adds this multiple of the statistic to the loss per row, and leaves it out at 0. Calling the penalty
        returns the statistic unweighted.

    Attributes
    ----------
    needs_env
        Whether it is left out when the model is called on unlabelled rows.

    Examples
    --------
    >>> class Sparse(crl.models.Penalty):
    ...     needs_env = False
    ...
    ...     def forward(self, z, env=None):
    ...         return z.abs().mean((-2, -1))
    >>> Sparse(weight=10.0)(torch.ones(5, 2))
    tensor(1.)
    """

    needs_env = True

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def statistic(self, z: Tensor, env: Tensor | None, domain: Tensor | None) -> Tensor | None:
        """The value on a batch, or ``None`` if it lacks the labels."""
        return None if env is None and self.needs_env else self(z, env)

    def reframe(self, weight: Tensor) -> None:
        """Follow the factors, which have become ``z @ weight``."""


class ViewedPenalty(Penalty):
    """The penalty of one signature among several, which has an order of its own for the factors: their ``columns``.

    Under ``by_domain`` its labels are the domains, and rows are left out until those have the same mix of experiments.
    Under ``unpaired`` the two views of a pair are two rows to it.
    """

    def __init__(self, penalty: Penalty, columns: Sequence[int], by_domain: bool, unpaired: bool) -> None:
        super().__init__(penalty.weight)
        self.penalty, self.columns, self.by_domain, self.unpaired = penalty, list(columns), by_domain, unpaired

    def statistic(self, z: Tensor, env: Tensor | None, domain: Tensor | None) -> Tensor | None:
        z = z[..., self.columns].flatten(-3, -2) if self.unpaired else z[..., self.columns]
        if self.by_domain and domain is not None and env is not None:
            keep = balanced_rows(domain, env)
            z, domain = z[..., keep, :], domain[keep]
        return self.penalty.statistic(z, domain if self.by_domain else env, None)

    def reframe(self, weight: Tensor) -> None:
        self.penalty.reframe(weight[self.columns][:, self.columns])


def add_penalties(
    penalties: nn.ModuleDict, z: Tensor, env: Tensor | None, domain: Tensor | None, num_rows: int
) -> None:
    """Add a factor statement for each penalty that has weight, and the labels that it needs."""
    for name, penalty in penalties.items():
        if not isinstance(penalty, Penalty) or penalty.weight <= 0:
            continue
        if (value := penalty.statistic(z, env, domain)) is not None:
            penalty_factor(name, value, weight=penalty.weight, num_rows=num_rows)


@documented(Penalty)
class SupportPenalty(Penalty):
    """Pairwise IOSS of the batch: how far each pair of factors is from filling a rectangle.

    Examples
    --------
    >>> square, penalty = torch.rand(500, 2), crl.models.SupportPenalty(100.0)
    >>> bool(penalty(square) < penalty(square.cumsum(1)))
    True
    """

    needs_env = False

    def forward(self, z: Tensor, env: Tensor | None = None) -> Tensor:
        return ioss_penalty(z)
