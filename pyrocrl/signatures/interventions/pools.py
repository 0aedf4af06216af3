"""The groups of rows that the solvers see. A screen has too many labels, of too few rows, for them to see each."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.io.labels import needed_rows
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions.discovery import Declared
from pyrocrl.signatures.interventions.doses import full_moves
from pyrocrl.signatures.interventions.screen_axes import Hits, hits_of
from pyrocrl.signatures.interventions.sparse_axes import shifted_axes, sparsest

MAX_GROUPS = 64
# The share of a label's rows that is surely left once some are held out.
_TRAINING_SHARE = 0.8
# The rows for each factor with which a label, or a pool of them, has a covariance that is worth fitting a frame to.
AMPLE = 15
_ALONE_ON_AN_AXIS = 3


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

    def spread(self, table: Tensor) -> Tensor:
        """A row of the groups' ``table`` for each label, and zeros for those left out."""
        return torch.cat([table, torch.zeros_like(table[:1])])[self.group]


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


def is_screen(counts: Tensor, latent_dim: int) -> bool:
    """Whether there are too many experiments to fit one by one, or more of them small than there are factors."""
    small = int((counts[1:] < AMPLE * latent_dim).sum())
    return len(counts) > MAX_GROUPS or small > max(latent_dim, len(counts) / 2)


def one_each(kept: Tensor) -> Pools:
    return Pools(torch.where(kept, kept.cumsum(0) - 1, -1))


def by_kinds(kinds: Tensor, counts: Tensor, least: int, apart: Tensor | None = None) -> Pools:
    """Pool the labels that do the same to the same factors, if they do anything. The largest pools are kept.

    The labels masked by ``apart`` get a pool of their own, if they have the ``least`` rows for one.
    """
    pattern = kinds.unique(dim=0, return_inverse=True)[1]
    if apart is not None:
        pattern = 2 * pattern + (apart & (pattern.bincount(counts * apart) >= least)[pattern])
    sizes = pattern.bincount(counts * kinds.any(1))
    kept = (sizes >= least) & (sizes.argsort(descending=True, stable=True).argsort() < MAX_GROUPS)
    keys = torch.where(kept[pattern], pattern + 1, -1)
    keys[0] = 0
    return Pools.of(keys)


def by_axes(codes: Tensor, env: Tensor, declared: Declared, usable: Tensor) -> tuple[Pools, Tensor, Tensor]:
    """Pool the ``usable`` labels that do the same to one noise axis, or that are declared to hit the same factors.

    Returns the pools, the codes with the labels of a pool that cuts its factor loose made alike, and the directions on
    the codes of the factors that have no pool.
    """
    (num_labels, dim), codes = (len(usable), codes.shape[1]), codes.double()
    counts, whitener = env.bincount(minlength=num_labels), inverse_root(covariance(codes[env == 0]))
    white, ones = (codes - codes[env == 0].mean(0)) @ whitener, torch.ones(len(env))
    means, errors = full_moves(white, env, ones, num_labels), (1 / counts.clamp_min(1) + 1 / counts[0]).sqrt().double()
    visible = usable & (means.square().sum(1) > chi2.isf(1e-3, dim) * errors.square())
    axes = sparsest(means[visible], errors[visible]) if visible.any() else torch.eye(dim).double()
    means, within = means @ axes, (white - means[env]) @ axes
    hits = hits_of(means, within, env, usable & (torch.arange(num_labels) > 0))
    keys = _keys(hits, means, counts, shifted_axes(means, errors).sum(1) <= 1, declared, usable)
    pools, cut = Pools.of(keys), (keys >= num_labels) & (is_kind(hits.kind, Kind.PERFECT, Kind.HARD) | declared.hard)

    # Each label of a pool takes the pool's spread, and its mean as if all had moved the same way.
    group, axis = pools.group + 1, torch.eye(dim).double()[hits.axis]
    sizes, signs = group.bincount(counts).clamp_min(1), (means * axis).sum(1).sign()
    middle = full_moves(white @ axes * signs[env, None], group[env], ones, len(sizes))[group]
    ratio = (group.bincount(counts / hits.spread**2) / sizes).rsqrt()[group] / hits.spread - 1
    stretch = (within * hits.directions.T[hits.axis[env]]).sum(1) * (ratio * (hits.kind == Kind.PERFECT))[env]
    within = (within + stretch[:, None] * axis[env]) * (counts / (counts - 1).clamp_min(1)).sqrt()[env, None]
    moved = codes[env == 0].mean(0) + (within + middle[env]) @ (whitener @ axes).inverse()
    unpooled = ~torch.isin(torch.arange(dim), hits.axis[keys > 0])
    return pools, torch.where(cut[env, None], moved, codes), (whitener @ axes @ hits.directions)[:, unpooled]


def _keys(hits: Hits, means: Tensor, counts: Tensor, alone: Tensor, declared: Declared, usable: Tensor) -> Tensor:
    """A label that stays by itself has its code for a key, one in a pool a larger number, and one left out -1."""
    (num_labels, dim), cut = means.shape, is_kind(hits.kind, Kind.PERFECT, Kind.HARD)
    keys = torch.full((num_labels,), -1)
    for j in range(dim):
        members = (hits.kind > 0) & ~declared.known & (hits.axis == j)
        if (ample := members & (counts >= AMPLE * dim)).any():
            merit = ample * (counts + counts.max() * (alone + 2 * cut))
            chosen = merit.topk(min(_ALONE_ON_AN_AXIS, int(ample.sum()))).indices
            keys[chosen] = chosen
            continue
        alike = (members & (hits.kind == kind) for kind in (Kind.HARD, Kind.PERFECT))
        telling = [some for some in alike if some.sum() >= 0.2 * members.sum() and counts[some].sum() >= AMPLE * dim]
        if not telling:
            members &= (hits.kind == Kind.SHIFT) & ((means[:, j] > 0) == (means[members, j].sum() > 0))
            members &= alone if (members & alone).sum() >= members.sum() / 3 else True
        keys[telling[0] if telling else members] = num_labels + j
    known = declared.known & declared.targets.any(1) & usable
    if known.any():
        said = torch.cat([declared.targets, declared.kinds[:, None]], 1)[known].unique(dim=0, return_inverse=True)[1]
        keys[known] = num_labels + dim + said
    keys[(keys + 1).bincount(counts)[keys + 1] < torch.where(known, needed_rows(dim), AMPLE * dim)] = -1
    keys[0] = 0
    return keys
