"""Starts for expectation maximisation, and moves that take it out of local optima."""

import math
import warnings

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyrocrl.dynamics.conjugate import Strengths, similar_pairs, solve
from pyrocrl.dynamics.em import Assignment, Regression

_BLOCK = 12
_COARSE = 1e-3
_MAX_TOLL = 60
_FIRM = Strengths(2.0, 4.0)


def one_start(problem: Regression, num_regimes: int, index: int, via: Regression | None = None) -> Assignment:
    """Run from the ``index``-th kind of start until the regimes have taken shape.

    ``via`` is a stiffer problem to solve first. One curved regime can bend to cover two that lie apart.
    """
    if via is None:
        state = problem.assign(_divide(problem, problem.used.double(), num_regimes, index))
    else:
        state = one_start(via, num_regimes, index)._replace(bound=-math.inf, trace=())
    return problem.iterate(state, 40, _COARSE)


def crowded_start(problem: Regression, num_regimes: int, index: int, via: Regression | None = None) -> Assignment:
    """As `one_start`, with spare regimes that are then merged away. That rarely leaves two true regimes in one."""
    state = one_start(problem, num_regimes + 1 + num_regimes // 3, index, via)
    while state.weights.shape[1] > num_regimes:
        kept, freed = similar_pairs(*problem.grams(state.weights), problem.floor, state.strengths)[0].tolist()
        weights = state.weights.clone()
        weights[:, kept] += weights[:, freed]
        state = problem.assign(weights[:, torch.arange(weights.shape[1]) != freed], state.strengths)
        state = problem.iterate(state, 40 if weights.shape[1] == num_regimes + 1 else 3, _COARSE)
    return state


def merged_start(problem: Regression, num_regimes: int) -> Assignment:
    """Seed many regimes along the steps, and merge the most similar while the steps move between them."""
    state = problem.iterate(
        problem.assign(_seeds(problem, max(num_regimes + 4, min(4 * num_regimes + 4, 40))), _FIRM), 1
    )
    while (size := state.weights.shape[1]) > num_regimes:
        pairs = similar_pairs(*problem.grams(state.weights, state.precisions), problem.floor, state.strengths)
        merging = _merging(pairs, size, max(1, (size - num_regimes) // 3))
        state = problem.iterate(problem.assign(state.weights @ merging, state.strengths), 1)
    return problem.iterate(state, 20, _COARSE)


def labelled_start(problem: Regression, num_regimes: int) -> Assignment:
    """A regime begins from its labelled steps or, if it has none, from a random stretch."""
    assert problem.labels is not None
    known = (problem.labels[:, None] == torch.arange(num_regimes)).double()
    weights = known.where(known.any(0), _seeds(problem, num_regimes)[:, torch.randperm(num_regimes)])
    return problem.iterate(problem.assign(weights, _FIRM), 40, _COARSE)


def settle(problem: Regression, state: Assignment, num_starts: int) -> Assignment:
    """Set the toll on changing regime, and look again for regimes that last under it.

    A given duration raises the toll until the regimes last about that long. Otherwise there is a toll only where
    residuals are correlated in time: quick switches then mimic the dynamics that the model lacks, and cut one cyclic
    motion into its phases.
    """
    size, duration = state.weights.shape[1], problem.priors.duration
    if duration is not None:
        while state.num_switches > 1.1 * problem.size / duration and problem.toll < _MAX_TOLL:
            problem.toll = 2 * problem.toll + 1
            trials = [problem.iterate(state._replace(bound=-math.inf), 20, _COARSE), one_start(problem, size, 0)]
            state = max(trials, key=lambda trial: trial.bound)
    elif size > 2 and problem.lags and problem.priors.shrinkage is None:
        correlation = problem.residual_correlation(state)
        problem.toll = correlation * problem.dim * math.log(problem.size) / 2 if correlation > 0.2 else 0.0
    if not problem.toll:
        return state
    trials = [problem.iterate(state._replace(bound=-math.inf), 20, _COARSE)]
    return max([*trials, *(one_start(problem, size, 0) for _ in range(num_starts))], key=lambda trial: trial.bound)


def split_and_merge(problem: Regression, state: Assignment) -> Assignment:
    """Free a regime by merging two similar ones, and spend it on splitting another, for as long as that helps."""
    size, failures = state.weights.shape[1], 0
    for attempt in range(8 * size if size > 2 else 0):
        pairs = similar_pairs(*problem.grams(state.weights), problem.floor, state.strengths)
        kept, freed = pairs[torch.randint(min(1 + failures // 2, len(pairs)), ())].tolist()
        weights = state.weights.clone()
        weights[:, kept] += weights[:, freed]
        weights[:, freed] = 0
        parent = int(torch.multinomial(weights[problem.used].sum(0), 1))
        weights[:, [parent, freed]] = _divide(problem, weights[:, parent] * problem.used, 2, attempt)
        trial = problem.iterate(problem.assign(weights, state.strengths), 20, _COARSE)
        failures = 0 if trial.bound > state.bound + 3 * _COARSE * problem.size else failures + 1
        if trial.bound > state.bound:
            state = trial._replace(trace=(*state.trace, trial.bound))
        if failures > size:
            break
    return state


def _seeds(problem: Regression, count: int) -> Tensor:
    """The weights of ``count`` stretches, one from each of as many equal parts of the steps."""
    place = problem.used.cumsum(0)[:, None] * count / problem.size - torch.arange(count) - torch.rand(count) * 2 / 3
    return ((place >= 0) & (place < 1 / 3)).double()


def _merging(pairs: Tensor, size: int, count: int) -> Tensor:
    """The matrix, ``(size, size - count)``, that joins the first ``count`` pairs which share no member."""
    target, free = torch.arange(size), set(range(size))
    for kept, merged in pairs.tolist():
        if {kept, merged} <= free and len(free) > size - 2 * count:
            free -= {kept, merged}
            target[merged] = kept
    return nn.functional.one_hot(target.unique(return_inverse=True)[1]).double()


def _divide(problem: Regression, weights: Tensor, count: int, index: int) -> Tensor:
    """Share each step's weight out to one of ``count`` regimes."""
    starts = [_from_merging] if problem.toll else [_from_clusters, _from_merging, _from_stretches]
    return weights[:, None] * nn.functional.one_hot(starts[index % len(starts)](problem, weights, count), count)


def _local_mean(values: Tensor) -> Tensor:
    half = _BLOCK // 2
    return nn.functional.avg_pool1d(nn.functional.pad(values.T, (half, half), "replicate"), 2 * half + 1, 1).T


def _local_fit(problem: Regression, weights: Tensor, grams: Tensor, counts: Tensor) -> Tensor:
    """How well regimes with these statistics explain the surroundings of each step."""
    solution = solve(grams, counts, problem.floor, "full", _FIRM, adapt=False)
    return _local_mean(problem.evidence(solution) * weights[:, None])


def _from_merging(problem: Regression, weights: Tensor, count: int) -> Tensor:
    """Give each of many stretches a regime of its own, and merge the most similar. This favours lasting regimes."""
    length = max(2, int((0.3 + 0.4 * torch.rand(())) * (problem.priors.duration or 2 * _BLOCK)))
    rows = (weights > 0.5).nonzero().squeeze(1)
    stretches = rows.tensor_split(max(count, len(rows) // length))
    chosen = torch.randperm(len(stretches))[: max(2 * count, min(100, 3000 // problem.table.shape[1]))]
    tables = [problem.table[stretches[index]] for index in chosen]
    grams, counts = (
        torch.stack([table.T @ table + len(table) * problem.error for table in tables]),
        weights.new_tensor([*map(len, tables)]) + 1e-9,
    )
    while len(grams) > count:
        merging = _merging(
            similar_pairs(grams, counts, problem.floor, _FIRM), len(grams), max(1, (len(grams) - count) // 4)
        )
        grams, counts = torch.tensordot(merging.T, grams, 1), counts @ merging
    return _local_fit(problem, weights, grams, counts).argmax(1)


def _from_clusters(problem: Regression, weights: Tensor, count: int) -> Tensor:
    """k-means on what one regime leaves unexplained, and on that residual's local size."""
    residual = problem.table[:, -problem.dim :]
    residual = residual / (weights @ residual.square() / weights.sum() + problem.floor).sqrt()
    size = (_local_mean(residual.square()) + 1e-3).log()
    points = torch.cat([residual.clamp(-3, 3), torch.rand(()) * size], 1).numpy()
    some = torch.multinomial(weights + 1e-12, min(2000, max(count, int(weights.sum()))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a cluster may stay empty
        clusters = KMeans(count, n_init=1, max_iter=20, random_state=int(torch.randint(2**31, ()))).fit(points[some])
    return torch.from_numpy(clusters.predict(points)).long()


def _from_stretches(problem: Regression, weights: Tensor, count: int) -> Tensor:
    """Seed each regime on a short stretch, preferring those that the earlier seeds explain worst, as k-means++ does."""
    scores, chances = [], weights
    for _ in range(count):
        centre, seed = int(torch.multinomial(chances + 1e-12, 1)), torch.zeros_like(weights)
        stretch = slice(max(0, centre - _BLOCK), centre + _BLOCK)
        seed[stretch] = weights[stretch]
        scores.append(_local_fit(problem, weights, *problem.grams(torch.stack([seed, weights], 1)))[:, 0])
        best = torch.stack(scores).amax(0)
        chances = weights * (best.max() - best).square()
    return torch.stack(scores).argmax(0)
