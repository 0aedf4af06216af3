"""Tell the numbers that name, count or date a row from those that measure it."""

import re

import numpy as np
import pandas as pd

_IDS = {"id", "ids", "uid", "uuid", "barcode", "idx", "rowid", "zip", "postcode"}
_WHOLE_IDS = {"index", "key", "row", "no", "nr", "number", "#", "obs", "case", "record"}
_LABELS = {"env", "environment", "domain", "label", "class", "group", "batch", "condition", "regime", "replicate"}
_LABELS |= {"sequence", "seq", "subject", "participant", "patient", "sample", "trial", "run", "session", "plate"}
_LABELS |= {"site", "donor", "lane"}
DATES = {"date", "datetime", "timestamp"}
TIMES = {"time", "t", "ts", "step", "frame", "frames", "coords", "epoch", "tick", "elapsed", "seconds", "day", "week"}
TIMES |= {"month", "year"}
_COUNTERS = {"i", "j", "k", "n", "counter", "count", "clock", "cycle", "iter", "iteration", "scan", "s", "ms", "sec"}
_QUANTITIES = re.compile(r"volt|current|temp|angle|freq|press|power|speed|conc|dose|posi|field|load|[(\[]", re.I)
# What cell profilers write beside their measurements.
_PROFILER = re.compile(r"(Image_)?Metadata_|(\w+_)?((Image|Object)_?Number$|Parent_[A-Z]|Location_Center)", re.ASCII)
# What read counters write below the genes, and what stands beside the samples in a table of genes or peaks.
TALLY = re.compile(r"__[a-z][a-zA-Z_]*[a-zA-Z]|N_(unmapped|multimapping|noFeature|ambiguous)")
ANNOTATION = re.compile(
    r"((gene|transcript|exon|peak|eff(ective)?|row|chrom|tx)[ _.]?)?(start|end|stop|length|len|width|strand|chr|chrom|"
    r"chromosome|pos|position|gc([ _.]?content)?|entrez.*|m/?z|rt|retention.time|mass|mw)([ _.]?\(?(bp|min)\)?)?",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*|\d+|#")


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def named_like_bookkeeping(name: str) -> bool:
    words = words_of(name)
    return bool({*words} & (_IDS | DATES) or " ".join(words) in _WHOLE_IDS | _LABELS or _PROFILER.match(name))


def named_like_label(name: str) -> bool:
    return " ".join(word for word in words_of(name) if word not in _IDS | _WHOLE_IDS | {"metadata"}) in _LABELS


def is_shuffled_time(name: str, column: np.ndarray, sequences: np.ndarray | None) -> bool:
    """Whether a column is named like a time, lies on an even grid, and repeats in no sequence."""
    if not TIMES.intersection(words := words_of(name)) or len(column) < 20:
        return False
    rows = pd.DataFrame({"time": pd.to_numeric(column, errors="coerce"), "sequence": sequences})
    steps = np.diff(np.unique(rows["time"].dropna()))
    even = len(steps) > 7 and np.isclose(steps, np.median(steps), 0.05, 0).mean() >= 0.8
    return bool(even and (words == ["frame"] or not rows.duplicated().any()))


def bookkeeping(name: str, values: np.ndarray) -> str | None:
    """Say why a column of numbers is an id, a time or a label, if it looks like one."""
    words = words_of(name)
    if _PROFILER.match(name) or DATES.intersection(words):
        return "metadata, by its name" if _PROFILER.match(name) else "a date or time, by its name"
    if not len(top := (top := values[:5000].astype(float))[np.isfinite(top)].clip(-1e300, 1e300)):
        return None
    whole, steps = bool((top == top.round()).all()), np.diff(top)
    rises, falls, step = (steps > 0).sum(), (steps < 0).sum(), np.sort(steps)[len(steps) // 2] if len(top) > 7 else 0
    # Steps alone do not make a named measurement bookkeeping: a voltage may be swept.
    numbers_rows = step == 1 and top[0] in (0, 1) and not _QUANTITIES.search(name)
    counts = numbers_rows or re.fullmatch(r"(x\d+)?", name) or {*words} & (TIMES | _WHOLE_IDS) or {*words} <= _COUNTERS
    if whole and (_IDS.intersection(words[:1] + words[-1:]) or " ".join(words) in _WHOLE_IDS):
        return "an id, by its name"
    if whole and named_like_label(name):
        return "a label, by its name"
    if TIMES.intersection(words) and max(rises, falls) >= 0.9 * (rises + falls) > 0:
        return "a time: so named, and in order"
    # Seconds to nanoseconds since 1970, or a spreadsheet's days since 1900, between the years 2001 and 2039.
    unix = any(1e9 * unit <= top.min() < top.max() <= 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    days = len(top) > 9 and 36_892 <= top.min() < top.max() < 51_137 and not _QUANTITIES.search(name)
    if (unix or days) and min(rises, falls) <= 0.1 * len(steps) or unix and whole and np.ptp(top) < 0.1 * top.min():
        return "a timestamp, by its size"
    if step and (np.abs(steps - step) <= 1e-3 * abs(step)).mean() >= 0.8:
        return "a counter or clock: it moves in equal steps" if counts else None
    if whole and len(top) >= 20 and (rises == len(steps) or np.ptp(values) + 1 == len(values) == len(set(values))):
        return "an id: a whole number for each row, rising or without gaps"
    return None
