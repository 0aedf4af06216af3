"""Numbers as people write them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.files.records import Request, Table

MISSING = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil", "missing", "\\n"}
MISSING |= {"-", "--", "---", "—", "–", "?", "."}
PADDED = re.compile(r"0\d+")
_NUMBER = r"[+-]?(((\d+|[1-9]\d?\d?((\G\d\d\d)+|([ ']\d\d\d)+))(\M\d*)?|\M\d+)(e[+-]?\d+)?|inf(inity)?)"
_PATTERNS = {m: re.compile(_NUMBER.replace("M", m).replace("G", g), re.ASCII | re.IGNORECASE) for m, g in (".,", ",.")}
_PLAIN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
# Only dashes, spaces and wide letters are folded: a superscript must not become another digit.
_TYPOGRAPHY = str.maketrans("−–’\xa0\u2009\u202f\u3000", "--'    ") | {0xFEE0 + code: code for code in range(33, 127)}
_SYMBOL = re.compile(r"^([-+(]*)([%$€£¥]) ?| ?([%$€£¥])$")
_NEGATIVE = re.compile(r"^(?:\( *([\d.,' ]+?) *\)|([\d.,' ]+?) *-)$")


def is_missing(cell: Any, extra: Sequence[str] = ()) -> bool:
    return (cell.lower() in MISSING or cell in extra) if isinstance(cell, str) else bool(pd.isna(cell))


def readings(cell: Any) -> dict[str, float]:
    """A cell's value under each decimal mark that makes it a number."""
    if not isinstance(cell, str):
        return dict.fromkeys(".,", float(cell))
    text = _NEGATIVE.sub(r"-\1\2", _SYMBOL.sub(r"\1", cell.translate(_TYPOGRAPHY).replace("∞", "inf")))
    return {mark: float(text.translate(_PLAIN[mark])) for mark in ".," if _PATTERNS[mark].fullmatch(text)}


def marks_in(cells: Iterable[Any]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    return {mark for found in map(readings, cells) if len(found) == 1 for mark in found}


def sample(column: np.ndarray, extra: Sequence[str] = ()) -> list[Any]:
    """A few of the cells that are not missing, from all along the column."""
    spread = [cell for cell in column[:: max(1, len(column) // 200)].tolist() if not is_missing(cell, extra)]
    return spread or [cell for cell in pd.unique(column).tolist() if not is_missing(cell, extra)][:200]


def holds_numbers(column: np.ndarray, extra: Sequence[str] = ()) -> bool:
    """Whether a column is meant as numbers, even if some cells are not."""
    if column.dtype != object:
        return True
    numbers = list(filter(readings, cells := sample(column, extra)))
    # Many different numbers among a repeated remark, such as "<LOD", are still measurements.
    return bool(numbers) and (2 * len(numbers) >= len(cells) or len(set(numbers)) > max(5, len(set(cells)) / 2))


def as_numbers(table: Table, name: str, column: np.ndarray, request: Request) -> np.ndarray:
    """Return a column as floats, with NaN where it is missing. Refuse the first cell that is unclear or infinite."""
    values = _from_text(table, name, column, request) if column.dtype == object else column
    values = values if values.dtype in (np.float32, np.float64) else values.astype(float)
    if codes := [found["."] for found in map(readings, request.missing) if "." in found]:
        values = np.where(np.isin(values, np.array(codes, values.dtype)), np.nan, values)
    if (infinite := np.isinf(values)).any():
        place = table.place(infinite, name)
        raise ValueError(f"{place} is infinite. Correct it, or pass --missing=inf,-inf if it is unknown.")
    return values


def refuse_codes(table: Table, name: str, values: np.ndarray, request: Request) -> None:
    """Refuse a round number, such as -999, that recurs far from a column's other values, until the user says which."""
    for code in () if "none" in request.missing else {np.fmin.reduce(values), np.fmax.reduce(values)}:
        text = str(code).removesuffix(".0")
        nines, count = re.fullmatch(r"-?99+(\.9+)?", text), (values == code).sum()
        if not (nines or code and code % 1 == 0 and count > 2):
            continue
        if len(np.unique(rest := values[(values != code) & ~np.isnan(values)])) > 10:
            # A telling value need only be clear of the bulk, and any other of the whole range.
            telling = count > 2 and (nines or code < 0 <= rest.min())
            if np.abs(rest - code).min() > np.ptp(np.quantile(rest, [0.25, 0.75]) if telling else rest):
                raise ValueError(
                    f"{table.place(values == code, name)} has {text} ({count:,} in all), far from the column's "
                    f"other values, {rest.min():g} to {rest.max():g}. If it stands for missing, pass "
                    f"--missing={text}. If it is a reading, pass --missing none."
                )


def _from_text(table: Table, name: str, column: np.ndarray, request: Request) -> np.ndarray:
    codes, cells = pd.factorize(column)
    found = {code: readings(cell) for code, cell in enumerate(cells) if not is_missing(cell, request.missing)}
    sole = [mark for each in found.values() if len(each) == 1 for mark in each]
    mark = request.decimal or max(".,", key=sole.count) if sole or request.decimal else None
    mark = mark or (min(table.marks) if len(table.marks) == 1 else None)
    values, units = np.full(len(cells) + 1, np.nan), set()  # the last is for the code -1
    for code, each in found.items():
        units.add("".join(symbol for symbol in "%$€£¥" if symbol in str(cells[code])))
        if not each:
            problem = "which is not a number. Correct it, pass it to --missing if it means that, or use --exclude."
        elif len(units) > 1:
            problem = "in another unit than the cells above it. Write them all in one."
        elif not mark and each["."] != each[","] and (table.marks or not table.points_usual or "," in cells[code]):
            problem = f"which is {each['.']:g} with --decimal . and {each[',']:g} with --decimal , so pass one."
        elif (mark or ".") not in each:
            problem = f"but the decimal mark here is {mark!r}. Correct the cell, or pass the right --decimal."
        else:
            values[code] = each[mark or "."]
            continue
        raise ValueError(f"{table.place(codes == code, name)} has {cells[code]!r:.60}, {problem}")
    return values[codes]
