"""Penalties, and the one way they enter a Pyro program."""

import pyro
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from pyrocrl.geometry.support import ioss_penalty

_PARTICLE_PLATE = "num_particles_vectorized"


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
        if plate.name != _PARTICLE_PLATE:
            raise ValueError(
                f"Penalty {name!r} is inside plate {plate.name!r}, which would count it once for every row. "
                "Call penalty_factor after the plate's `with` block."
            )
        shape = (-1,) + (1,) * (-(plate.dim or -1) - 1)
    if not shape and penalty.numel() != 1:
        raise ValueError(f"Penalty {name!r} has shape {tuple(penalty.shape)}. Reduce it to a scalar, with .mean() say.")
    total = weight * num_rows * penalty.reshape(shape)
    if in_guide:
        pyro.factor(name, total, has_rsample=True)
    else:
        pyro.factor(name, -total)


class Penalty(nn.Module):
    """A weighted statistic of a batch of factors. Subclasses define ``forward(z, env)``.

    One that ``needs_env`` is left out when the model is called on unlabelled rows.
    """

    needs_env = True

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight


class SupportPenalty(Penalty):
    """Pairwise IOSS of the batch."""

    needs_env = False

    def forward(self, z: Tensor, env: Tensor | None = None) -> Tensor:
        return ioss_penalty(z)
