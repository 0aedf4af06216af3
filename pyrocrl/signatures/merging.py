"""One frame and one verdict from what several signatures found. Directions are unit columns on white codes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.checks import ANCESTRAL, BLOCK, IDENTIFIED, UNIDENTIFIED, Assessment, Claim
from pyrocrl.diagnostics.tolerances import SAME_DIRECTION
from pyrocrl.geometry.subspaces import complement, intersection, orthonormal, outside
from pyrocrl.signatures.base import Identification

# What a later signature's direction needs outside the span of those already taken. The first's are all taken.
_NEW = 0.02


def merged(found: Sequence[Sequence[Tensor]], dim: int) -> Identification:
    """Find directions such that the blocks of each signature, and their intersections, are spanned by some of them.

    ``found`` holds each signature's blocks as matrices. Smaller blocks go first and, among equals, earlier signatures.
    """
    blocks = [(orthonormal(block), owner) for owner, own in enumerate(found) for block in own]
    for (first, owner), (second, other) in combinations(list(blocks), 2):
        meet = intersection(first, second, SAME_DIRECTION)
        if owner != other and 0 < meet.shape[1] < min(first.shape[1], second.shape[1]):
            blocks.append((meet, other))
    basis, owners, groups = torch.zeros(dim, 0), list[int](), list[list[int]]()
    for block, owner in sorted(blocks, key=lambda entry: (entry[0].shape[1], entry[1])):
        apart = torch.tensor([block.shape[1] == 1 and other == owner for other in owners], dtype=torch.bool)
        distance = outside(basis, block).masked_fill(apart, 1)
        members = [j for j in distance.argsort()[: block.shape[1]].tolist() if distance[j] < SAME_DIRECTION]
        for direction in (block @ complement(block.T @ basis[:, members])).T:
            if outside(direction[:, None], orthonormal(basis)) > (_NEW if owner else 1e-7):
                members.append(len(owners))
                basis, owners = torch.cat([basis, direction[:, None]], 1), [*owners, owner]
        if len(members) == block.shape[1] and sorted(members) not in groups:
            groups.append(sorted(members))
    return Identification(basis, groups)


def places(own: Tensor, blocks: Sequence[Sequence[int]], frame: Tensor) -> list[int]:
    """For each column of a signature's ``own`` frame, the column of the merged ``frame`` that stands for it."""
    closeness = (normalize(own, dim=0).T @ frame).square()
    for block in map(list, blocks):  # any basis of a block will do, so lying in it counts for more than direction
        closeness[block] += 10 * (1 - outside(frame, orthonormal(own[:, block]))) / len(block)
    return linear_sum_assignment(closeness.numpy(), maximize=True)[1].tolist()


_RANKS = {IDENTIFIED: 0, ANCESTRAL: 1, BLOCK: 2, UNIDENTIFIED: 3}
_SPARED = Claim(
    ANCESTRAL,
    "It is the stable direction that the experiments leave unchanged. If a factor that they hit is among its causes, "
    "that is its own noise.",
    "Add an experiment on it, or measure it on some rows.",
)


class Part(NamedTuple):
    """A signature's ``title``, its assessment and blocks in its own order, and the ``columns`` of that order."""

    title: str
    assessment: Assessment
    blocks: list[list[int]]
    columns: list[int]


def combined(parts: Sequence[Part], names: Sequence[str]) -> Assessment:
    """A factor is also identified if it is all that two confirmed blocks have in common."""
    verdicts = [dict(zip(part.columns, part.assessment.factor_table(names)["verdict"], strict=True)) for part in parts]
    # The signatures on whose checks each factor's claim rests.
    sources = [[min(range(len(parts)), key=lambda k: _RANKS[verdicts[k][j]])] for j in range(len(names))]
    claims = [parts[k].assessment.claims[parts[k].columns.index(j)] for j, (k,) in enumerate(sources)]
    caveats = [caveat for part in parts for caveat in part.assessment.caveats]
    blocks = []
    for k, part in enumerate(parts):
        # A lone factor that is not identified is no block: it may hold any share of others.
        mapped = [{part.columns[j] for j in block} for block in part.blocks]
        mapped = [block for block in mapped if len(block) > 1 or all(verdicts[k][j] == IDENTIFIED for j in block)]
        blocks += [(k, block, False) for block in mapped if all(verdicts[k][j] in (IDENTIFIED, BLOCK) for j in block)]
        blocks.append((k, {part.columns[j] for j in part.assessment.spared}, True))
    for (a, first, one_spared), (b, second, other_spared) in combinations(blocks, 2):
        if a != b and len(common := first & second) == 1 and verdicts[sources[j := min(common)][0]][j] != IDENTIFIED:
            reason = f"It is all that the blocks of {parts[a].title} and of {parts[b].title} have in common."
            claims[j] = _SPARED if one_spared or other_spared else Claim(IDENTIFIED, reason)
            sources[j] = [a] * (not one_spared) + [b] * (not other_spared) or [a]
    checks = []
    for k, part in enumerate(parts):
        for check in part.assessment.checks:
            bearing = part.columns if check.factors is None else [part.columns[j] for j in check.factors]
            if (resting := [j for j in bearing if k in sources[j]]) or not bearing:
                checks.append(replace(check, factors=resting))
    used = sorted({k for own, claim in zip(sources, claims, strict=True) for k in own if claim.verdict != UNIDENTIFIED})
    premises = [premise for k in used for premise in parts[k].assessment.premises]
    return Assessment(claims, checks, list(dict.fromkeys(caveats)), premises=premises)
