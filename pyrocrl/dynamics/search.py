"""Two kinds of start for expectation maximisation, and the moves that take it out of local optima."""

import warnings
from collections.abc import Iterator

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyrocrl.dynamics.conjugate import similar_pairs
from pyrocrl.dynamics.em import Assignment, Regression

# The steps that are likely to share a regime, where nothing says that regimes last longer.
_SPAN = 13


def start(problem: Regression, num_regimes: int, turn: int, via: Regression | None = None) -> Assignment:
    """Begin with spare regimes and merge them away, which rarely leaves two true regimes in one.

    The ``turn`` alternates between stretches and clusters. ``via`` is a stiffer problem to solve first, since one
    curved regime can bend to cover two that lie apart.
    """
    if via is not None:
        state = start(via, num_regimes, turn).afresh()
    elif num_regimes == 1:
        state = Assignment.of(torch.ones(len(problem.used), 1))
    elif problem.labels is not None:
        known = (problem.labels[problem.blocks, None] == torch.arange(num_regimes)).double()
        others = _stretches(problem, num_regimes)[:, torch.randperm(num_regimes)]
        state = Assignment.of(known.where(known.any(0), others))
    else:
        if turn % 2:
            weights = _clusters(problem, torch.ones(len(problem.used)), num_regimes + 1 + num_regimes // 3)
        else:
            weights = _stretches(problem, min(4 * num_regimes + 4, max(num_regimes + 4, 40)))
        *_, state = merged(problem, problem.iterate(Assignment.of(weights), 10 if turn % 2 else 1), num_regimes)
    return problem.iterate(state, 40)


def merged(problem: Regression, state: Assignment, least: int, one_by_one: bool = False) -> Iterator[Assignment]:
    """Merge the most similar regimes until ``least`` are left, while the steps move between them. Yield each stage."""
    while (size := len(state.moves)) > least:
        pairs = similar_pairs(*problem.grams(state), problem.floor, state.strengths)
        merging = _merging(pairs, size, 1 if one_by_one else max(1, (size - least) // 3))
        state = problem.iterate(Assignment.of(state.weights @ merging, state.strengths), 2)
        yield state


def split_and_merge(problem: Regression, state: Assignment) -> Assignment:
    """Free a regime by merging two similar ones, and spend it on splitting another, for as long as that helps.

    These are the moves of Ueda, Nakano, Ghahramani and Hinton (2000).
    """
    size, failures = len(state.moves), 0
    for _ in range(8 * size if size > 2 else 0):
        pairs = similar_pairs(*problem.grams(state), problem.floor, state.strengths)
        kept, freed = pairs[torch.randint(min(1 + failures // 2, len(pairs)), ())].tolist()
        weights = state.weights.clone()
        weights[:, kept] += weights[:, freed]
        weights[:, freed] = 0
        parent = int(torch.multinomial(weights[problem.used].sum(0), 1))
        weights[:, [parent, freed]] = _clusters(problem, weights[:, parent], 2)
        trial = problem.iterate(Assignment.of(weights, state.strengths), 20)
        failures = 0 if trial.bound > state.bound + 3e-3 * problem.size else failures + 1
        if trial.bound > state.bound:
            state = trial._replace(trace=(*state.trace, trial.bound))
        if failures > size:
            break
    return state


def _stretches(problem: Regression, count: int) -> Tensor:
    """The weights of ``count`` stretches, one from each of as many equal parts of the steps."""
    part = float(problem.used.sum()) / count
    share = 1 / 3 if problem.priors.switch_penalty else min(1, _SPAN / part)
    place = problem.used.cumsum(0)[:, None] / part - torch.arange(count) - torch.rand(count) * (1 - share)
    return ((place >= 0) & (place < share)).double()


def _clusters(problem: Regression, weights: Tensor, count: int) -> Tensor:
    """Share out each step's weight by k-means, on what one regime leaves unexplained and on its local size."""
    own, residual = weights[problem.rows].double() + 1e-12, problem.table[:, -problem.dim :]
    residual = residual / (own @ residual.square() / own.sum() + problem.floor).sqrt()
    size = nn.functional.avg_pool1d(residual.square().T, _SPAN, 1, _SPAN // 2, count_include_pad=False).T
    points = torch.cat([residual.clamp(-3, 3), torch.rand(()) * (size + 1e-3).log()], 1).numpy()
    some = torch.multinomial(own, min(2000, max(count, int(own.sum()))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a cluster may stay empty
        clusters = KMeans(count, n_init=1, max_iter=20, random_state=int(torch.randint(2**31, ()))).fit(points[some])
    result = torch.zeros(len(weights), count, dtype=torch.float64)
    result[problem.rows, torch.from_numpy(clusters.predict(points)).long()] = own
    return result


def _merging(pairs: Tensor, size: int, count: int) -> Tensor:
    """The matrix, ``(size, size - count)``, that joins the first ``count`` pairs which share no member."""
    target, free = torch.arange(size), set(range(size))
    for kept, joined in pairs.tolist():
        if {kept, joined} <= free and len(free) > size - 2 * count:
            free -= {kept, joined}
            target[joined] = kept
    return nn.functional.one_hot(target.unique(return_inverse=True)[1]).double()
