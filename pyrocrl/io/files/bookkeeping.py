"""Tell the numbers that name, count or date a row from those that measure it."""

import re

import numpy as np

from pyrocrl.io.files.numbers import is_padded

_IDS = {"id", "ids", "uid", "uuid", "barcode", "idx", "rowid", "zip", "postcode"}
_WHOLE_IDS = {"index", "key", "row", "no", "nr", "number", "#", "obs", "case", "record"}
_LABELS = {"env", "environment", "domain", "label", "class", "group", "batch", "condition", "regime", "replicate"}
_LABELS |= {
    "sequence",
    "seq",
    "subject",
    "participant",
    "patient",
    "sample",
    "trial",
    "run",
    "session",
    "plate",
    "site",
}
_LABELS |= {"donor", "lane"}
_DATES = {"date", "datetime", "timestamp"}
_TIMES = {"time", "t", "ts", "step", "frame", "epoch", "tick", "elapsed", "seconds", "day", "week", "month", "year"}
_WORDS = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*|\d+|#")
_ROWS = 5000


def named_like_bookkeeping(name: str) -> bool:
    words = _words(name)
    return bool({*words} & (_IDS | _DATES)) or " ".join(words) in _WHOLE_IDS | _LABELS


def named_like_label(name: str) -> bool:
    return " ".join(word for word in _words(name) if word not in _IDS | _WHOLE_IDS) in _LABELS


def bookkeeping(name: str, values: np.ndarray, cells: np.ndarray | None = None) -> str | None:
    """Say why a column of numbers is an id, a time or a label, if it looks like one. ``cells`` is its text."""
    known, words = values[~np.isnan(values)].astype(float), _words(name)
    if not len(known):
        return None
    whole, size = bool((known[:_ROWS] % 1 == 0).all()), len(known)
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.diff(known[:_ROWS])
        span = np.ptp(known)
        step = np.sort(steps)[len(steps) // 2] if size >= 8 else 0
        even = step != 0 and (np.abs(steps - step) <= 1e-3 * abs(step)).mean() >= 0.8
    if _DATES.intersection(words):
        return "a date or time, by its name"
    if whole and (_IDS.intersection(words[:1] + words[-1:]) or " ".join(words) in _WHOLE_IDS):
        return "an id, by its name"
    if whole and named_like_label(name):
        return "a label, by its name"
    if (
        _TIMES.intersection(words)
        and steps.any()
        and max((steps > 0).sum(), (steps < 0).sum()) >= 0.9 * (steps != 0).sum()
    ):
        return "a time: so named, and in order"
    if whole and cells is not None and cells.dtype == object and any(map(is_padded, cells[:_ROWS])):
        return "a code, with leading zeros"
    if even:
        return "a counter or clock: it moves in equal steps"
    if whole and size >= 20 and ((steps > 0).all() or (span == size - 1 and len(np.unique(known)) == size)):
        return "an id: a whole number for each row, rising or without gaps"
    # Seconds to nanoseconds since 1970, between the years 2001 and 2039.
    in_era = any(1e9 * unit <= known.min() and known.max() <= 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    if in_era and span > 0 and ((steps >= 0).mean() >= 0.9 or (whole and span < 0.1 * known.min())):
        return "a timestamp, by its size"
    return None


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]
