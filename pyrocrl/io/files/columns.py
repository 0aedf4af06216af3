"""Give each column of a table its job: feature, label, id, or none."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.bookkeeping import (
    TALLY,
    bookkeeping,
    is_shuffled_time,
    named_like_bookkeeping,
    named_like_label,
    words_of,
)
from pyrocrl.io.files.names import as_labels, as_text, as_texts, folded, locate, same_name, with_patterns
from pyrocrl.io.files.numbers import PADDED, as_numbers, holds_numbers, marks_in, readings, refuse_codes, sample
from pyrocrl.io.files.records import UNNAMED, Data, Request, Table

Columns = dict[str, np.ndarray]

_VALUE = re.compile("values?$", re.IGNORECASE)
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def table_of(frame: pd.DataFrame, matrix: object = None) -> Table:
    """A DataFrame's cells. Its index becomes the first columns unless it only counts the rows."""
    counts_rows = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    levels = [] if counts_rows else map(frame.index.get_level_values, range(frame.index.nlevels))
    parts = [*((level.name, level) for level in levels), *frame.items()]
    cells = (part.to_numpy() if part.dtype.kind in "iuf" else part.astype(object).to_numpy() for _, part in parts)
    names = ["_".join(filter(None, map(as_text, n if isinstance(n, tuple) else [n]))) for n, _ in parts]
    columns = [as_texts(column) if column.dtype == object else column for column in cells]
    groups = [name for name, (_, part) in zip(names, parts, strict=True) if part.dtype == "category"]
    return Table(names, columns, np.arange(1, len(frame) + 1), matrix=matrix, categories=[*map(folded, groups)])


def arrange(table: Table, request: Request) -> Data:
    """Split a table into its features and what is carried beside them."""
    request = with_patterns(request, table.names)
    columns, indexes, twins = name_columns(table, request)
    texts = (column for name, column in columns.items() if column.dtype == object and name not in request.roles)
    table.marks |= marks_in(cell for column in texts if holds_numbers(column) for cell in sample(column))
    labels = {name: pd.factorize(columns[name])[0] for name in (request.env, request.domain) if name}
    chosen, tracked = {*(request.features or ()), *request.include}, {"x", "y"} <= {name[-1:] for name in columns}
    found: dict[str, np.ndarray | str] = dict.fromkeys(table.described, "from the sheet of --samples")
    excluded = {*map(folded, request.exclude)}
    shared = [name for name, (heading, _) in twins.items() if folded(heading) in excluded]
    found |= dict.fromkeys([*request.exclude, *shared], "given to --exclude")
    found |= {name: f"given to {flag}" for name, flag in request.roles.items()}
    for name, column in columns.items():
        if name in chosen:
            found[name] = _numbers(table, name, column, request)
        elif name not in found and is_shuffled_time(name, column, columns.get(request.sequence or request.env or "")):
            found[name], indexes = "a time: so named, and in equal steps", indexes | {name}
        elif request.features is not None or name in indexes:
            found.setdefault(name, "not among the features asked for" if request.features else "the index")
        elif tracked and words_of(name)[-1:] in (["score"], ["likelihood"], ["confidence"], ["conf"], ["visibility"]):
            found.setdefault(name, "a tracker's confidence, by its name")
        elif name not in found:
            found[name] = _measurements(table, name, column, labels, request)
    left_out = {name: why for name in columns if isinstance(why := found[name], str)}
    if not (features := [name for name in request.features or columns if name not in left_out]):
        reasons = "; ".join(f"{name!r} is {why}" for name, why in list(left_out.items())[:6])
        raise ValueError(
            f"No column holds measurements ({reasons}). Pass --features or, if misread, --sep or --header."
        )
    for heading, _ in twins.values():
        if (places := [j for name, (each, j) in twins.items() if each == heading and name not in left_out])[1:]:
            raise same_name(heading, places)
    if tallies := [name for name in left_out if TALLY.fullmatch(name)]:
        request.notes.append(f"Left out {listing(tallies)}, which count the reads that belong to no gene.")
    values = np.stack([found[name] for name in features])
    if len(features) > 1 and all(_ends_in_total(column) for column in values):
        request.notes.append(f"Skipped {table.unit} {table.lines[-1]}, which is the sum of those above it.")
        return arrange(table.take(slice(-1)), request)
    data = _described(table, {name: columns[name] for name in left_out}, indexes, request)
    data.X = pd.DataFrame(values.T, columns=features, copy=False)
    if len(features) < 7 and not request.features:
        _refuse_long_form(data.X, data.rows.drop(columns=[*request.roles, *request.exclude], errors="ignore"))
    for name, column in [*data.X.items(), *(() if data.measured is None else data.measured.items())]:
        refuse_codes(table, name, column.to_numpy(), request)
    for name in filter(None, [*request.covariates, request.size_factors]):
        data.X[name] = as_covariate(table, name, columns[name], request)
    ids = [request.id] if request.id else [name for name in data.rows if name not in request.roles][:1]
    if ids and ids[0] in data.rows and data.rows[ids[0]].is_unique:
        data.X.index = pd.Index(data.rows[ids[0]])
    return replace(data, features=features, left_out=left_out)


def beside(table: Table, request: Request) -> Data:
    """A matrix, with the table that only describes its rows."""
    request = replace(request, features=None, include=(), exclude=())
    return _described(table, *name_columns(table, request)[:2], request)


def name_columns(table: Table, request: Request) -> tuple[Columns, set[str], dict[str, tuple[str, int]]]:
    """Give every column a name of its own, spelled as it was asked for.

    Also return the names of the index, and the heading and position of each column that shares its heading.
    """
    uses, twins = Counter(table.headings), dict[str, tuple[str, int]]()
    repeated = {folded(name) for name, count in uses.items() if count > 1}
    asked = [name for name in request.names if name not in request.exclude or folded(name) not in repeated]
    spelled = {position: name for name, position in locate(asked, table.headings).items()}
    columns, indexes = Columns(), set[str]()
    for j, (heading, column) in enumerate(zip(table.headings, table.columns, strict=True)):
        unnamed, name = UNNAMED.fullmatch(table.names[j]), spelled.get(j, heading)
        name = f"{name} ({j + 1})" if name in columns else name
        twins |= {name: (heading, j)} if uses[heading] > 1 else {}
        if not unnamed or sample(column):
            indexes |= {name} if unnamed and len(indexes) == len(columns) else set()
            columns[name] = column
    return columns, indexes, twins


def as_covariate(table: Table, name: str, column: np.ndarray, request: Request) -> np.ndarray:
    """Text for a covariate that names groups, and floats for one that is a quantity."""
    if name != request.size_factors:
        worded = len(cells := set(sample(column))) <= 20 and not all(map(readings, cells))
        worded |= folded(name) in table.categories
        if worded or _is_code(column) or not holds_numbers(column) or named_like_label(name) and _is_label(column):
            return as_labels(table, name, column, request)
        request.notes.append(f"The covariate {name!r} is read as a quantity. If it names groups, write them as words.")
    return as_numbers(table, name, column, request)


def _described(table: Table, others: Columns, indexes: set[str], request: Request) -> Data:
    """The ids, labels, doses and measured factors among the columns that are no features."""
    rows, codes, roles = Columns(), list[str](), request.roles
    for name, column in others.items():
        if name in (request.env, request.domain, request.sequence, request.groups):
            rows[name] = as_labels(table, name, column, request)
        elif name in roles or name in indexes or not holds_numbers(column) or _why_bookkeeping(name, column):
            rows[name] = as_texts(column)
        elif len(codes) <= 10 and _is_label(column):  # more columns than that of whole numbers are counts
            rows[name], codes = as_texts(column), [*codes, name]
    rows = {name: text for name, text in rows.items() if any(text) and (len(codes) <= 10 or name not in codes)}
    numbers = {name: _numbers(table, name, others[name], request) for name in (*request.measured, request.dose) if name}
    data = Data(table.matrix, pd.DataFrame(rows, range(len(table.lines)), dtype=object), notes=request.notes)
    data.env, data.domain, data.groups = (
        rows.get(name or "") for name in (request.env, request.domain, request.groups)
    )
    data.dose = numbers.get(request.dose or "")
    data.measured = pd.DataFrame({name: numbers[name] for name in request.measured}) if request.measured else None
    return replace(data, left_out={name: f"given to {flag}" for name, flag in roles.items()})


def _measurements(table: Table, name: str, column: np.ndarray, labels: Columns, request: Request) -> np.ndarray | str:
    """A column's values, or the reason why it is no feature."""
    if TALLY.fullmatch(name):
        return "a read counter's tally"
    if not holds_numbers(column, request.missing):
        return f"text, such as {cells[0]!r:.30}" if (cells := sample(column, request.missing)) else "empty"
    if (named_like_bookkeeping(name) or _is_code(column)) and (reason := _why_bookkeeping(name, column)):
        return reason  # an id may have the odd letter in it
    values = as_numbers(table, name, column, request)
    if len(values) >= 20 and not np.ptp(values):
        return "constant"
    for label, codes in labels.items():
        (each := np.empty(codes.max() + 1))[codes] = values
        if len(codes) >= max(20, 3 * len(each)) and (each[codes] == values).all():
            return f"the same in all rows that share their {label!r}"
    return "empty" if np.isnan(values).all() else bookkeeping(name, values) or values


def _refuse_long_form(X: pd.DataFrame, rows: pd.DataFrame) -> None:
    """One feature holds the values, and any others are keys: they repeat, and span a grid with a row in each cell."""
    table = pd.concat([rows, X], axis=1)
    repeating = {name: size for name, size in table.nunique().items() if 1 < size <= len(table) / 2}
    for value in X:
        keys, others = [name for name in repeating if name != value], {*X} - {value}
        named = _VALUE.match(value) and len(others) < 2 and len({*keys} - others) > 1
        unique = len(keys) > 1 and others <= {*keys} and not table.duplicated(keys).any()
        cells = (repeating[key] * (~table.duplicated([*{*keys} - {key}])).sum() for key in keys)
        if named or unique and (not others or min(cells) <= 1.25 * len(table)):
            raise ValueError(
                f"The table is in long form: {value!r} holds the values, and {keys} say whose. Pivot it to a row for "
                "each sample and a column for each feature, as pandas.pivot does, or pass --features."
            )


def _why_bookkeeping(name: str, column: np.ndarray) -> str | None:
    reason = bookkeeping(name, pd.to_numeric(column, errors="coerce").astype(float))
    return reason or ("a code, with leading zeros" if _is_code(column) else None)


def _is_code(column: np.ndarray) -> bool:
    texts = list(map(str, column[:5000])) if column.dtype == object else []
    return any(map(PADDED.fullmatch, texts)) and not any("." in text or "," in text for text in texts)


def _is_label(column: np.ndarray) -> bool:
    distinct = {as_text(cell) for cell in sample(column)}
    return len(distinct) <= 50 and not any("." in text or "," in text for text in distinct)


def _numbers(table: Table, name: str, column: np.ndarray, request: Request) -> np.ndarray:
    """Of a column that was asked for, which may be one of true and false."""
    if column.dtype == object and all(as_text(cell).lower() in _TRUTH for cell in sample(column)):
        column = np.array([_TRUTH.get(text.lower(), text) for text in as_texts(column)], dtype=object)
    return as_numbers(table, name, column, request)


def _ends_in_total(values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.count_nonzero(values) > 10 and np.isclose(np.nansum(values[:-1]), values[-1], 1e-4, 0))
