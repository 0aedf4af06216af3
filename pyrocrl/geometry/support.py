"""The independence-of-support score (IOSS) of Wang and Jordan (JMLR 2024).

IOSS is the Hausdorff distance between the joint support of some factors, each rescaled to [0, 1], and the product of
their marginal supports. The joint support lies inside the product, so only one direction counts: how far a point of
the product can be from the data. All estimators here measure that with random probes, and all are differentiable.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pyrocrl.geometry.linear import each_particle

# Up to this many probe-point distances in a set, a matrix product beats building a tree.
_MAX_BRUTE_FORCE = 2**18


def ioss(
    z: Tensor,
    *,
    pairwise: bool = False,
    estimator: str = "robust",
    trim: float = 0.01,
    num_probes: int = 10_000,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Estimate the IOSS of rows ``z``, of shape ``(rows, factors)``. Lower is closer to independent support.

    Parameters
    ----------
    pairwise
        Average over all pairs of factors instead of scoring them jointly.
    estimator
        ``"robust"`` rescales by the trimmed range and probes only values that each factor takes, so neither outliers
        nor gaps in a marginal change it. ``"published"`` is the authors' estimator: it rescales by the extremes and
        probes a solid box.
    trim
        The share ignored at each end of a factor, and of the largest probe distances. With 0, ``"published"`` is the
        authors' plain variant.
    """
    if estimator not in _PROBES:
        raise ValueError(f"estimator must be one of {sorted(_PROBES)}, got {estimator!r}.")
    if not 0 <= trim < 0.5:
        raise ValueError(f"trim must be at least 0 and below 0.5, got {trim!r}.")
    points, probes = _PROBES[estimator](z, _factor_sets(z, pairwise), trim, num_probes, generator)
    squared = _squared_gaps(points, probes).kthvalue(num_probes - int(trim * num_probes), dim=-1).values
    return _root(squared).mean()


def ioss_penalty(
    z: Tensor,
    *,
    pairwise: bool = True,
    pairs: Tensor | None = None,
    max_pairs: int = 15,
    trim: float = 0.002,
    num_probes: int = 128,
    generator: torch.Generator | None = None,
) -> Tensor:
    """IOSS smoothed for gradient descent: the root mean square of the robust estimator's probe distances.

    A single order statistic passes its gradient to one row and stalls; the root mean square moves every empty corner.

    Parameters
    ----------
    z
        Shape ``(..., rows, factors)``. Leading axes, such as ELBO particles, are kept in the result.
    pairs
        Shape ``(pairs, 2)``: the factors to compare. All pairs by default.
    max_pairs
        With more pairs than this, each call draws this many at random.
    """
    sets = _factor_sets(z, pairwise) if pairs is None else pairs
    if len(sets) > max_pairs:
        sets = sets[torch.randperm(len(sets), generator=generator)[:max_pairs]]

    def penalty(rows: Tensor) -> Tensor:
        return _root(_squared_gaps(*_marginal_probes(rows, sets, trim, num_probes, generator)).mean(-1)).mean()

    return each_particle(penalty, z)


def _factor_sets(z: Tensor, pairwise: bool) -> Tensor:
    factors = torch.arange(z.shape[-1])
    return torch.combinations(factors) if pairwise and len(factors) > 1 else factors[None]


def _rescale(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (values - low) / torch.where(high > low, high - low, 1.0)


def _root(squared: Tensor) -> Tensor:
    """A square root whose gradient stays finite at 0, which discrete factors reach."""
    return squared.clamp_min(1e-20).sqrt()


def _box_probes(
    z: Tensor, sets: Tensor, trim: float, num_probes: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Return points ``(sets, set size, rows)`` and probes ``(sets, set size, probes)`` uniform in the trimmed box."""
    points = _rescale(z, z.amin(0), z.amax(0)).T
    ordered, cut = points.sort().values, int(trim * len(z))
    low, high = ordered[:, cut, None], ordered[:, -cut - 1, None]
    uniform = torch.rand(*sets.shape, num_probes, generator=generator).to(z)
    return points[sets], low[sets] + (high - low)[sets] * uniform


def _marginal_probes(
    z: Tensor, sets: Tensor, trim: float, num_probes: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """As `_box_probes`, with each coordinate of a probe moved to the nearest value that its factor takes."""
    ordered, cut = z.T.contiguous().sort().values, int(trim * len(z))
    ordered = ordered[:, cut : len(z) - cut]
    low, high = ordered[:, :1], ordered[:, -1:]
    points, ordered = _rescale(z.T, low, high), _rescale(ordered, low, high)
    with torch.no_grad():
        midpoints = (ordered[:, 1:] + ordered[:, :-1]) / 2
        uniform = torch.rand(*sets.shape, num_probes, generator=generator).to(z)
        nearest = torch.searchsorted(midpoints[sets], uniform)
    return points[sets], ordered[sets].gather(-1, nearest)


def _squared_gaps(points: Tensor, probes: Tensor) -> Tensor:
    """Squared distance from each probe to its nearest point. The search is outside the gradient."""
    with torch.no_grad():
        if points.shape[-1] * probes.shape[-1] <= _MAX_BRUTE_FORCE:
            # One set at a time stays in the cache, and NumPy's argmin is several times faster than torch's.
            left = torch.cat([-2 * probes, torch.ones_like(probes[:, :1])], 1).mT.cpu()
            right = torch.cat([points, points.square().sum(1, keepdim=True)], 1).cpu()
            found = [(a @ b).numpy().argmin(1) for a, b in zip(left, right, strict=True)]
        else:
            searches = zip(points.mT.nan_to_num().cpu().numpy(), probes.mT.nan_to_num().cpu().numpy(), strict=True)
            found = [KDTree(data).query(query)[1] for data, query in searches]
    index = torch.from_numpy(np.stack(found)).to(points.device)[:, None].expand_as(probes)
    return (points.gather(-1, index) - probes).square().sum(1)


_PROBES: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {"robust": _marginal_probes, "published": _box_probes}
