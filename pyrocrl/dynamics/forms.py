"""Lags, heavy tails and subjects are added to a fit one at a time, where the evidence clearly gains."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_FORM_GAIN, MIN_RARE_DURATION
from pyrocrl.dynamics.fitting import Found, candidate, continued
from pyrocrl.dynamics.steps import Steps, usual_length
from pyrocrl.dynamics.subjects import Population, subjects_differ

STUDENT_DF = 4.0
_LAGS = (2, 4, 8)
_MAX_WIDTH = 100
_JITTER = 0.01


def possible_lags(steps: Steps, num_regimes: int) -> list[int]:
    """Those above 1 that the sequences and the regimes have steps for."""
    most = min(_MAX_WIDTH, len(steps) / (5 * num_regimes)) / steps.values.shape[1]
    return [lags for lags in _LAGS if lags <= min(most, usual_length(steps.lengths) / 15)]


def with_more_lags(found: Found) -> Found:
    for lags in possible_lags(found.steps, found.num_regimes):
        if lags > found.plan.lags:
            if not _gains(trial := continued(found, replace(found.plan, lags=lags)), found):
                break
            found = trial
    return found


def with_heavy_tails(found: Found) -> Found:
    """Under normal noise glitches take a regime, so a gain may show only after a new search."""
    plan, moves = replace(found.plan, df=STUDENT_DF), found.state.moves
    if found.plan.df is not None:
        return found
    trial = continued(found, plan)
    if found.steps.labels is None and (
        trial.evidence > found.evidence or (moves.diagonal() < (1 - 1 / MIN_RARE_DURATION) * moves.sum(1)).any()
    ):
        trial = max(trial, candidate(found.steps, found.num_regimes, plan), key=lambda each: each.evidence)
    # A stand-in's own errors have long tails too.
    return trial if _gains(trial, found, 2 * MIN_FORM_GAIN * plan.dim) else found


def with_subjects(found: Found) -> tuple[Found, Population | None]:
    """Under a resolution the gains stay at 1, as the noise that would measure them is below it."""
    if not subjects_differ(raw := found.steps):
        return found, None
    population = Population.of(raw, gains=not found.plan.resolution)
    trial = candidate(population.guess(raw), found.num_regimes, found.plan)
    for _ in range(3):
        steps = population.calibrate(raw, trial.prior)
        population, trial = population.refitted(steps), continued(trial, found.plan, steps)
    assert raw.subjects is not None
    # Each correction is known about as well as a mean of the subject's steps, and Occam's razor charges for that.
    price = (raw.subjects.bincount()[:, None] * population.spread.square()).log1p().sum() / 2 / len(raw)
    return (trial, population) if _gains(trial, found, float(price)) else (found, None)


def noise_floor(steps: Steps) -> Tensor:
    """The variance of rounding to its least change, for each column that often repeats its last reading."""
    if not len(changes := _changes(steps).abs()):
        return changes.new_zeros(changes.shape[1])
    least = changes.where(changes > 1e-6, torch.nan).nanquantile(0.05, 0).nan_to_num()
    return least.square() / 12 * ((changes == 0).double().mean(0) > 0.1)


def jittered(steps: Steps) -> Steps:
    """Collinear columns get a trace of noise, or regimes would compete in predicting what cannot vary."""
    changes = _changes(steps)
    varying = changes[:, changes.any(0)]
    if not 0 < varying.shape[1] < len(varying) or torch.linalg.eigvalsh(varying.T @ varying / len(varying))[0] > 1e-11:
        return steps
    return replace(steps, values=steps.values + _JITTER * changes.std(0).float() * torch.randn_like(steps.values))


def _changes(steps: Steps) -> Tensor:
    some = steps.some(20_000, 200, 0)
    return (some.values - some.values.roll(1, 0))[some.complete(1)].double()


def _gains(trial: Found, found: Found, price: float = 0.0) -> bool:
    return trial.evidence - price - found.evidence > MIN_FORM_GAIN * found.plan.dim
