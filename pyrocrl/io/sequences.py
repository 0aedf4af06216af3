"""Sequences in any of the forms that users hold them, checked one by one and laid end to end."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import as_array, as_matrix, column_names, listing
from pyrocrl.io.images import as_images
from pyrocrl.io.labels import plain
from pyrocrl.io.matrices import check_measured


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
    seen = ~np.isnan(data.values[:: 1 + len(data.values) // 20_000])
    if not seen.all() and len(apart := np.argwhere(np.triu(seen.T.astype(np.float32) @ seen == 0, 1))):
        warnings.warn(
            f"Columns {listing([tuple(labels[pair]) for pair in apart], 3)} are never measured in the same step, so "
            "how they vary together is guessed. If they are sampled at other times, round the times to one grid.",
            stacklevel=4,
        )
    changes = np.diff(data.values[: min(data.lengths[0], 200)], axis=0)
    if len(changes) > 5 and (
        clocks := labels[np.isclose(changes, changes[0], 1e-6, 0).all(0) & (changes[0] > 0)].tolist()
    ):
        message = f"Columns {listing(clocks)} rise evenly, like a clock, and are modelled as data."
        warnings.warn(f"{message} Name a time column in time=, or leave it out.", stacklevel=4)


def named_sequences(sequences: Any, sequence: Hashable | None) -> list[tuple[Hashable, Any]]:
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
        return [(0, sequences)] if sequences and np.isscalar(sequences[0]) else list(enumerate(sequences))
    if not hasattr(sequences, "ndim"):
        raise ValueError(f"sequences must be a list of (steps, columns) arrays or a DataFrame, got {sequences!r:.80}.")
    stacked = sequences.ndim > 2 or (
        isinstance(sequences, np.ndarray) and sequences.dtype == object and sequences.ndim == 1
    )
    return list(enumerate(sequences)) if stacked else [(0, sequences)]


def _table(steps: Any, name: str, columns: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        values = as_matrix(steps, name, columns, vector_is_column=True, allow_missing=True)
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
