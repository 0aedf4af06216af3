"""The groups of rows that the checks see. A screen has too many labels, of too few rows, for each to be tested."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.io.labels import MANY_LABELS, needed_rows


class Pools(NamedTuple):
    """Each label's ``group``, which is 0 for the control and -1 for one that is left out."""

    group: Tensor

    @classmethod
    def of(cls, keys: Tensor) -> "Pools":
        """Labels with the same key form a group, unless it is negative. Groups follow their first labels."""
        numbers: dict[int, int] = {}
        return cls(torch.tensor([numbers.setdefault(key, len(numbers)) if key >= 0 else -1 for key in keys.tolist()]))

    @property
    def first(self) -> Tensor:
        """A label of each group."""
        kept = (self.group >= 0).nonzero()[:, 0]
        return kept.new_zeros(int(self.group.max()) + 1).scatter_reduce(
            0, self.group[kept], kept, "amin", include_self=False
        )


def large_labels(env: Tensor, labels: Sequence[Hashable], latent_dim: int) -> Tensor:
    """Mask the labels whose training rows suffice for a covariance. The control's must."""
    counts = env.bincount(minlength=len(labels))
    large = counts >= 0.8 * needed_rows(latent_dim)  # some rows are held out
    if not large[0]:
        raise ValueError(
            f"The control {labels[0]!r} has too few usable rows: latent_dim={latent_dim} needs at least "
            f"{needed_rows(latent_dim)}. Add some, or lower latent_dim."
        )
    return large


def is_screen(counts: Tensor, latent_dim: int) -> bool:
    """Whether there are too many experiments to test one by one, or most have under 15 rows for each factor."""
    small = int((counts[1:] < 15 * latent_dim).sum())
    return len(counts) > MANY_LABELS // 2 or small > max(latent_dim, len(counts) / 2)


def one_each(kept: Tensor) -> Pools:
    return Pools(torch.where(kept, kept.cumsum(0) - 1, -1))


def by_kinds(kinds: Tensor, counts: Tensor, least: int) -> Pools:
    """Pool the labels that do the same to the same factors, if they do anything. The largest pools are kept."""
    pattern = kinds.unique(dim=0, return_inverse=True)[1]
    sizes = pattern.bincount(counts * kinds.any(1))
    kept = (sizes >= least) & (sizes.argsort(descending=True, stable=True).argsort() < MANY_LABELS)
    return Pools.of(torch.where(kept[pattern], pattern + 1, -1).index_fill(0, torch.tensor(0), 0))
