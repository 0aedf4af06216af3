"""The segmenter: regimes that last, for recordings whose single steps no model explains.

One-step likelihood rewards a regime for each detail that the dynamics miss, such as a phase of the gait or a reading
that did not change. So the segmenter reads the steps at a coarse resolution, under heavy tails, and pays for each
switch. Its candidates are ranked by how well the present regime forecasts whole windows.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_FORM_GAIN, RESOLUTION
from pyrocrl.dynamics.fitting import Found, Plan, candidate, continued
from pyrocrl.dynamics.forms import STUDENT_DF, possible_lags, with_more_lags
from pyrocrl.dynamics.steps import Steps, positions, usual_length, visits
from pyrocrl.geometry.linear import covariance, group_means

# Nats for a switch. Forms are compared at the middle one.
_TOLLS = (4.0, 12.0, 36.0)
_MAX_TOLL = 1000.0
_HORIZONS = (8, 32, 128)
_MAX_STEPS = 30_000
_MAX_FEATURES = 40
# Another time scale must forecast this many times as well as the middle one.
_CLEARLY = 1.1


class TimeScale(NamedTuple):
    """The chosen segmenter, a row of ``evidence`` for each candidate, and the regimes that ``others`` found."""

    found: Found
    evidence: pd.DataFrame
    others: list[Found]


def choose_time_scale(steps: Steps, num_regimes: int, plan: Plan) -> TimeScale:
    """With an expected duration, choose the quickest regimes that last that long."""
    wanted, quick = plan.priors.duration, min(2, plan.num_restarts)
    plan = replace(plan, dynamics="linear", df=STUDENT_DF, resolution=RESOLUTION, max_steps=0, lags=0)
    plan = replace(plan, priors=plan.priors._replace(duration=None))

    def search(toll: float, starts: int = quick, **form: Any) -> Found:
        block = max(1, min(int(toll) // 3, len(steps) // 600, usual_length(steps.lengths) // 20))
        priors = plan.priors._replace(toll=toll, block=block)
        return candidate(steps, num_regimes, replace(plan, priors=priors, num_restarts=starts, **form))

    usual, forms = _TOLLS[1], ["shared", "full"] if plan.covariance == "full" else [plan.covariance]
    tried = [search(usual, covariance=form) for form in forms]
    tried.append(with_more_lags(search(usual, lags=max(possible_lags(steps, num_regimes)[:2], default=1))))
    rows = [_describe(each) for each in tried]
    # Where readings only drift, the last one foretells the next in any regime, and regimes can differ only in level.
    best = max(range(len(forms)), key=lambda k: rows[k]["forecast"])
    best = len(forms) if rows[-1]["gain"] > MIN_FORM_GAIN * plan.dim else best
    form: dict[str, Any]
    form, first = {"lags": tried[best].plan.lags, "covariance": tried[best].plan.covariance}, tried.pop(best)
    del rows[best]
    scales = [search(toll, plan.num_restarts if toll == usual else quick, **form) for toll in _TOLLS]
    scales[1], first = sorted([scales[1], first], key=lambda each: -each.evidence)
    table = [_describe(each) for each in scales]
    while wanted and 1.1 * table[-1]["duration"] < wanted and (toll := 3 * table[-1]["toll"]) < _MAX_TOLL:
        scales.append(search(toll, **form))
        table.append(_describe(scales[-1]))
    chosen = max(range(len(table)), key=lambda k: table[k]["forecast"] * (_CLEARLY if k == 1 else 1))
    if wanted:
        chosen = next((k for k, row in enumerate(table) if 1.1 * row["duration"] >= wanted), len(table) - 1)
    evidence = pd.DataFrame(rows + table).assign(chosen=lambda frame: frame.index == len(rows) + chosen)
    return TimeScale(
        scales[chosen], evidence, [first, *(each for k, each in enumerate(scales) if abs(k - chosen) == 1)]
    )


def agreement(found: Found, others: list[Found]) -> Tensor:
    """For each regime, the mean over other fits of its indicator's highest correlation with one of theirs."""
    ours, size = found.state.weights, found.num_regimes
    each = [torch.corrcoef(torch.cat([ours, other.state.weights], 1).T)[:size, size:] for other in others]
    return torch.stack([matrix.nan_to_num().amax(1) for matrix in each]).mean(0)


def _describe(found: Found) -> dict:
    """``gain`` is the evidence for a step, over that of a single regime of the same form."""
    plan, steps = found.plan, replace(found.steps, labels=None).some(_MAX_STEPS, 2000, found.plan.lags)
    single = found._replace(state=found.problem.assign(torch.ones(len(found.steps), 1)))
    path = steps.path(found.prior)
    return {
        "lags": plan.lags,
        "covariance": plan.covariance,
        "toll": plan.priors.toll,
        "duration": float(visits(path, steps.lengths)[1].double().mean()),
        "gain": found.evidence - continued(single, plan, replace(found.steps, labels=None)).evidence,
        "forecast": _forecast(steps, path),
    }


def _forecast(steps: Steps, path: Tensor) -> float:
    """The mutual information, as if normal, of a step's regime with a window that starts half its own length later."""
    place, values, scores = positions(steps.lengths), steps.values.double().clamp(-8, 8), []
    left = steps.lengths.repeat_interleave(steps.lengths) - place
    for size in (size for size in _HORIZONS if size == _HORIZONS[0] or 4 * size <= usual_length(steps.lengths)):
        rows = (left > 1 + size + size // 2).nonzero()[:: max(1, size // 8), 0]
        if len(rows) < 2:
            continue
        features = _window_features(values, size)[rows + 1 + size // 2]
        features = features @ torch.linalg.eigh(covariance(features)).eigenvectors[:, -_MAX_FEATURES:]
        regime, floor = path[rows].unique(return_inverse=True)[1], 0.01 * torch.eye(features.shape[1])
        within = features - group_means(features, regime)[regime]
        scores.append(float((covariance(features) + floor).logdet() - (covariance(within) + floor).logdet()) / 2)
    return sum(scores) / max(1, len(scores))


def _window_features(values: Tensor, size: int) -> Tensor:
    """For the window from each step on: its mean, and the log size of its changes over several spans."""

    def means(series: Tensor) -> Tensor:
        return series.unfold(0, size, 1).mean(2)

    level = means(values)
    spreads = [means(values.square()) - level.square()]
    spreads += [means((values - values.roll(span, 0)).square()) / 2 for span in (1, 3, 9) if 2 * span < size]
    return torch.cat([level, *((spread.clamp_min(0) + 0.01).log() / 2 for spread in spreads)], 1)
