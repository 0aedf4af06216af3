"""Search for the frame and targets under which the stochastic interventions are perfect ones."""

import math
from dataclasses import replace

import networkx as nx
import torch
from torch import Tensor

from pyrocrl.geometry.subspaces import complement, orthonormal
from pyrocrl.signatures.interventions import noise_axes
from pyrocrl.signatures.interventions.deflation import deflate, lone_axes
from pyrocrl.signatures.interventions.graph import is_nonlinear, learn_graph, without_weak_edges
from pyrocrl.signatures.interventions.structure import Structure, structure_of

# Features only approximate a curved mechanism, and a frame can gain up to about this by bending to suit them.
_MIN_CURVED_GAIN = 0.08


def search(
    codes: Tensor, env: Tensor, frame: Tensor, replaced: Tensor, fixed: Tensor, unknown: Tensor, nonlinear: bool | None
) -> Structure:
    """Complete the ``fixed`` columns of ``frame``, and the targets of the environments masked by ``unknown``.

    ``nonlinear=None`` tries linear mechanisms first.
    """
    moments, everywhere = noise_axes.control_moments(codes, env), torch.ones_like(unknown)

    def sample(directions: Tensor, targets: Tensor, curved: bool) -> Structure:
        return structure_of(codes, env, directions, targets, fixed, everywhere, curved)

    def guess(axes: Tensor, targets: Tensor, changed: Tensor) -> Tensor:
        return torch.where(fixed, frame, noise_axes.factor_directions(moments, axes, targets, changed))

    if not nonlinear:
        axes, targets = noise_axes.single_targets(moments, replaced, unknown)
        at_odds = (moments.lack_of_fit(axes, targets) > 3 * noise_axes.UNCHANGED * moments.null_bound).any()
        if at_odds and (confounded := _confounded(moments, replaced, unknown)):
            return sample(torch.where(fixed, frame, confounded[0]), confounded[1], False)
        axes, targets = noise_axes.more_targets(moments, axes, targets, unknown)
        start = sample(guess(axes, targets, targets), targets, False)
        if not (targets & ~fixed).any() and not unknown.any():
            return start
        linear = climb(start, unknown)
        if nonlinear is False or not is_nonlinear(sample(linear.frame, linear.replaced, True)):
            return linear
    start, starts = sample(frame, replaced, True), []
    for caution in (2.0, 8.0):
        axes, targets, changed = deflate(moments, replaced, unknown, caution)
        directions = guess(axes, targets, changed)
        directions = directions / (start.codes @ directions).std(0)
        starts.append(replace(start, frame=directions, replaced=targets).with_best_order())
    return climb(_reverse_edges(min(starts, key=Structure.cost), moments), unknown)


def _reverse_edges(structure: Structure, moments: noise_axes.Moments) -> Structure:
    """Reverse single edges while the likelihood gains, solving for the frame anew under each causal order.

    A frame is shaped by the order it was solved under, so reordering within one frame cannot undo a wrong edge.
    """
    best = min(structure, _frame_for_order(structure, _order(structure), moments).with_best_order(), key=Structure.cost)
    for _ in range(4):
        before = best.cost()
        graph = nx.from_numpy_array(without_weak_edges(best).parents.numpy(), create_using=nx.DiGraph)
        for parent, child in nx.transitive_reduction(graph).edges:
            order, causes = _order(best), nx.ancestors(graph, child) - {parent} | {child}
            span = slice(order.index(parent), order.index(child) + 1)
            if order[span]:
                order[span] = sorted(order[span], key=lambda j: j not in causes)
                trial = _frame_for_order(best, order, moments)
                best = trial.with_best_order() if trial.cost() < best.cost() - 0.005 else best
        if best.cost() > before - 0.02:
            break
    return best


def _order(structure: Structure) -> list[int]:
    return structure.parents.sum(0).argsort(stable=True).tolist()


def _frame_for_order(structure: Structure, order: list[int], moments: noise_axes.Moments) -> Structure:
    """The frame in which each experiment leaves the moments of the factors before its targets as they were."""
    place = torch.tensor(order).argsort()
    changed = structure.replaced.double() @ (place[:, None] <= place).double() > 0
    axes = moments.best_axes(orthonormal(moments.whitener.inverse() @ structure.frame[:, order])[:, place], changed)
    frame = noise_axes.factor_directions(moments, axes, structure.replaced, changed)
    frame = torch.where(structure.fixed, structure.frame, frame / (structure.codes @ frame).std(0))
    return replace(structure, frame=frame, parents=place[:, None] < place)


def _confounded(moments: noise_axes.Moments, replaced: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor] | None:
    """The frame and targets if each experiment changes one axis, although the axes are not orthogonal.

    That is the mark of hidden common causes, under which the likelihood of independent noises would mislead.
    """
    active = unknown | replaced.any(1)
    axes, directions, divergences = lone_axes(moments, active)
    if (divergences > 2 * moments.null_bound)[active].any() or (replaced.sum(1) > 1).any():
        return None
    frame, changed, targets = torch.zeros_like(moments.whitener), torch.zeros_like(moments.whitener), replaced.clone()
    for env in [*replaced.any(1).nonzero().flatten(), *unknown.nonzero().flatten()]:
        if unknown[env]:
            likeness, free = (directions[env] @ frame).square(), ~targets.any(0)
            targets[env, likeness.argmax() if likeness.max() > 0.95 or not free.any() else free.int().argmax()] = True
        j = targets[env].int().argmax()
        frame[:, j], changed[:, j] = directions[env], axes[env]
    hit = targets.any(0)
    frame[:, ~hit] = complement(changed[:, hit])
    return (moments.whitener @ frame, targets) if torch.linalg.cond(frame) < 100 else None


def sharpen_pinned(codes: Tensor, env: Tensor, frame: Tensor, pinned: Tensor, single: Tensor) -> Tensor:
    """Refine the directions of the ``single`` factors by the structural likelihood, when every factor is pinned."""
    everywhere = torch.ones(len(pinned), dtype=torch.bool)
    start = structure_of(codes, env, frame, pinned, pinned.any(0), everywhere, nonlinear=False)
    frame = climb(start.with_loose_pins(pinned, single), ~everywhere).frame
    return frame / frame.norm(dim=0)


def refit(codes: Tensor, env: Tensor, structure: Structure, unknown: Tensor, used: Tensor) -> Structure:
    """Fit again on the environments masked by ``used`` alone."""
    start = structure_of(codes, env, structure.frame, structure.replaced, structure.fixed, used, structure.nonlinear)
    return climb(start, unknown)


def climb(structure: Structure, unknown: Tensor) -> Structure:
    """Improve the order, frame and targets in turn, and end with the edges that the data support."""
    structure, previous = structure.with_best_order(), math.inf
    for _ in range(8):
        if structure.nonlinear:
            turned = without_weak_edges(structure).with_best_frame(20).with_best_order()
            structure = turned if turned.cost() < structure.cost() - _MIN_CURVED_GAIN else structure
        else:
            structure = structure.with_best_frame(30).with_best_order()
        structure = structure.with_best_targets(unknown)
        if structure.cost() > previous - 0.01:
            break
        previous = structure.cost()
    sparse = replace(structure, parents=learn_graph(structure).probability > 0)
    return sparse if sparse.nonlinear else sparse.with_best_frame()
