"""Columns that describe a row without being among its features: labels, covariates, doses and measured factors."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.io.arrays import as_array, as_matrix, as_tensor, column_names, listing
from pyrocrl.io.labels import ordered, plain
from pyrocrl.io.matrices import annotations, named_column
from pyrocrl.notices import warn

MAX_LEVELS = 1000
MIN_ROWS = 5
# A budget: the doses that are kept apart for one label. More are binned.
_MAX_DOSES = 12
NO_DOSE = "dose was not given to fit, so the model has no dose curve. Leave it out, or fit with it."
DOSE_WITHOUT_ENV = "dose says how much of an experiment to apply. Name the experiment in env."
_SITES = ("rows", "hidden causes")

# The centre and spread of each measured factor, by its name.
Units = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class SideColumns:
    """``levels`` holds the values of each categorical covariate, and ``units`` each numeric one's mean and spread.

    ``data`` gives the column behind each array of a user's own model, for those that were given by name.
    ``batch_shares`` is each batch's share of the training rows, where the batches are the last of the covariates.
    """

    env: Hashable | None = None
    size: Hashable | None = None
    size_unit: float = 1.0
    levels: dict[Hashable, list[Hashable]] = field(default_factory=dict)
    units: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    domain: Hashable | None = None
    data: dict[str, str] = field(default_factory=dict)
    measured: list[Hashable] = field(default_factory=list)
    dose: Hashable | None = None
    batch_shares: tuple[float, ...] = ()
    groups: Hashable | None = None

    @classmethod
    def of(cls, X: Any, env: Any, domain: Any, data: Any, covariates: Any, size: Hashable | None) -> "SideColumns":
        levels, units = {}, {}
        listed = [covariates] if isinstance(covariates, str) else [] if covariates is None else covariates
        if not isinstance(listed, Sequence) or not all(isinstance(name, Hashable) for name in listed):
            raise ValueError(f"covariates must be the name of a column, or a list of names, got {covariates!r:.80}.")
        if not isinstance(size, Hashable):
            raise ValueError("size_factors must be the name of a column. Add the values to X or X.obs, and name them.")
        env, domain = (label if isinstance(label, str) else None for label in (env, domain))
        for name in listed:
            column = _complete(X, name, "covariates")
            if name in (env, domain):
                role = "env" if name == env else "domain"
                raise ValueError(f"{name!r} is both {role} and a covariate, which would remove the labels' effects.")
            if pd.api.types.is_float_dtype(column) or pd.api.types.is_integer_dtype(column):
                values = as_matrix(column.to_frame(), "covariates")
                units[name] = (float(values.mean()), float(values.std()) or 1.0)
                continue
            levels[name] = ordered([plain(level) for level in column.unique()])
            if len(levels[name]) > min(MAX_LEVELS, len(column) // 2):
                raise ValueError(
                    f"The covariate {name!r} has {len(levels[name]):,} different values in {len(column):,} rows, and "
                    f"the limit is {MAX_LEVELS:,} or half the rows. Leave it out if it is an id, or make it numeric."
                )
            if lone := [plain(level) for level, count in column.value_counts().items() if count == 1]:
                warn(
                    f"The covariate {name!r} has only one row of {listing(lone)}, whose effect can then absorb that "
                    "row's factors. Correct the label, or merge it with another."
                )
        unit = 1.0 if size is None else float(np.median(_sizes(X, size)))
        named = {key: name for key, name in _arrays(data).items() if isinstance(name, str)}
        return cls(env, size, unit, levels, units, domain, named)

    @property
    def names(self) -> list[Hashable]:
        names = (self.env, self.domain, self.size, *self.levels, *self.units, *self.data.values(), *self.measured)
        return [name for name in (*names, self.dose, self.groups) if name is not None]

    @property
    def covariate_dim(self) -> int:
        return len(self.units) + sum(len(levels) - 1 for levels in self.levels.values()) + len(self.batch_shares)

    def read(self, X: Any) -> dict[str, Tensor]:
        """Each row's ``covariates``, which are all 0 at the first levels and the mean values, and its ``size``."""
        given = {} if self.size is None else {"size": as_tensor(_sizes(X, self.size) / self.size_unit)}
        parts = [
            (as_matrix(_complete(X, name, "covariates").to_frame(), "covariates") - centre) / spread
            for name, (centre, spread) in self.units.items()
        ]
        for name, levels in self.levels.items():
            column = _complete(X, name, "covariates").astype(object)
            codes = pd.Index(levels, dtype=object, tupleize_cols=False).get_indexer(column)
            if (codes < 0).any():
                raise ValueError(
                    f"The covariate {name!r} has the values {listing(list(column[codes < 0].unique()))}, which fit did "
                    f"not see; it saw {listing(levels)}. Fit again with those rows included."
                )
            parts.append(codes[:, None] == np.arange(1, len(levels)))
        return {**given, "covariates": as_tensor(np.hstack(parts))} if parts else given

    def with_batches(self, covariates: Tensor | None, codes: Tensor) -> Tensor:
        """Append centred indicators of the batches. A code beyond the last stands for the average batch."""
        shares = torch.tensor(self.batch_shares)
        block = torch.cat([torch.eye(len(shares)) - shares, torch.zeros(1, len(shares))])[codes]
        return block if covariates is None else torch.cat([covariates, block], 1)

    def batches_in(self, covariates: Tensor) -> Tensor:
        """The inverse of `with_batches`."""
        block = covariates[:, -len(self.batch_shares) :]
        return block.argmax(1).where(block.any(1), block.shape[1])


def read_dose(X: Any, dose: Any, num_rows: int) -> Tensor:
    """Each row's dose, from a number for all, one for each, or the name of a column. NaN stands for the full effect."""
    given = named_column(X, dose, "dose") if isinstance(dose, str) else dose
    if pd.api.types.is_list_like(given) and getattr(given, "dtype", object) == np.dtype(object):
        # The SCM takes one dose for a row. Of a dict by parts, that is their mean.
        given = [pd.Series(each, dtype=float).mean() if isinstance(each, Mapping) else each for each in given]
    values = as_matrix([given] * num_rows if np.ndim(given) == 0 else given, "dose", None, True, allow_missing=True)
    if values.shape != (num_rows, 1):
        raise ValueError(f"dose must hold one number for each of {num_rows} rows, got shape {np.shape(given)}.")
    if (rows := np.flatnonzero(values < 0)).size:
        raise ValueError(
            f"dose is negative at rows {listing(rows.tolist())}. Give the amounts themselves, not their logarithms."
        )
    return as_tensor(values[:, 0])


def binned_doses(dose: pd.Series) -> pd.Series:
    """One label's doses as they are or, if many differ, each replaced by the median of its quantile bin."""
    if (given := dose[dose > 0]).nunique() <= _MAX_DOSES:
        return dose
    bins = pd.qcut(given, _MAX_DOSES, labels=False, duplicates="drop")
    return given.groupby(bins).transform("median").combine_first(dose)


def read_data(X: Any, data: Any, num_rows: int, taken: Sequence[str]) -> dict[str, Tensor]:
    """The per-row arrays of a user's own model. Whole numbers stay so, since they may be indices."""
    tensors = {}
    for key, given in _arrays(data).items():
        name = f"data[{key!r}]"
        if key in taken:
            raise ValueError(f"{name} has a name that pyrocrl passes to the model itself. Rename it.")
        values = as_array(named_column(X, given, name) if isinstance(given, str) else given, name)
        if values.shape[:1] != (num_rows,):
            raise ValueError(f"{name} has shape {values.shape}, but X has {num_rows} rows. Give one entry for each.")
        numbers = as_matrix(values.reshape(num_rows, -1), name, allow_missing=True).reshape(values.shape)
        tensors[key] = as_tensor(values, np.int64) if values.dtype.kind in "iu" else as_tensor(numbers)
    return tensors


def _arrays(data: Any) -> Mapping[str, Any]:
    if data is not None and not (isinstance(data, Mapping) and all(isinstance(key, str) for key in data)):
        raise ValueError(f"data must be a dict from your model's argument names to arrays, got {data!r:.80}.")
    return data or {}


def _complete(X: Any, name: Hashable, argument: str) -> pd.Series:
    column = named_column(X, name, argument)
    if (rows := np.flatnonzero(column.isna())).size:
        raise ValueError(f"{argument} {name!r} is missing at rows {listing(rows.tolist())}. Fill them in or drop them.")
    return column


def _sizes(X: Any, name: Hashable) -> np.ndarray:
    sizes = as_matrix(_complete(X, name, "size_factors").to_frame(), "size_factors")[:, 0]
    if (rows := np.flatnonzero(sizes <= 0)).size:
        raise ValueError(f"size_factors {name!r} must be above 0, and is not at rows {listing(rows.tolist())}.")
    return sizes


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
