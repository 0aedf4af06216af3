"""Column names and labels, which people spell in more than one way."""

import datetime
import difflib
import fnmatch
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.records import Request, Table
from pyrocrl.io.labels import NO_LABEL

# Labels like any other, unless the user says that some rows have none.
PERHAPS_NO_LABEL = ("NA", "N/A", "n/a", "NULL", "null")


def as_text(cell: Any) -> str:
    """A cell as it reads, without stray spaces. An empty one is ``""``."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str):
        return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b")
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell).removesuffix(".0") if isinstance(cell, float | np.floating) else str(cell)


def as_texts(column: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(column)
    return np.array([*map(as_text, distinct.tolist()), ""], dtype=object)[codes]  # the code -1 is for missing


def folded(text: str) -> str:
    """What is left of a name without its case, spaces, letter widths and final full stop."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def locate(wanted: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Find each wanted name's position: by its exact spelling or, failing that, regardless of case and spaces."""
    exact, loose, asked = defaultdict(list), defaultdict(list), set(wanted)
    for position, name in enumerate(names):
        exact[name].append(position)
        if name not in asked:
            loose[folded(name)].append(position)
    found = {name: exact.get(name) or loose.get(folded(name), []) for name in wanted}
    if absent := [name for name, positions in found.items() if not positions]:
        close = difflib.get_close_matches(absent[0], names, 1)
        remedy = f"Did you mean {close[0]!r}?" if close else "Check the spelling, and that this is the right file."
        raise ValueError(f"There is no column {listing(absent)}; there are {listing(names, 12)}. {remedy}")
    owners: dict[int, str] = {}
    for name, positions in found.items():
        if len(positions) > 1:
            raise same_name(name, positions)
        if owners.setdefault(positions[0], name) != name:
            raise ValueError(f"{owners[positions[0]]!r} and {name!r} both name one column. Name it once.")
    return {name: position for position, name in owners.items()}


def same_name(name: str, positions: Sequence[int]) -> ValueError:
    return ValueError(f"Columns {listing([p + 1 for p in positions])} share the name {name!r}. Give each its own.")


def with_patterns(request: Request, names: Sequence[str]) -> Request:
    """Spell out patterns such as ``Metadata_*``. They never take a column from another job."""
    spelled, taken, literal = dict[str, Any](), {*map(folded, request.roles)}, {*map(folded, names)}
    for option in ("exclude", "features", "include"):
        given = getattr(request, option)
        found = ([] if folded(text) in literal else fnmatch.filter(names, text) for text in given or ())
        each = [
            [n for n in some if folded(n) not in taken] if some else [text]
            for text, some in zip(given or (), found, strict=True)
        ]
        spelled[option] = given and [name for some in each for name in some]
        taken |= {*map(folded, spelled[option] or ())}
    return replace(request, **spelled)


def as_labels(table: Table, name: str, column: np.ndarray, request: Request) -> np.ndarray:
    """Return a column as text, in which "NA" and "01" are labels like any other, and "nan" is none."""
    if (empty := pd.Index(texts := as_texts(column)).isin(["", *NO_LABEL])).any():
        remedy = "Fill those in, or " + (
            "delete those rows." if name in request.covariates else "pass --drop-unlabelled."
        )
        raise ValueError(f"{table.place(empty, name)} has no label ({empty.sum()} in all have none). {remedy}")
    if name == request.env and (unsure := {*texts}.intersection(PERHAPS_NO_LABEL)):
        request.notes.append(f"{min(unsure)!r} is read as a label. If it means none, pass --drop-unlabelled.")
    commonest: dict[str, str] = {}
    for label in pd.Series(texts).value_counts().index if request.similar_labels != "keep" else ():
        if (usual := commonest.setdefault(folded(label), label)) != label:
            if request.similar_labels is None:
                raise ValueError(
                    f"{table.place(texts == label, name)} has {label!r}, which differs from {usual!r} only in case, "
                    "spaces or a full stop. Correct it, or pass --similar-labels merge or --similar-labels keep."
                )
            texts[texts == label] = usual
            request.notes.append(f"Read the label {label!r} as {usual!r}.")
    return texts
