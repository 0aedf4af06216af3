"""Projection pursuit for bounded factors among nuisance: the directions that are flatter than a normal.

Some direction among dozens is flat by chance, and any function of a discrete factor is flatter than the factor. So
each direction is judged with imagined noise added, which counts against those that lean on small components. That
noise starts high, and falls only when nothing is found.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.tolerances import MAX_ROUGHNESS, MIN_FLATNESS
from pyrocrl.geometry.box import smallest_box
from pyrocrl.geometry.roughness import neighbour_covariance
from pyrocrl.mixing.wide_code import Wide, curves_of

# The imagined noise's variance, over that of the largest direction left.
_NOISES = (0.05, 0.01, 1e-3, 1e-5)
_NUM_STARTS = 20
_MAX_ROWS = 6000
_CLIP = 4.0
_MAX_SMOOTH = 6
# A direction of which the factors found so far explain this share, by curves and products, is no new factor.
_EXPLAINED = 0.8


def flat_directions(wide: Wide, count: int, taken: Tensor) -> Tensor:
    """Return up to ``count`` directions in all, the ``taken`` ones first."""
    codes, found = wide.codes[torch.randperm(len(wide.codes))[:_MAX_ROWS]], normalize(taken, dim=0)
    bounds: dict[tuple[float, int], float] = {}
    while found.shape[1] < count and (rest := _unexplained(codes, found)).shape[1]:
        costs, axes = torch.linalg.eigh(rest.T / wide.scale.square() @ rest)
        for noise in _NOISES:
            shrinkage = (1 + noise * costs / costs[0]).rsqrt()
            direction, flatness = _flattest(codes @ rest @ axes * shrinkage)
            size = (noise, int(shrinkage.square().sum()) // 4)
            if flatness > MIN_FLATNESS and size not in bounds:  # what the same search finds in normal rows
                bounds[size] = _flattest(torch.randn(len(codes), len(costs)) * shrinkage)[1]
            if flatness > max(MIN_FLATNESS, bounds.get(size, 0) + 0.25):
                break
        else:
            break
        direction = normalize(rest @ axes @ (shrinkage * direction), dim=0)[:, None]
        found = torch.cat([found, direction], 1)
        if found.shape[1] < count and (faces := _with_partner(codes, found)) is not None:
            found = torch.cat([found[:, :-1], faces], 1)
    return found


def smooth_directions(wide: Wide, count: int, taken: Tensor) -> Tensor:
    """Up to ``count`` further directions in which neighbouring rows agree far better than in most.

    That marks a state which the rows keep returning to, and which noise or drift may have robbed of its edges.
    """
    if count < 1 or (rest := _unexplained(wide.codes[:_MAX_ROWS], normalize(taken, dim=0))).shape[1] < 8:
        return taken[:, :0]
    gaps, axes = torch.linalg.eigh(rest.T @ neighbour_covariance(wide.codes, 2) @ rest)
    return (rest @ axes[:, gaps < MAX_ROUGHNESS * gaps.median()])[:, : min(count, _MAX_SMOOTH)]


def flatness_of(values: Tensor) -> Tensor:
    """The negative fourth cumulant of each centred column: 1.2 for a uniform one of variance 1, and 0 for a normal."""
    squares = values.clamp(-_CLIP, _CLIP).square()
    return 3 * squares.mean(0).square() - squares.square().mean(0)


def _flattest(codes: Tensor) -> tuple[Tensor, float]:
    width = codes.shape[1]
    starts = torch.cat([torch.eye(width)[:, : _NUM_STARTS // 2], torch.randn(width, _NUM_STARTS // 2)], 1)
    directions = normalize(starts, dim=0)
    for step in range(60):
        if step in (15, 30):  # most starts are hopeless by now
            directions = directions[
                :, flatness_of(codes @ directions).argsort(descending=True)[: 8 if step == 15 else 3]
            ]
        values = codes @ directions
        clipped = values.clamp(-_CLIP, _CLIP)
        slope = codes.T @ (clipped * clipped * clipped - 3 * clipped.square().mean(0) * clipped) / len(codes)
        cumulant = (slope * directions).sum(0)
        damping = 1.5 * cumulant.abs().clamp_min(0.2) + 2 * cumulant.clamp_min(0)
        directions = normalize(directions - (slope - cumulant * directions) / damping, dim=0)
    flatness = flatness_of(codes @ directions)
    return directions[:, flatness.argmax()], float(flatness.max())


def _unexplained(codes: Tensor, found: Tensor) -> Tensor:
    """An orthonormal basis of the directions that are not those ``found``, nor mostly curves or products of them."""
    rest = torch.linalg.qr(found, mode="complete").Q[:, found.shape[1] :]
    if not found.shape[1] or not rest.shape[1]:
        return rest
    z = codes @ found
    features = curves_of(z)
    sizes, axes = torch.linalg.eigh(features.T @ features)
    kept = sizes > 1e-6 * sizes[-1]
    predicted = ((features @ (axes[:, kept] / sizes[kept].sqrt())).T @ (codes @ rest).double()).float()
    shares, axes = torch.linalg.eigh(predicted.T @ predicted / len(z))
    return rest @ axes[:, shares < _EXPLAINED]


def _with_partner(codes: Tensor, found: Tensor) -> Tensor | None:
    """Two factors in place of the last direction, if that is only the long diagonal of a correlated pair's box.

    The short diagonal is not flat. It shows by its spread, which falls off towards the ends of the long one.
    """
    rest, weights = _unexplained(codes, found), (codes @ found[:, -1:]).square()
    if not rest.shape[1]:
        return None
    others, weights = (codes @ rest).clamp(-4, 4), (weights - weights.mean()) / weights.std()
    changes, axes = torch.linalg.eigh((others * weights).T @ others / len(codes))
    if -changes[0] < 3 * (rest.shape[1] / len(codes)) ** 0.5:
        return None
    pair = torch.cat([found[:, -1:], rest @ axes[:, :1]], 1)
    long, short = (codes @ pair).T
    ends = short[long.argsort()].tensor_split(10)
    # The middle level of a discrete factor also stands apart from the ends, but to one side.
    lopsided = torch.stack([part.mean() for part in ends]).square().mean() > 0.15
    if lopsided or max(ends[0].square().mean(), ends[-1].square().mean()) > 0.6:
        return None
    faces = normalize(pair @ smallest_box(codes @ pair), dim=0)
    # Two slight tilts of one flat direction are flat too, but they correlate closely.
    apart = (faces[:, 0] @ faces[:, 1]).abs() < 0.85
    return faces if apart and (flatness_of(codes @ faces) > MIN_FLATNESS).all() else None
