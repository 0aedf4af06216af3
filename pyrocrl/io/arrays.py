"""The one check on numeric input."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse


def column_names(X: Any) -> list[str] | None:
    """A DataFrame's column names, if they are all text, as scikit-learn counts names."""
    if not isinstance(X, pd.DataFrame) or not all(isinstance(name, str) for name in X.columns):
        return None
    repeated = [name for name, count in Counter(X.columns).items() if count > 1]
    if repeated:
        raise ValueError(f"Column names {listing(repeated)} appear more than once. Give each column its own name.")
    return [str(name) for name in X.columns]


def as_matrix(
    X: Any,
    name: str = "X",
    columns: Sequence[str] | None = None,
    vector_is_column: bool = False,
    allow_missing: bool = False,
) -> np.ndarray:
    """Return an array, tensor or DataFrame as a finite ``(rows, columns)`` float array, which may share its memory.

    With ``columns``, a DataFrame's columns are matched to them by name, in any order. ``allow_missing`` lets NaN pass.
    """
    names = column_names(X)
    if columns is not None and names is not None:
        X, names = _select(X, names, columns, name), list(columns)
    values = as_array(X, name)
    if values.ndim == 1 and vector_is_column:
        values = values[:, None]
    if values.ndim != 2:
        raise ValueError(
            f"{name} must have shape (rows, columns), got shape {values.shape}. Reshape your data: "
            f"{name}.reshape(1, -1) for a single row, {name}.reshape(len({name}), -1) to flatten each row."
        )
    if values.size == 0:
        raise ValueError(f"{name} is empty: it has shape {values.shape}. Pass at least one row and one column.")
    if values.dtype not in (np.float32, np.float64):
        values = np.stack([_as_numbers(column, name, names[j] if names else j) for j, column in enumerate(values.T)], 1)
    finite = ~np.isinf(values) if allow_missing else np.isfinite(values)
    if not finite.all():
        row, column = np.argwhere(~finite)[0]
        kind = "NaN (a missing value)" if np.isnan(values[row, column]) else "an infinite value"
        raise ValueError(
            f"{name} has {kind} at row {row}, column {names[column] if names else int(column)!r}, and "
            f"{np.count_nonzero(~finite)} non-finite cells in all. "
            + (
                "Replace them, with NaN if they are unknown."
                if allow_missing
                else "Drop those rows or fill the cells in."
            )
        )
    return values


def as_tensor(values: np.ndarray, dtype: Any = np.float32) -> torch.Tensor:
    """Copy an array into a tensor; read-only, reversed and Fortran-ordered arrays cannot be shared with torch."""
    return torch.from_numpy(np.array(values, dtype=dtype, order="C"))


def listing(items: Sequence[Any], limit: int = 8) -> str:
    """Show the first few items in a message."""
    shown = ", ".join(map(repr, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def _select(frame: pd.DataFrame, names: Sequence[str], columns: Sequence[str], name: str) -> pd.DataFrame:
    problems = [
        f"{what} {listing(sorted(found))}"
        for what, found in (("lacks", set(columns) - set(names)), ("has the unknown", set(names) - set(columns)))
        if found
    ]
    if problems:
        raise ValueError(f"{name} has other columns than expected: it {' and '.join(problems)}. Pass the same columns.")
    return frame[list(columns)]


def as_array(X: Any, name: str) -> np.ndarray:
    if sparse.issparse(X):
        raise ValueError(f"{name} is a sparse matrix, which is not supported. Pass {name}.toarray().")
    if isinstance(X, torch.Tensor):
        X = X.detach().cpu()
        return (X.float() if X.dtype == torch.bfloat16 else X).numpy()
    if isinstance(X, np.ma.MaskedArray):
        return np.ma.filled(X.astype(float), np.nan)
    try:
        return np.asarray(X)
    except ValueError as error:
        raise ValueError(f"The rows of {name} have different lengths. Give every row the same columns.") from error


def _as_numbers(column: np.ndarray, name: str, label: str | int) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.astype(float)
    missing = pd.isna(column)
    for row, value in enumerate(column.tolist() if column.dtype.kind not in "mM" else column.astype(str).tolist()):
        if not missing[row] and (isinstance(value, str | bytes | complex) or not hasattr(value, "__float__")):
            raise ValueError(
                f"{name} must hold real numbers, but column {label!r} has {value!r} at row {row}. "
                "Convert the column to numbers, or leave it out if it is text, a date or a label."
            )
    return np.where(missing, np.nan, column).astype(float)
