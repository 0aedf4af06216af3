"""Find the table among titles, headings, units and footnotes."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pyrocrl.io.files.bookkeeping import bookkeeping, named_like_bookkeeping
from pyrocrl.io.files.names import folded
from pyrocrl.io.files.numbers import is_missing, readings
from pyrocrl.io.files.records import Request

_SUMMARY = re.compile(r"((grand |sub)?totals?|sum(me)?|gesamt|mean|average|median|std|stdev):?", re.IGNORECASE)
# These may as well be somebody's name or state, so they count only below one of the above.
_FURTHER = re.compile(r"(min|max|sd|sem|n|count):?", re.IGNORECASE)


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    return Counter(len(row) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]


def count_footer(rows: list[list[str]], lines: np.ndarray, unit: str, request: Request) -> int:
    """How many of the table's last ``rows`` are totals or footnotes."""
    uses, count, wide = Counter(cell for row in rows for cell in row), 0, any(any(row[1:]) for row in rows)
    for depth, row in enumerate(rows[:0:-1], 1):
        first, *others = [cell for cell in row if cell] or [""]
        remark = wide and not others and first == row[0] and re.search(r"[^\W\d]{2}.*[ :]|^```", first)
        if uses[first] == 1 and (remark or _SUMMARY.fullmatch(first)):
            count = depth
        elif uses[first] > 1 or not _FURTHER.fullmatch(first):
            break
    request.notes.extend(
        f"Skipped {unit} {lines[i]}, a total or footnote ({_shown(rows[i])})." for i in range(-count, 0)
    )
    return count


class Head:
    """From the first ``rows``, by their lines: the ``header``, the columns' ``names`` and where the data ``start``."""

    def __init__(self, rows: dict[int, list[str]], unit: str, request: Request) -> None:
        if not rows:
            raise ValueError("The table is empty. Check the export that made it.")
        self.rows, self.unit, self.asked = rows, unit, {folded(name) for name in request.names}
        lines, self.grid = list(rows), list(rows.values())
        self.width, say = usual_width(self.grid), request.notes.append
        for row in self.grid[: len(lines) // 2]:  # a header whose names are lined up with doubled separators
            if len(row) > self.width == sum(map(bool, row)) and row[0] and row[-1] and not any(map(readings, row)):
                row[:] = filter(None, row)
        top = self._survey(request.missing)
        if request.header and request.header not in lines:
            raise ValueError(f"--header names {unit} {request.header}, which is empty or past the end. Name another.")
        at = lines.index(request.header) if request.header else None if request.header == 0 else self._header(top)
        if at is None:
            self.header, self.names, first, start = [], [f"x{j}" for j in range(self.width)], top, top
            if request.header is None:
                say("Found no header, so the columns are x0, x1 and so on. If there is one, pass --header.")
        elif at + 1 == len(lines):
            raise ValueError(f"There are no rows of data below the header, on {unit} {lines[at]}. Check the export.")
        else:
            start = next(i for i in range(at + 1, at + 5) if i == at + 4 or not self._heads(i))
            self.header, (self.names, first, joined) = self.grid[at], self._names(at, start)
            start += joined and start + 1 < len(lines) and not any(self.grid[start][1:])  # pandas' name of the index
            for i in () if joined else range(at + 1, start):
                say(f"Skipped {unit} {lines[i]}, which holds units or more headings ({_shown(self.grid[i])}).")
        if first:
            span = f"{unit} {lines[0]}" if first == 1 else f"{unit}s {lines[0]} to {lines[first - 1]}"
            say(f"Skipped {span}, above the table ({_shown(self.grid[0])}).")
        self.start = lines[start]
        self._fit_names(start)

    def ragged(self, line: int, row: list[str]) -> ValueError:
        return ValueError(
            f"Line {line} has {len(row)} fields, but the table has {len(self.names)} columns. Add any empty cells, "
            "quote those that hold the separator and close each quote. If it is misread, pass --sep or --header."
        )

    def _survey(self, missing: Sequence[str]) -> int:
        """Count each row's numbers and words in the columns that hold numbers lower down. Return the first no title."""
        self.cells = cells = np.array([(row + [""] * self.width)[: min(self.width, 300)] for row in self.grid], object)
        self.values = np.vectorize(lambda cell: next(iter(readings(cell).values()), np.nan), [float])(cells)
        absent, lower = np.vectorize(lambda cell: is_missing(cell, missing))(cells), slice(len(cells) // 2, None)
        kinds = np.where(absent, 0, np.where(np.isnan(self.values), -1, 1))
        self.numeric, used = kinds[lower].sum(0) > 0, np.flatnonzero((cells[lower] != "").any(0))
        self.numbers, self.words = ((kinds[:, self.numeric] == kind).sum(1) for kind in (1, -1))
        self.full = 2 * ((cells != "").sum(1) + (cells[:, 0] == "")) > len(used)
        self.wide = np.array([len(row) >= max(used, default=0) for row in self.grid])
        plain = self.wide & (absent[:, 0] | [not row[0].startswith("#") for row in self.grid])
        return int((plain & ((self.numbers > 0) | self.full | absent.all(1))).argmax())

    def _fit_names(self, start: int) -> None:
        """Make the names as many as the columns."""
        names, body = self.names, dict(list(self.rows.items())[start:])
        if len(names) == self.width - 1:
            firsts = {row[0] for row in body.values() if any(row[len(names) :])}
            if named_like_bookkeeping(names[0]):  # it may head the first column, unless the second suits it
                suits = not self.numeric[1] or bookkeeping(names[0], self.values[start:, 1])
                firsts = firsts if suits and all(map(str.isdecimal, firsts)) else set()
            if firsts and len(body) == len({row[0] for row in body.values()}) and all(map(_names_a_row, firsts)):
                names.insert(0, "")  # R gives its row names no heading
        if ragged := [line for line, row in body.items() if any(row[len(names) : self.width]) and row[0][:1] != "#"]:
            raise self.ragged(ragged[0], body[ragged[0]])
        self.names = (names + [""] * self.width)[: max([self.width, *(j + 1 for j, name in enumerate(names) if name)])]

    def _header(self, top: int) -> int | None:
        data = self.full & (self.numbers > self.words) & (2 * self.numbers > self.numeric.sum())
        end = top + int(data[top:].argmax()) if data[top:].any() else len(data)
        worded = (self.words > 0) & (self.words >= self.numbers) if self.numeric.any() else self.full
        if found := np.flatnonzero((self.full & worded & self.wide)[:end]).tolist():
            # Between equals: a title is as wide as a narrow table, and units lie below the names of a wider one.
            return (
                max(found[:: 1 if len(self.numeric) > 2 else -1], key=self._merit) if self.numeric.any() else found[0]
            )
        for j, cell in enumerate(self.cells[top]):  # a word above the labels or ids, beside wavelengths or years
            below = self.cells[top + 1 :, j]
            alone = not self.numeric[j] and 10 * len(set(below)) <= len(below)
            named = alone or folded(cell) in self.asked or named_like_bookkeeping(cell)
            if cell and cell not in below and not readings(cell) and named:
                return top
        numbers = [cell for cell in self.cells[top] if readings(cell)]
        if (len(numbers) > 1 and numbers == [str(j) for j in range(len(numbers))]) or self._is_axis(top, 3):
            return top
        if self.words[top]:
            raise ValueError(
                f"{self.unit.capitalize()} {list(self.rows)[top]} mixes words and numbers, so it may be the header or "
                "a row with a typo. Pass its number to --header, or --header 0 if there is no header."
            )
        return None

    def _merit(self, i: int) -> tuple[int, bool, int]:
        cells = set(filter(None, self.grid[i]))
        return len(self.asked & set(map(folded, cells))), self.grid[i][0][:1] != "#", sum(c[0].isalpha() for c in cells)

    def _heads(self, i: int) -> bool:
        """Whether a row below the header holds units, more headings or a second axis."""
        blank = set(self.grid[i]) <= {"", "-"} or 2 * self.words[i] >= self.numeric.sum() > 1
        filled = [cell for cell in self.grid[i] if cell]  # units may lie under only a few of the columns
        blank |= self.words[i] > 0 and (self.words[i] == len(filled) or all(c[0] + c[-1] in "()[]" for c in filled))
        return i + 1 < len(self.grid) and (self._is_axis(i, 6) if self.numbers[i] else blank and self.numeric.any())

    def _is_axis(self, i: int, least: int) -> bool:
        """Whether a row runs strictly one way, as wavelengths do, and is unlike the rows below."""
        block = self.values[i:, self.numeric & np.isfinite(self.values[i])].clip(-1e300, 1e300)
        if (size := block.shape[1]) < least or len(block) < 3:
            return False
        steps, rest = np.diff(block), block[2:]  # the next row may be a second axis
        one_way = (steps > 0).all(1) | (steps < 0).all(1)
        traits = one_way & np.array([np.ptp(steps, axis=1) < 1e-9, (block % 1 == 0).all(1), [size > 7] * len(block)])
        low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
        apart = len(rest) > 9 and (np.abs(block[0] - (low + high) / 2) > 2 * (high - low)).mean() > 0.6
        return bool(one_way[0] and (apart or size > 3 and (traits[:, 0] & ~traits[:, 2:].any(1)).any()))

    def _names(self, at: int, start: int) -> tuple[list[str], int, bool]:
        """The names, their first row, and whether rows had to be joined to tell the columns apart, as in nose_x."""
        names = [re.sub(r"^# *(?!of )(?=\w)", "", self.grid[at][0]), *self.grid[at][1:]]  # numpy.savetxt's comment
        names = [name.lstrip("#") for name in names] if all(n[:1] == "#" for n in names[1:]) and names[1:] else names
        numeric, blank = np.flatnonzero(self.numeric[1:]) + 1, [""] * self.width
        joined, own = pd.Series(blank, dtype=object), pd.Series(names + blank)[numeric]
        for i in () if own.is_unique and own.all() else range(start - 1, max(-1, at - 4), -1):
            row = np.array((self.grid[i] + blank)[: self.width], object)
            row = row[np.maximum.accumulate(np.arange(self.width) * (row != ""))] if i < start - 1 else row  # merged
            joined = (row + "_" + joined).str.strip("_") if len({*row[numeric]}) > 1 else joined
            if i < start - 1 and i <= at and joined[numeric].is_unique and joined[numeric].all():
                return joined.tolist(), i, True
        return names, at, False


def _names_a_row(cell: str) -> bool:
    return cell.isdecimal() or not readings(cell)


def _shown(row: Sequence[str]) -> str:
    return repr(", ".join(cell for cell in row if cell)[:40])
