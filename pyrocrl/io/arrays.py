"""The one check on numeric input, and the conversion of other libraries' containers to those that it knows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
import xarray as xr
from PIL import Image
from scipy import sparse

from pyrocrl.io.frames import pixels_of
from pyrocrl.io.stored import chunk_blocks

# The most names in a line that is meant to show them all.
MAX_NAMES = 40
_KNOWN = (np.ndarray, pd.DataFrame, pd.Series, pd.Index, torch.Tensor, str, int, float, type(None))


def column_names(X: Any) -> list[str] | None:
    """A DataFrame's column names as text, unless they only count from 0. Wavelengths are names too."""
    if not isinstance(X, pd.DataFrame) or list(X.columns) == list(range(X.shape[1])):
        return None
    names = list(map(_as_name, X.columns))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Column names {listing(repeated)} appear more than once. Give each column its own name.")
    return names


def by_position(X: Any) -> Any:
    """For a model whose columns have no names: a DataFrame whose columns were numbered, and then shuffled, in order."""
    shuffled = isinstance(X, pd.DataFrame) and column_names(X) and set(X.columns) == set(range(X.shape[1]))
    return X[list(range(X.shape[1]))] if shuffled else X


def _as_name(label: Any) -> str:
    if isinstance(label, tuple):
        return "_".join(filter(None, map(_as_name, label)))
    return str(label).removesuffix(".0") if isinstance(label, float | np.floating) else str(label)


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
    if columns is not None and names is None and isinstance(X, pd.DataFrame) and {*map(str, X.columns)} == {*columns}:
        names = list(map(str, X.columns))
    if (order := column_order(names, columns, name)) is not None:
        X, names = X.iloc[:, order], list(columns or ())
    values = as_array(X, name)
    if values.ndim == 1 and vector_is_column:
        values = values[:, None]
    check_shape(values.shape, name)
    if values.dtype.kind in "biuf":
        values = values if values.dtype in (np.float32, np.float64) else values.astype(float)
    else:
        values = np.stack([_as_numbers(column, name, names[j] if names else j) for j, column in enumerate(values.T)], 1)
    check_cells(values, name, names, allow_missing)
    return values


def check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"{name} must have shape (rows, columns), got shape {shape}. Reshape your data: "
            f"{name}.reshape(1, -1) for a single row, {name}.reshape(len({name}), -1) to flatten each row."
        )
    if 0 in shape:
        raise ValueError(
            f"{name} is empty: it has 0 {'feature' if shape[0] else 'row'}(s) (shape={shape}) while a minimum of 1 is "
            "required. Pass at least one row and one column."
        )


def check_cells(values: Any, name: str, names: Sequence[str] | None, allow_missing: bool) -> None:
    """Refuse infinities, and NaN unless it is allowed. The rows are read a block at a time."""
    first, count = None, 0.0
    for start, block in blocks(values):
        if (bad := np.isinf(block) if allow_missing else ~np.isfinite(block)).any():
            row, column = np.argwhere(bad)[0].tolist()
            first, count = first or (start + row, column, block[row, column]), count + float(bad.sum())
    if first is not None:
        row, column, value = first
        raise ValueError(
            f"{name} has {'NaN (a missing value)' if np.isnan(value) else 'an infinite value'} at row {row}, column "
            f"{names[column] if names else column!r}, and {count:.0f} non-finite cells in all. "
            + ("Replace them, with NaN if they are unknown." if allow_missing else "Drop those rows or fill them in.")
        )


def blocks(values: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Each block of rows, with the position of its first."""
    return ((rows.start, values[rows]) for rows in chunk_blocks(values.shape))


def as_tensor(values: np.ndarray, dtype: Any = np.float32) -> torch.Tensor:
    """Copy an array into a tensor; read-only, reversed and Fortran-ordered arrays cannot be shared with torch."""
    return torch.from_numpy(np.array(values, dtype=dtype, order="C"))


def listing(items: Sequence[Any], limit: int = 8, show: Callable[[Any], str] = repr) -> str:
    """Show the first few items in a message."""
    shown = ", ".join(map(show, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def column_order(names: Sequence[str] | None, columns: Sequence[str] | None, name: str) -> np.ndarray | None:
    """Where each of the expected ``columns`` is among ``names``, unless they are in order or either is unknown."""
    if columns is None or names is None or list(names) == list(columns):
        return None
    problems = [
        f"{what} {listing(sorted(found))}"
        for what, found in (("lacks", set(columns) - set(names)), ("has the unknown", set(names) - set(columns)))
        if found
    ]
    if problems:
        raise ValueError(f"{name} has other columns than expected: it {' and '.join(problems)}. Pass the same columns.")
    return pd.Index(names).get_indexer(columns)


def as_array(X: Any, name: str) -> np.ndarray:
    if sparse.issparse(X):
        raise ValueError(f"{name} is a sparse matrix, which is not supported. Pass {name}.toarray().")
    if isinstance(X, torch.Tensor):
        X = X.detach().cpu()
        return (X.float() if X.dtype == torch.bfloat16 else X).numpy()
    if isinstance(X, np.ma.MaskedArray):
        return np.ma.filled(X.astype(float), np.nan)
    if isinstance(X, pd.DataFrame) and all(kind.kind in "biuf" for kind in X.dtypes) and X.dtypes.nunique() > 1:
        return X.to_numpy(float, na_value=np.nan)  # mixed types would otherwise become objects
    try:
        return np.asarray(X)
    except ValueError as error:
        raise ValueError(f"The rows of {name} have different lengths. Give every row the same columns.") from error


def _as_numbers(column: np.ndarray, name: str, label: str | int) -> np.ndarray:
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold real numbers. Pass the parts as columns.")
    missing = pd.isna(column)
    for row, value in enumerate(column.tolist() if column.dtype.kind not in "mM" else column.astype(str).tolist()):
        if not missing[row] and (isinstance(value, str | bytes | complex) or not hasattr(value, "__float__")):
            raise ValueError(
                f"{name} must hold real numbers, but column {label!r} has {value!r} at row {row}. "
                "Convert the column to numbers, or leave it out if it is text, a date or a label."
            )
    return np.where(missing, np.nan, column).astype(float)


def familiar(value: Any) -> Any:
    """Convert polars, Arrow, xarray and Pillow objects, also in a list or dict. Anything else is returned as it is."""
    if isinstance(value, _KNOWN):
        return value
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        items = [each.item() if isinstance(each, torch.Tensor) and not each.ndim else familiar(each) for each in value]
        return items if any(new is not old for new, old in zip(items, value, strict=True)) else value
    if isinstance(value, xr.DataArray | xr.Dataset):
        return value.to_pandas() if len(value.dims) in (1, 2) else value.to_numpy()
    if isinstance(value, Mapping):
        converted = {key: familiar(each) for key, each in value.items()}
        return converted if any(converted[key] is not each for key, each in value.items()) else value
    if isinstance(value, Image.Image):
        return pixels_of(value) if value.mode in ("P", "PA") else np.asarray(value)
    if type(value).__module__.startswith("pyarrow"):
        return value.to_pandas()
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    wrapped = wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped
    return wrapped.to_pandas() if isinstance(wrapped, nw.DataFrame | nw.Series) else value
