"""Expectation maximisation for the polynomial part of the regimes, their noise and their chain."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.dynamics.conjugate import Solution, Strengths, solve
from pyrocrl.dynamics.steps import Steps, positions
from pyrocrl.geometry.chains import RegimePosterior, smooth, stationary_law
from pyrocrl.models.switching import MarkovSwitching, given_labels
from pyrocrl.models.transitions import Transitions, log_kernel, past_of, step_precision

_CHUNK_STEPS = 8192
# No regime's noise is below this share of the variance that one regime for all the data would leave.
_FLOOR = 1e-6


class Priors(NamedTuple):
    """``shrinkage`` is in steps, or ``None`` to learn it. ``duration`` is a regime's expected one, if known.

    A ``toll`` is charged for each switch, in nats. The search holds the regime for a ``block`` of steps at a time.
    ``floor`` is the least variance of each variable's noise.
    """

    shrinkage: float | None = None
    duration: float | None = None
    toll: float = 0.0
    block: int = 1
    floor: Tensor | float = 0.0


class Assignment(NamedTuple):
    """Regime probabilities for each step, with the expected moves between regimes.

    ``bound`` is a lower bound on the log-evidence, in which the parameters are integrated out: unlike the likelihood,
    it does not reward a regime for memorising a few steps. ``trace`` holds its value after each iteration.
    ``precisions`` weigh each step in each regime, under Student noise.
    """

    weights: Tensor
    moves: Tensor
    strengths: Strengths = Strengths()
    bound: float = -math.inf
    trace: tuple[float, ...] = ()
    precisions: Tensor | None = None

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
        self.toll, self.df, self.labels = priors.toll, transitions.df, steps.labels
        self.blocks = (positions(steps.lengths) % priors.block == 0).cumsum(0) - 1
        seen, past = steps.scored(lags), steps.past(lags)
        complete = steps.complete(lags)
        self.completeness = float(complete.sum() / seen.any(1).sum())
        self.used = complete if self.completeness > 0.5 else seen.any(1)
        values = steps.values
        if self.completeness <= 0.5:  # filled cells without their noise would make a tidy regime of their own
            values = values + steps.doubt.sqrt() * torch.randn_like(values)
            past = past_of(values, lags, steps.covariates)
        features = transitions.features(past.double()) * self.used[:, None]
        targets, self.size = values.double() * self.used[:, None], int(self.used.sum())
        self.offsets = None
        if transitions.hidden_dim and transitions.output_weight.any():
            self.offsets = torch.cat([transitions.network(part) for part in past.split(_CHUNK_STEPS)], 1)
            self.offsets *= self.used[:, None]
        errors = torch.zeros(features.shape[1]).double()
        errors[1 : 1 + lags * self.dim] = transitions.resolution
        variances, axes = torch.linalg.eigh(features.T @ features / self.size + errors.square().diag())
        varying = variances > 1e-10 * variances[-1]
        self.whitener = axes[:, varying] * variances[varying].rsqrt()
        features, errors = features @ self.whitener, errors[:, None] * self.whitener
        self.pooled = features.T @ targets / self.size
        targets -= features @ self.pooled
        self.table = torch.cat([features, targets], 1)
        errors = torch.cat([errors, -errors @ self.pooled], 1)
        # The covariance that the resolution adds to a row of the table.
        self.error = errors.T @ errors
        self.error[-self.dim :, -self.dim :] += transitions.resolution**2 * torch.eye(self.dim)
        self.floor = _FLOOR * targets.square().sum(0) / self.size + 1e-10 + priors.floor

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
            (squares, volumes), law = self._squares(solution), stationary_law(matrix)
            precisions = None if self.df is None else step_precision(squares, self.dim, self.df)
            evidence = (log_kernel(squares, self.dim, self.df) - volumes) * self.used[:, None]
            matrix = matrix * (self.toll * (torch.eye(len(matrix)) - 1)).double().exp()
            posterior = self._smooth(given_labels(evidence, self.labels), matrix, law)
            if precisions is not None:  # the bound's own term for the steps is that of weighted normal ones
                evidence = (-precisions * squares / 2 - volumes) * self.used[:, None]
            expected = (posterior.smoothed * evidence).sum() + (posterior.counts * matrix.log()).sum()
            entropy = float(posterior.log_likelihood.sum() - expected)
            state = Assignment(posterior.smoothed, posterior.counts, solution.strengths, precisions=precisions)
        return best._replace(trace=tuple(trace))

    def grams(self, weights: Tensor, precisions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each regime's weighted products of the table's columns, and its number of steps."""
        weights, width = weights * self.used[:, None], self.table.shape[1]
        grams = self.table.new_zeros(weights.shape[1], width, width)
        scaled = weights if precisions is None else weights * precisions
        for regime, column in enumerate(scaled.T):
            # Most steps belong to other regimes, and add nothing.
            for rows in (column > 1e-7).nonzero().squeeze(1).split(_CHUNK_STEPS):
                table = self.table.index_select(0, rows)
                if self.offsets is not None:
                    table[:, -self.dim :] -= self.offsets[regime, rows]
                grams[regime].addmm_(table.T, table * column[rows, None])
        return grams + scaled.sum(0)[:, None, None] * self.error, weights.sum(0)

    def solve(self, state: Assignment) -> Solution:
        fixed = self.priors.shrinkage
        strengths = state.strengths if fixed is None else Strengths(fixed, fixed)
        return solve(
            *self.grams(state.weights, state.precisions), self.floor, self.covariance, strengths, adapt=fixed is None
        )

    def evidence(self, solution: Solution) -> Tensor:
        """Each step's log-density in each regime, and 0 for steps that are not used."""
        squares, volumes = self._squares(solution)
        return (log_kernel(squares, self.dim, self.df) - volumes) * self.used[:, None]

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
        switching = 1 - torch.eye(len(state.moves))
        prior.logits.copy_(
            self._chain(state.moves)[0].log() - switching * (math.log(self.priors.block) + self.priors.toll)
        )

    def _squares(self, solution: Solution) -> tuple[Tensor, Tensor]:
        """Each step's whitened squared residual in each regime, and the log of each regime's normalising constant."""
        size, scale = len(solution.coefficients), torch.linalg.cholesky(solution.covariances)
        inverse = torch.linalg.solve_triangular(scale, torch.eye(self.dim).double(), upper=False).expand(size, -1, -1)
        to_white = torch.cat([-inverse @ solution.coefficients.mT, inverse], 2)
        parts = []
        for start in range(0, len(self.table), _CHUNK_STEPS):
            rows = slice(start, start + _CHUNK_STEPS)
            white = (to_white.flatten(0, 1) @ self.table[rows].T).unflatten(0, (size, -1))
            if self.offsets is not None:
                white -= inverse @ self.offsets[:, rows].double().mT
            parts.append(white.square_().sum(1))
        volumes = scale.diagonal(dim1=1, dim2=2).log().sum(1) + self.dim * math.log(2 * math.pi) / 2
        return torch.cat(parts, 1).T + (to_white @ self.error * to_white).sum((1, 2)), volumes

    def _smooth(self, evidence: Tensor, matrix: Tensor, law: Tensor) -> RegimePosterior:
        if self.priors.block == 1:
            return smooth(evidence, self.lengths, matrix, law)
        totals = evidence.new_zeros(int(self.blocks[-1]) + 1, len(law)).index_add_(0, self.blocks, evidence)
        found = smooth(totals, -(-self.lengths // self.priors.block), matrix, law)
        return found._replace(smoothed=found.smoothed[self.blocks])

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
