"""Sequences in any of the forms that users hold them, checked one by one and laid end to end."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import as_array, as_matrix, by_position, column_names, listing
from pyrocrl.io.labels import plain
from pyrocrl.io.matrices import as_images, check_measured
from pyrocrl.notices import warn

# Rows of fewer numbers than this are taken for steps, not for sequences.
_MIN_STEPS = 10


class SequenceData(NamedTuple):
    """``values`` holds the steps that are ``present``. Those of a table may still have NaN in some cells."""

    values: np.ndarray
    present: np.ndarray
    lengths: list[int]
    columns: list[str] | None
    names: list[Hashable]


def read_sequences(
    named: Sequence[tuple[Hashable, Any]],
    lags: int,
    columns: Sequence[str] | None = None,
    step_shape: tuple[int, ...] | None = None,
) -> SequenceData:
    """Check every sequence, naming any that is refused. ``columns`` and ``step_shape`` are those seen in fitting."""
    if not named:
        raise ValueError("sequences is empty. Pass at least one sequence.")
    names = column_names(named[0][1]) if columns is None else list(columns)
    parts: list[np.ndarray] = []
    masks, source = [], "the training data" if step_shape else f"sequence {named[0][0]!r}"
    for key, steps in named:
        name = f"sequence {key!r}"
        shape = steps.shape if isinstance(steps, pd.DataFrame) else as_array(steps, name).shape
        if not shape or shape[0] <= lags:
            problem = "is not an array of steps" if not shape else f"has {shape[0]} steps" if shape[0] else "is empty"
            raise ValueError(f"{name} {problem}, and lags={lags} needs at least {lags + 1}. Leave it out.")
        values, present = _frames(steps, name, step_shape) if len(shape) > 2 else _table(steps, name, names)
        step_shape = step_shape or values.shape[1:]
        if values.shape[1:] != step_shape:
            raise ValueError(
                f"{name} has steps of shape {values.shape[1:]}, but those of {source} have shape {step_shape}. "
                "Give every sequence the same columns, with time on the first axis."
            )
        if parts and len(shape) > 2 and (values.dtype == np.uint8) != (parts[0].dtype == np.uint8):
            values, parts = values.astype(np.float32), [part.astype(np.float32) for part in parts]
        parts.append(values)
        masks.append(present)
    return SequenceData(
        np.concatenate(parts), np.concatenate(masks), [len(mask) for mask in masks], names, [key for key, _ in named]
    )


def check_columns(data: SequenceData) -> None:
    """Refuse a column that was never measured, and warn of one that only counts the steps."""
    if not len(data.values):
        raise ValueError("Every step of sequences is missing. Check the input.")
    if data.values.ndim > 2:
        return
    check_measured(data.values, data.columns, "step")
    labels = np.array(data.columns or range(data.values.shape[1]), dtype=object)
    seen = ~np.isnan(data.values)
    if not seen.all(1).any() and len(apart := np.argwhere(np.triu(seen.T.astype(np.float32) @ seen == 0, 1))):
        warn(
            f"Columns {listing([tuple(labels[pair]) for pair in apart], 3)} are never measured in the same step, so "
            "how they vary together is guessed. If they are sampled at other times, round the times to one grid."
        )
    changes = np.diff(data.values[: min(data.lengths[0], 200)], axis=0)
    if len(changes) > 5 and (
        clocks := labels[np.isclose(changes, changes[0], 1e-6, 0).all(0) & (changes[0] > 0)].tolist()
    ):
        message = f"Columns {listing(clocks)} rise evenly, like a clock, and are modelled as data."
        warn(f"{message} Name a time column in time=, or leave it out.")


def by_lengths(sequences: Any, lengths: Any) -> Any:
    """Cut one table into sequences of these ``lengths``. Anything else that is passed for them is ignored."""
    whole = isinstance(lengths, list | tuple | np.ndarray | pd.Series) and all(isinstance(n, Integral) for n in lengths)
    if not whole or len(lengths) == len(sequences) or len(named := named_sequences(sequences, None)) != 1:
        return sequences
    table, ends = named[0][1], np.cumsum(list(lengths), dtype=int)
    if len(lengths) == len(table) or table is not sequences and isinstance(sequences, Mapping):
        return sequences
    if sum(lengths) != len(table) or min(lengths) < 1:
        raise ValueError(f"The lengths {listing(list(lengths))} must add up to the {len(table):,} steps. Correct them.")
    return [getattr(table, "iloc", table)[end - length : end] for end, length in zip(ends, lengths, strict=True)]


def named_sequences(sequences: Any, sequence: Hashable | None, width: int | None = None) -> list[tuple[Hashable, Any]]:
    """``width`` is the number of columns in fitting, if that is over."""
    if sequence is not None:
        if not isinstance(sequences, pd.DataFrame) or sequence not in sequences.columns:
            raise ValueError(
                f"sequence={sequence!r} must name a column of a long DataFrame, and sequences has none such."
            )
        if (unnamed := sequences[sequence].isna()).any():
            rows = np.flatnonzero(unnamed).tolist()
            raise ValueError(
                f"Column {sequence!r} is missing at rows {listing(rows)}. Name their sequence or drop them."
            )
        groups = sequences.groupby(sequence, sort=False, observed=True)
        return [(plain(key), group.drop(columns=sequence)) for key, group in groups]
    if isinstance(sequences, Mapping):
        return list(sequences.items())
    if isinstance(sequences, list | tuple):
        return [(0, sequences)] if sequences and _is_one_table(sequences, width) else list(enumerate(sequences))
    if not hasattr(sequences, "ndim"):
        raise ValueError(f"sequences must be a list of (steps, columns) arrays or a DataFrame, got {sequences!r:.80}.")
    stacked = sequences.ndim > 2 or (
        isinstance(sequences, np.ndarray) and sequences.dtype == object and sequences.ndim == 1
    )
    return list(enumerate(sequences)) if stacked else [(0, sequences)]


def _is_one_table(items: Sequence[Any], width: int | None) -> bool:
    """Whether a list holds steps. Lists of numbers may also be sequences of one column each."""
    if np.isscalar(items[0]):
        return True
    if not all(
        isinstance(each, list | tuple | np.ndarray) and np.size(each[:1]) == 1 == np.ndim(each[:1]) for each in items
    ):
        return False
    if len(sizes := set(map(len, items))) > 1 or width is not None:
        return sizes == {width}
    if _MIN_STEPS <= (size := sizes.pop()) < len(items) and not isinstance(items[0], np.ndarray):
        raise ValueError(
            f"sequences holds {len(items):,} lists of {size} numbers, which may be steps or sequences. Pass "
            "numpy.array(sequences) for steps, and numpy.array(sequences)[..., None] for sequences."
        )
    return size < min(_MIN_STEPS, len(items))


def _table(steps: Any, name: str, columns: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        values = as_matrix(
            steps if columns else by_position(steps), name, columns, vector_is_column=True, allow_missing=True
        )
    except ValueError as error:
        hint = " If it names the sequences, pass its name as sequence=." if "real numbers" in str(error) else ""
        raise ValueError(f"{error}{hint}") from None
    present = ~np.isnan(values).all(1)
    return values[present], present


def _frames(steps: Any, name: str, shape: tuple[int, ...] | None) -> tuple[np.ndarray, np.ndarray]:
    frames = as_array(steps, name)
    present = np.ones(len(frames), bool)
    if frames.dtype.kind == "f":
        present = ~np.isnan(frames).reshape(len(frames), -1).all(1)
        frames = frames[present]
    return as_images(frames, name, shape if shape and len(shape) > 1 else None), present
