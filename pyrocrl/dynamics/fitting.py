"""Fit a Markov switching model: search by expectation maximisation, then grow any network by gradient steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.dynamics.em import Assignment, Priors, Regression
from pyrocrl.dynamics.search import split_and_merge, start
from pyrocrl.dynamics.steps import Steps, positions, split_windows, windows
from pyrocrl.geometry.linear import covariance
from pyrocrl.geometry.polynomial import num_monomials
from pyrocrl.inference.checkpoints import freeze
from pyrocrl.inference.guides import EmptyGuide
from pyrocrl.inference.isolation import each_seeded
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.training import Run, Schedule, train
from pyrocrl.models.switching import MarkovSwitching, SwitchingModel
from pyrocrl.models.transitions import Transitions, lagged
from pyrocrl.progress import counted

# Budgets: the steps that a search reads, a network's units, and the steps in a window of a gradient's batch.
SEARCH_STEPS, _HIDDEN_DIM, WINDOW = 10_000, 64, 25
# The degrees of freedom of heavy-tailed noise: the fewest at which its variance can still be estimated.
STUDENT_DF = 4.0


@dataclass(frozen=True)
class Plan:
    """The options of `pyrocrl.SwitchingDynamics` that concern the regimes."""

    dim: int
    lags: int
    dynamics: str
    degree: int
    covariance: str
    priors: Priors
    num_restarts: int
    max_steps: int
    batch_size: int
    device: str
    progress: bool
    n_jobs: int | None = None
    covariate_dim: int = 0
    df: float | None = None
    resolution: float = 0.0

    def untrained(self, num_regimes: int) -> MarkovSwitching:
        degree = self.degree if self.dynamics == "polynomial" else 1
        hidden_dim = _HIDDEN_DIM if self.dynamics == "neural" else 0
        sizes = num_regimes, self.dim, self.lags, degree, hidden_dim, self.covariance
        return MarkovSwitching(
            Transitions(*sizes, covariate_dim=self.covariate_dim, df=self.df, resolution=self.resolution)
        )


class Regimes(NamedTuple):
    """A fitted ``prior``, and the last stage of its training, with losses per step."""

    prior: MarkovSwitching
    run: Run


@dataclass(frozen=True, eq=False)
class Found:
    """What a search for regimes ended on. ``prior`` suits the ``state``, with a polynomial in place of any network."""

    plan: Plan
    steps: Steps
    prior: MarkovSwitching
    problem: Regression
    state: Assignment
    run: Run

    @property
    def num_regimes(self) -> int:
        return self.state.weights.shape[1]

    @cached_property
    def scores(self) -> Tensor:
        """The held-out log-density of each step, as it was read, less the price of any calibration."""
        steps = self.steps
        price = 0.0 if steps.population is None else steps.population.price(steps)
        return self.problem.held_out(self.state) - steps.log_gains(self.plan.lags) - price


def fit_regimes(steps: Steps, num_regimes: int, plan: Plan) -> Regimes:
    """Ctrl-C ends the fit with the best model so far, once there is one."""
    return finish(search_regimes(steps, num_regimes, plan))


def search_regimes(
    steps: Steps, num_regimes: int, plan: Plan, turns: Sequence[int] | None = None, earlier: Found | None = None
) -> Found:
    """The best of the plan's starts and an ``earlier`` result, improved to convergence, or the best of ``turns``.

    Long data are searched on a sample, but the starts are ranked, and the winner finished, on all the steps.
    """
    prior, some = _stand_in(steps, num_regimes, plan), steps
    enough = max(SEARCH_STEPS * plan.priors.block, 30 * num_regimes * prior.transitions.base.shape[1])
    if len(steps) > 1.5 * enough and steps.labels is None:  # labels may be a single stretch, which a sample would miss
        index = windows(steps.lengths, 200 * plan.priors.block, plan.lags)
        some = steps.select(index[torch.randperm(len(index))[: -(-enough // index.shape[1])]])
    problem, run, lines = Regression(some, prior.transitions, plan.priors), Run(status="converged"), None
    if prior.transitions.degree > 1:
        lines = Regression(some, replace(plan, dynamics="linear").untrained(num_regimes).transitions, plan.priors)

    def under(known: MarkovSwitching, part: Steps) -> Assignment:
        posterior = part.posterior(known)
        return Assignment(posterior.smoothed, posterior.counts, bound=float(posterior.log_likelihood.sum()))

    def on_all_steps(state: Assignment) -> Assignment:
        if some is steps:
            return state
        problem.apply(state, prior)
        return under(prior, steps)._replace(strengths=state.strengths)

    thorough, turns = turns is None, (turns or range(plan.num_restarts))[: plan.num_restarts if num_regimes > 1 else 1]
    starts = [partial(start, problem, num_regimes, turn, lines if turn % 3 == 0 else None) for turn in turns]
    if earlier is not None:
        starts[:2] = [partial(problem.iterate, under(earlier.prior, some).afresh(), 8)]
    best, best_bound = None, -math.inf
    try:
        for state in counted(each_seeded(starts, plan.n_jobs), f"{num_regimes} regimes", len(starts)):
            if (bound := on_all_steps(state).bound) > best_bound or best is None:
                best, best_bound = state, bound
        assert best is not None
        if thorough:
            best = best if steps.labels is not None else split_and_merge(problem, best)
            best = problem.iterate(best._replace(bound=-math.inf), 300, 1e-5)
    except KeyboardInterrupt:
        if best is None:
            raise
        run.status = "interrupted"
        freeze()
    run.history = _history(best, problem)
    if some is not steps:
        best, problem = on_all_steps(best).afresh(), Regression(steps, prior.transitions, plan.priors)
        converge = thorough and run.status != "interrupted" and not (plan.dynamics == "neural" and plan.lags)
        best = problem.iterate(best, 50 if converge else 1 if plan.df is None else 4, 1e-5)
    problem.apply(best, prior)
    return Found(plan, steps, prior, problem, best, run)


def candidate(
    steps: Steps, num_regimes: int, plan: Plan, turns: Sequence[int] | None = (0, 1), earlier: Found | None = None
) -> Found:
    """A search that is good enough to compare by. Ctrl-C abandons it, since half of one cannot be compared."""
    found = search_regimes(steps, num_regimes, plan, turns, earlier)
    found.run.raise_if_interrupted()
    return found


def continued(found: Found, plan: Plan, steps: Steps | None = None) -> Found:
    """Go on from the same regimes, under another plan or with recalibrated ``steps``."""
    return _iterated(found.steps if steps is None else steps, found.state.afresh(), plan)


def fitted_to(steps: Steps, path: Tensor, num_regimes: int, plan: Plan) -> Found:
    """Hold each step in its regime on ``path``."""
    return _iterated(replace(steps, labels=path), Assignment.of(torch.eye(num_regimes)[path]), plan)


def finish(found: Found) -> Regimes:
    """Put the plan's own dynamics in place of the stand-in, and train any network."""
    plan, steps, problem, state, run = found.plan, found.steps, found.problem, found.state, found.run
    prior = plan.untrained(found.num_regimes)
    describe_start(prior, steps)
    if prior.transitions.degree != found.prior.transitions.degree:
        problem = Regression(steps, prior.transitions, plan.priors)
    problem.apply(state, prior)
    gappy = problem.completeness < 0.9
    if run.status != "interrupted" and plan.max_steps and (prior.transitions.hidden_dim or gappy):
        run = _descend(prior, steps, problem, state, plan)
    return Regimes(prior, run)


def refit_linear_part(prior: MarkovSwitching, steps: Steps, priors: Priors) -> None:
    """Solve the polynomial, the noise and the chain on all steps, which removes the jitter of gradient steps."""
    problem, posterior = Regression(steps, prior.transitions, priors), steps.posterior(prior)
    if problem.completeness >= 0.9:
        problem.apply(problem.iterate(Assignment(posterior.smoothed, posterior.counts), 8, 1e-5), prior)


@torch.no_grad()
def describe_start(prior: MarkovSwitching, steps: Steps) -> None:
    """Measure the joint law of ``lags`` steps in a row, which starts a simulation and conditions the networks."""
    if lags := prior.transitions.lags:
        past = lagged(steps.values, lags)[positions(steps.lengths) >= lags].double()
        spread = covariance(past) + 1e-6 * torch.eye(past.shape[1])
        prior.start_loc.copy_(past.mean(0))
        prior.start_scale.copy_(torch.linalg.cholesky(spread))
        values, axes = torch.linalg.eigh(spread)
        prior.transitions.whitener[: len(axes), : len(axes)] = axes * (values + 0.01).rsqrt() @ axes.T


def per_step(run: Run, size: int) -> Run:
    """Restate a run on windows of ``size`` scored steps."""
    table = pd.DataFrame(run.history)
    losses = [name for name in table if name != "step"]
    table[losses] /= size
    return replace(run, best_loss=run.best_loss / size, history=table.to_dict("records"))


def _iterated(steps: Steps, state: Assignment, plan: Plan) -> Found:
    prior = _stand_in(steps, len(state.moves), plan)
    problem = Regression(steps, prior.transitions, plan.priors)
    problem.apply(state := problem.iterate(state, 8), prior)
    return Found(plan, steps, prior, problem, state, Run(status="converged", history=_history(state, problem)))


def _stand_in(steps: Steps, num_regimes: int, plan: Plan) -> MarkovSwitching:
    """For a network, the richest polynomial that is cheap and well determined. Lines would split a curved regime."""
    if plan.dynamics == "neural":
        width, limit = plan.lags * plan.dim + plan.covariate_dim, min(70, len(steps) / (50 * num_regimes))
        degree = max((degree for degree in (2, 3) if num_monomials(width, degree) <= limit), default=1)
        plan = replace(plan, dynamics="polynomial", degree=degree)
    return plan.untrained(num_regimes)


def _history(state: Assignment, problem: Regression) -> list[dict[str, float]]:
    bounds = [bound / problem.size for bound in state.trace]
    return [{"step": step, "loss": -bound, "elbo": bound} for step, bound in enumerate(bounds)]


def _descend(prior: MarkovSwitching, steps: Steps, problem: Regression, state: Assignment, plan: Plan) -> Run:
    training, held = split_windows(steps.lengths, WINDOW, plan.lags, 0.12, 8000)
    size, weights = training.shape[1] - plan.lags, state.weights.clone()
    # The held-out steps must be new to the starting weights too, or no later ones could beat them.
    weights[held[:, plan.lags :].flatten()] = 0
    problem.apply(state._replace(weights=weights), prior)
    objective, transitions = PenalizedELBO(SwitchingModel(prior), EmptyGuide()), prior.transitions
    tolerance = size * 1e-3 * plan.dim
    schedule = Schedule(plan.max_steps, max(2, plan.batch_size // size), check_every=50, tolerance=tolerance)
    # With many variables, Adam's jitter on what is already solved would cost more than the network gains.
    pace = min(1, 12 / plan.dim)
    network = [transitions.hidden_weight, transitions.hidden_bias, transitions.output_weight]
    groups = (network, [transitions.correction], [transitions.raw_scale])
    rates = [([prior.logits], 0.01), *((group, 0.02 * pace**power) for power, group in enumerate(groups, 1))]
    title = "transitions" if plan.progress else None
    run = train(objective, rates, steps.rows(training), steps.rows(held), schedule, title, device=plan.device)
    refit_linear_part(prior, steps, plan.priors)
    return per_step(run, size)
