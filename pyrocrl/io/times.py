"""Times as people write them, and the order and spacing of the steps that they stamp."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

TIME_OF_DAY = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?|\d\d\.\d\d\.\d\d"
DATE = r"(\d{4}|\d\d?)[-/. ]+(\d\d?|[A-Za-z]{3,9})[-/. ]+\d\d|[A-Za-z]{3,9} \d\d?,? \d{4}"


def in_seconds(cells: pd.Series, sequences: Any, say: Callable[[str], object]) -> pd.Series:
    """Dates or times of day as seconds, NaN where a cell is neither. 01/03 is read so that the fewest steps skip."""
    if cells.dtype.kind == "M":
        return (cells - cells.min()).dt.total_seconds()
    text = cells.astype(str).str.replace(r" (\d\d?)\.(\d\d)\.(\d\d)$", r" \1:\2:\3", regex=True)
    groups = pd.Series(sequences, cells.index).to_numpy()

    def parsed(dayfirst: bool) -> pd.Series:
        with warnings.catch_warnings(action="ignore"):
            moments = pd.to_datetime(text, format="mixed", dayfirst=dayfirst, utc=True, errors="coerce")
        return (moments - moments.min()).dt.total_seconds()

    def skipped(seconds: pd.Series) -> float:
        spans = seconds.iloc[order := np.argsort(seconds.to_numpy())].groupby(groups[order]).diff()
        return float((spans / spans[spans > 0].median()).round().sum())

    if text.str.fullmatch(TIME_OF_DAY).all() and text.str.contains(":").all():
        return parsed(False).groupby(groups).transform(np.unwrap, period=24 * 3600)  # past midnight
    first, second = text.str.extract(r"(?<![\d:/.-])(\d\d?)[-/.](\d\d?)[-/.]\d\d").astype(float).max()
    if not max(first, second) <= 12:  # a year, a month's name or a 13 settles it
        return parsed(bool(first > 12))
    month_first, day_first = parsed(False), parsed(True)
    if saved := skipped(month_first) - skipped(day_first):
        say(f"The dates are read with the {'day' if saved > 0 else 'month'} first, under which they rise most evenly.")
    return day_first if saved > 0 else month_first


def in_order(times: pd.Series, dated: bool, say: Callable[[str], object]) -> pd.Series | None:
    """One sequence's times, sorted and rising strictly, or ``None`` if they repeat in a way that leaves no order."""
    if (times.diff() < 0).sum() > 10 * (times.diff() > 0).sum():
        say("The newest row comes first, so the rows are fitted in reverse. The results keep the file's order.")
        times = times[::-1]
    period = (spans := times.diff())[spans > 0].median()
    back = (spans <= 0) & ((spans + 3600 - period).abs() < period / 2)
    if dated and back.any() and (spans <= 0).sum() <= 1 + np.ptp(times) / (300 * 24 * 3600):  # once a year
        say("An hour is repeated, as when clocks go back. Both passes are kept, in the file's order.")
        times = times + 3600 * back.cumsum()
    if times.is_unique and not times.is_monotonic_increasing:
        say("The rows are not in time order, so they are sorted for the fit. The results keep the file's order.")
    if times.is_unique:
        return times.sort_values()
    if not times.is_monotonic_increasing:
        return None
    say("Some rows share a time. They are taken as consecutive steps, in the file's order.")
    rate, period = times.value_counts().median(), np.nan_to_num(period, nan=1)
    return (1 + rate * (times.diff() / period - 1).round().clip(lower=0).fillna(0)).cumsum() * period / rate
