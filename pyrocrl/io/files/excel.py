"""Excel workbooks."""

import re
import warnings
import zipfile
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.layout import HEAD_ROWS, count_footer, find_layout, note_gaps
from pyrocrl.io.files.names import as_text, folded
from pyrocrl.io.files.numbers import read_number
from pyrocrl.io.files.records import Request, Table, decoding, require
from pyrocrl.io.memory import check_memory

_KIND = "an xlsx workbook without a password"


def read_excel(path: Path, request: Request) -> Table:
    notes: list[str] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
        rows = _read_rows(path, request.sheet, notes)
    if not rows:
        raise ValueError("The sheet is empty. Choose another with --sheet.")
    # A table may begin in any column.
    used = sorted({j for row in rows.values() for j, cell in enumerate(row) if cell != ""})
    lines, grid = list(rows), [[row[j] if j < len(row) else "" for j in used] for row in rows.values()]
    count = HEAD_ROWS + (request.header or 0)
    layout = find_layout(_texts(grid[:count]), lines[:count], "row", request)
    lines, grid, notes = lines[layout.start :], grid[layout.start :], notes + layout.notes
    end = len(grid) - count_footer(_texts(grid[-HEAD_ROWS:]), lines[-HEAD_ROWS:], "row", notes)
    note_gaps(lines[end - 1] - lines[0] + 1 - end, notes)
    columns = [np.array(cells, dtype=object) for cells in zip(*grid[:end], strict=True)]
    return Table(layout.names, columns, np.array(lines[:end]), usual_mark=None, notes=notes)


def _texts(rows: list[list[Any]]) -> list[list[str]]:
    return [[as_text(cell) for cell in row] for row in rows]


def _read_rows(path: Path, name: str | None, notes: list[str]) -> dict[int, list[Any]]:
    """The rows of a sheet that are not empty, by their numbers."""
    openpyxl = require("openpyxl", "excel")
    with decoding(_KIND), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_memory(4 * size, "Reading this workbook", "Save the sheet as CSV or Parquet.")
    with decoding(_KIND):
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        sheet, rows, blanks = _choose_sheet(book, name, notes), {}, set()
        with decoding(_KIND):
            sheet.reset_dimensions()  # some programs state them wrongly
            for line, cells in enumerate(sheet.iter_rows(), 1):
                blanks |= {c.coordinate for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "row")}
                row = [_value(cell) for cell in cells]
                if row.count("") < len(row):
                    rows[line] = row
    if blanks:
        with decoding(_KIND), closing(openpyxl.load_workbook(path, read_only=True)) as book:
            book[sheet.title].reset_dimensions()
            cells = (cell for row in book[sheet.title].iter_rows() for cell in row if cell.data_type == "f")
            unsolved = next((cell.coordinate for cell in cells if cell.coordinate in blanks), None)
        if unsolved:
            raise ValueError(f"Cell {unsolved} has a formula but no result. Open the workbook and save it again.")
    return rows


def _value(cell: Any) -> Any:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value if type(cell.value) in (int, float) else as_text(cell.value)


def _choose_sheet(book: Any, name: str | None, notes: list[str]) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if found := [sheet for title, sheet in sheets.items() if folded(title) == folded(name)]:
            return sheets.get(name, found[0])
        raise ValueError(f"There is no sheet {name!r}. Pass one of {listing(list(sheets))} to --sheet.")
    with decoding(_KIND):
        visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
        tables = [title for title in visible if _has_numbers(sheets[title])] or [visible[0]]
    if len(tables) > 1:
        raise ValueError(f"The sheets {listing(tables)} all hold numbers. Choose one with --sheet.")
    if len(sheets) > 1:
        notes.append(f"Read the sheet {tables[0]!r}. --sheet chooses another.")
    return sheets[tables[0]]


def _has_numbers(sheet: Any) -> bool:
    sheet.reset_dimensions()
    rows = islice(sheet.iter_rows(values_only=True), HEAD_ROWS)
    return sum(any(read_number(cell).is_number for cell in row) for row in rows) > 2
