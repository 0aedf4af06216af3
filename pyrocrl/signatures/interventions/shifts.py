"""Mend a structure that took every intervention for a perfect one, where some are shifts or soft."""

from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions.cells import as_declared, weigh
from pyrocrl.signatures.interventions.graph import without_weak_edges
from pyrocrl.signatures.interventions.search import climb
from pyrocrl.signatures.interventions.sparse_axes import sparse_axes
from pyrocrl.signatures.interventions.structure import Structure

# What a cell of each `Kind` must gain, in twice the log-likelihood of its label's rows.
_CELL_COSTS = torch.tensor([0, 0.08, 0.08, 0.08, 0.03, 0.11])


def kinds_in(structure: Structure, placed: Tensor, declared: Tensor) -> Tensor:
    """The kind of every cell, given the structure's frame and order. Those masked by ``placed`` are hit."""
    parents, ones = without_weak_edges(structure.with_best_order()).parents, torch.ones(len(structure.env))
    found = weigh(structure.z, structure.env, ones, parents, ~structure.own, structure.nonlinear).cells(placed)
    return as_declared(found.kinds, declared, found.first)


def with_kinds(structure: Structure, kinds: Tensor, free: Tensor) -> Structure:
    """Let the cells that keep their parents have equations of their own.

    A factor that is ``free`` to take in its causes, and that no experiment cuts loose, is given the form in which one
    seems to: its own noise if it is only shifted, or else what one soft intervention leaves of it.
    """
    replaced, hit = is_kind(kinds, Kind.HARD, Kind.PERFECT), kinds > 0
    open_ = free & ~replaced.any(0)
    soft = kinds == Kind.SOFT
    replaced |= open_ & torch.where(soft.any(0), soft & (soft.cumsum(0) == 1), hit & (not structure.nonlinear))
    return replace(structure, replaced=replaced, softened=hit & ~replaced)


def with_shifts(perfect: Structure, given: Tensor, declared: Tensor) -> tuple[Structure, Tensor]:
    """Return the best structure and its kinds. ``given`` masks the cells that are said or pinned, and ``declared``
    has each label's kind, or 0.
    """
    perfect = _as_said(perfect, declared)
    kinds = kinds_in(perfect, perfect.replaced, declared)
    same = with_kinds(perfect, kinds, ~perfect.fixed)
    explained = torch.equal(same.replaced, perfect.replaced) and not same.own[~same.replaced].any()
    if not is_kind(kinds, Kind.SHIFT, Kind.SOFT).any() or explained and (same.own.sum(1) <= 1).all():
        return perfect, kinds
    trials = [_settled(start, given, declared) for start in (_sparse_start(perfect, given, declared), same)]
    best = min(trials, key=lambda trial: _charged(*trial))
    return best if _charged(*best) < _charged(same, kinds) else (perfect, kinds)


def _as_said(structure: Structure, declared: Tensor) -> Structure:
    """Take a factor's direction from the labels that are said to cut it loose, since the others may be soft."""
    said = (declared == Kind.PERFECT)[:, None] & structure.replaced
    doubted = structure.replaced & said.any(0) & ~said & ~structure.fixed
    if not doubted.any():
        return structure
    trusting = replace(structure, replaced=structure.replaced & ~doubted, softened=doubted)
    return replace(structure, frame=climb(trusting, torch.zeros(len(said), dtype=torch.bool)).frame)


def _sparse_start(structure: Structure, given: Tensor, declared: Tensor) -> Structure:
    found = sparse_axes(structure.codes, structure.env, declared == Kind.PERFECT)
    agreement = (100 * given + structure.replaced).double().T @ (2 * found.altered + found.shifted).double()
    found = found.in_order(torch.from_numpy(linear_sum_assignment(agreement.numpy(), maximize=True)[1]))
    frame = torch.where(
        structure.fixed, structure.frame, found.directions / (structure.codes @ found.directions).std(0)
    )
    altered = torch.where(
        given.any(1, keepdim=True), given & (found.altered.any(1, keepdim=True) | structure.fixed), found.altered
    )
    kinds = torch.where(altered, Kind.PERFECT, Kind.SHIFT * (found.shifted | given))
    start = with_kinds(replace(structure, frame=frame), kinds, ~structure.fixed)
    return with_kinds(start, kinds_in(start, altered | given, declared), ~structure.fixed)


def _settled(structure: Structure, given: Tensor, declared: Tensor) -> tuple[Structure, Tensor]:
    """Improve the frame and the kinds in turn."""
    for _ in range(3):
        structure = climb(structure, torch.zeros(len(given), dtype=torch.bool))
        kinds = kinds_in(structure, given, declared)
        before, structure = structure, with_kinds(structure, kinds, ~structure.fixed)
        if torch.equal(before.replaced, structure.replaced) and torch.equal(before.own, structure.own):
            break
    return structure, kinds


def _charged(structure: Structure, kinds: Tensor) -> float:
    cells = _CELL_COSTS[kinds]
    terms = (structure.own & ~structure.replaced).sum() * len(structure.regressions.inputs)
    return structure.with_best_order().cost() + float((structure.counts * cells.sum(1)).sum() + terms) / len(
        structure.codes
    )
