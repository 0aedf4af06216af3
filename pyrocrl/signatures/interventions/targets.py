"""The warm start for interventions: what each environment did, and the frame that this identifies."""

import networkx as nx
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.geometry.linear import group_moments
from pyrocrl.geometry.subspaces import adapted_basis, outside
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions import noise_axes
from pyrocrl.signatures.interventions.blocks import still_depends, support_blocks
from pyrocrl.signatures.interventions.discovery import Declared, Discovery
from pyrocrl.signatures.interventions.pinned import match_names, pinned_factors
from pyrocrl.signatures.interventions.search import refit, search, sharpen_pinned
from pyrocrl.signatures.interventions.shifts import with_shifts
from pyrocrl.signatures.interventions.structure import Structure

_BLOCK_TOLERANCE = 0.05
_MAX_SHARP_BLUR = 0.03


def discover(codes: Tensor, env: Tensor, errors: Tensor | None, declared: Declared, many_columns: bool) -> Discovery:
    """Find the frame and targets from white ``codes``, given a simulated draw of the encoder's error for each.

    Hard interventions come first, since they need no model of the other factors. The rest are fitted as perfect ones.
    Where a target then still depends on its causes and the factors are bounded, only the label's support is used.
    Otherwise the fit is mended for the labels that turn out to be shifts or soft.
    Without ``errors`` the codes come from a network, and are allowed to be somewhat blurred and bent.
    With ``many_columns`` the errors are known to be noise, however large they are.
    """
    codes = codes.double()
    found = pinned_factors(codes, env, errors, declared, many_columns)
    moments = noise_axes.control_moments(codes, env)
    pinned = found.kinds.any(1)
    stochastic = ~pinned & torch.where(declared.known, declared.targets.any(1), noise_axes.visible(moments))
    fixed = found.kinds.any(0)
    if fixed.all() and not stochastic.any():
        # The structural likelihood would take the blur of a noisy factor for its mechanism's own noise.
        spreads = (found.frame * (group_moments(codes, env)[2] @ found.frame)).sum(1)
        sharp = ((spreads / spreads[0]) * (found.kinds > 0)).amax(0) < _MAX_SHARP_BLUR
        if not many_columns or sharp.all():
            found.frame = sharpen_pinned(codes, env, found.frame, found.kinds > 0, found.identified)
        return found
    replaced = found.kinds > 0
    replaced[:, found.named] |= declared.targets & stochastic[:, None]
    unknown = stochastic & ~declared.known
    structure, kinds = search(codes, env, found.frame, replaced, fixed, unknown, declared.nonlinear), None
    used = ~(stochastic & (declared.kinds == Kind.IMPERFECT))
    if (open_ := stochastic & (declared.kinds == Kind.NONE)).any():
        for code in _imperfect(structure, open_).nonzero()[:, 0]:
            used[code] = support_blocks(codes[env == code], codes[env == 0]) is None
    if used.all() and (declared.kinds[stochastic] != Kind.PERFECT).any():
        structure, kinds = with_shifts(structure, replaced, declared.kinds)
    replaced = structure.replaced.clone()
    if not used.all() and (stochastic & used).any():
        structure = refit(codes, env, structure, unknown & used, used)
        replaced[used] = structure.replaced[used]

    found.frame = structure.frame / structure.frame.norm(dim=0)
    if kinds is None:
        kinds = replaced * torch.where(used, Kind.PERFECT, Kind.IMPERFECT)[:, None]
    found.kinds = torch.where(
        (found.kinds > 0) | ~(stochastic[:, None] | (kinds == Kind.SHIFT)),
        found.kinds,
        kinds.where(kinds != Kind.HARD, Kind.PERFECT),
    )
    replaced = is_kind(found.kinds, Kind.HARD, Kind.PERFECT)
    cut = replaced & used[:, None]
    # Factors that are always cut together could be rotated into each other.
    distinct = (cut[:, :, None] == cut[:, None]).all(0).sum(0) == 1
    found.identified |= (found.kinds == Kind.PERFECT).any(0) & distinct & ~fixed
    if not used.all():
        _use_supports(found, codes, env, declared)
    return found


def assume(frame: Tensor, declared: Declared) -> Discovery:
    """Without a warm start, take declared targets at their word and let the other experiments hit factors in turn."""
    dim, count = len(frame), declared.targets.shape[1]
    replaced = torch.zeros(len(declared.known), dim, dtype=torch.bool)
    replaced[:, :count] = declared.targets
    unknown = (~declared.known).nonzero().flatten()[1:]
    replaced[unknown, (count + torch.arange(len(unknown))) % dim] = True
    kinds = (
        replaced
        * torch.where(declared.hard, Kind.HARD, declared.kinds.where(declared.kinds > 0, Kind.PERFECT))[:, None]
    )
    alone = (replaced.sum(1, keepdim=True) == 1) & replaced & is_kind(kinds, Kind.HARD, Kind.PERFECT)
    return Discovery(frame, kinds, alone.any(0), torch.arange(count))


def _imperfect(structure: Structure, stochastic: Tensor) -> Tensor:
    graph = nx.from_numpy_array(structure.parents.numpy(), create_using=nx.DiGraph)
    result = torch.zeros_like(stochastic)
    for code, j in (structure.replaced & stochastic[:, None]).nonzero().tolist():
        rows = structure.z[structure.env == code]
        result[code] |= still_depends(rows[:, j], rows[:, sorted(nx.ancestors(graph, j))])
        if not result[code] and not structure.replaced.any(0).all():
            # Factors that are never hit have a doubtful frame and order, in which a parent can pass for a child.
            others, control = ~structure.replaced[code], structure.z[structure.env == 0]
            if still_depends(rows[:, j], rows[:, others]) and (blocks := support_blocks(rows, control)) is not None:
                changed, partners = (rows @ block for block in blocks)
                result[code] = any(still_depends(face, partners, 0.05) for face in changed.T)
    return result


def _use_supports(found: Discovery, codes: Tensor, env: Tensor, declared: Declared) -> None:
    """Turn the factors that nothing else identifies so that each imperfect environment's two blocks do not mix."""
    imperfect = (found.kinds == Kind.IMPERFECT).any(1)
    splits = {code: support_blocks(codes[env == code], codes[env == 0]) for code in imperfect.nonzero()[:, 0].tolist()}
    blocks = {code: split for code, split in splits.items() if split is not None}
    if not blocks:
        return
    settled = ((found.kinds > 0) & ~imperfect[:, None]).any(0)
    basis, _ = adapted_basis([block for split in blocks.values() for block in split], _BLOCK_TOLERANCE)
    # The settled factors stand in for the basis directions nearest to them.
    for direction in found.frame[:, settled].T:
        spanned = torch.linalg.lstsq(basis, direction[:, None]).solution[:, 0].abs()
        basis = basis[:, torch.arange(basis.shape[1]) != spanned.argmax()] if basis.shape[1] else basis
    free = (~settled).nonzero().flatten()
    if basis.shape[1] != len(free):
        return
    _, match = linear_sum_assignment((found.frame[:, free].T @ basis).abs().numpy(), maximize=True)
    found.frame[:, free] = basis[:, match]
    for code, (changed, _) in blocks.items():
        found.kinds[code] = Kind.NONE
        found.kinds[code, outside(found.frame, changed).argsort()[: changed.shape[1]]] = Kind.IMPERFECT
    found.named = match_names(found.kinds > 0, declared, found.kinds.any(1))
