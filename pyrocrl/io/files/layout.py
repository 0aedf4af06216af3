"""Find the table among titles, units and footnotes, in a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyrocrl.io.files.bookkeeping import named_like_bookkeeping
from pyrocrl.io.files.names import folded
from pyrocrl.io.files.numbers import is_missing, read_number
from pyrocrl.io.files.records import Request

HEAD_ROWS = 120
_SUMMARY = re.compile(r"(grand |sub)?totals?|sum(me)?|gesamt|mean|average|median|std|stdev", re.IGNORECASE)
# These may as well be somebody's name or state, so they count only below one of the above.
_FURTHER = ("min", "max", "sd", "sem", "n", "count")


class Layout(NamedTuple):
    """``names`` has ``""`` for a column without one. ``header`` and ``start`` count the rows that are not empty."""

    names: list[str]
    header: int | None
    start: int
    notes: list[str]


def commonest_width(rows: Sequence[Sequence[str]]) -> int:
    return Counter(len(row) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]


def trimmed(row: Sequence[str]) -> list[str]:
    return list(row[: max((j + 1 for j, cell in enumerate(row) if cell), default=0)])


def find_layout(rows: Sequence[Sequence[str]], lines: Sequence[int], unit: str, request: Request) -> Layout:
    """Find the header and the first row of data among the first ``rows`` that are not empty."""
    head = _Head(rows, request)
    if request.header is None:
        header = head.header(f"{unit.capitalize()} {lines[head.top]}")
    elif request.header and request.header not in lines:
        raise ValueError(f"--header names {unit} {request.header}, which is empty or past the end. Name another.")
    else:
        header = lines.index(request.header) if request.header else None
    start, notes = head.top if header is None else header + 1, []
    if above := (start if header is None else header):
        span = f"{unit} {lines[0]}" if above == 1 else f"{unit}s {lines[0]} to {lines[above - 1]}"
        notes.append(f"Skipped {span}, above the table ({_shown(rows[0])}).")
    if header is None:
        if request.header is None:
            notes.append("Found no header, so the columns are x0, x1 and so on. If there is one, pass --header.")
        return Layout([f"x{j}" for j in range(head.width)], None, start, notes)
    while start < min(header + 3, len(rows) - 1) and head.holds_units(start):
        notes.append(f"Skipped {unit} {lines[start]}, which holds units or more headings ({_shown(rows[start])}).")
        start += 1
    if start == len(rows):
        raise ValueError(f"There are no rows of data below the header, on {unit} {lines[header]}. Check the export.")
    names, body = list(rows[header]), rows[start:]
    if len(names) == head.width - 1 and head.width - 1 in head.used and not named_like_bookkeeping(names[0]):
        firsts = {row[0] for row in body}
        if len(firsts) == len(body) and all(cell.isdecimal() or not read_number(cell).is_number for cell in firsts):
            names.insert(0, "")  # R gives its row names no heading
    return Layout(names, header, start, notes)


def count_footer(rows: Sequence[Sequence[str]], lines: Sequence[int], unit: str, notes: list[str]) -> int:
    """How many of the table's last ``rows`` are totals or footnotes."""
    uses, width = Counter(cell for row in rows for cell in row), max(len(trimmed(row)) for row in rows)
    count = 0
    for depth, row in enumerate(rows[:0:-1], 1):
        first, *others = [cell for cell in row if cell] or [""]
        remark = width > 1 and not others and re.search(r"[^\W\d]{2}.*[ :]", first) and first == row[0]
        if uses[first] == 1 and (remark or _SUMMARY.fullmatch(first.rstrip(":"))):
            count = depth
        elif uses[first] > 1 or first.lower().rstrip(":") not in _FURTHER:
            break
    for index in range(len(rows) - count, len(rows)):
        notes.append(f"Skipped {unit} {lines[index]}, a summary or footnote ({_shown(rows[index])}).")
    return count


def note_gaps(count: int, notes: list[str]) -> None:
    if count:
        notes.append(f"Skipped rows without data inside the table ({count}). To keep a missing step, write NA in it.")


def _shown(row: Sequence[str]) -> str:
    return repr(", ".join(cell for cell in row if cell)[:40])


class _Head:
    """The first rows, each with its count of numbers and of words in the columns that hold numbers lower down."""

    def __init__(self, rows: Sequence[Sequence[str]], request: Request) -> None:
        self.rows, self.width, self.asked = rows, commonest_width(rows), {folded(name) for name in request.names}
        kinds = np.zeros((len(rows), self.width), int)
        for i, row in enumerate(rows):
            for j, cell in enumerate(row[: self.width]):
                kinds[i, j] = 0 if is_missing(cell, request.missing) else 1 if read_number(cell).is_number else -1
        lower = slice(len(rows) // 2, None)
        self.used = {j for row in rows[lower] for j, cell in enumerate(row[: self.width]) if cell}
        self.numeric = np.flatnonzero(kinds[lower].sum(0) > 0).tolist()
        self.numbers, self.words = ((kinds[:, self.numeric] == kind).sum(1) for kind in (1, -1))
        self.full = np.array([2 * (sum(map(bool, row)) + (not row[0])) > len(self.used) for row in rows])
        self.wide = np.array([len(row) >= max(self.used, default=0) for row in rows])
        self.top = next((i for i in range(len(rows)) if not self._is_title(i)), 0)

    def _is_title(self, i: int) -> bool:
        row = self.rows[i]
        comment = row[0].startswith("#") and not is_missing(row[0])
        return comment or not self.wide[i] or not (self.numbers[i] or self.full[i] or all(map(is_missing, row)))

    def header(self, place: str) -> int | None:
        data = self.full & (self.numbers > self.words) & (2 * self.numbers > len(self.numeric))
        data[: self.top] = False
        end = int(data.argmax()) if data.any() else len(self.rows)
        worded = (self.words > 0) & (self.words >= self.numbers) if self.numeric else self.full
        if candidates := np.flatnonzero((self.full & worded & self.wide)[:end]).tolist():
            # Between equals: a title is as wide as a narrow table, and units lie below the names of a wider one.
            return max(candidates[:: 1 if self.width > 2 else -1], key=self._merit) if self.numeric else candidates[0]
        if self._has_numbers_for_names(self.top):
            return self.top
        if self.words[self.top]:
            raise ValueError(
                f"{place} mixes words and numbers, so it may be the header or a row with a typo. Pass its number to "
                "--header, or --header 0 if there is no header."
            )
        return None

    def holds_units(self, i: int) -> bool:
        if self.numbers[i] or not self.numeric:
            return False
        return set(self.rows[i]) <= {"", "-"} or 2 * self.words[i] >= len(self.numeric) > 1

    def _merit(self, i: int) -> tuple[int, bool, int]:
        cells = {cell for cell in self.rows[i] if cell}
        names = sum(cell[0].isalpha() for cell in cells)
        return len(self.asked & set(map(folded, cells))), not self.rows[i][0].startswith("#"), names

    def _has_numbers_for_names(self, i: int) -> bool:
        """Whether a row names the columns by wavelength, year or position."""
        row, below = self.rows[i], [row for row in self.rows[i + 1 :] if len(row) == self.width]
        words = {j: cell for j, cell in enumerate(row[: self.width]) if cell and not read_number(cell).is_number}
        for j, cell in words.items():
            others = {other[j] for other in below}
            alone = cell not in others and j not in self.numeric and 10 * len(others) <= len(below)
            if alone or (cell not in others and (folded(cell) in self.asked or named_like_bookkeeping(cell))):
                return True
        names = [cell for j, cell in enumerate(row) if cell and j not in words]
        if len(names) > 1 and names == [str(j) for j in range(len(names))]:
            return True
        return len(names) > 3 and self._rises(row) and not any(map(self._rises, below))

    def _rises(self, row: Sequence[str]) -> bool:
        readings = [read_number(cell) for cell in row[1:]]
        values = [each.comma if each.point is None else each.point for each in readings if each.is_number]
        steps = np.diff(np.nan_to_num(np.array(values, float)).clip(-1e300, 1e300))
        return len(steps) > 1 and bool((steps > 0).all()) and (len(steps) > 7 or bool(np.ptp(steps) < 1e-9))
