"""Experiments with too few rows to be placed, which the solvers do not see."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from pyrocrl.io.labels import needed_rows
from pyrocrl.io.rows import Rows
from pyrocrl.signatures.interventions.discovery import Declared

# The share of a label's rows that is surely left once some are held out.
_TRAINING_SHARE = 0.8


def large_labels(env: Tensor, labels: Sequence[Hashable], latent_dim: int) -> Tensor:
    """Mask the labels whose training rows suffice for a covariance. The control's must."""
    counts = env.bincount(minlength=len(labels))
    large = counts >= _TRAINING_SHARE * needed_rows(latent_dim)
    if not large[0]:
        raise ValueError(
            f"The control {labels[0]!r} has too few usable rows: latent_dim={latent_dim} needs at least "
            f"{needed_rows(latent_dim)}. Add some, or lower latent_dim."
        )
    return large


def among(rows: Rows, large: Tensor) -> Rows:
    """The rows of the ``large`` labels, which are numbered anew."""
    return rows if large.all() else rows.having(env=(large.cumsum(0) - 1)[rows.env])[large[rows.env]]


def declared_among(declared: Declared, large: Tensor) -> Declared:
    return declared._replace(known=declared.known[large], targets=declared.targets[large], hard=declared.hard[large])
