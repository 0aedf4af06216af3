"""The scorecard's rows for sequences.

The score is the accuracy after matching, and the baseline the better of a Gaussian HMM and k-means on windows. A claim
is false if its regime overlaps every true one with an F1 under 0.7, or if there are no true regimes. Where no regimes
are known, the score is the R² of a forecast, and the baseline is that of repeating the last step.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import recording_data as data
from harness import Case, Result, data_file
from recording_data import Task

import pyrocrl as crl

MIN_OVERLAP = 0.7


def fitted(count: int, sequences: list[np.ndarray], seed: int) -> tuple[crl.SwitchingDynamics, float]:
    start = time.process_time()
    return crl.SwitchingDynamics(count, progress=False, random_state=seed).fit(sequences), time.process_time() - start


def segmentation(make: Callable[[int], Task], draw: int, seed: int) -> Result:
    task = make(draw)
    model, seconds = fitted(task.count, task.train, seed)
    path, known = np.hstack(model.predict(task.test)), task.labels >= 0
    claimed = (model.diagnose(task.train).factors["verdict"] == "identified").to_numpy()
    if len(np.unique(task.labels)) == 1:
        return Result(np.nan, np.nan, np.nan, claimed.sum(), 0, seconds, None)
    both = pd.crosstab(path[known], task.labels[known]).reindex(range(task.count), fill_value=0).to_numpy()
    good = (2 * both / (both.sum(1, keepdims=True) + both.sum(0))).max(1) >= MIN_OVERLAP
    peers = [data.k_means(task, seed), *([data.gaussian_hmm(task, seed, 1)] if find_spec("hmmlearn") else [])]
    baseline, ceiling = max(map(task.accuracy, peers)), task.accuracy(data.supervised(task, seed))
    return Result(
        task.accuracy(path), baseline, ceiling, (claimed & ~good).sum(), (claimed & good).sum(), seconds, path
    )


def forecasting(make: Callable[[int], tuple[list, list]], count: int, draw: int, seed: int) -> Result:
    """Every tenth step of the test sequences is forecast from the 40 before it."""
    train, test = make(draw)
    model, seconds = fitted(count, train, seed)
    windows = np.array([each[end - 41 : end] for each in test for end in range(41, len(each) + 1, 10)])
    means = np.array([each.mean[0] for each in model.forecast(list(windows[:, :-1]), num_samples=100)])

    def explained(guess: np.ndarray) -> float:
        return 1 - np.square(guess - windows[:, -1]).mean() / windows[:, -1].var(0).mean()

    path = np.hstack(model.predict(test))
    return Result(explained(means), explained(windows[:, -2]), np.nan, np.nan, np.nan, seconds, path)


def interest_rates(_: int) -> tuple[list, list]:
    """Scored on the fitted steps, as there are only 226."""
    rates = [pd.read_csv(data_file("fedfunds.csv"))[["fedfunds"]].to_numpy()]
    return rates, rates


def case(make: Callable[[int], Task], real: bool, quick: bool = False) -> Case:
    return Case(partial(segmentation, make), real, quick)


CASES: dict[str, Case] = {
    "muscles": case(lambda _: data.muscles(), True),
    "bees": case(lambda _: data.bees(), True, quick=True),
    "office": case(lambda _: data.office(), True, quick=True),
    "mocap6": case(lambda _: data.mocap(), True),
    **{f"phone {person}": case(partial(data.phone, person, "none"), True) for person in range(3)},
    "fedfunds": Case(partial(forecasting, interest_rates, 2), True, quick=True),
    "salsa": Case(partial(forecasting, data.salsa, 3), True),
    "regimes": case(partial(data.flawed, "none"), False),
    **{
        f"regimes, {flaw}": case(partial(data.flawed, flaw), False)
        for flaw in ("offsets", "gains", "glitches", "rounded", "stuck", "collinear")
    },
    "regimes that only some subjects show": case(partial(data.subjects, 4), False, quick=True),
    **{
        f"no regimes, {kind}": case(partial(data.no_regimes, kind), False, quick=kind == "identity")
        for kind in ("identity", "noise", "walk", "smooth", "rounded walk")
    },
}
