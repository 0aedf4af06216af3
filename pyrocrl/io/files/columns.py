"""Give each column of a table its job: feature, label, id, or none."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from pyrocrl.io.files.bookkeeping import bookkeeping, named_like_bookkeeping, named_like_label
from pyrocrl.io.files.names import as_labels, as_text, as_texts, locate, same_name
from pyrocrl.io.files.numbers import as_numbers, holds_numbers, is_padded, marks_in, read_number, sample
from pyrocrl.io.files.records import Data, Request, Table

_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}
# Unused whole numbers are carried as labels unless they take many values or fill many columns, as counts do.
_MAX_LABELS, _MAX_LABEL_COLUMNS = 50, 10


def table_of(frame: pd.DataFrame) -> Table:
    """A DataFrame's cells. Its index becomes the first columns unless it only counts the rows."""
    counts_rows = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    levels = [] if counts_rows else [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    parts = [*((level.name, level) for level in levels), *frame.items()]
    columns = [
        part.to_numpy() if isinstance(part.dtype, np.dtype) and part.dtype.kind in "iuf" else _plain(part)
        for _, part in parts
    ]
    return Table([as_text(name) for name, _ in parts], columns, np.arange(1, len(frame) + 1))


def _plain(part: pd.Series | pd.Index) -> np.ndarray:
    cells = [cell if type(cell) in (int, float) else as_text(cell) for cell in part.astype(object).tolist()]
    return np.array(cells, dtype=object)


def arrange(table: Table, request: Request) -> Data:
    """Split a table into its features and what is carried beside them."""
    columns, indexes = _name_columns(table, request)
    texts = (column for name, column in columns.items() if column.dtype == object and name not in request.roles)
    table.marks |= marks_in(cell for column in texts if holds_numbers(column) for cell in sample(column))
    features, left_out = {}, {}
    chosen, excluded = {*(request.features or ()), *request.include}, set(request.exclude)
    for name, column in columns.items():
        if name in request.roles or name in excluded:
            left_out[name] = f"given to {request.roles.get(name, '--exclude')}"
        elif name in chosen:
            features[name] = as_numbers(table, name, _ones_and_zeros(column), request.missing, request.decimal)
        elif request.features is not None:
            left_out[name] = "not among the features asked for"
        elif isinstance(found := _measurements(table, name, column, name in indexes, request), str):
            left_out[name] = found
        else:
            features[name] = found
    if not features:
        reasons = "; ".join(f"{name!r} is {why}" for name, why in list(left_out.items())[:6])
        raise ValueError(
            f"No column holds measurements ({reasons}). Name the columns with --features or, if the table is misread, "
            "pass --sep or --header."
        )
    features = {name: features[name] for name in request.features or features}
    if _ends_in_total(list(features.values())):
        table.notes.append(f"Skipped {table.unit} {table.lines[-1]}, which is the sum of those above it.")
        return arrange(replace(table, columns=[cells[:-1] for cells in table.columns], lines=table.lines[:-1]), request)
    rows = _carried(table, {name: columns[name] for name in left_out}, indexes, request)
    X = pd.DataFrame(np.stack(list(features.values())).T, columns=list(features), copy=False)
    for name in request.covariates:
        X[name] = as_covariate(table, name, columns[name], request)
    if depth := request.size_factors:
        X[depth] = as_numbers(table, depth, columns[depth], request.missing, request.decimal)
    ids = [request.id] if request.id else [name for name in rows if name not in request.roles][:1]
    if ids and ids[0] in rows and rows[ids[0]].is_unique:
        X.index = pd.Index(rows[ids[0]])
    return replace(_described(X, rows, table, columns, request), features=list(features), left_out=left_out)


def beside(X: object, table: Table, request: Request) -> Data:
    """Pair an array with a table that only describes its rows."""
    request = replace(request, features=None, include=(), exclude=())
    columns, indexes = _name_columns(table, request)
    rows = _carried(table, columns, indexes, request)
    left_out = {name: f"given to {flag}" for name, flag in request.roles.items()}
    return replace(_described(X, rows, table, columns, request), left_out=left_out)


def _described(X: object, rows: pd.DataFrame, table: Table, columns: dict[str, np.ndarray], request: Request) -> Data:
    """``X`` with the labels, doses and measured factors that were asked for."""

    def numbers(name: str) -> np.ndarray:
        return as_numbers(table, name, _ones_and_zeros(columns[name]), request.missing, request.decimal)

    env, domain = (rows[name].to_numpy() if name else None for name in (request.env, request.domain))
    measured = pd.DataFrame({name: numbers(name) for name in request.measured}) if request.measured else None
    dose = numbers(request.dose) if request.dose else None
    return Data(X, rows, env, notes=table.notes, measured=measured, domain=domain, dose=dose)


def _carried(table: Table, columns: dict[str, np.ndarray], indexes: set[str], request: Request) -> pd.DataFrame:
    """The ids and labels among columns that are no features, as text."""
    kept, roles = {}, request.roles
    codes: list[str] = []
    for name, column in columns.items():
        if name in roles or name in indexes or not holds_numbers(column) or bookkeeping(name, _rough(column), column):
            kept[name] = column
        elif len(codes) <= _MAX_LABEL_COLUMNS and _could_be_labels(column):
            kept[name] = column
            codes.append(name)
    dropped = set(codes) if len(codes) > _MAX_LABEL_COLUMNS else set()
    texts = {
        name: as_labels(table, name, column, request.similar_labels)
        if name in (request.env, request.domain, request.sequence)
        else as_texts(column)
        for name, column in kept.items()
        if name not in dropped
    }
    return pd.DataFrame(
        {name: text for name, text in texts.items() if any(text)}, range(len(table.lines)), dtype=object
    )


def _could_be_labels(column: np.ndarray) -> bool:
    distinct = {as_text(cell) for cell in sample(column)}
    return len(distinct) <= _MAX_LABELS and not any("." in text or "," in text for text in distinct)


def _rough(column: np.ndarray) -> np.ndarray:
    """The cells that are plainly numbers, and NaN for the others."""
    values = pd.to_numeric(column, errors="coerce").astype(float)
    return np.where(np.isinf(values), np.nan, values)


def _name_columns(table: Table, request: Request) -> tuple[dict[str, np.ndarray], set[str]]:
    """Give every column a name of its own, spelled as it was asked for. Also return those of the index."""
    names: list[str] = []
    indexes: set[str] = set()
    columns = []
    for position, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        if _INDEX.fullmatch(name):
            if not sample(column):
                continue
            leading = len(indexes) == len(names)
            name = "row" if leading and not names and "row" not in table.names else f"column {position + 1}"
            indexes |= {name} if leading else set()
        names.append(name)
        columns.append(column)
    for name, position in locate(request.names, names).items():
        names[position] = name
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[name].append(position)
    for name, same in positions.items():
        if len(same) > 1 and request.features is None and sum(holds_numbers(columns[j]) for j in same) > 1:
            raise same_name(name, same)
        for j in same[1:]:
            while names[j] in positions:
                names[j] += f" ({j + 1})"
    return dict(zip(names, columns, strict=True)), indexes


def _measurements(table: Table, name: str, column: np.ndarray, is_index: bool, request: Request) -> np.ndarray | str:
    """A column's values, or the reason why it is no feature."""
    if is_index:
        return "the index, which has no heading"
    if column.dtype == object and not holds_numbers(column, request.missing):
        cells = sample(column, request.missing)
        return f"text, such as {cells[0]!r:.30}" if cells else "empty"
    if named_like_bookkeeping(name) and (reason := bookkeeping(name, _rough(column), column)):
        return reason  # an id may have the odd letter in it
    values = as_numbers(table, name, column, request.missing, request.decimal)
    return "empty" if np.isnan(values).all() else bookkeeping(name, values, column) or values


def _ones_and_zeros(column: np.ndarray) -> np.ndarray:
    if column.dtype != object or not all(as_text(cell).lower() in _TRUTH for cell in sample(column)):
        return column
    return np.array([_TRUTH.get(text.lower(), text) for text in as_texts(column)], dtype=object)


def as_covariate(table: Table, name: str, column: np.ndarray, request: Request) -> np.ndarray:
    """Text for a covariate that names groups, and floats for one that is a quantity."""
    cells = set(sample(column))
    worded = len(cells) <= 20 and not all(read_number(cell).is_number for cell in cells)
    coded = any(map(is_padded, cells)) or (named_like_label(name) and _could_be_labels(column))
    if worded or coded or not holds_numbers(column, request.missing):
        return as_labels(table, name, column, request.similar_labels)
    table.notes.append(f"The covariate {name!r} is read as a quantity. If it names groups, write them as words.")
    return as_numbers(table, name, column, request.missing, request.decimal)


def _ends_in_total(features: list[np.ndarray]) -> bool:
    """Whether the last row is a spreadsheet's sum that nobody labelled."""
    with np.errstate(all="ignore"):
        totals = (
            np.count_nonzero(values) > 10 and np.isclose(np.nansum(values[:-1]), values[-1], 1e-4, 0)
            for values in features
        )
        return len(features) > 1 and all(totals)
