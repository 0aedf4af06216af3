"""Delimited text, and workbooks, whose sheet becomes such text."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from xopen import xopen

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.bookkeeping import named_like_bookkeeping
from pyrocrl.io.files.layout import Head, count_footer, usual_width
from pyrocrl.io.files.names import as_text, as_texts, folded
from pyrocrl.io.files.numbers import MISSING, marks_in, readings
from pyrocrl.io.files.records import TOO_LARGE, Request, Table, decoding, require
from pyrocrl.io.stored import check_memory, free_memory

_MISSING = pa.array([*MISSING, *map(str.upper, MISSING), "NaN", "None"])
# Given one letter to judge by, the first encoding that fits wins. By their looks, names among numbers get garbled.
_ENCODINGS: dict[str, Any] = {"cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252"], "steps": 1, "chunk_size": 1}


def load_text(path: Path, request: Request) -> str:
    with decoding("a text file"), xopen(path, "rb", threads=0) as file:
        content = file.read(free_memory() // 6 + 1)
    check_memory(6 * max(len(content), path.stat().st_size), "Reading this file", TOO_LARGE)
    if request.encoding:
        with decoding(f"text in --encoding {request.encoding}"):
            return content.decode(request.encoding)
    if (match := charset_normalizer.from_bytes(content, threshold=100.0, **_ENCODINGS).best()) is None:
        raise ValueError("This is not a text file in a usual encoding. Pass --encoding, or give it its own extension.")
    if match.encoding == "cp1252":
        request.notes.append("The file is not UTF-8, so it is read as cp1252. If names look wrong, pass --encoding.")
    return str(match)


def read_text(path: Path, request: Request) -> Table:
    text = load_text(path, request).replace("\0", "").replace("\ufeff", "").rstrip("\x1a")
    return _table(text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text, request.sep, request)


def read_excel(path: Path, request: Request) -> Table:
    load = require("openpyxl", "excel").load_workbook
    check_memory(30 * path.stat().st_size, "Reading this workbook", TOO_LARGE)
    with decoding("an xlsx workbook without a password"), warnings.catch_warnings(action="ignore"):
        book, formulas = load(path, data_only=True), load(path, read_only=True)
    with closing(formulas):
        sheet = _choose_sheet(book.worksheets, request)
        for cell in (cell for row in formulas[sheet.title].iter_rows() for cell in row if cell.data_type == "f"):
            if (result := sheet[cell.coordinate]).value is None and result.data_type == "n":
                raise ValueError(f"Cell {cell.coordinate} has a formula but no result. Open and save the workbook.")
    rows = list(sheet.iter_rows(min_row=1, min_col=sheet.min_column))
    typed = marks_in({as_text(cell.value) for row in rows for cell in row if cell.data_type == "s"})
    mark, text = request.decimal or ("," if typed == {","} else "."), io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows([_shown(c, mark) for c in row] for row in rows)
    return _table(text.getvalue(), "\t", request, "row", mark if "," in (mark, *typed) and len(typed) < 2 else None)


def _shown(cell: Any, mark: str) -> str:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return as_text(cell.value).replace(".", mark if type(cell.value) is float else ".")


def _choose_sheet(sheets: list[Any], request: Request) -> Any:
    def has_numbers(sheet: Any) -> bool:
        return sum(any(readings(as_text(cell)) for cell in row) for row in islice(sheet.values, 120)) > 2

    if request.sheet is None:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        found = list(filter(has_numbers, visible)) or visible[:1]
    elif not (found := [sheet for sheet in sheets if folded(sheet.title) == folded(request.sheet)][:1]):
        raise ValueError(f"There is no sheet {request.sheet!r}. Pass one of {listing([s.title for s in sheets])}.")
    if len(found) > 1:
        raise ValueError(f"The sheets {listing([s.title for s in found])} all hold numbers. Choose one with --sheet.")
    if len(sheets) > 1 and request.sheet is None:
        request.notes.append(f"Read the sheet {found[0].title!r}. --sheet chooses another.")
    return found[0]


def _rows(lines: Iterable[str], sep: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, with their line numbers."""
    spaced = (line.replace("\t", " ").strip().replace("# ", "#", 1) + "\n" for line in lines)
    reader, line = csv.reader(spaced if sep == " " else lines, delimiter=sep, skipinitialspace=True), 1
    with suppress(csv.Error):  # a cell without end, which is refused where the rows are counted
        for cells in ([*map(as_text, row)] for row in reader):
            if any(cells) and not cells[0].startswith("```"):
                yield line, cells
            line = reader.line_num + 1


def _merit(lines: list[str], sep: str) -> tuple[bool, int]:
    """Whether a separator brings out numbers, and in how many rows it gives the usual width."""
    rows = [cells for _, cells in _rows(lines, sep) if not cells[0].startswith("#")]
    cells = [cell for row in rows[len(rows) // 2 :] for cell in row[:50]]
    if not rows or (width := usual_width(rows)) < 2 or (sep == " " and any(c.endswith((",", ";")) for c in cells)):
        return False, 0
    return any(map(readings, cells)), sum(len(row) in (width, max(2, width - 1)) for row in rows)


def _table(text: str, sep: str | None, request: Request, unit: str = "line", mark: str | None = None) -> Table:
    lines = io.StringIO(text[: 2**20 + 12 * text.find("\n")]).readlines()
    lines = lines[: 120 + (request.header or 0) + sum(line[0] in "#\n" for line in lines[:5000])]
    if lines and (declared := re.fullmatch(r'"?sep=([\t -!#-~])"?[,;\s]*', lines[0], re.IGNORECASE)):
        sep, lines[0] = sep or declared[1], "\n"
    chosen = sep or max("\t;|, ", key=lambda each: (*_merit(lines, each), each in ",\t;|" and each in text[:9999]))
    head = Head(dict(_rows(lines, chosen)), unit, request)
    pairs = all(re.fullmatch(r"(-?\d+,\d+)?\s*", line) for line in lines[head.start - 1 :])
    if pairs and not (sep or head.header) and head.start > min(head.rows):
        remedy = "Pass --sep ';' for one, and --sep , for two."
        raise ValueError(f"Line {head.start} is one number with a decimal comma, or two numbers. {remedy}")
    cells, places = _cells(text, chosen, head, request)
    table = Table(head.names, [], places, unit, points_usual=chosen != ";")
    roles, top = {folded(name) for name in request.roles}, [row for n, row in head.rows.items() if n >= head.start]
    free = [j for j, name in enumerate(head.names) if folded(name) not in roles]
    table.marks = {mark} if mark else marks_in({row[j] for row in top for j in free[:200] if j < len(row)})
    mark = request.decimal or ("".join(table.marks) if table.marks or chosen == ";" else ".")
    for name, column in zip(head.names, cells.columns, strict=True):
        as_written = not name or folded(name) in roles or named_like_bookkeeping(name)
        if as_written or (values := _plain_numbers(column, mark)) is None:
            values = as_texts(pc.replace_substring_regex(column, r'^ +"(.*)" *$', r"\1").to_numpy())
        table.columns.append(values)
    return table


def _cells(text: str, sep: str, head: Head, request: Request) -> tuple[Any, np.ndarray]:
    """The table's body as text, and each row's line. Rows of another width are kept only if they lose no cell."""
    names, odd = [str(j) for j in range(len(head.names))], dict[int, str]()
    size, types = max(2**22, min(2**30, 20_000 * len(names))), dict.fromkeys(names, pa.string())
    reading = pa.csv.ReadOptions(use_threads=False, block_size=size, skip_rows=head.start - 1, column_names=names)
    parsing = pa.csv.ParseOptions(delimiter=sep, newlines_in_values=True, ignore_empty_lines=False)
    parsing.invalid_row_handler = lambda row: odd.update({row.number: row.text}) or "skip"
    with decoding("a table of delimited text"):
        content = pa.BufferReader((text if text.endswith("\n") else text + "\n").encode(errors="replace"))
        cells = pa.csv.read_csv(content, reading, parsing, pa.csv.ConvertOptions(check_utf8=False, column_types=types))
    lines = np.delete(np.arange(len(cells) + len(odd)), np.array(list(odd), int) - head.start) + head.start
    rows = {line: row for line, each in odd.items() for _, row in _rows([each], sep) if not row[0].startswith("#")}
    if rows:
        padded = zip(*((row + [""] * len(names))[: len(names)] for row in rows.values()), strict=True)
        cells = pa.concat_tables([cells, pa.table(list(map(list, padded)), names)]).take(
            np.r_[lines, [*rows]].argsort()
        )
        lines = np.sort(np.r_[lines, [*rows]])
    if (repeats := _reading(cells, head.header)).any() and head.header and not repeats.all():
        request.notes.append(f"Skipped {head.unit} {lines[repeats][0]} and any other that repeats the header.")
    if (junk := _reading(cells, []) | (repeats & ~repeats.all())).any():
        cells, lines = cells.filter(~junk), lines[~junk]
    tail = zip(*(column.to_pylist() for column in cells[-len(head.rows) :].columns[:200]), strict=True)
    lines = lines[: len(lines) - count_footer([[*map(as_text, row)] for row in tail], lines, head.unit, request)]
    needed = max((j + 1 for j, name in enumerate(head.names) if name), default=0)
    for line, row in rows.items():
        if line <= lines[-1] and (len(row) < needed or any(row[len(names) :])):
            raise head.ragged(line, row)
    for column in cells.columns if '"' in text else ():
        for index in pc.indices_nonzero(pc.greater(pc.count_substring(column, "\n"), 0)).to_pylist():
            *inner, last = column[index].as_py().split("\n")
            if index == len(cells) - 1 and not last or any(row.count(sep) >= len(names) - 1 > 0 for row in inner[1:]):
                raise ValueError(f"Line {lines[: index + 1][-1]} opens a quote that its row does not close. Close it.")
    if gaps := lines[-1] - lines[0] + 1 - len(lines):
        request.notes.append(f"Skipped rows without data inside the table ({gaps}). To keep a step, write NA in it.")
    return cells[: len(lines)], lines


def _reading(cells: Any, row: list[str]) -> np.ndarray:
    """Which rows read as ``row`` does, and are empty beyond it."""
    same = np.ones(len(cells), bool)
    for column, cell in zip(cells.columns, [*row, *[""] * cells.num_columns], strict=False):
        if not (same := same & pc.equal(pc.utf8_trim(column, ' \t\f\xa0"'), cell).to_numpy()).any():
            break
    return same


def _plain_numbers(column: Any, mark: str) -> np.ndarray | None:
    """Arrow's reading of a column, if it can read every cell and would lose no leading zeros or digits of an id."""
    if pc.any(pc.match_substring_regex(column[:120], r"^ *(0\d+|\d{16,}) *$")).as_py():
        return None
    if mark != ".":  # and without a known mark, only whole numbers pass
        *rest, letters = (column := column.combine_chunks()).buffers()
        swapped = letters.to_pybytes().translate(bytes.maketrans(b".,", b"!." if mark == "," else b"!!"))
        column = pa.chunked_array(
            [pa.Array.from_buffers(column.type, len(column), [*rest, pa.py_buffer(swapped)], offset=column.offset)]
        )
    with suppress(pa.ArrowInvalid):
        return column.cast("float64").to_numpy()
    with suppress(pa.ArrowInvalid):
        column = pc.ascii_trim_whitespace(column)
        values = pc.if_else(pc.is_in(column, _MISSING), None, column).cast("float64")
        return values.to_numpy() if values.null_count < len(values) else None
    return None
