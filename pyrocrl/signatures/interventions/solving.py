"""From labelled codes to a frame: set escapers aside, level the doses, pool small labels, and ask the solver."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.io.rows import Rows
from pyrocrl.signatures.interventions.discovery import Declared, Discovery
from pyrocrl.signatures.interventions.doses import levelled
from pyrocrl.signatures.interventions.escapers import responses
from pyrocrl.signatures.interventions.pools import by_axes, is_screen, large_labels, one_each
from pyrocrl.signatures.interventions.targets import discover


class Solution(NamedTuple):
    """What was ``found``, a mask of the labels that the solver saw ``alone``, and whether the study is a ``screen``."""

    found: Discovery
    alone: Tensor
    screen: bool


def solve(
    codes: Tensor, rows: Rows, labels: Sequence[Hashable], declared: Declared, single: Tensor, many_columns: bool
) -> Solution:
    """Only the labels masked by ``single``, which are no combinations of others, are used."""
    dim, dose = codes.shape[1], rows.conditions.get("dose")
    large_labels(rows.env, labels, dim)
    seen = responses(codes, rows.env, dose, len(labels))
    kept = seen.responders()
    codes, env = codes[kept], seen.env[kept]
    codes = codes if dose is None else levelled(codes, env, seen.strength[kept])
    counts, spare = env.bincount(minlength=len(labels)), codes[:0].T
    if screen := is_screen(counts[single], dim):
        pools, codes, spare = by_axes(codes, env, declared, single & (counts > 0))
    else:
        pools = one_each(large_labels(env, labels, dim) & single)
    group = pools.group[env]
    errors = rows.get("error")[kept][group >= 0] if "error" in rows.tensors else None
    found = discover(codes[group >= 0], group[group >= 0], errors, declared.among(pools.first), many_columns)
    found.frame, found.kinds = _with_axes(found.frame, ~found.kinds.any(0), spare.double()), pools.spread(found.kinds)
    sizes = pools.spread(pools.group[pools.group >= 0].bincount())
    return Solution(found, sizes == 1, screen)


def _with_axes(frame: Tensor, unhit: Tensor, axes: Tensor) -> Tensor:
    """Give the factors that no pool hits the ``axes`` that have too few rows for a pool."""
    if not unhit.any() or not axes.shape[1]:
        return frame
    axes, turned = normalize(axes, dim=0), frame.clone()
    shares = torch.linalg.solve(frame, axes)[unhit].abs()
    places, chosen = linear_sum_assignment(shares.numpy(), maximize=True)
    turned[:, unhit.nonzero()[places, 0]] = axes[:, chosen]
    return turned if torch.linalg.cond(turned) < 10 * torch.linalg.cond(frame) else frame
