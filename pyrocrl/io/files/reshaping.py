"""Turn, stack and join tables, and hint where a table lies on its side."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.bookkeeping import ANNOTATION
from pyrocrl.io.files.columns import arrange
from pyrocrl.io.files.names import PERHAPS_NO_LABEL, as_texts, folded, locate
from pyrocrl.io.files.numbers import holds_numbers
from pyrocrl.io.files.records import Data, Request, Table, require
from pyrocrl.io.labels import NO_LABEL
from pyrocrl.io.matrices import is_anndata

_VARIABLES = re.compile(
    r"gene|feature|prote|transcript|probe|metabol|pept|otu|asv|tax|wave|channel|symbol|ENS\w*\d", re.I
)


def hint_at_turning(data: Data, request: Request) -> None:
    (height, width, *more), first = data.X.shape, [*data.rows.iloc[:1, :1].items()]
    named = any(_VARIABLES.match(name) or _VARIABLES.match(cells[0]) for name, cells in first)
    if not (more or request.transpose or request.measured or is_anndata(data.X)) and (
        width > 2 * height or named and width > 2
    ):
        data.notes.append(
            f"Read {height:,} samples of {width:,} features. If the columns are the samples, pass --transpose."
        )


def transposed(table: Table, request: Request) -> Table:
    """The first column names the features, if it holds no measurements. Their annotation is left out."""
    first = table.headings[0]
    names = table.columns[0].dtype == object or first != table.names[0] or _VARIABLES.match(first)
    # The rest of these name features.
    others, kept = ([name for name in given if name in table.names] for given in (request.exclude, request.include))
    early = table.columns[: len(table.columns) // 2]  # numbers before a column of text there describe the features too
    last_text = max((j for j, cells in enumerate(early) if not holds_numbers(cells) and any(cells)), default=0)
    notes = [name for j, name in enumerate(table.headings) if j and (j < last_text or ANNOTATION.fullmatch(name))]
    exclude, cells = [*others, *(name for name in notes if name not in kept)], (request.missing, request.decimal)
    ask = Request(id=first if names else None, exclude=exclude, include=kept, missing=cells[0], decimal=cells[1])
    data = arrange(table, ask)
    if len(data.left_out) > bool(names):
        request.notes.append(
            f"Left out the columns {listing(list(data.left_out)[bool(names) :])}, which are no samples. See --include."
        )
    variables = data.rows[first].tolist() if names else [f"x{j}" for j in range(len(data.X))]
    columns = [np.array(data.features, object), *data.X.to_numpy()]
    return Table(
        [request.id or "sample", *variables], columns, np.arange(1, len(columns[0]) + 1), "sample", gone=others + kept
    )


def stacked(tables: Mapping[Path, Table], label: str, request: Request) -> Table:
    """One under another, with each file's name as the column ``label`` unless they have such a column."""
    (top, first), sizes = next(iter(tables.items())), [len(table.lines) for table in tables.values()]
    matrices = [table.matrix for table in tables.values()]
    named = {file: dict(zip(map(folded, t.headings), t.columns, strict=True)) for file, t in tables.items()}
    names = {file: {*named[file], *getattr(table.matrix, "var_names", ())} for file, table in tables.items()}
    for file, table in tables.items():
        if (odd := names[file] ^ names[top]) and not request.shared_columns:
            raise ValueError(
                f"{file} and {top} differ in {len(odd):,} of their columns: {listing(sorted(odd), 8)}. Name files of "
                "one kind, or pass --shared-columns to keep only the columns that all have."
            )
        if len({is_anndata(each) or np.shape(each)[1:] for each in (table.matrix, first.matrix)}) > 1:
            raise ValueError(f"{file} and {top} differ in their columns. Name files of one kind.")
    shared = set.intersection(*names.values())
    if lost := set.union(*names.values()) - shared:
        request.notes.append(f"Left out {len(lost):,} columns that some files lack: {listing(sorted(lost), 8)}.")
    wanted, alike = list(map(folded, first.headings)), all(t.names == first.names for t in tables.values())
    columns = {
        j: np.concatenate([table.columns[j] if alike else named[file][name] for file, table in tables.items()])
        for j, name in enumerate(wanted)
        if name in shared
    }
    first.names = [first.names[j] for j in columns]
    if is_anndata(first.matrix):
        matrices = [each.to_memory() for each in matrices]
        first.matrix = require("anndata", "h5ad").concat(matrices, index_unique="-", merge="first")
    elif first.matrix is not None:
        first.matrix = sparse.vstack(matrices, "csr") if sparse.issparse(first.matrix) else np.concatenate(matrices)
    stems = [file.name.removesuffix(".gz").rsplit(".", 1)[0] for file in tables]
    stems = stems if len(set(stems)) == len(stems) else [file.parent.name or str(file) for file in tables]
    if folded(label) not in shared:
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
    blank = (pd.Index(as_texts(table.columns[j])).isin(["", *NO_LABEL, *PERHAPS_NO_LABEL]) for j in names.values())
    kept = ~np.any([np.zeros(len(table.lines)), *blank], 0)
    request.notes.append(f"Left out {(~kept).sum():,} rows without a label. pyrocrl transform gives their factors.")
    return table if kept.all() else table.take(kept)
