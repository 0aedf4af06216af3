"""Expectation maximisation for the polynomial part of the regimes, their noise and their chain."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.dynamics.conjugate import Solution, Strengths, solve
from pyrocrl.dynamics.steps import CHUNK_STEPS, Steps, positions
from pyrocrl.geometry.chains import smooth, stationary_law
from pyrocrl.geometry.linear import group_means
from pyrocrl.geometry.semi_markov import Chain
from pyrocrl.models.parameters import RegimeChain
from pyrocrl.models.switching import MarkovSwitching, given_labels
from pyrocrl.models.transitions import Transitions, log_kernel, past_of, step_precision

# No regime's noise is below this share of the variance that one regime for all the data would leave.
_FLOOR = 1e-6
# Budgets: the steps that a problem with blocks reads, and the stretches that are held out, in so many folds.
_BLOCKED_STEPS, _NUM_STRETCHES, NUM_FOLDS = 5000, 100, 4


class Priors(NamedTuple):
    """``shrinkage`` is in steps, or ``None`` to learn it. ``floor`` is the least variance of each variable's noise.

    Regimes last if each switch costs a ``switch_penalty``, in nats, and a ``block`` of steps shares one regime. The
    penalty is chosen to suit any ``duration`` that the user expects.
    """

    shrinkage: float | None = None
    floor: Tensor | float = 0.0
    switch_penalty: float = 0.0
    block: int = 1
    duration: float | None = None


class Assignment(NamedTuple):
    """Regime probabilities for each step, with the expected moves between regimes.

    ``bound`` is a lower bound on the log-evidence, in which the parameters are integrated out: unlike the likelihood,
    it does not reward a regime for memorising a few steps. ``trace`` holds its value after each iteration.
    ``precisions`` weigh each of a problem's rows in each regime, under Student noise.
    """

    weights: Tensor
    moves: Tensor
    strengths: Strengths = Strengths()
    bound: float = -math.inf
    trace: tuple[float, ...] = ()
    precisions: Tensor | None = None

    @classmethod
    def of(cls, weights: Tensor, strengths: Strengths = Strengths()) -> "Assignment":  # noqa: B008
        """Begin from any weights, with a chain that mostly stays where it is."""
        mass = weights.double().sum(0) + 1
        return cls(weights.double(), 0.9 * mass.diag() + 0.1 * mass[:, None] / len(mass), strengths)

    def afresh(self) -> "Assignment":
        """The same regimes, as a start for another problem."""
        return Assignment(self.weights, self.moves, self.strengths)


class Regression:
    """Steps as a regression of each on features of its past, solved by variational EM (Beal, 2003).

    With s the path of regimes and theta their parameters, `iterate` raises::

        E[log p(x, s, theta)] + entropy(q(s)) + entropy(q(theta)) - switch_penalty * E[number of switches]

    Any network in ``transitions`` is a fixed offset. Steps with filled cells are left out, unless they are most of the
    data. Where blocks share a regime, one row may stand for ``stride`` steps. ``table`` is ``(rows, features + dim)``,
    and weights are ``(steps, regimes)``.
    """

    @torch.no_grad()
    def __init__(self, steps: Steps, transitions: Transitions, priors: Priors) -> None:
        lags, self.dim, self.covariance = transitions.lags, transitions.dim, transitions.covariance
        self.priors, self.df = priors, transitions.df
        self.blocks = (positions(steps.lengths) % priors.block == 0).cumsum(0) - 1
        self.lengths = -(-steps.lengths // priors.block)
        self.labels = None
        if steps.labels is not None:
            unknown = torch.full((int(self.lengths.sum()),), -1)
            self.labels = unknown.scatter_reduce(0, self.blocks, steps.labels, "amax")
        seen, complete = steps.scored(lags).any(1), steps.complete(lags)
        self.completeness = float(complete.sum() / seen.sum())
        self.used = complete if self.completeness > 0.5 else seen
        self.stride = max(1, min(priors.block, len(steps) // _BLOCKED_STEPS))
        self.rows = self.used.nonzero()[:: self.stride, 0]
        self.size = len(self.rows) * self.stride
        values = steps.values
        if self.completeness <= 0.5:  # filled cells without their noise would make a tidy regime of their own
            values = values + steps.doubt.sqrt() * torch.randn_like(values)
        past = past_of(values, lags, steps.covariates)[self.rows]
        features, targets = transitions.features(past.double()), values[self.rows].double()
        self.offsets = None
        if transitions.hidden_dim and transitions.output_weight.any():
            self.offsets = torch.cat([transitions.network(part) for part in past.split(CHUNK_STEPS)], 1)
        errors = torch.zeros(features.shape[1]).double()
        errors[1 : 1 + lags * self.dim] = transitions.resolution
        variances, axes = torch.linalg.eigh(features.T @ features / len(targets) + errors.square().diag())
        varying = variances > 1e-10 * variances[-1]
        self.whitener = axes[:, varying] * variances[varying].rsqrt()
        features, errors = features @ self.whitener, errors[:, None] * self.whitener
        self.pooled = features.T @ targets / len(targets)
        targets -= features @ self.pooled
        self.table = torch.cat([features, targets], 1)
        errors = torch.cat([errors, -errors @ self.pooled], 1)
        # The covariance that the resolution adds to a row of the table.
        self.error = errors.T @ errors
        self.error[-self.dim :, -self.dim :] += transitions.resolution**2 * torch.eye(self.dim)
        self.floor = _FLOOR * targets.square().sum(0) / len(targets) + 1e-10 + priors.floor

    def iterate(self, state: Assignment, max_iterations: int, tolerance: float = 1e-3) -> Assignment:
        """Iterate until the bound gains less than ``tolerance`` nats a step, and return the best state seen."""
        best, trace, entropy = state, list(state.trace), None
        for iteration in range(max_iterations + 1):
            solution, (matrix, chain_evidence) = self.solve(state), self._chain(state.moves)
            if entropy is not None:
                penalty = self.priors.switch_penalty * float(state.moves.sum() - state.moves.trace())
                trace.append(solution.log_evidence + chain_evidence + entropy - penalty)
                gain = trace[-1] - best.bound
                if gain > 0:
                    best = state._replace(strengths=solution.strengths, bound=trace[-1])
                if gain < tolerance * self.size or iteration == max_iterations:
                    break
            (squares, volumes), law = self._squares(solution), stationary_law(matrix)
            precisions = None if self.df is None else step_precision(squares, self.dim, self.df)
            evidence, matrix = self._by_block(log_kernel(squares, self.dim, self.df) - volumes), self._penalized(matrix)
            posterior = smooth(given_labels(evidence, self.labels), self.lengths, matrix, law)
            if precisions is not None:  # the bound's own term for the steps is that of weighted normal ones
                evidence = self._by_block(-precisions * squares / 2 - volumes)
            expected = (posterior.smoothed * evidence).sum() + (posterior.counts * matrix.log()).sum()
            entropy, weights = float(posterior.log_likelihood.sum() - expected), posterior.smoothed[self.blocks]
            state = Assignment(weights, posterior.counts, solution.strengths, precisions=precisions)
        return best._replace(trace=tuple(trace))

    def grams(self, state: Assignment) -> tuple[Tensor, Tensor]:
        """Each regime's weighted products of the table's columns, and its number of steps."""
        weights, width = self.stride * state.weights[self.rows], self.table.shape[1]
        grams = self.table.new_zeros(weights.shape[1], width, width)
        scaled = weights if state.precisions is None else weights * state.precisions
        for regime, column in enumerate(scaled.T):
            # Most steps belong to other regimes, and add nothing.
            for rows in (column > 1e-7).nonzero().squeeze(1).split(CHUNK_STEPS):
                table = self.table.index_select(0, rows)
                if self.offsets is not None:
                    table[:, -self.dim :] -= self.offsets[regime, rows]
                grams[regime].addmm_(table.T, table * column[rows, None])
        return grams + scaled.sum(0)[:, None, None] * self.error, weights.sum(0)

    def solve(self, state: Assignment) -> Solution:
        fixed = self.priors.shrinkage
        strengths = state.strengths if fixed is None else Strengths(fixed, fixed)
        return solve(*self.grams(state), self.floor, self.covariance, strengths, adapt=fixed is None)

    def held_out(self, state: Assignment) -> Tensor:
        """Each step's log-density given those before, under regressions that did not see its stretch. NaN if unused."""
        folds = stretches(len(self.used)) % NUM_FOLDS
        evidence = self.table.new_zeros(len(self.rows), len(state.moves))
        for fold in range(NUM_FOLDS):
            solution = self.solve(state._replace(weights=state.weights * (folds != fold)[:, None]))
            squares, volumes = self._squares(solution)
            evidence = evidence.where(
                (folds[self.rows] != fold)[:, None], log_kernel(squares, self.dim, self.df) - volumes
            )
        evidence, matrix = self._by_block(evidence), self._penalized(self._chain(state.moves)[0])
        chain = Chain(matrix / matrix.sum(1, keepdim=True), (1,) * len(matrix), self.lengths)
        totals = (chain.expected(evidence).log() + evidence).logsumexp(1)
        sizes = self.blocks[self.used].bincount(minlength=len(totals))
        return (totals / sizes)[self.blocks].where(self.used, torch.nan)

    @torch.no_grad()
    def apply(self, state: Assignment, prior: MarkovSwitching) -> None:
        """Give ``prior`` the parameters that suit an assignment."""
        solution, switching = self.solve(state), 1 - torch.eye(len(state.moves))
        prior.transitions.anchor(self.whitener @ (self.pooled + solution.coefficients), solution.covariances)
        price = math.log(self.priors.block) + self.priors.switch_penalty
        prior.logits.copy_(self._chain(state.moves)[0].log() - price * switching)

    def _squares(self, solution: Solution) -> tuple[Tensor, Tensor]:
        """Each row's whitened squared residual in each regime, and the log of each regime's normalising constant."""
        size, scale = len(solution.coefficients), torch.linalg.cholesky(solution.covariances)
        inverse = torch.linalg.solve_triangular(scale, torch.eye(self.dim).double(), upper=False).expand(size, -1, -1)
        to_white = torch.cat([-inverse @ solution.coefficients.mT, inverse], 2)
        parts = []
        for start in range(0, len(self.table), CHUNK_STEPS):
            rows = slice(start, start + CHUNK_STEPS)
            white = (to_white.flatten(0, 1) @ self.table[rows].T).unflatten(0, (size, -1))
            if self.offsets is not None:
                white -= inverse @ self.offsets[:, rows].double().mT
            parts.append(white.square_().sum(1))
        volumes = scale.diagonal(dim1=1, dim2=2).log().sum(1) + self.dim * math.log(2 * math.pi) / 2
        return torch.cat(parts, 1).T + (to_white @ self.error * to_white).sum((1, 2)), volumes

    def _by_block(self, evidence: Tensor) -> Tensor:
        totals = evidence.new_zeros(int(self.blocks[-1]) + 1, evidence.shape[1])
        return totals.index_add_(0, self.blocks[self.rows], evidence.contiguous(), alpha=self.stride)

    def _penalized(self, matrix: Tensor) -> Tensor:
        return matrix * (self.priors.switch_penalty * (torch.eye(len(matrix)) - 1)).double().exp()

    @staticmethod
    def _chain(moves: Tensor) -> tuple[Tensor, float]:
        """The posterior mean of the transition matrix, and the log-evidence of the moves, under a Dirichlet prior."""
        prior = RegimeChain(moves).concentration
        after = prior + moves
        evidence = (after.lgamma() - prior.lgamma()).sum() - (after.sum(1).lgamma() - prior.sum(1).lgamma()).sum()
        return after / after.sum(1, keepdim=True), float(evidence)


def stretches(num_steps: int) -> Tensor:
    """Number the equal stretches that are held out in turn."""
    return torch.arange(num_steps) * _NUM_STRETCHES // num_steps


def by_stretch(scores: Sequence[Tensor]) -> list[Tensor]:
    """Average each candidate's scores of single steps over each stretch, on the steps that all of them score.

    The stretches are weighted by those steps, so the mean of the result is the mean of a step.
    """
    table = torch.stack(list(scores), 1).double()
    scored = ~table.isnan().any(1)
    groups = stretches(len(table))[scored].unique(return_inverse=True)[1]
    sizes = groups.bincount().double()
    return list((group_means(table[scored], groups) * (sizes / sizes.mean())[:, None]).T)
