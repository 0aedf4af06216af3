"""Exact recursions over a hidden Markov chain.

Sequences lie end to end: ``evidence`` is ``(steps, regimes)``, the log-likelihood of each step under each regime, and
``lengths`` divides it. A step with no evidence has a row of zeros. Each sequence starts from the law ``initial``.
The work is done in float64 on the CPU, whatever the input, and is linear in the number of steps.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# No transition is less likely than this, which keeps the recursions clear of underflow without logarithms.
_MIN_TRANSITION = 1e-60
_MIN_LOG_EVIDENCE = -345.0


class RegimePosterior(NamedTuple):
    """``log_likelihood`` has one entry a sequence. ``counts[j, k]`` is the expected number of moves from j to k."""

    log_likelihood: Tensor
    filtered: Tensor
    smoothed: Tensor
    counts: Tensor


def stationary_law(transition: Tensor) -> Tensor:
    """The law of regimes that the transition matrix leaves as it is."""
    size = len(transition)
    # The chance of staying may round to 1, so only the chances of moving are used.
    moves = transition.double().clamp_min(_MIN_TRANSITION) * (1 - torch.eye(size, device=transition.device))
    system = (moves.sum(1).diag() - moves.T) / moves.detach().max().clamp_min(_MIN_TRANSITION) + 1
    law = torch.linalg.solve(system, system.new_ones(size)).clamp_min(_MIN_TRANSITION)
    return law / law.sum()


def smooth(evidence: Tensor, lengths: Tensor, transition: Tensor, initial: Tensor) -> RegimePosterior:
    """Run the forward and backward recursions."""
    passes = _Passes(evidence, lengths, transition, initial)
    counts = passes.transition * passes.slope(np.ones(len(evidence)))
    results = (passes.log_likelihood, passes.filtered, passes.smoothed, counts)
    return RegimePosterior(*(torch.from_numpy(result).to(evidence.device) for result in results))


def log_marginal(evidence: Tensor, lengths: Tensor, transition: Tensor, initial: Tensor) -> Tensor:
    """Each sequence's log-likelihood with the regimes summed out. It is differentiable, once."""
    return _LogMarginal.apply(evidence, lengths, transition, initial)


def viterbi(evidence: Tensor, lengths: Tensor, transition: Tensor, initial: Tensor) -> Tensor:
    """The most probable path of regimes."""
    scores, sizes = _array(evidence), np.asarray(lengths.cpu())
    moves, opening = (np.log(_array(law).clip(_MIN_TRANSITION)) for law in (transition, initial))
    # With the longest first, the sequences that reach any step are a prefix, and advance together.
    order = np.argsort(-sizes, kind="stable")
    starts, reaching = (sizes.cumsum() - sizes)[order], np.searchsorted(-sizes[order], -np.arange(sizes.max()))
    best, origin = scores[starts] + opening, np.zeros(scores.shape, np.int32)
    for step in range(1, len(reaching)):
        count = reaching[step]
        rows, options = starts[:count] + step, best[:count, :, None] + moves
        origin[rows], best[:count] = options.argmax(1), options.max(1) + scores[rows]
    path, current = np.empty(len(scores), np.int64), best.argmax(1)
    for step in reversed(range(len(reaching))):
        count = reaching[step]
        rows = starts[:count] + step
        path[rows] = current[:count]
        current[:count] = origin[rows, current[:count]]
    return torch.from_numpy(path).to(evidence.device)


def draw_paths(filtered: Tensor, lengths: Tensor, transition: Tensor, num_draws: int) -> Tensor:
    """Draw whole paths of regimes from their posterior, ``(draws, steps)``, backwards from the ``filtered`` laws."""
    laws, sizes, moves = _array(filtered), np.asarray(lengths.cpu()), _array(transition).clip(_MIN_TRANSITION)
    order, rng = np.argsort(-sizes, kind="stable"), np.random.default_rng(int(torch.randint(2**62, ())))
    ends, reaching = sizes.cumsum()[order] - 1, np.searchsorted(-sizes[order], -np.arange(sizes.max()))
    paths = np.empty((len(laws), num_draws), np.int64)
    for back, count in enumerate(reaching):
        rows = ends[:count] - back
        totals = (laws[rows, None] * (moves.T[paths[rows + 1]] if back else 1)).cumsum(2)
        paths[rows] = (totals < rng.random((count, num_draws, 1)) * totals[..., -1:]).sum(2)
    return torch.from_numpy(paths).T


class _Passes:
    def __init__(self, evidence: Tensor, lengths: Tensor, transition: Tensor, initial: Tensor) -> None:
        scores, self.sizes = np.ascontiguousarray(_array(evidence).T), np.asarray(lengths.cpu())
        self.transition, self.initial = (_array(law).clip(_MIN_TRANSITION) for law in (transition, initial))
        self.starts, peak = self.sizes.cumsum() - self.sizes, scores.max(0)
        weights = np.exp(np.maximum(scores - peak, _MIN_LOG_EVIDENCE))
        filtered = weights * _sweep(weights, self.sizes, self.transition, self.initial)
        totals = filtered.sum(0)
        future = _sweep(weights[:, ::-1], self.sizes[::-1], self.transition.T, np.ones(len(scores)))[:, ::-1]
        smoothed = filtered * future
        self.log_likelihood = np.add.reduceat(np.log(totals) + peak, self.starts)
        self.filtered, self.smoothed = (filtered / totals).T, (smoothed / smoothed.sum(0)).T
        self.arrivals = weights * future / smoothed.sum(0)

    def slope(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of the log-likelihood in the transition matrix, with a weight on each step."""
        arrivals = self.arrivals * weights
        arrivals[:, self.starts] = 0
        return (arrivals[:, 1:] @ self.filtered[:-1]).T


class _LogMarginal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evidence: Tensor, lengths: Tensor, transition: Tensor, initial: Tensor) -> Tensor:
        ctx.passes, ctx.inputs = _Passes(evidence, lengths, transition, initial), (evidence, transition, initial)
        return torch.from_numpy(ctx.passes.log_likelihood).to(evidence)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        passes, each = ctx.passes, _array(gradient)
        weights = each.repeat(passes.sizes)
        slopes = (passes.smoothed * weights[:, None], passes.slope(weights), passes.arrivals[:, passes.starts] @ each)
        evidence, transition, initial = (torch.from_numpy(a).to(b) for a, b in zip(slopes, ctx.inputs, strict=True))
        return evidence, None, transition, initial


def _sweep(weights: np.ndarray, sizes: np.ndarray, transition: np.ndarray, opening: np.ndarray) -> np.ndarray:
    """For ``weights`` of shape ``(regimes, steps)``, the message that reaches each step from those before it.

    The steps are cut into about as many blocks as a block has steps, and the blocks advance together. A first pass
    finds each block's net effect, which gives the message that enters it. So the loops have only √steps turns.
    """
    size, total = weights.shape
    aligned = sizes.min() == sizes.max() and sizes[0] <= 3 * math.isqrt(total)
    length = int(sizes[0]) if aligned else math.isqrt(total)
    count = -(-total // length)
    padded, first = np.ones((size, count * length)), np.zeros(count * length, bool)
    padded[:, :total], first[sizes.cumsum() - sizes] = weights, True
    blocks = np.ascontiguousarray(padded.reshape(size, count, length).transpose(2, 0, 1))
    openings = [np.flatnonzero(row) for row in first.reshape(count, length).T]
    step, opening, messages = np.ascontiguousarray(transition.T), opening[:, None], np.empty_like(blocks)

    entering = np.ones((size, count))
    if not aligned:
        effect = np.eye(size)[..., None].repeat(count, 2)
        for block, opened in zip(blocks, openings, strict=True):
            effect = step @ effect
            if len(opened):
                effect[..., opened] = opening
            effect *= block
            effect /= effect.reshape(-1, count).sum(0)
        for index in range(1, count):
            message = entering[:, index - 1] @ effect[..., index - 1]
            entering[:, index] = message / message.sum()
    for block, opened, message in zip(blocks, openings, messages, strict=True):
        np.matmul(step, entering, out=message)
        if len(opened):
            message[:, opened] = opening
        entering = message * block
        entering /= entering.sum(0)
    return messages.transpose(1, 2, 0).reshape(size, -1)[:, :total]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
