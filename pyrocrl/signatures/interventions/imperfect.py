"""Imperfect interventions on bounded factors, which split the support into two independent blocks."""

import networkx as nx
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import chi2, ks_2samp
from torch import Tensor

from pyrocrl.diagnostics.tolerances import BOUNDED, MIN_DEPENDENCE, MIN_MOVE, SIGNIFICANCE
from pyrocrl.geometry.linear import affine_regression, whiten
from pyrocrl.geometry.subspaces import adapted_basis, orthonormal, outside
from pyrocrl.geometry.support import ioss
from pyrocrl.inference.box import smallest_box
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions.moments import features
from pyrocrl.signatures.interventions.structure import Said, ancestors


def with_supports(z: Tensor, env: Tensor, kinds: Tensor, parents: Tensor, said: Said) -> tuple[Tensor, Tensor]:
    """Return a frame and kinds in which each imperfect label's two blocks do not mix.

    A label is imperfect if that is ``said``, or if its target still depends on factors that it does not cause and its
    support splits. Only the factors that no other label hits are turned.
    """
    frame, kinds, blocks = torch.eye(z.shape[1]).to(z), kinds.clone(), {}
    unplaced = ~said.idle & ~kinds.any(1)  # it acts, but hardly on means and covariances
    asked = is_kind(kinds, Kind.PERFECT, Kind.SOFT, Kind.IMPERFECT).any(1) | unplaced
    asked &= is_kind(said.kinds, Kind.NONE, Kind.IMPERFECT)
    for code in (asked & (env.bincount(minlength=len(kinds)) >= 50 * z.shape[1])).nonzero()[:, 0].tolist():
        rows, hit = z[env == code], kinds[code] > 0
        # Factors that are never hit have a doubtful order, in which a parent can pass for a child.
        others = ~hit & ~(ancestors(parents)[hit].any(0) & kinds.any(0).all())
        suspect = (
            said.kinds[code]
            or unplaced[code]
            or any(still_depends(target, rows[:, others]) for target in rows[:, hit].T)
        )
        if suspect and (split := support_blocks(rows, z[env == 0])) is not None:
            changed, partners = (rows @ block for block in split)
            # A target that is drawn anew from an unbounded law has no face, and any guess at one leans on the others.
            tied = any(still_depends(face, partners, 2 * MIN_DEPENDENCE) for face in changed.T)
            if said.kinds[code] or (tied and tail_weight(changed) < BOUNDED):
                blocks[code] = split
    if not blocks:
        return frame, kinds
    settled = kinds.index_fill(0, torch.tensor(list(blocks)), 0).any(0)
    basis = adapted_basis([block for split in blocks.values() for block in split], 0.05)
    if basis.shape[1] == len(frame):
        frame = torch.where(settled, frame, basis[:, linear_sum_assignment(basis.abs().numpy(), maximize=True)[1]])
        for code, (changed, _) in blocks.items():
            kinds[code] = Kind.NONE
            kinds[code, outside(frame, changed).argsort()[: changed.shape[1]]] = Kind.IMPERFECT
    return frame, kinds


def still_depends(target: Tensor, others: Tensor, least: float = MIN_DEPENDENCE) -> bool:
    """Whether a factor's level or spread, within an environment, varies with the ``others`` that it does not cause."""
    if others.shape[1] == 0:
        return False
    inputs = features((others - others.mean(0)) / others.std(0).clamp_min(1e-9), nonlinear=True)
    rank = target.argsort().argsort().double() / len(target) - 0.5
    outputs = torch.stack([rank, rank.abs(), rank.pow(3) - 0.15 * rank], 1)
    weight, bias = affine_regression(inputs, outputs)
    explained = 1 - (outputs - inputs @ weight - bias).var(0) / outputs.var(0)
    return bool(explained.max() > least + chi2.isf(SIGNIFICANCE, inputs.shape[1]) / len(target))


def moved_columns(rows: Tensor, control: Tensor, least: float = MIN_MOVE) -> Tensor:
    """Mask the columns whose law differs from the control's, by a Kolmogorov-Smirnov distance above ``least``."""
    test = ks_2samp(rows.numpy(), control.numpy(), method="asymp")
    return torch.from_numpy((test.pvalue < SIGNIFICANCE) & (test.statistic > least))


def tail_weight(rows: Tensor) -> float:
    """The median kurtosis of the columns: 1.8 for uniform ones, and 3 for normal ones."""
    centred = rows - rows.mean(0)
    return float((centred.pow(4).mean(0) / centred.square().mean(0).square().clamp_min(1e-24)).median())


def support_blocks(rows: Tensor, control: Tensor) -> tuple[Tensor, Tensor] | None:
    """Split directions into a block that the environment changed and partners whose support is independent of it.

    If the support is a product of two blocks, no face of its smallest box mixes them: the box's volume is multilinear
    in the faces. Returns ``None`` if there is no such split.
    """
    # Mardia's kurtosis needs no frame. Rows with tails heavier than a normal's fill no box, and are spared the search.
    if whiten(rows).square().sum(1).square().mean() > (rows.shape[1] + 1) ** 2:
        return None
    frame = smallest_box(rows.float()).double()
    faces, before = rows @ frame, control @ frame
    # Even among normal rows the search finds faces with light tails, by about a standard error for each direction.
    by_chance = 3 - (24 * rows.shape[1] / len(rows)) ** 0.5
    if tail_weight(faces) > min(BOUNDED, max(by_chance, 2.2)):
        return None
    linked = nx.empty_graph(len(frame))
    for pair in torch.combinations(torch.arange(len(frame))):
        first, second = faces[:, pair].T
        shuffled = torch.stack([first, second[torch.randperm(len(second))]], 1)
        if ioss(faces[:, pair], num_probes=2000) > 0.02 + 2.5 * ioss(shuffled, num_probes=2000):
            linked.add_edge(*pair.tolist())
    # A face that leans a little on the other block moves a little too, so ask for more until some block is left.
    for least in (MIN_MOVE, 0.07, 0.1):
        moved = moved_columns(faces, before, least)
        for j in moved.nonzero().flatten().tolist():
            moved[list(nx.node_connected_component(linked, j))] = True
        if moved.any() and not moved.all():
            return orthonormal(frame[:, moved]), orthonormal(frame[:, ~moved])
    return None
