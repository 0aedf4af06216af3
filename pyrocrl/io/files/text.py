"""Delimited text. The csv module finds the table's shape, and pandas parses its cells."""

import codecs
import csv
import gzip
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrocrl.io.files.bookkeeping import named_like_bookkeeping
from pyrocrl.io.files.layout import HEAD_ROWS, commonest_width, count_footer, find_layout, note_gaps, trimmed
from pyrocrl.io.files.names import as_text, folded
from pyrocrl.io.files.numbers import MISSING, marks_in, read_number
from pyrocrl.io.files.records import Request, Table, decoding
from pyrocrl.io.memory import check_memory

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TOO_LARGE = "Save the numbers as npy or h5ad, which are read from disk as needed, or keep fewer rows."
_NOT_AVAILABLE = sorted({*MISSING, *map(str.upper, MISSING), "NaN", "None"})
# What pandas may parse: no leading zeros, no marks between thousands, and only its own spellings of missing.
_PLAIN = re.compile("|".join([r"[+-]?(?!0\d)\d*([.,]\d+)?([eE][+-]?\d+)?", *map(re.escape, _NOT_AVAILABLE)]))
_HEAD_CELLS = 60_000
# Before 3.1, pandas takes three times as long to round every number exactly. It is asked to up to this many bytes.
_EXACT_SIZE = 5_000_000 if pd.__version__.startswith(("2.", "3.0.")) else 0


class _Record(NamedTuple):
    line: int
    text: str
    width: int


def read_text(path: Path, request: Request) -> Table:
    notes: list[str] = []
    lines = _decode(_load(path), request.encoding, notes).split("\n")
    sep = request.sep
    if declared := re.fullmatch(r'"?sep=([\t -!#-~])"?[,;\t ]*', lines[0], re.IGNORECASE):
        sep, lines[0] = sep or declared[1], ""
    sep = sep or _find_separator(lines)
    records = list(_records(lines, sep))
    del lines
    if not records:
        raise ValueError("The file is empty. Check the export that made it.")
    count = max(8, min(HEAD_ROWS, _HEAD_CELLS // records[len(records) // 2].width))
    count += sum(record.line < (request.header or 0) or record.text[0] == "#" for record in records[:5000])
    head = [_cells(record.text, sep) for record in records[:count]]
    layout = find_layout(head, [record.line for record in records[:count]], "line", request)
    names, body, head = layout.names, records[layout.start :], head[layout.start :]
    notes += layout.notes
    if layout.header is not None:
        heading = records[layout.header].text
        if repeats := [record.line for record in body if record.text == heading]:
            notes.append(f"Skipped line {repeats[0]}, which repeats the header ({len(repeats)} in all do).")
            body = [record for record in body if record.text != heading] or body
        names[0] = re.sub(r"^# *(?!of )(?=\w)", "", names[0])  # numpy.savetxt writes the header as a comment
    elif layout.start and not request.sep and all(re.fullmatch(r"-?\d+,\d+", record.text) for record in body[:count]):
        raise ValueError(
            f"Line {body[0].line} is one number with a decimal comma, or two numbers. Pass --sep ';' for one, and "
            "--sep , for two."
        )
    width = max(len(trimmed(names)), commonest_width(head))
    body = [record for record in body if record.width >= width or not record.text.startswith("#")] or body
    tail = body[-count:]
    footer = count_footer([_cells(record.text, sep) for record in tail], [r.line for r in tail], "line", notes)
    body = body[: len(body) - footer]
    if body[-1].line - body[0].line >= len(body):
        note_gaps(body[-1].line - body[0].line - sum(record.text.count("\n") + 1 for record in body[:-1]), notes)
    if width > len(names) and (extra := [r for r in body[:count] if any(_cells(r.text, sep)[len(names) :])]):
        raise _ragged(extra[0], len(names))
    names = [*names, *[""] * width][:width]
    content = "\n".join(_fitted(record, sep, names) for record in body).encode(errors="replace")
    numbers = np.array([record.line for record in body])
    head = [_cells(record.text, sep) for record in body[:count]]
    del records, body, tail
    table = Table(names, [], numbers, "line", usual_mark=None if sep == ";" else ".", notes=notes)
    _parse(table, content, sep, head, request)
    return table


def _load(path: Path) -> bytes:
    check_memory(6 * path.stat().st_size, "Reading this file", _TOO_LARGE)
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        packed, parts = gzip.GzipFile(fileobj=io.BytesIO(content)), [b"\0"]
        # The last four bytes give the unpacked size, but only modulo 4 GB, so the check is repeated on the way.
        stated = min(int.from_bytes(content[-4:], "little"), 1032 * len(content))
        while parts[-1]:
            check_memory(6 * max(stated, sum(map(len, parts))), "Unpacking and reading this file", _TOO_LARGE)
            with decoding("a gzip file"):
                parts.append(packed.read(1 << 26))
        content = b"".join(parts[1:])
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x89HDF", b"\x93NUMPY", b"\x89PNG", b"%PDF")):
        raise ValueError("This is not a text file. Give it the extension of its format, or export it as CSV.")
    return content


def _decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    known = encoding or next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)
    try:
        text = content.decode(known or "utf-8")
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is unknown. Use a name such as utf-8, cp1251 or gbk.") from error
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        if known:
            raise ValueError(f"Line {line} is not valid {known}. Pass the file's own --encoding.") from error
        text = content.decode("cp1252", errors="replace")
        notes.append(f"Line {line} is not UTF-8, so the file is read as cp1252. If names look wrong, pass --encoding.")
    # Dropping NUL also reads the Latin text of UTF-16 that lacks its mark.
    return text.replace("\0", "").replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _find_separator(lines: Sequence[str]) -> str:
    """The separator that cuts the most lines into equally many fields, among them numbers."""
    kept = (line for line in lines if line.strip(" \t,;|") and not line.startswith(("#", "```")))
    head = list(islice(kept, HEAD_ROWS))
    scores: dict[str, tuple[bool, int]] = {}
    head = head[: max(12, 10 * _HEAD_CELLS // len(head[-1]))] if head else []
    for sep in "\t;|, ":
        if not any(sep in line for line in head):
            continue
        try:
            rows = [_cells(record.text, sep) for record in _records(head, sep, strict=False)]
        except ValueError:
            continue
        if rows and (width := commonest_width(rows)) > 1:
            cells = [cell for row in rows[len(rows) // 2 :] for cell in row]
            if sep != " " or not (scores.keys() - {","} or any(cell.endswith(",") for cell in cells)):
                numeric = any(read_number(cell).is_number for cell in cells[-2000:])
                scores[sep] = (numeric, sum(len(row) in (width, max(2, width - 1)) for row in rows))
    return max(scores, key=scores.__getitem__, default=",")


def _records(lines: Sequence[str], sep: str, strict: bool = True) -> Iterator[_Record]:
    """The rows that are not empty. One spans several lines if a quoted cell does."""
    blank, index = f' \t\xa0"{sep}', 0
    while index < len(lines):
        first, text = index, lines[index]
        index += 1
        if not text.strip(blank).strip() or text.startswith("```"):
            continue
        if sep == " ":
            text = re.sub(r"^# +", "#", text.replace("\t", " ").strip())  # or the sign would be a field
        if '"' not in text or text[0] == "#":
            yield _Record(first + 1, text, len(_split(text, sep)) if sep == " " else text.count(sep) + 1)
            continue
        reader = _reader(chain([text], (lines[i] for i in range(first + 1, len(lines))), [""]), sep)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise _open_quote(first + 1) from error
        index = first + reader.line_num
        swallowed = len(cells) > 1 and any(line.count(sep) >= len(cells) - 1 for line in lines[first + 1 : index - 1])
        if strict and (index > len(lines) or swallowed):
            raise _open_quote(first + 1)
        yield _Record(first + 1, "\n".join([text, *lines[first + 1 : index]]), len(cells))


def _reader(lines: Any, sep: str) -> Any:
    return csv.reader(lines, delimiter=sep, skipinitialspace=True)


def _split(text: str, sep: str) -> list[str]:
    if '"' not in text or text[0] == "#" and text.count('"') % 2:
        return [cell for cell in text.split(sep) if cell or sep != " "]
    try:
        return next(_reader([text], sep))
    except csv.Error as error:
        raise ValueError(f"The row that begins {text[:30]!r} cannot be split ({error}). Check its quotes.") from error


def _cells(text: str, sep: str) -> list[str]:
    return list(map(str.strip if text.isascii() else as_text, _split(text, sep))) or [""]


def _fitted(record: _Record, sep: str, names: Sequence[str]) -> str:
    """A row with exactly the table's width. pandas would pad a short one, whose cells may have slipped."""
    if record.width == len(names):
        return record.text
    cells = _cells(record.text, sep)
    if len(cells) < len(trimmed(names)) or any(cells[len(names) :]):
        raise _ragged(record, len(trimmed(names)))
    return sep.join('"' + cell.replace('"', '""') + '"' for cell in [*cells, *[""] * len(names)][: len(names)])


def _ragged(record: _Record, width: int) -> ValueError:
    cause = (
        "Add the empty cells, or copy the file again if it was cut short"
        if record.width < width
        else "Put quotes around any cell that holds the separator, as a decimal comma may"
    )
    return ValueError(
        f"Line {record.line} has {record.width} fields, but the table has {width} columns. {cause}; if the table is "
        "misread, pass --sep or --header."
    )


def _open_quote(line: int) -> ValueError:
    return ValueError(f"Line {line} opens a quote that its row does not close. Close or remove the quote.")


def _parse(table: Table, content: bytes, sep: str, head: Sequence[Sequence[str]], request: Request) -> None:
    """Fill in the columns: as numbers where pandas can read every cell as one, and otherwise as text."""
    roles = {folded(name) for name in request.roles}
    tops = [[row[j] for row in head if j < len(row)] for j in range(len(table.names))]
    as_written = {
        j
        for j, (name, top) in enumerate(zip(table.names, tops, strict=True))
        if not name or folded(name) in roles or named_like_bookkeeping(name) or not all(map(_PLAIN.fullmatch, top))
    }
    numeric = (top for name, top in zip(table.names[:200], tops, strict=False) if folded(name) not in roles)
    table.marks = frozenset(marks_in({cell for top in numeric for cell in top}))
    # With no mark to go by, one that never occurs leaves pandas only the whole numbers.
    mark = request.decimal or (min(table.marks) if len(table.marks) == 1 else not table.marks and table.usual_mark)
    frame = _read_csv(
        table,
        content,
        sep,
        converters=dict.fromkeys(as_written, str),
        na_values=_NOT_AVAILABLE,
        decimal=mark if mark and mark != sep else "\x01",
        **({"float_precision": "round_trip"} if len(content) < _EXACT_SIZE else {}),
    )
    table.columns = [column.to_numpy() for _, column in frame.items()]
    # Text in which pandas may have taken "NA" or "None" for missing is read again.
    again = [
        j
        for j, column in enumerate(table.columns)
        if (pd.isna(column).any() if j in as_written else column.dtype.kind not in "iuf" or np.isnan(column).all())
    ]
    if again:
        for j, column in _read_csv(table, content, sep, dtype=object, na_filter=False, usecols=again).items():
            table.columns[j] = column.to_numpy()


def _read_csv(table: Table, content: bytes, sep: str, **options: Any) -> pd.DataFrame:
    with decoding("a table of delimited text"), warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        frame = pd.read_csv(
            io.BytesIO(content),
            sep=r"\s+" if sep == " " else sep,
            names=range(len(table.names)),
            header=None,
            skipinitialspace=True,
            keep_default_na=False,
            **options,
        )
    if len(frame) != len(table.lines) or not isinstance(frame.index, pd.RangeIndex):
        raise ValueError("The quotes leave it unclear where the rows end. Export the table again.")
    return frame
