"""The values of factors that were measured on some rows."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyrocrl.io.arrays import as_matrix, as_tensor, column_names, listing
from pyrocrl.io.matrices import annotations, named_column

MIN_ROWS = 5
_SITES = ("rows", "hidden causes")

# The centre and spread of each measured factor, by its name.
Units = Mapping[str, tuple[float, float]]


def named_columns(measured: Any) -> list[Hashable]:
    """The columns of ``X`` that ``measured`` names, if that is what it does."""
    names = [measured] if isinstance(measured, str) else measured if isinstance(measured, list | tuple) else []
    return list(names) if all(isinstance(name, str) for name in names) else []


def measured_table(X: Any, measured: Any, num_rows: int) -> pd.DataFrame:
    """A column for each factor and a row for each of ``X``. Two indexed tables are matched by their index."""
    if names := named_columns(measured):
        measured = pd.concat([named_column(X, name, "measured") for name in names], axis=1)
    elif isinstance(measured, Mapping):
        try:
            measured = pd.DataFrame({name: _column(values) for name, values in measured.items()})
        except ValueError as error:
            raise ValueError(f"measured needs a value for each row under each name, NaN if unknown: {error}") from error
    elif isinstance(measured, pd.Series):
        measured = measured.to_frame(0 if measured.name is None else measured.name)
    if isinstance(measured, pd.DataFrame):
        measured = _aligned(measured, annotations(X), num_rows)
    values = as_matrix(measured, "measured", vector_is_column=True, allow_missing=True)
    if len(values) != num_rows:
        raise ValueError(
            f"measured has {len(values)} rows, but X has {num_rows}. Give it a row for each, with NaN where nothing "
            "was measured, or give both as DataFrames whose indexes name the rows."
        )
    return pd.DataFrame(values, columns=column_names(measured) or [f"z{j}" for j in range(values.shape[1])])


def learn_units(table: pd.DataFrame) -> dict[str, tuple[float, float]]:
    for name, column in table.items():
        if name in _SITES:
            raise ValueError(f"{name!r} cannot name a measured factor, since it is a site of the model. Rename it.")
        if column.count() < MIN_ROWS or column.nunique() < 2:
            raise ValueError(
                f"measured has {column.count()} values of {name!r}, {column.nunique()} of them distinct. It needs at "
                f"least {MIN_ROWS} that are not all the same. Measure more rows, or leave the column out."
            )
    return {str(name): (float(column.mean()), float(column.std())) for name, column in table.items()}


def standardized(table: pd.DataFrame, units: Units) -> Tensor:
    """A factor that the table lacks is unknown in every row."""
    if unknown := [name for name in table if name not in units]:
        raise ValueError(f"measured has {listing(unknown)}, but fit was given {listing(list(units))}. Pass those.")
    centre, spread = np.array(list(units.values())).T
    return as_tensor((table.reindex(columns=list(units)).to_numpy(float) - centre) / spread)


def _column(values: Any) -> Any:
    return values if isinstance(values, pd.Series) else np.asarray(values)


def _aligned(measured: pd.DataFrame, table: pd.DataFrame | None, num_rows: int) -> pd.DataFrame:
    """An index that only counts from 0 names no rows, so a table with one goes by position."""
    counts = measured.index.equals(pd.RangeIndex(len(measured)))
    if table is None or measured.index.equals(table.index) or (counts and len(measured) == num_rows):
        return measured
    if counts and isinstance(measured.index, pd.RangeIndex) and not isinstance(table.index, pd.RangeIndex):
        return measured
    if not (measured.index.is_unique and table.index.is_unique and measured.index.isin(table.index).all()):
        raise ValueError(
            "The index of measured does not name rows of X, each once. Give it X's index, or pass its values as an "
            "array or a dict with a row for each of X's."
        )
    return measured.reindex(table.index)
