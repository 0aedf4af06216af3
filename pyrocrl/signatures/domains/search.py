"""The stable block in a wide code, and the directions that differ most."""

import torch
from torch import Tensor

from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.wide_code import Wide, independent_columns
from pyrocrl.signatures.domains.signal import by_signal
from pyrocrl.signatures.domains.stable import rank_by_distribution
from pyrocrl.signatures.non_gaussian import NonGaussian
from pyrocrl.signatures.searches import differing_directions


def domain_directions(wide: Wide, env: Tensor, count: int, stable_dim: int | None) -> Tensor:
    """Up to ``count`` directions: stable ones, and at least one that is not."""
    width, signal = len(wide.scale), wide.scale.double().square().diag()
    if count >= width and stable_dim is None or (stable_dim or 0) >= min(width, count):
        return torch.eye(width)[:, :count]
    ranking = rank_by_distribution(wide.codes, env, stable_dim, True, signal)
    if ranking.level:
        differing = ranking.directions[:, ranking.level :][:, : max(1, count // 2)]
        return torch.cat([ranking.directions[:, : min(ranking.level, count // 2)], differing], 1)
    invariant = int((ranking.variation <= 1).sum())
    # Labels that are too small to show it one by one, and differences in shape alone, show only in the ranking.
    unstable = differing_directions(wide, env, count)[0]
    if not unstable.shape[1]:
        unstable = ranking.directions[:, max(invariant, stable_dim or 0) :].flip(1)
    size = stable_dim or max(1, count - unstable.shape[1], min(invariant, count // 2))
    stable = ranking.directions[:, : max(invariant, stable_dim or 0)]
    if stable.shape[1] > size:
        bounded = _bounded(wide, orthonormal(stable))
        stable = by_signal(orthonormal(bounded).double(), signal).float() if bounded.shape[1] >= size else stable
    found = independent_columns(torch.cat([stable[:, :size], unstable], 1), 0.1)[:, :count]
    return wide.leading(found, max(found.shape[1], min(count, size + 1)) if stable_dim else count)


def _bounded(wide: Wide, invariant: Tensor) -> Tensor:
    """The invariant directions with shorter tails than a normal's. Nuisance is normal, so these are none of it."""
    inner = Wide(wide.codes @ invariant, torch.ones(invariant.shape[1]))
    shaped = NonGaussian().search(inner, Rows(x=inner.codes), invariant.shape[1], invariant.T[:, :0])
    return invariant @ shaped[:, (inner.codes @ shaped).pow(4).mean(0) < 3]
