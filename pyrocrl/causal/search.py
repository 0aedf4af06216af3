"""Search for the frame and targets under which the stochastic interventions are perfect ones."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrocrl.causal.graph import is_curved, learn_graph, without_weak_edges
from pyrocrl.causal.structure import Structure, structure_of
from pyrocrl.inference.starts import noise_axes
from pyrocrl.inference.starts.peeling import peel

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
        axes, targets = noise_axes.more_targets(
            moments, *noise_axes.single_targets(moments, replaced, unknown), unknown
        )
        start = sample(guess(axes, targets, targets), targets, False)
        if not (targets & ~fixed).any() and not unknown.any():
            return start
        linear = _climb(start, unknown)
        if nonlinear is False or not is_curved(sample(linear.frame, linear.replaced, True)):
            return linear
    start, starts = sample(frame, replaced, True), []
    for caution in (2.0, 8.0):
        axes, targets, changed = peel(moments, replaced, unknown, caution)
        directions = guess(axes, targets, changed)
        directions = directions / (start.codes @ directions).std(0)
        starts.append(replace(start, frame=directions, replaced=targets).with_best_order())
    return _climb(min(starts, key=Structure.cost), unknown)


def refit(codes: Tensor, env: Tensor, structure: Structure, unknown: Tensor, used: Tensor) -> Structure:
    """Fit again on the environments masked by ``used`` alone."""
    start = structure_of(codes, env, structure.frame, structure.replaced, structure.fixed, used, structure.nonlinear)
    return _climb(start, unknown)


def _climb(structure: Structure, unknown: Tensor) -> Structure:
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
