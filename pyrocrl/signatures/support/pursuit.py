"""Ridge-regularised kurtosis pursuit: the directions of a wide code that are flatter than a normal.

Some direction among dozens is flat by chance, and any function of a discrete factor is flatter than the factor. The
ridge counts against directions that lean on small components. It starts high, and falls only when nothing is found.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.tolerances import MIN_FLATNESS
from pyrocrl.inference.box import Box
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.signatures.subspace import without_functions_of

# The variance that the ridge adds to every direction, over that of the largest one left.
RIDGES = (0.05, 0.01, 1e-3, 1e-5)
# Rows beyond this many standard deviations count as lying there.
_CLIP = 4.0


def flattest(ridge: float, wide: Wide, rows: Rows) -> Tensor:
    """The flattest direction, or the two faces of a correlated pair's box if it is only that box's long diagonal."""
    shrinkage = (1 + ridge * (wide.scale[0] / wide.scale).square()).rsqrt()
    direction, flatness = _flattest(wide.codes * shrinkage)
    found = normalize(shrinkage * direction, dim=0)[:, None]
    if flatness < MIN_FLATNESS:  # without the ridge it might pass, but only by leaning on small components
        return torch.eye(len(found), 1)
    return found if (faces := _with_partner(wide.codes, found)) is None else faces


def flatness_of(values: Tensor) -> Tensor:
    """The negative fourth cumulant of each centred column: 1.2 for a uniform one of variance 1, and 0 for a normal."""
    squares = values.clamp(-_CLIP, _CLIP).square()
    return 3 * squares.mean(0).square() - squares.square().mean(0)


def _flattest(codes: Tensor) -> tuple[Tensor, float]:
    width = codes.shape[1]
    starts = torch.cat([torch.eye(width)[:, :10], torch.randn(width, 10)], 1)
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


def _with_partner(codes: Tensor, found: Tensor) -> Tensor | None:
    """Two factors in place of the last direction, if that is only the long diagonal of a correlated pair's box.

    The short diagonal is not flat. It shows by its spread, which falls off towards the ends of the long one.
    """
    rest, weights = without_functions_of(found, codes), (codes @ found[:, -1:]).square()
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
    diagonals = {"frame": torch.tensor([[1.0, 1.0], [0.6, -0.6]])}
    faces = normalize(pair @ find_mode(Box.of(codes @ pair), start=diagonals).frame, dim=0)
    # Two slight tilts of one flat direction are flat too, but they correlate closely.
    apart = (faces[:, 0] @ faces[:, 1]).abs() < 0.85
    return faces if apart and (flatness_of(codes @ faces) > MIN_FLATNESS).all() else None
