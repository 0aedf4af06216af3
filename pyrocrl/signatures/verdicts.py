"""One assessment from those of several signatures. Each factor gets the best verdict that any of them supports."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from pyrocrl.diagnostics.checks import ANCESTRAL, BLOCK, IDENTIFIED, UNIDENTIFIED, Assessment, Claim

_RANKS = {IDENTIFIED: 0, ANCESTRAL: 1, BLOCK: 2, UNIDENTIFIED: 3}
_SPARED = (
    "{name} is the direction that the experiments leave unchanged. If a factor that they hit is among its causes, what "
    "was found is its own noise instead. An experiment on it would settle that."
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
        mapped = [{part.columns[j] for j in block} for block in part.blocks]
        blocks += [(k, block, False) for block in mapped if all(verdicts[k][j] in (IDENTIFIED, BLOCK) for j in block)]
        blocks.append((k, {part.columns[j] for j in part.assessment.spared}, True))
    for (a, first, one_spared), (b, second, other_spared) in combinations(blocks, 2):
        if a != b and len(common := first & second) == 1 and verdicts[sources[j := min(common)][0]][j] != IDENTIFIED:
            reason = f"It is all that the blocks of {parts[a].title} and of {parts[b].title} have in common."
            claims[j], sources[j] = Claim(IDENTIFIED, reason), [a] * (not one_spared) + [b] * (not other_spared) or [a]
            caveats += [_SPARED.format(name=names[j])] * (one_spared or other_spared)
    checks = []
    for k, part in enumerate(parts):
        for check in part.assessment.checks:
            bearing = part.columns if check.factors is None else [part.columns[j] for j in check.factors]
            if (resting := [j for j in bearing if k in sources[j]]) or not bearing:
                checks.append(replace(check, factors=resting))
    return Assessment(claims, checks, list(dict.fromkeys(caveats)))
