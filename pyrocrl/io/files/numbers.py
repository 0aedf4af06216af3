"""Numbers as people write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrocrl.io.files.records import Table

MISSING = frozenset(
    ["", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil", "missing", "\\n"]
    + ["-", "--", "---", "\N{EM DASH}", "\N{EN DASH}", "?", "."]
)
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:(?:\{group}\d{{3}})+|(?:[ ']\d{{3}})+))(?:\{mark}\d*)?|\{mark}\d+)"
        r"(?:e[+-]?\d+)?|[+-]?inf(?:inity)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, group in (".,", ",.")
}
_TYPOGRAPHY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_PLAIN: dict[str, Any] = {
    ".": str.maketrans({",": None, " ": None, "'": None}),
    ",": str.maketrans({",": ".", ".": None, " ": None, "'": None}),
}
_SYMBOL = re.compile(r" ?[%$€£¥] ?")
_NEGATIVE = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]+)-")
_POINT_ONLY = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))", re.ASCII)  # most cells, which can skip the rest
_PADDED = re.compile(r"0\d+")
_SAMPLE = 200


class Reading(NamedTuple):
    """A cell's value if the decimal mark is a point, and if it is a comma. ``None`` where it is then no number."""

    point: float | None
    comma: float | None
    symbol: str = ""

    @property
    def is_number(self) -> bool:
        return self.point is not None or self.comma is not None


def is_missing(cell: Any, extra: Sequence[str] = ()) -> bool:
    return (cell.strip().lower() in MISSING or cell.strip() in extra) if isinstance(cell, str) else bool(pd.isna(cell))


def is_padded(cell: Any) -> bool:
    """Whether a cell is a whole number with leading zeros, as codes are."""
    return isinstance(cell, str) and _PADDED.fullmatch(cell.strip()) is not None


def read_number(cell: Any) -> Reading:
    if not isinstance(cell, str):
        return Reading(float(cell), float(cell)) if isinstance(cell, int | float) else Reading(None, None)
    if _POINT_ONLY.fullmatch(cell):
        return Reading(float(cell), None)
    text, symbol = cell.strip(), ""
    if not text.isascii():
        # Only widths are folded: a superscript must not become another digit.
        folded = (unicodedata.normalize("NFKC", c) if c.isspace() or c >= "\uff00" else c for c in text)
        text = "".join(folded).translate(_TYPOGRAPHY).replace("∞", "inf")
    if (found := _SYMBOL.search(text)) and (found.end() == len(text) or not text[: found.start()].strip("+-(")):
        text, symbol = text[: found.start()] + text[found.end() :], found[0].strip()
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2]).strip()
    point, comma = (float(text.translate(_PLAIN[m])) if _PATTERNS[m].fullmatch(text) else None for m in ".,")
    return Reading(point, comma, symbol)


def marks_in(cells: Iterable[Any]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    readings = map(read_number, cells)
    return {"." if each.comma is None else "," for each in readings if (each.point is None) != (each.comma is None)}


def sample(column: np.ndarray, extra: Sequence[str] = ()) -> list[Any]:
    """A few of the cells that are not missing, from all along the column."""
    spread = [cell for cell in column[:: max(1, len(column) // _SAMPLE)].tolist() if not is_missing(cell, extra)]
    return spread or [cell for cell in pd.unique(column).tolist() if not is_missing(cell, extra)][:_SAMPLE]


def holds_numbers(column: np.ndarray, extra: Sequence[str] = ()) -> bool:
    """Whether a column is meant as numbers, even if some cells are not."""
    if column.dtype.kind in "iuf":
        return True
    cells = sample(column, extra)
    numbers = [cell for cell in cells if not isinstance(cell, bool) and read_number(cell).is_number]
    # Many different numbers among a repeated remark, such as "<LOD", are still measurements.
    return bool(numbers) and (2 * len(numbers) >= len(cells) or len(set(numbers)) > max(5, len(set(cells)) / 2))


def as_numbers(table: Table, name: str, column: np.ndarray, extra: Sequence[str], decimal: str | None) -> np.ndarray:
    """Return a column as floats, with NaN where it is missing. Refuse the first cell that is unclear or infinite."""
    if column.dtype.kind in "biuf":
        values = column if column.dtype in (np.float32, np.float64) else column.astype(float)
    else:
        values = _from_text(table, name, column, extra, decimal)
    if codes := [reading.point for reading in map(read_number, extra) if reading.point is not None]:
        values = np.where(np.isin(values, codes), np.nan, values)
    if np.isinf(values).any():
        row = int(np.isinf(values).argmax())
        raise ValueError(
            f"{table.place(row, name)} is infinite. Correct it, or pass --missing=inf,-inf if it is unknown."
        )
    return values


def _from_text(table: Table, name: str, column: np.ndarray, extra: Sequence[str], decimal: str | None) -> np.ndarray:
    codes, distinct = pd.factorize(column)
    cells = {code: cell for code, cell in enumerate(distinct.tolist()) if not is_missing(cell, extra)}
    readings = {code: read_number(cell) for code, cell in cells.items()}

    def refusal(code: int, problem: str) -> ValueError:
        return ValueError(f"{table.place(int((codes == code).argmax()), name)} has {cells[code]!r:.60}, {problem}")

    if words := [code for code, reading in readings.items() if not reading.is_number]:
        others = f" (one of {count} such cells)" if (count := np.isin(codes, words).sum()) > 1 else ""
        raise refusal(
            words[0],
            f"which is not a number{others}. Correct it, pass it to --missing if it means that, or leave the column "
            "out with --exclude.",
        )
    symbols = {reading.symbol: code for code, reading in reversed(readings.items())}
    if len(symbols) > 1:
        raise refusal(max(symbols.values()), "in another unit than the cells above it. Write them all in one.")
    points = sum(reading.comma is None for reading in readings.values())
    commas = sum(reading.point is None for reading in readings.values())
    mark = decimal or ("," if commas > points else "." if points else None)
    if mark is None and len(table.marks) == 1:
        (mark,) = table.marks
    values = np.full(len(distinct) + 1, np.nan)  # the last is for the code -1
    for code, (point, comma, _) in readings.items():
        if mark is None and point != comma and (table.marks or not table.usual_mark or "," in cells[code]):
            raise refusal(code, f"which is {point:g} with --decimal . and {comma:g} with --decimal , so pass one.")
        if (value := comma if mark == "," else point) is None:
            raise refusal(
                code, f"but the decimal mark here is {mark!r}. Correct the cell, or pass the right --decimal."
            )
        values[code] = value
    return values[codes]
