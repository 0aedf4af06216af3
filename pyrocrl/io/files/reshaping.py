"""Turn, stack and join tables, and hint where a table lies on its side."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.columns import arrange
from pyrocrl.io.files.names import as_texts, folded, locate
from pyrocrl.io.files.records import Data, Request, Table, require
from pyrocrl.io.matrices import is_anndata

_VARIABLES = re.compile(
    r"gene|feature|prote|transcript|probe|metabol|pept|otu|asv|tax|wave|channel|symbol|ENS\w*\d", re.I
)


def hint_at_turning(data: Data, request: Request) -> None:
    (height, width, *more), first = data.X.shape, [*data.rows.iloc[:1, :1].items()]
    named = any(_VARIABLES.match(name) or _VARIABLES.match(cells[0]) for name, cells in first)
    if not (more or request.transpose or is_anndata(data.X)) and (width > 2 * height or named and width > 2):
        data.notes.append(
            f"Read {height:,} samples of {width:,} features. If the columns are the samples, pass --transpose."
        )


def transposed(table: Table, request: Request) -> Table:
    """The first column names the features, if it holds no measurements."""
    first = table.headings[0]
    names = table.columns[0].dtype == object or first != table.names[0] or _VARIABLES.match(first)
    others = [name for name in request.exclude if name in table.names]  # the rest of them name features
    data = arrange(
        table, Request(id=first if names else None, exclude=others, missing=request.missing, decimal=request.decimal)
    )
    if len(data.left_out) > bool(names):
        request.notes.append(
            f"Left out the columns {listing(list(data.left_out)[bool(names) :])}, which are no samples."
        )
    variables = data.rows[first].tolist() if names else [f"x{j}" for j in range(len(data.X))]
    columns = [np.array(data.features, object), *data.X.to_numpy()]
    return Table(
        [request.id or "sample", *variables], columns, np.arange(1, len(columns[0]) + 1), "sample", gone=others
    )


def stacked(tables: Mapping[Path, Table], label: str) -> Table:
    """One under another, with each file's name as the column ``label`` unless they have such a column."""
    (top, first), sizes = next(iter(tables.items())), [len(table.lines) for table in tables.values()]
    parts, matrices, wanted = [], [table.matrix for table in tables.values()], list(map(folded, first.headings))
    for file, table in tables.items():
        found = dict(zip(map(folded, table.headings), table.columns, strict=True))
        if (odd := found.keys() ^ set(wanted)) or np.shape(table.matrix)[1:] != np.shape(first.matrix)[1:]:
            raise ValueError(f"{file} and {top} differ in their columns {sorted(odd)[:8]}. Name files of one kind.")
        parts.append(table.columns if table.names == first.names else [found[name] for name in wanted])
    columns = dict(enumerate(np.concatenate(each) for each in zip(*parts, strict=True)))
    if is_anndata(first.matrix):
        first.matrix = require("anndata", "h5ad").concat([each.to_memory() for each in matrices], index_unique="-")
    elif first.matrix is not None:
        first.matrix = sparse.vstack(matrices, "csr") if sparse.issparse(first.matrix) else np.concatenate(matrices)
    stems = [file.name.removesuffix(".gz").rsplit(".", 1)[0] for file in tables]
    stems = stems if len(set(stems)) == len(stems) else [file.parent.name or str(file) for file in tables]
    if folded(label) not in wanted:
        first.names, columns[-1] = [*first.names, label], np.repeat(stems, sizes).astype(object)
    lines = np.array([f"{line} of {file}" for file, table in tables.items() for line in table.lines])
    return replace(first, columns=[*columns.values()], lines=lines, marks={m for t in tables.values() for m in t.marks})


def joined(table: Table, sheet: Table, request: Request) -> Table:
    """With the columns of a sheet that describes the rows. They are matched by name, or in order if they have none."""
    own = [
        as_texts(column)
        for name, column in zip(table.names, table.columns, strict=True)
        if column.dtype == object or name == request.id
    ]
    own = [column for column in own if pd.Index(column).is_unique or "file" in table.names]
    keys = [pd.Index(as_texts(column)) for column in sheet.columns]
    pairs = [(key.get_indexer(column), j, column) for column in own for j, key in enumerate(keys) if key.is_unique]
    at, key, column = max(pairs, key=lambda pair: (pair[0] >= 0).sum(), default=(np.arange(len(sheet.lines)), -1, None))
    if (column is None and (own or len(at) != len(table.lines))) or (at < 0).any():
        lost = "each row, once" if column is None else listing(column[at < 0].tolist())
        raise ValueError(
            f"The sheet of --samples must name {lost}. Correct it or, if the samples are columns, pass --transpose."
        )
    new = [j for j, name in enumerate(sheet.headings) if j != key and name not in table.names]
    table.described = [sheet.headings[j] for j in new]
    return replace(
        table, names=[*table.names, *table.described], columns=[*table.columns, *(sheet.columns[j][at] for j in new)]
    )


def labelled(table: Table, request: Request) -> Table:
    """The rows that have every label which was asked for."""
    names = locate([*filter(None, (request.env, request.domain, request.sequence))], table.headings)
    kept = np.all([np.ones(len(table.lines)), *(as_texts(table.columns[j]) != "" for j in names.values())], 0)
    request.notes.append(f"Left out {(~kept).sum():,} rows without a label. pyrocrl transform gives their factors.")
    return table if kept.all() else table.take(kept)
