"""From steps to regimes, with the choices that the options leave open.

The candidates, simplest first, are a Gaussian HMM, one lag, calibrated subjects, heavy tails and more lags. Held-out
likelihood chooses among them. If the residuals of the winner are no noise, that likelihood is no guide to the regimes,
and `pyrocrl.dynamics.time_scales` looks for regimes that last.
"""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_FORM_GAIN
from pyrocrl.dynamics.em import Assignment, Regression, by_stretch
from pyrocrl.dynamics.fitting import SEARCH_STEPS, Found, Plan, candidate, finish, search_regimes
from pyrocrl.dynamics.forms import noise_floor, simplest, with_subjects, with_tails_and_lags
from pyrocrl.dynamics.refits import regime_agreement
from pyrocrl.dynamics.residuals import residuals
from pyrocrl.dynamics.segmenters import Segmenter
from pyrocrl.dynamics.steps import CHECKED_STEPS, Steps, usual_length
from pyrocrl.dynamics.subjects import Population
from pyrocrl.dynamics.time_scales import LastingSearch
from pyrocrl.inference.choose import choose
from pyrocrl.inference.training import Run
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.progress import stage

# Budgets: an automatic number of regimes while their form is chosen, and at most.
_PROVISIONAL_REGIMES, _MAX_REGIMES = 6, 20


class Chosen(NamedTuple):
    """The fitted ``prior`` and its training. The rest is as in `pyrocrl.dynamics.fit.Regimes`."""

    prior: MarkovSwitching
    run: Run
    population: Population | None = None
    count_evidence: pd.DataFrame | None = None
    candidates: pd.DataFrame | None = None
    segmenter: MarkovSwitching | None = None
    time_scales: pd.DataFrame | None = None
    agreement: Tensor | None = None


@stage("Finding the regimes")
def choose_regimes(steps: Steps, count: int | None, plan: Plan, form: bool, subjects: bool) -> Chosen:
    """``form`` and ``subjects`` say whether lags, tails and time scale, and the calibration, are ours to choose."""
    # Fewer steps, or shorter sequences, leave nothing to choose by.
    form = form and len(steps) >= 1000 and usual_length(steps.lengths) >= 40
    if form:
        plan = replace(plan, priors=plan.priors._replace(floor=noise_floor(steps)))
    least = 1 if steps.labels is None else int(steps.labels.max()) + 1
    counts = (
        range(least, max(least, min(_MAX_REGIMES, len(steps) // 20)) + 1) if count is None else range(count, count + 1)
    )
    provisional = max(counts[0], min(_PROVISIONAL_REGIMES, counts[-1]))
    found, evidence, table, agreement = search_regimes(steps, provisional, plan, (0, 1)), None, None, None
    try:
        found.run.raise_if_interrupted()
        found, tried = _choose_form(found, form, subjects)
        left = residuals(found.prior, found.steps.some(SEARCH_STEPS, 1000, found.plan.lags))
        if counts[-1] > 1 and (plan.priors.duration or (form and not left.are_noise)):
            search = LastingSearch(steps, plan, form, subjects)
            segmenter = search.choose_form(provisional)
            # Quick regimes stay if the verdict would accept them, and else go, unless a rival forecasts twice as well.
            rival = search.best([segmenter, *search.rows], 0)
            rivals = [Segmenter.of_steps(found), rival][:: 1 if left.are_passable else -1]
            if plan.priors.duration or search.best(rivals, 0.5) is rival:
                return _lasting(search, segmenter, counts, plan, tried)
        table = _table(tried, found)
        if count is None:
            count, evidence = _choose_count(found.steps, counts, found.plan)
        found = search_regimes(found.steps, count, found.plan, earlier=found if count == provisional else None)
        agreement = regime_agreement(found) if count > 1 and found.run.status != "interrupted" else None
    except KeyboardInterrupt:
        found.run.status, evidence = "interrupted", None
    return Chosen(*finish(found), found.steps.population, evidence, table, agreement=agreement)


def _choose_form(found: Found, form: bool, subjects: bool) -> tuple[Found, list[Found]]:
    """Each addition is tried on the best so far. Return that, and all the candidates."""
    tried = [found]
    if subjects and (trial := with_subjects(found)) is not found:
        found = simplest(tried := [found, trial])
    if form:
        hmm = candidate(tried[0].steps, found.num_regimes, replace(found.plan, lags=0))
        found, richer = with_tails_and_lags(found)
        found, tried = simplest([hmm, found]), [hmm, *tried, *richer]
    return found, tried


def _choose_count(steps: Steps, counts: range, plan: Plan) -> tuple[int, pd.DataFrame]:
    """Add regimes until two in a row bring no clear gain. Networks are grown, or spare regimes would patch a misfit."""
    steps, scores = steps.some(CHECKED_STEPS, 1000, plan.lags), []
    for count in counts:
        prior, run = finish(candidate(steps, count, plan))
        run.raise_if_interrupted()
        problem, posterior = Regression(steps, prior.transitions, plan.priors), steps.posterior(prior)
        scores.append(problem.held_out(problem.iterate(Assignment(posterior.smoothed, posterior.counts), 3)))
        chosen = choose(by_stretch(scores), MIN_FORM_GAIN / 2 * plan.dim)
        if len(scores) > chosen + 2:
            break
    return counts[chosen], _count_table(counts, by_stretch(scores))


def _lasting(search: LastingSearch, segmenter: Segmenter, counts: range, plan: Plan, tried: list[Found]) -> Chosen:
    """The segmenter finds the regimes, and the dynamics of each are then fitted to its steps."""
    evidence = None
    if len(counts) > 1:
        count, scores = search.choose_count(segmenter, counts)
        evidence = _count_table(counts, scores)
        segmenter = segmenter if count == segmenter.found.num_regimes else search.choose_form(count)
    if plan.priors.duration:
        segmenter = search.lasting(segmenter, plan.priors.duration)
    found = segmenter.dynamics(plan)
    found = with_tails_and_lags(found)[0] if search.form else found
    chosen = Chosen(*finish(found), found.steps.population, evidence, _table([*tried, found], found))
    return chosen._replace(
        segmenter=segmenter.prior, time_scales=search.table(segmenter), agreement=search.agreement(segmenter)
    )


def _count_table(counts: range, scores: list[Tensor]) -> pd.DataFrame:
    """Each number's mean score, with its gain over the best smaller number and that gain's standard error."""
    rows = []
    for index, own in enumerate(scores):
        gains = own - max(scores[:index], key=lambda each: float(each.mean()), default=own)
        error = float(gains.std()) / len(gains) ** 0.5
        rows.append({"log_likelihood": float(own.mean()), "gain": float(gains.mean()), "error": error})
    return pd.DataFrame(rows, pd.Index(counts[: len(rows)], name="num_regimes"))


def _table(tried: list[Found], chosen: Found) -> pd.DataFrame | None:
    if len(tried) == 1:
        return None
    return pd.DataFrame(
        {
            "lags": each.plan.lags,
            "noise": "normal" if each.plan.df is None else "student_t",
            "subjects": each.steps.gain is not None,
            "log_likelihood": float(score.mean()),
            "chosen": each is chosen,
        }
        for each, score in zip(tried, by_stretch([each.scores for each in tried]), strict=True)
    )
