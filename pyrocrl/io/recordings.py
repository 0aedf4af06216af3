"""What comes with the steps of sequences: subjects, times, labelled stretches and covariates."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import as_array, as_matrix, listing
from pyrocrl.io.labels import plain
from pyrocrl.io.sequences import SequenceData, named_sequences, read_sequences
from pyrocrl.io.times import in_seconds
from pyrocrl.notices import warn

# A longer gap is shortened to this many steps.
_MAX_GAP = 200


class Recordings(NamedTuple):
    """``steps`` include those that a time column skipped, and the user's own are at ``rows``.

    ``subjects`` and ``indexes`` have an entry for each sequence, and ``labels`` has ``None`` for an unlabelled step.
    """

    steps: SequenceData
    rows: np.ndarray
    indexes: list[pd.Index]
    subjects: list[Hashable]
    covariates: np.ndarray | None
    labels: np.ndarray | None


@dataclass(frozen=True)
class Layout:
    """The columns that are no readings. Later tables may lack all but the ``covariates``.

    ``period`` is the usual step of ``time``, in seconds if that holds dates. ``units`` are the covariates' means and
    deviations.
    """

    sequence: Hashable | None = None
    domain: Hashable | None = None
    time: Hashable | None = None
    labels: Hashable | None = None
    covariates: tuple[Hashable, ...] = ()
    period: float | None = None
    units: np.ndarray | None = None

    @classmethod
    def learn(
        cls, sequences: Any, lags: int, covariates: Any, sequence: Any, time: Any, domain: Any, labels: Any
    ) -> tuple["Layout", Recordings]:
        """``domain`` and ``labels`` are either columns' names or have an entry for each sequence."""
        if time is not None and not _is_name(time):
            raise ValueError(f"time must name a column of a DataFrame, got {time!r:.60}. Add the times as a column.")
        names = {"domain": domain, "time": time, "labels": labels}
        names = {role: name for role, name in names.items() if name is not None and _is_name(name)}
        covariates = () if covariates is None else (covariates,) if _is_name(covariates) else tuple(covariates)
        layout, named = cls(sequence, **names, covariates=covariates), named_sequences(sequences, sequence)
        for key, steps in named:
            for role, name in names.items():
                if name != sequence and name not in getattr(steps, "columns", ()):
                    raise ValueError(f"{role}={name!r} must name a column, and sequence {key!r} has none such.")
        if time is not None and named:
            spans = np.concatenate([np.diff(_times(steps[time], key)) for key, steps in named])
            layout = replace(layout, period=float(np.median(spans)) if len(spans) else 1.0)
        found = layout.gather(named, lags, None, None)
        if domain is not None and "domain" not in names:
            found = found._replace(
                subjects=[_subject(pd.Series([each]), key) for key, each in for_each(domain, named, "domain")]
            )
        if labels is not None and "labels" not in names:
            found = found._replace(labels=_placed(_given_labels(labels, named, found.indexes), found))
        if found.covariates is None:
            return layout, found
        spread = found.covariates.std(0)
        layout = replace(layout, units=np.stack([found.covariates.mean(0), np.where(spread > 0, spread, 1)]))
        return layout, found._replace(covariates=layout.standardize(found.covariates))

    def read(
        self, sequences: Any, sequence: Any, lags: int, columns: Sequence[str] | None, shape: tuple[int, ...]
    ) -> Recordings:
        """As in fitting, but labels are dropped."""
        if sequence is None and isinstance(sequences, pd.DataFrame) and self.sequence in sequences.columns:
            sequence = self.sequence
        found = self.gather(named_sequences(sequences, sequence, shape[0] + len(self.covariates)), lags, columns, shape)
        return found._replace(
            covariates=None if found.covariates is None else self.standardize(found.covariates), labels=None
        )

    def standardize(self, covariates: np.ndarray) -> np.ndarray:
        assert self.units is not None
        return (covariates - self.units[0]) / self.units[1]

    def gather(self, named: list[tuple[Hashable, Any]], lags: int, columns: Any, shape: Any) -> Recordings:
        readings, places, index, subjects, covariates, labels = {}, [], [], [], [], []
        for key, steps in named:
            side = {name: steps[name] for name in (self.domain, self.time, self.labels) if _has(steps, name)}
            readings[key], given = self._parted(steps.drop(columns=list(side)) if side else steps, key)
            covariates.append(given)
            subjects.append(_subject(side[self.domain], key) if self.domain in side else key)
            labels += [side[self.labels].to_numpy(object)] if self.labels in side else []
            index.append(pd.Index(side[self.time]) if self.time in side else getattr(steps, "index", None))
            places.append(_places(_times(side[self.time], key), self.period) if self.time in side else None)
        data = read_sequences(list(readings.items()), lags, columns, shape)
        index = [
            each if isinstance(each, pd.Index) else pd.RangeIndex(n)
            for each, n in zip(index, data.lengths, strict=True)
        ]
        places = [np.arange(n) if each is None else each for each, n in zip(places, data.lengths, strict=True)]
        lengths = [int(each[-1]) + 1 for each in places]  # type: ignore[index]
        rows = np.concatenate([each + start for each, start in zip(places, np.cumsum([0, *lengths]), strict=False)])
        present = np.zeros(sum(lengths), bool)
        present[rows] = data.present
        found = Recordings(data._replace(present=present, lengths=lengths), rows, index, subjects, None, None)
        if self.covariates:  # a skipped step keeps the covariates of the one before
            found = found._replace(covariates=np.concatenate(covariates).repeat(np.diff(rows, append=len(present)), 0))
        return found._replace(labels=_placed(labels, found)) if len(labels) == len(named) else found

    def _parted(self, steps: Any, key: Hashable) -> tuple[Any, Any]:
        """A sequence's readings, and its covariates."""
        if not self.covariates:
            return steps, None
        name, wanted = f"sequence {key!r}", list(self.covariates)
        table = steps if isinstance(steps, pd.DataFrame) else pd.DataFrame(as_matrix(steps, name, allow_missing=True))
        if absent := [each for each in wanted if each not in table.columns]:
            raise ValueError(
                f"covariates {listing(absent)} are not among the columns of {name}, which are {listing(list(table))}. "
                "Give names for a DataFrame, and positions for an array."
            )
        try:
            given = as_matrix(table[wanted], f"The covariates of {name}")
        except ValueError as error:
            raise ValueError(f"{error} Fill their gaps, and code categories as 0 and 1.") from None
        readings = table.drop(columns=wanted)
        return readings if table is steps else readings.to_numpy(), given


def _is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer)


def _has(steps: Any, name: Hashable | None) -> bool:
    return name is not None and isinstance(steps, pd.DataFrame) and name in steps.columns


def for_each(given: Any, named: list[tuple[Hashable, Any]], role: str) -> list[tuple[Hashable, Any]]:
    """An entry for each sequence, from a list in their order or a dict by their names."""
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in dict(named)]:
            raise ValueError(
                f"{role} has the keys {listing(unknown)}, but the sequences are {listing(list(dict(named)))}."
            )
        return [(key, given.get(key)) for key, _ in named]
    if not hasattr(given, "__len__") or len(given) != len(named):
        raise ValueError(
            f"{role} must name a column, or have one entry for each of the {len(named)} sequences, got {given!r:.60}."
        )
    return [(key, each) for (key, _), each in zip(named, given, strict=True)]


def _subject(values: pd.Series, key: Hashable) -> Hashable:
    if len(distinct := values.dropna().unique()) != 1:
        raise ValueError(
            f"Sequence {key!r} must have one domain, but it has {listing(list(distinct)) or 'none'}. Name its subject, "
            "or split it where that changes."
        )
    return plain(distinct[0])


def _given_labels(labels: Any, named: list[tuple[Hashable, Any]], index: list[pd.Index]) -> list[np.ndarray]:
    sizes = [len(each) for each in index]
    if not isinstance(labels, Mapping) and hasattr(labels, "__len__") and len(labels) == sum(sizes) != len(sizes):
        if len(sizes) > 1:
            raise ValueError("labels must have an entry for each sequence. For a long DataFrame, name their column.")
        labels = [labels]
    parts = []
    for (key, each), size in zip(for_each(labels, named, "labels"), sizes, strict=True):
        parts.append(np.full(size, None) if each is None else np.asarray(each, object))
        if parts[-1].shape != (size,):
            raise ValueError(
                f"The labels of sequence {key!r} have shape {parts[-1].shape}, but it has {size} steps. Give one for "
                "each step, with None where it is unknown."
            )
    return parts


def _placed(labels: list[np.ndarray], found: Recordings) -> np.ndarray:
    given, placed = pd.Series(np.concatenate(labels), dtype=object), np.full(len(found.steps.present), None)
    known = ~(given.isna() | given.isin(["", -1])).to_numpy()
    placed[found.rows[known]] = [plain(each) for each in given[known]]
    return placed


def _times(column: pd.Series, key: Hashable) -> np.ndarray:
    """Numbers as they are, and dates or durations in seconds."""
    where = f"Column {column.name!r} of sequence {key!r}"
    if not pd.api.types.is_numeric_dtype(column):
        seconds = column.dt.total_seconds() if column.dtype.kind == "m" else in_seconds(column, 0, warn)
        if (unread := seconds.isna() & column.notna()).any():
            raise ValueError(
                f"{where} does not hold times: it has {column[unread].iloc[0]!r:.60}. Use pandas.to_datetime."
            )
        column = seconds
    times = as_array(column.astype(float), where)
    if len(bad := np.flatnonzero(~np.isfinite(times) | ~(np.diff(times, prepend=-np.inf) > 0))):
        raise ValueError(
            f"{where} must rise from row to row, but is missing, repeats or falls at row {bad[0]}. Sort the rows by "
            "time, drop repeats, or name the column that tells recordings apart as sequence=."
        )
    return times


def _places(times: np.ndarray, period: Any) -> np.ndarray:
    return np.concatenate([[0], np.rint(np.diff(times) / period).clip(1, _MAX_GAP).cumsum()]).astype(int)
