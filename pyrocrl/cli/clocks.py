"""Find the columns of a file that say when each step was taken, and put the steps in that order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyrocrl.io.files import Data
from pyrocrl.io.files.bookkeeping import DATES, TIMES, words_of
from pyrocrl.io.times import DATE, TIME_OF_DAY, in_order, in_seconds


class Clock(NamedTuple):
    """The ``times`` of the rows in their order, indexed by their places in the file, and the ``text`` of each."""

    name: str
    times: pd.Series
    text: pd.Series
    spaces_steps: bool  # or else it only orders them


def find_clock(data: Data, given: Sequence[str], sequences: np.ndarray, note: Callable[[str], None]) -> Clock | None:
    """Read the ``given`` columns or, without any, the finest column of times that is no feature."""
    free = data.rows[[name for name in data.rows if not data.left_out.get(name, "").startswith("given to")]]
    dates = [name for name in free if free[name][:50].str.match(DATE).mean() > 0.5]
    hours = [name for name in free if free[name][:50].str.fullmatch(TIME_OF_DAY).all()]
    stamps = [name for name, reason in data.left_out.items() if reason.startswith("a timestamp")]
    named = [name for name in free if name in stamps or (TIMES | DATES).intersection(words_of(name))]
    named = [name for name in named if free[name][:50].str.match(r"-?\d").mean() > 0.5]
    if not (names := [*given] or sorted([*hours, *dates, *named], key=lambda name: -free[name].nunique())[:1]):
        return None
    if len(names) == 1:  # a date and a time of day make one time
        own, days = data.rows[names[0]][:50], [name for name in dates if ":" not in free[name][0]]
        if own.str.fullmatch(TIME_OF_DAY).all() and days[:1] != names:
            names = [*days[:1], *names]
        elif own.str.match(DATE).all() and not own.str.contains(":").any():
            names += [name for name in hours if name not in names][:1]
    name, cells = ",".join(names), data.rows[names]
    text, said = cells.iloc[:, 0].str.cat(cells.iloc[:, 1:], sep=" ") if names[1:] else cells[name], list[str]()
    times = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    if dated := bool(times.isna().mean() > 0.5):
        parts = {"year", "month", "day"} <= {*map(str.lower, names)}
        times = in_seconds(pd.to_datetime(cells, errors="coerce") if parts else text, sequences, said.append)
    if not np.isfinite(times).all():
        row = int(np.isfinite(times).argmin())
        problem = f"{name!r} has {text[row]!r} in row {row + 1} of the data, which is no time. Correct it."
        return _unusable(problem, bool(given), note)
    ordered = [in_order(each, dated, said.append) for _, each in times.groupby(sequences)]
    steps = pd.DataFrame({"sequence": sequences, "time": times})
    labels = (other for other in free if other not in names and 1 < free[other].nunique() <= 50)
    tied = steps.duplicated().mean() > 1 / 3
    apart = next((other for other in labels if tied and not steps.assign(by=free[other]).duplicated().any()), None)
    if apart or any(each is None for each in ordered):
        falls = times.groupby(sequences).diff() < 0
        problem = (
            f"{name!r} repeats, first in row {steps.duplicated().argmax() + 1} of the data. If the file holds several "
            f"recordings, name the column that tells them apart in --sequence{f', perhaps {apart!r}' * bool(apart)}. "
            f"To take the rows as they come, pass --exclude {name} and no --time."
        )
        return _unusable(problem, bool(given) or falls.mean() > 1 / 3, note)
    for remark in dict.fromkeys(said):
        note(f"{name!r}: {remark}")
    spans = pd.concat(ordered).groupby(sequences[pd.concat(ordered).index]).diff().dropna()
    ticks = spans / spans.median()
    if skips := ticks.max() > 1.5 and ((ticks - 1).abs() < 0.1).mean() > 0.7 and not given:
        note(f"{name!r} skips steps, which are taken as missing. To ignore that, pass --exclude {name}.")
    return Clock(name, pd.concat(ordered), text, bool(given or skips))


def _unusable(problem: str, refuse: bool, note: Callable[[str], None]) -> Clock | None:
    if refuse:
        raise ValueError(problem)
    note(f"The rows are taken in the file's order: {problem}")
    return None
