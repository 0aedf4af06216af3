"""Fit a Markov switching model: search by expectation maximisation, then grow any network by gradient steps."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch

from pyrocrl.dynamics.em import Assignment, Priors, Regression
from pyrocrl.dynamics.search import crowded_start, labelled_start, merged_start, one_start, settle, split_and_merge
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

_SEARCH_STEPS = 10_000
_HIDDEN_DIM = 64
WINDOW = 25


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


class Found(NamedTuple):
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

    @property
    def evidence(self) -> float:
        """The bound on the log-evidence of a step, as it was read."""
        bound = self.state.bound if self.state.bound > -math.inf else self.problem.iterate(self.state, 1).bound
        return (bound - float(self.steps.log_gains(self.plan.lags)[self.problem.used].sum())) / self.problem.size


def fit_regimes(steps: Steps, num_regimes: int, plan: Plan) -> Regimes:
    """Ctrl-C ends the fit with the best model so far, once there is one."""
    prior = plan.untrained(num_regimes)
    return finish(search_regimes(steps, num_regimes, plan), prior)


def search_regimes(steps: Steps, num_regimes: int, plan: Plan) -> Found:
    prior = _stand_in(steps, num_regimes, plan)
    problem, state, run = _search(steps, prior, plan)
    problem.apply(state, prior)
    return Found(plan, steps, prior, problem, state, run)


def candidate(steps: Steps, num_regimes: int, plan: Plan) -> Found:
    """A search that Ctrl-C abandons, since half of one cannot be compared with others."""
    found = search_regimes(steps, num_regimes, plan)
    found.run.raise_if_interrupted()
    return found


def continued(found: Found, plan: Plan, steps: Steps | None = None) -> Found:
    """Go on from the same regimes, under another plan or with recalibrated ``steps``."""
    steps = found.steps if steps is None else steps
    problem = Regression(steps, (prior := _stand_in(steps, found.num_regimes, plan)).transitions, plan.priors)
    problem.toll = found.problem.toll
    state = problem.iterate(found.state._replace(bound=-math.inf, trace=()), 8, 1e-3)
    problem.apply(state, prior)
    return Found(plan, steps, prior, problem, state, found.run)


def finish(found: Found, prior: MarkovSwitching | None = None) -> Regimes:
    """Put the plan's own dynamics, perhaps an untrained ``prior``, in place of the stand-in, and train any network."""
    plan, steps, _, problem, state, run = found
    prior = plan.untrained(found.num_regimes) if prior is None else prior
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
        problem.apply(
            problem.iterate(Assignment(posterior.smoothed, posterior.counts), 3 if problem.df is None else 8), prior
        )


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


def _stand_in(steps: Steps, num_regimes: int, plan: Plan) -> MarkovSwitching:
    """For a network, the richest polynomial that is cheap and well determined. Lines would split a curved regime."""
    if plan.dynamics == "neural":
        width, limit = plan.lags * plan.dim + plan.covariate_dim, min(70, len(steps) / (50 * num_regimes))
        degree = max((degree for degree in (2, 3) if num_monomials(width, degree) <= limit), default=1)
        plan = replace(plan, dynamics="polynomial", degree=degree)
    return plan.untrained(num_regimes)


def _search(steps: Steps, prior: MarkovSwitching, plan: Plan) -> tuple[Regression, Assignment, Run]:
    """Long data are searched on a sample, but the starts are ranked, and the winner finished, on all the steps."""
    num_regimes, terms, _ = prior.transitions.base.shape
    enough, some = max(_SEARCH_STEPS, 30 * num_regimes * terms), steps
    # Lasting regimes and labels may each be a single stretch, which a sample would miss.
    enough, anchored = enough * (3 if plan.resolution else 1), steps.labels is not None
    if len(steps) > 1.5 * enough and not anchored:
        index = windows(
            steps.lengths, max(200, int(4 * (plan.priors.duration or 0)), 50 * plan.priors.block), plan.lags
        )
        some = steps.select(index[torch.randperm(len(index))[: -(-enough // index.shape[1])]])
    problem, run = Regression(some, prior.transitions, plan.priors), Run(status="converged")

    lines = None
    if prior.transitions.degree > 1:
        lines = Regression(some, replace(plan, dynamics="linear").untrained(num_regimes).transitions, plan.priors)

    def on_all_steps(state: Assignment) -> Assignment:
        if some is steps:
            return state
        problem.apply(state, prior)
        posterior = steps.posterior(prior)
        return Assignment(posterior.smoothed, posterior.counts, state.strengths, float(posterior.log_likelihood.sum()))

    starts = []
    for turn in range(plan.num_restarts if num_regimes > 1 else 1):
        start = one_start if turn % 2 or num_regimes == 1 else crowded_start
        starts.append(partial(start, problem, num_regimes, turn, via=lines if turn % 4 < 2 else None))
    if anchored or (plan.resolution and num_regimes > 1):
        starts = [partial(labelled_start if anchored else merged_start, problem, num_regimes)] * len(starts)
    if steps.labels is not None and len(steps.labels[steps.labels >= 0].unique()) == num_regimes:
        del starts[1:]
    best, best_bound = None, -math.inf
    try:
        for state in counted(each_seeded(starts, plan.n_jobs), f"{num_regimes} regimes", len(starts)):
            if (bound := on_all_steps(state).bound) > best_bound or best is None:
                best, best_bound = state, bound
        assert best is not None
        if not (anchored or plan.resolution):
            best = split_and_merge(problem, settle(problem, best, plan.num_restarts))
            problem.toll *= plan.priors.duration is not None
        best = problem.iterate(best._replace(bound=-math.inf), 300, 1e-4 if plan.resolution else 1e-5)
    except KeyboardInterrupt:
        if best is None:
            raise
        run.status = "interrupted"
        freeze()
    losses = [-bound / problem.size for bound in best.trace]
    run.history = [{"step": step, "loss": loss, "elbo": -loss} for step, loss in enumerate(losses)]
    if some is steps:
        return problem, best, run
    state, whole = on_all_steps(best)._replace(bound=-math.inf), Regression(steps, prior.transitions, plan.priors)
    whole.toll = problem.toll
    finished = run.status == "interrupted" or plan.dynamics == "neural" and plan.lags
    return whole, state if finished else whole.iterate(state, 50), run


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
