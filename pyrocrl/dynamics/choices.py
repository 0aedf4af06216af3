"""From steps to regimes, with the choices that the options leave open."""

from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.dynamics.fitting import Found, Plan, candidate, finish, search_regimes
from pyrocrl.dynamics.forms import jittered, noise_floor, with_heavy_tails, with_more_lags, with_subjects
from pyrocrl.dynamics.residuals import Residuals, residuals
from pyrocrl.dynamics.selection import choose_num_regimes
from pyrocrl.dynamics.steps import Steps, usual_length
from pyrocrl.dynamics.subjects import Population, subjects_differ
from pyrocrl.dynamics.time_scales import agreement, choose_time_scale
from pyrocrl.inference.training import Run
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.progress import stage

# Fewer steps, or shorter sequences, leave nothing to choose by.
_MIN_STEPS, _MIN_LENGTH = 1000, 40
_PROBE_STEPS = 10_000
# A number of regimes that is still open is this while the form is chosen.
_PROVISIONAL = 6


class Chosen(NamedTuple):
    """The dynamics ``prior``, and a ``segmenter`` if other programs than those find the regimes."""

    prior: MarkovSwitching
    run: Run
    segmenter: MarkovSwitching | None = None
    population: Population | None = None
    count_evidence: pd.DataFrame | None = None
    time_scales: pd.DataFrame | None = None
    agreement: Tensor | None = None


@stage("Finding the regimes")
def choose_regimes(steps: Steps, count: int | None, plan: Plan, form: bool, subjects: bool) -> Chosen:
    """``form`` and ``subjects`` say whether lags, tails and time scale, and the calibration, are ours to choose."""
    form = form and len(steps) >= _MIN_STEPS and usual_length(steps.lengths) >= _MIN_LENGTH
    if form:
        plan, steps = replace(plan, priors=plan.priors._replace(floor=noise_floor(steps))), jittered(steps)
    evidence, population = None, None
    if count is None and form:
        with torch.random.fork_rng([]):
            probe = candidate(steps.some(_PROBE_STEPS, 1000, 1), _least(steps), replace(plan, num_restarts=1))
            if _explained(with_subjects(probe)[0] if subjects else probe) is None:
                return _lasting(steps, None, plan, subjects)
    if count is None:
        count, evidence = _count(steps, plan, subjects)
    prior = plan.untrained(count)
    found = search_regimes(steps, count, plan)
    try:
        found.run.raise_if_interrupted()
        with torch.random.fork_rng([]):
            if subjects and not (form and _residuals(found).tracks_rounding):
                found, population = with_subjects(found)
            if form:
                if (richer := _explained(found)) is None and count > 1:
                    return _lasting(steps, count, plan, subjects)._replace(count_evidence=evidence)
                found = with_heavy_tails(richer or found)
    except KeyboardInterrupt:
        found.run.status = "interrupted"
    prior, run = finish(found, prior if found.plan is plan else None)
    return Chosen(prior, run, _tolled(prior, found.problem.toll), population, evidence)


def _count(steps: Steps, plan: Plan, subjects: bool) -> tuple[int, pd.DataFrame]:
    """Each subject would get regimes of its own, so the number is chosen after a first calibration."""
    if subjects and subjects_differ(steps):
        steps = with_subjects(candidate(steps, _least(steps), replace(plan, num_restarts=1)))[0].steps
    return choose_num_regimes(steps, plan)


def _explained(found: Found) -> Found | None:
    """The fit with as many lags as it needs, unless its residuals are even then no noise."""
    before = _residuals(found)
    if before.tracks_rounding:
        return None
    richer = with_more_lags(found)
    after = before if richer is found else _residuals(richer)
    # Bursts alone are also left by a curve that the stand-in is too stiff for.
    return None if after.tracks_rounding or (before.remembers and (after.remembers or after.has_bursts)) else richer


def _residuals(found: Found) -> Residuals:
    return residuals(found.prior, found.steps.some(_PROBE_STEPS, 1000, found.plan.lags))


def _lasting(steps: Steps, count: int | None, plan: Plan, subjects: bool) -> Chosen:
    """The segmenter finds the regimes, and the dynamics of each are then fitted to its steps."""
    scale, evidence = choose_time_scale(steps, count or _least(steps), plan), None
    if count is None:
        count, evidence = choose_num_regimes(steps, scale.found.plan)
        scale = choose_time_scale(steps, count, plan) if count != scale.found.num_regimes else scale
    found, population = with_subjects(scale.found) if subjects else (scale.found, None)
    plan = replace(plan, priors=plan.priors._replace(duration=None))
    labelled = replace(found.steps, labels=found.steps.path(found.prior))
    prior, run = finish(with_heavy_tails(with_more_lags(candidate(labelled, count, replace(plan, num_restarts=1)))))
    return Chosen(prior, run, finish(found).prior, population, evidence, scale.evidence, agreement(found, scale.others))


def _least(steps: Steps) -> int:
    return max(_PROVISIONAL, 0 if steps.labels is None else int(steps.labels.max()) + 1)


@torch.no_grad()
def _tolled(prior: MarkovSwitching, toll: float) -> MarkovSwitching | None:
    """The same dynamics, under the toll that made the regimes last as long as was expected."""
    if not toll:
        return None
    segmenter = deepcopy(prior)
    segmenter.logits.sub_(toll * (1 - torch.eye(len(prior.logits))))
    return segmenter
