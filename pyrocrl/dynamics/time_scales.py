"""Regimes that last, for recordings whose single steps no model explains.

One-step likelihood rewards a regime for each detail that the dynamics miss, such as a phase of the gait or a reading
that did not change. So these candidates read the steps at a coarse resolution, under heavy tails, and pay for each
switch, or else read whole windows. Simplest first, their regimes differ in level, in spread, in the rhythm of windows
from long to short, or in linear dynamics.
"""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_JUMP, MIN_RHYTHM_GAIN
from pyrocrl.dynamics.checks import jumps
from pyrocrl.dynamics.fitting import STUDENT_DF, Plan, candidate, fitted_to
from pyrocrl.dynamics.forecast_score import ForecastScore
from pyrocrl.dynamics.forms import possible_lags, simplest, with_subjects
from pyrocrl.dynamics.refits import matches
from pyrocrl.dynamics.search import merged, start
from pyrocrl.dynamics.segmenters import WINDOW_DIM, Segmenter
from pyrocrl.dynamics.steps import CHECKED_STEPS, Steps, usual_length
from pyrocrl.inference.choose import choose

# A prior: the nats that a switch costs. An expected duration raises or lowers it.
_SWITCH_PENALTY = 12.0
# Least effects: the difference that the search can see, in standard deviations of a column; and the shares of the
# best forecast score that a richer form must gain, and that each further regime must.
_RESOLUTION, _LEAST_FORECAST_GAIN, _LEAST_REGIME_GAIN = 0.2, 0.1, 0.03
# Budgets: the longest and the shortest window, in steps.
_MAX_WINDOW, _MIN_WINDOW = 512, 16


class LastingSearch:
    """The candidates for regimes that last in ``steps``. Unless their ``form`` is ours, the plan's lags stay."""

    def __init__(self, steps: Steps, plan: Plan, form: bool, subjects: bool) -> None:
        self.steps, self.form, self.subjects = steps, form, subjects
        coarse = replace(plan, dynamics="linear", df=STUDENT_DF, resolution=_RESOLUTION, max_steps=0)
        self.plan = self._at(coarse, _SWITCH_PENALTY)
        self.forecast = ForecastScore(steps.some(CHECKED_STEPS, 2000, 0))
        self.rows: dict[Segmenter, dict[str, Any]] = {}

    def choose_form(self, num_regimes: int) -> Segmenter:
        """Forecasts choose among levels, spreads and subjects, but they would always favour levels over dynamics.

        So the same coarse dynamics are fitted within the regimes of each, and those compete in held-out likelihood.
        """
        self.rows.clear()
        if not self.form:
            return self._calibrated(self._search(num_regimes, self.plan.num_restarts))
        covariances = ["shared", "full"] if self.plan.covariance == "full" else [self.plan.covariance]
        levels = self._calibrated(self.best([self._search(num_regimes, 2, lags=0, covariance=c) for c in covariances]))
        lags = possible_lags(self.steps, num_regimes)
        judge = replace(self.plan, lags=lags[-1])
        # Dynamics matter if they beat both regimes without lags, and lags without regimes.
        single = fitted_to(levels.steps, torch.zeros(len(self.steps), dtype=torch.long), 1, judge)
        plainer = [single, levels.dynamics(replace(judge, lags=0))]
        if simplest([*plainer, levels.dynamics(judge)], MIN_RHYTHM_GAIN) in plainer:
            return levels
        longest = min(_MAX_WINDOW, len(self.steps) // (WINDOW_DIM * num_regimes), usual_length(self.steps.lengths) // 4)
        sizes = [
            size for power in range(4) if (size := longest // 3**power) >= _MIN_WINDOW and not self.plan.priors.duration
        ]
        rivals = [Segmenter.of_windows(self.steps, num_regimes, self.plan, size) for size in sizes]
        rivals.append(self._calibrated(self._search(num_regimes, self.plan.num_restarts, lags=lags[:2][-1])))
        judged = [each.dynamics(judge) for each in rivals]
        for each, found in zip(rivals, judged, strict=True):
            self.score(each)
            self.rows[each]["gain"] = float((found.scores - single.scores).nanmean())
        chosen = rivals[judged.index(simplest(judged, MIN_RHYTHM_GAIN))]
        # Windows blur the switches, so single steps are better wherever they explain most of each of the same regimes.
        return rivals[-1] if matches(chosen.weights, rivals[-1].weights).min() ** 2 > 0.5 else chosen

    def choose_count(self, segmenter: Segmenter, counts: range) -> tuple[int, list[Tensor]]:
        """Merge the most regimes down to the fewest. Return the best number, and each number's forecast scores.

        A drift can be cut ever finer, and each cut helps to forecast it. So each regime has a price, and levels that
        the readings slide between are merged further.
        """
        crowded = start(problem := segmenter.found.problem, counts[-1], 0)
        stages = [crowded, *merged(problem, crowded, counts[0], one_by_one=True)]
        rivals = [segmenter.at(state) for state in reversed(stages)]
        price = _LEAST_REGIME_GAIN * _highest(scores := list(map(self._forecast, rivals)))
        chosen = choose([each - price * index for index, each in enumerate(scores)], 0)
        while counts[chosen] > max(2, counts[0]) and _slides(rivals[chosen]):
            chosen -= 1
        return counts[chosen], scores

    def lasting(self, segmenter: Segmenter, duration: float) -> Segmenter:
        """From a low switch penalty, raise it until visits last about this long."""
        segmenter = self._rescaled(segmenter, 1 / 3)
        for _ in range(5):
            self.score(segmenter)
            if 1.1 * segmenter.duration >= duration:
                break
            segmenter = self._rescaled(segmenter, 3)
        return segmenter

    def agreement(self, segmenter: Segmenter) -> Tensor:
        """How well a quicker and a slower refit find each regime: the lower of its two `matches`."""
        return torch.minimum(*(matches(segmenter.weights, self._rescaled(segmenter, by).weights) for by in (1 / 2, 2)))

    def best(self, candidates: list[Segmenter], least_share: float = _LEAST_FORECAST_GAIN) -> Segmenter:
        """The first that forecasts about as well as any."""
        scores = list(map(self.score, candidates))
        return candidates[choose(scores, least_share * _highest(scores))]

    def score(self, segmenter: Segmenter) -> Tensor:
        """The forecast score of each stretch. The candidate gets a row in the `table`."""
        if segmenter not in self.rows:
            self.rows[segmenter] = {"forecast": self._forecast(segmenter), "gain": torch.nan}
        return self.rows[segmenter]["forecast"]

    def table(self, chosen: Segmenter) -> pd.DataFrame:
        self.score(chosen)
        return pd.DataFrame(
            {
                "window": each.size,
                "lags": each.found.plan.lags,
                "covariance": each.found.plan.covariance,
                "subjects": each.steps.gain is not None,
                "toll": each.found.plan.priors.switch_penalty,
                "duration": each.duration,
                "gain": row["gain"],
                "forecast": float(row["forecast"].mean()),
                "chosen": each is chosen,
            }
            for each, row in self.rows.items()
        )

    def _search(self, num_regimes: int, num_starts: int, **form: Any) -> Segmenter:
        """Only from stretches: clusters of single steps do not last."""
        turns = range(0, 2 * num_starts, 2)
        return Segmenter.of_steps(candidate(self.steps, num_regimes, replace(self.plan, **form), turns))

    def _rescaled(self, segmenter: Segmenter, factor: float) -> Segmenter:
        """The same form from new starts, with its window or its switch penalty times ``factor``."""
        found = segmenter.found
        if segmenter.axes is not None:
            return Segmenter.of_windows(self.steps, found.num_regimes, self.plan, int(factor * segmenter.size))
        plan = self._at(found.plan, factor * found.plan.priors.switch_penalty)
        return Segmenter.of_steps(candidate(found.steps, found.num_regimes, plan, (0, 2)))

    def _calibrated(self, segmenter: Segmenter) -> Segmenter:
        found = with_subjects(segmenter.found) if self.subjects else segmenter.found
        return segmenter if found is segmenter.found else self.best([segmenter, Segmenter.of_steps(found)])

    def _forecast(self, segmenter: Segmenter) -> Tensor:
        steps = replace(segmenter.steps, labels=None).some(CHECKED_STEPS, 2000, 0)
        return self.forecast(steps.posterior(segmenter.prior).filtered)

    def _at(self, plan: Plan, penalty: float) -> Plan:
        """A block is short beside the visits that can pay the penalty, and beside the data."""
        block = max(1, min(int(penalty) // 2, len(self.steps) // 600, usual_length(self.steps.lengths) // 20))
        return replace(plan, priors=plan.priors._replace(switch_penalty=penalty, block=block))


def _highest(scores: list[Tensor]) -> float:
    return max(0, *(float(each.mean()) for each in scores))


def _slides(segmenter: Segmenter) -> bool:
    if segmenter.axes is not None or segmenter.found.plan.lags:
        return False
    return min(jumps(segmenter.prior.transitions, segmenter.steps, segmenter.weights.argmax(1))) < MIN_JUMP
