"""Expectation maximisation for the polynomial part of the regimes, their noise and their chain."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.dynamics.conjugate import Solution, Strengths, solve
from pyrocrl.dynamics.steps import Steps
from pyrocrl.geometry.chains import smooth, stationary_law
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.models.transitions import Transitions, lagged

_CHUNK_STEPS = 8192
# No regime's noise is below this share of the variance that one regime for all the data would leave.
_FLOOR = 1e-6


class Priors(NamedTuple):
    """``shrinkage`` is in steps, or ``None`` to learn it. ``duration`` is a regime's expected one, if known."""

    shrinkage: float | None = None
    duration: float | None = None


class Assignment(NamedTuple):
    """Regime probabilities for each step, with the expected moves between regimes.

    ``bound`` is a lower bound on the log-evidence, in which the parameters are integrated out: unlike the likelihood,
    it does not reward a regime for memorising a few steps. ``trace`` holds its value after each iteration.
    """

    weights: Tensor
    moves: Tensor
    strengths: Strengths = Strengths()
    bound: float = -math.inf
    trace: tuple[float, ...] = ()

    @property
    def num_switches(self) -> float:
        return float(self.moves.sum() - self.moves.trace())


class Regression:
    """Steps as a regression of each on features of its past. Any network in ``transitions`` is a fixed offset.

    Steps with filled cells are left out, unless they are most of the data.
    """

    @torch.no_grad()
    def __init__(self, steps: Steps, transitions: Transitions, priors: Priors) -> None:
        lags, self.dim, self.covariance = transitions.lags, transitions.dim, transitions.covariance
        self.lengths, self.lags, self.priors = steps.lengths, lags, priors
        # Nats charged for each change of regime, beyond what the chain charges.
        self.toll = 0.0
        seen, past = steps.scored(lags), lagged(steps.values, lags)
        complete = steps.complete(lags)
        self.completeness = float(complete.sum() / seen.any(1).sum())
        self.used = complete if self.completeness > 0.5 else seen.any(1)
        values = steps.values
        if self.completeness <= 0.5:  # filled cells without their noise would make a tidy regime of their own
            values = values + steps.doubt.sqrt() * torch.randn_like(values)
            past = lagged(values, lags)
        features = transitions.features(past.double()) * self.used[:, None]
        targets, self.size = values.double() * self.used[:, None], int(self.used.sum())
        self.offsets = None
        if transitions.hidden_dim and transitions.output_weight.any():
            self.offsets = torch.cat([transitions.network(part) for part in past.split(_CHUNK_STEPS)], 1)
            self.offsets *= self.used[:, None]
        variances, axes = torch.linalg.eigh(features.T @ features / self.size)
        varying = variances > 1e-10 * variances[-1]
        self.whitener = axes[:, varying] * variances[varying].rsqrt()
        features = features @ self.whitener
        self.pooled = features.T @ targets / self.size
        targets -= features @ self.pooled
        self.table = torch.cat([features, targets], 1)
        self.floor = _FLOOR * targets.square().sum(0) / self.size + 1e-10

    def assign(self, weights: Tensor, strengths: Strengths = Strengths()) -> Assignment:  # noqa: B008
        """Begin from any weights, with a chain that mostly stays where it is."""
        mass = weights.double().sum(0) + 1
        moves = 0.9 * mass.diag() + 0.1 * mass[:, None] / len(mass)
        return Assignment(weights.double(), moves, strengths)

    def iterate(self, state: Assignment, max_iterations: int, tolerance: float = 1e-5) -> Assignment:
        """Iterate until the bound gains less than ``tolerance`` nats a step, and return the best state seen."""
        best, trace, entropy = state, list(state.trace), None
        for _ in range(max_iterations + 1):
            solution, (matrix, chain_evidence) = self.solve(state), self._chain(state.moves)
            if entropy is not None:
                trace.append(solution.log_evidence + chain_evidence + entropy - self.toll * state.num_switches)
                gain = trace[-1] - best.bound
                if gain > 0:
                    best = state._replace(strengths=solution.strengths, bound=trace[-1])
                if gain < tolerance * self.size:
                    break
            evidence, law = self.evidence(solution), stationary_law(matrix)
            matrix = matrix * (self.toll * (torch.eye(len(matrix)) - 1)).double().exp()
            posterior = smooth(evidence, self.lengths, matrix, law)
            expected = (posterior.smoothed * evidence).sum() + (posterior.counts * matrix.log()).sum()
            entropy = float(posterior.log_likelihood.sum() - expected)
            state = Assignment(posterior.smoothed, posterior.counts, solution.strengths)
        return best._replace(trace=tuple(trace))

    def grams(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each regime's weighted products of the table's columns, and its number of steps."""
        weights, width = weights * self.used[:, None], self.table.shape[1]
        grams = self.table.new_zeros(weights.shape[1], width, width)
        for regime, column in enumerate(weights.T):
            # Most steps belong to other regimes, and add nothing.
            for rows in (column > 1e-7).nonzero().squeeze(1).split(_CHUNK_STEPS):
                table = self.table.index_select(0, rows)
                if self.offsets is not None:
                    table[:, -self.dim :] -= self.offsets[regime, rows]
                grams[regime].addmm_(table.T, table * column[rows, None])
        return grams, weights.sum(0)

    def solve(self, state: Assignment) -> Solution:
        fixed = self.priors.shrinkage
        strengths = state.strengths if fixed is None else Strengths(fixed, fixed)
        return solve(*self.grams(state.weights), self.floor, self.covariance, strengths, adapt=fixed is None)

    def evidence(self, solution: Solution) -> Tensor:
        """Each step's log-density in each regime, and 0 for steps that are not used."""
        size, scale = len(solution.coefficients), torch.linalg.cholesky(solution.covariances)
        inverse = torch.linalg.solve_triangular(scale, torch.eye(self.dim).double(), upper=False).expand(size, -1, -1)
        to_white = torch.cat([-inverse @ solution.coefficients.mT, inverse], 2).flatten(0, 1)
        parts = []
        for start in range(0, len(self.table), _CHUNK_STEPS):
            rows = slice(start, start + _CHUNK_STEPS)
            white = (to_white @ self.table[rows].T).unflatten(0, (size, -1))
            if self.offsets is not None:
                white -= inverse @ self.offsets[:, rows].double().mT
            parts.append(white.square_().sum(1))
        volume = scale.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True) + self.dim * math.log(2 * math.pi) / 2
        return torch.cat(parts, 1).mul_(-0.5).sub_(volume).mul_(self.used).T

    def residual_correlation(self, state: Assignment) -> float:
        """The correlation of each step's whitened residual with the next, which is 0 if the model is right."""
        solution, path = self.solve(state), state.weights.argmax(1)
        scales = torch.linalg.cholesky(solution.covariances).expand(len(solution.coefficients), -1, -1)
        white = self.table.new_zeros(len(path), self.dim)
        for regime, (coefficients, scale) in enumerate(zip(solution.coefficients, scales, strict=True)):
            features, targets = self.table[path == regime].tensor_split([-self.dim], 1)
            white[path == regime] = (targets - features @ coefficients) @ scale.inverse().T
        return float((white[1:] * white[:-1]).sum() / white.square().sum().clamp_min(1e-12))

    @torch.no_grad()
    def apply(self, state: Assignment, prior: MarkovSwitching) -> None:
        """Give ``prior`` the parameters that suit an assignment."""
        solution = self.solve(state)
        prior.transitions.anchor(self.whitener @ (self.pooled + solution.coefficients), solution.covariances)
        prior.logits.copy_(self._chain(state.moves)[0].log())

    def _chain(self, moves: Tensor) -> tuple[Tensor, float]:
        """The posterior mean of the transition matrix, and the log-evidence of the moves, under a Dirichlet prior."""
        prior = _chain_prior(len(moves), self.priors.duration)
        after = prior + moves
        evidence = (after.lgamma() - prior.lgamma()).sum() - (after.sum(1).lgamma() - prior.sum(1).lgamma()).sum()
        return after / after.sum(1, keepdim=True), float(evidence)


def _chain_prior(num_regimes: int, duration: float | None) -> Tensor:
    """Imagined moves between regimes. They amount to one step, or to five visits of the given ``duration``."""
    stay, total = (0.5, 1.0) if duration is None else (1 - 1 / duration, 5 * duration)
    leave = torch.full((num_regimes, num_regimes), (1 - stay) / max(1, num_regimes - 1), dtype=torch.float64)
    return total * leave.fill_diagonal_(stay) + 1e-3
