"""The warm start for interventions: what each environment did, and the frame that this identifies."""

from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.geometry.linear import group_moments
from pyrocrl.geometry.subspaces import adapted_basis, complement, orthonormal, outside
from pyrocrl.models.interventions import Kind
from pyrocrl.signatures.interventions import noise_axes
from pyrocrl.signatures.interventions.blocks import pinned_directions, still_depends, support_blocks
from pyrocrl.signatures.interventions.search import refit, search, sharpen_pinned
from pyrocrl.signatures.interventions.structure import Structure

_BLOCK_TOLERANCE = 0.05
_NETWORK_ERROR = 0.15
_MAX_SHARP_BLUR = 0.03


class Declared(NamedTuple):
    """What the user said: the ``known`` environments' ``targets`` (environments by names), and which are ``hard``.

    ``kind`` and ``nonlinear`` are ``None`` where the data are to decide.
    """

    known: Tensor
    targets: Tensor
    hard: Tensor
    kind: Kind | None
    nonlinear: bool | None


@dataclass
class Discovery:
    """Factors ``codes @ frame``, the `Kind` of each environment on each, and which factors are ``identified`` singly.

    ``named[k]`` is the factor that bears the k-th declared name.
    """

    frame: Tensor
    kinds: Tensor
    identified: Tensor
    named: Tensor


def discover(codes: Tensor, env: Tensor, errors: Tensor | None, declared: Declared, many_columns: bool) -> Discovery:
    """Find the frame and targets from white ``codes``, given a simulated draw of the encoder's error for each.

    Hard interventions come first, since they need no model of the other factors. The rest are fitted as perfect ones.
    Where a target then still depends on its causes the intervention is imperfect, and only its support is used.
    Without ``errors`` the codes come from a network, and are allowed to be somewhat blurred and bent.
    With ``many_columns`` the errors are known to be noise, however large they are.
    """
    codes = codes.double()
    found = _pinned(codes, env, errors, declared, many_columns)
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
    unknown, used = stochastic & ~declared.known, torch.ones_like(pinned)
    structure = search(codes, env, found.frame, replaced, fixed, unknown, declared.nonlinear)
    if declared.kind in (None, Kind.IMPERFECT):
        used = ~(stochastic if declared.kind else _imperfect(structure, stochastic))
    replaced = structure.replaced.clone()
    if not used.all() and (stochastic & used).any():
        structure = refit(codes, env, structure, unknown & used, used)
        replaced[used] = structure.replaced[used]

    found.frame = structure.frame / structure.frame.norm(dim=0)
    found.kinds[replaced & (stochastic & used)[:, None]] = Kind.PERFECT
    found.kinds[replaced & ~used[:, None]] = Kind.IMPERFECT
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
    kinds = replaced * torch.where(declared.hard, Kind.HARD, declared.kind or Kind.PERFECT)[:, None]
    alone = (replaced.sum(1, keepdim=True) == 1) & replaced & (kinds != Kind.IMPERFECT)
    return Discovery(frame, kinds, alone.any(0), torch.arange(count))


def _pinned(codes: Tensor, env: Tensor, errors: Tensor | None, declared: Declared, many_columns: bool) -> Discovery:
    """Give the first factors to the hard interventions. The other columns of the frame are placeholders."""
    counts, _, covariances = group_moments(codes, env)
    noises = group_moments(_NETWORK_ERROR * torch.randn_like(codes) if errors is None else errors.double(), env)[2]
    dim, subspaces, tolerance = codes.shape[1], {}, 0.2 if errors is None else 0.005
    for code in range(1, len(counts)) if declared.kind in (None, Kind.HARD) else ():
        directions, ratios, count = pinned_directions(covariances[code], covariances[0], noises[code], many_columns)
        if declared.hard[code]:
            count = max(count, int((ratios < min(0.5, 3 * float(ratios[0]))).sum()))
        if declared.known[code] and (count or declared.hard[code]):
            count = int(declared.targets[code].sum())
            alike = declared.hard & declared.known & (declared.targets == declared.targets[code]).all(1)
            if declared.hard[code]:
                directions = pinned_directions(covariances[alike].mean(0), covariances[0], noises[alike].mean(0))[0]
        if count:
            subspaces[code] = orthonormal(directions[:, :count])
            tolerance = max(tolerance, min(0.2, float(ratios[count - 1]) * (0.5 + 10 * dim / int(counts[code]))))
    kinds, identified = torch.zeros(len(counts), dim).long(), torch.zeros(dim).bool()
    frame = torch.eye(dim).double()
    if subspaces:
        # A child with little noise of its own lies almost in the span of its parents.
        basis, single = adapted_basis(list(subspaces.values()), tolerance, 1.0 if errors is None else 3e-4)
        frame, identified[: len(single)] = torch.cat([basis, complement(basis)], 1), single
        for code, subspace in subspaces.items():
            kinds[code, outside(basis, subspace).argsort()[: subspace.shape[1]]] = Kind.HARD
    return Discovery(frame, kinds, identified, _match_names(kinds > 0, declared, kinds.any(1)))


def _match_names(replaced: Tensor, declared: Declared, environments: Tensor) -> Tensor:
    """Give each name the factor that was hit in the same ``environments``, or else one that none of them hit."""
    compared = declared.known & environments
    disagreement = (declared.targets[compared][:, :, None] != replaced[compared][:, None]).sum(0)
    return torch.from_numpy(linear_sum_assignment((disagreement + 0.1 * replaced.any(0)).numpy())[1])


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
    found.named = _match_names(found.kinds > 0, declared, found.kinds.any(1))
