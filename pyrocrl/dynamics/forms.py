"""The form of a step's law: lags, heavy tails and subjects, each chosen by held-out likelihood."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_FORM_GAIN
from pyrocrl.dynamics.em import by_stretch
from pyrocrl.dynamics.fitting import STUDENT_DF, Found, candidate, continued
from pyrocrl.dynamics.steps import Steps, usual_length
from pyrocrl.dynamics.subjects import Population, subjects_differ
from pyrocrl.inference.choose import choose

# Budgets: the lags that are tried, and the cells of the past that they may add up to.
_LAGS, _MAX_WIDTH = (1, 2, 4, 8), 100


def simplest(candidates: Sequence[Found], least_gain: float = MIN_FORM_GAIN) -> Found:
    """The first whose held-out likelihood is about as good as any. ``least_gain`` is in nats for each cell."""
    scores = by_stretch([each.scores for each in candidates])
    return candidates[choose(scores, least_gain * candidates[0].plan.dim)]


def possible_lags(steps: Steps, num_regimes: int) -> list[int]:
    """Those that the sequences and the regimes have steps for."""
    most = min(_MAX_WIDTH, len(steps) / (5 * num_regimes)) / steps.values.shape[1]
    return [lags for lags in _LAGS if lags <= max(1, min(most, usual_length(steps.lengths) / 15))]


def with_tails_and_lags(found: Found) -> tuple[Found, list[Found]]:
    """Try heavy tails, and then more lags up to the first that gains nothing. Return the choice and the trials."""
    trials = [_with_heavy_tails(found)] if found.plan.df is None else []
    found = simplest([found, *trials])
    for lags in possible_lags(found.steps, found.num_regimes)[1:] if found.plan.lags else ():
        trials.append(continued(found, replace(found.plan, lags=lags)))
        if simplest([found, trials[-1]]) is found:
            break
        found = trials[-1]
    return found, trials


def _with_heavy_tails(found: Found) -> Found:
    """Under normal noise glitches take a regime, so a gain may show only after a new search. A clear loss spares it."""
    plan = replace(found.plan, df=STUDENT_DF)
    trial = continued(found, plan)
    if found.steps.labels is None and simplest([trial, found]) is trial:
        return simplest([trial, candidate(found.steps, found.num_regimes, plan)], 0)
    return trial


def with_subjects(found: Found) -> Found:
    """The same form with each subject calibrated, if they differ at all.

    Under a resolution the gains stay at 1, as the noise that would measure them is below it.
    """
    if not subjects_differ(raw := found.steps):
        return found
    population = Population.of(raw, gains=not found.plan.resolution)
    trial = candidate(population.guess(raw), found.num_regimes, found.plan)
    for _ in range(3):
        steps = population.calibrate(raw, trial.prior)
        population = population.refitted(steps)
        trial = continued(trial, found.plan, replace(steps, population=population))
    return trial


def noise_floor(steps: Steps) -> Tensor:
    """The variance of rounding to its least change, for each column that often repeats its last reading."""
    some = steps.some(20_000, 200, 0)
    changes = (some.values - some.values.roll(1, 0))[some.complete(1)].double().abs()
    if not len(changes):
        return changes.new_zeros(changes.shape[1])
    least = changes.where(changes > 1e-6, torch.nan).nanquantile(0.05, 0).nan_to_num()
    return least.square() / 12 * ((changes == 0).double().mean(0) > 0.1)
