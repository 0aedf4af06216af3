"""What a reader is asked, what it finds, and what the caller gets."""

import importlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.frames import AmbiguousStackError
from pyrocrl.io.options import check_choice, check_count
from pyrocrl.io.stored import MemoryLimitError

TOO_LARGE = "Save the numbers as npy or h5ad, which are read from disk as needed, or keep fewer rows."
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


@dataclass(frozen=True)
class Request:
    """The options of `read`. ``pyrocrl fit --help`` describes each as a flag, which is how messages name it."""

    features: Sequence[str] | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    env: str | None = None
    id: str | None = None
    sequence: str | None = None
    covariates: Sequence[str] = ()
    size_factors: str | None = None
    similar_labels: str | None = None
    missing: Sequence[str] = ()
    header: int | None = None
    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    array: str | None = None
    layer: str | None = None
    measured: Sequence[str] = ()
    domain: str | None = None
    dose: str | None = None
    groups: str | None = None
    time: Sequence[str] = ()
    labels: str | None = None
    transpose: bool = False
    samples: str | Path | None = None
    drop_unlabelled: bool = False
    shared_columns: bool = False
    sample_axis: int | None = None
    notes: list[str] = field(default_factory=list)  # what reading skips or assumes

    def __post_init__(self) -> None:
        for name in ("features", "include", "exclude", "covariates", "missing", "measured", "time"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, [value] if isinstance(value, str) else list(dict.fromkeys(value)))
        if self.header is not None:
            check_count("--header", self.header, minimum=0)
        if self.decimal is not None:
            check_choice("--decimal", self.decimal, (".", ","))
        if self.similar_labels is not None:
            check_choice("--similar-labels", self.similar_labels, ("merge", "keep"))
        if self.sep is not None and (len(self.sep) != 1 or not self.sep.isascii() or self.sep in '"\r\n\0'):
            raise ValueError(f"--sep must be one character, such as ';', or 'tab' or 'space', got {self.sep!r}.")
        if self.features is not None and self.include:
            raise ValueError("--features already lists every feature. Add the columns of --include to it.")
        for name in (*(self.features or ()), *self.include, *self.measured):
            own, job = ("by --measured", "--measured") if name in self.measured else ("as a feature", None)
            if (other := self.roles.get(name, "--exclude" if name in self.exclude else None)) != job:
                raise ValueError(f"{name!r} is named {own} and by {other}. Keep one.")

    @property
    def roles(self) -> dict[str, str]:
        """Each column that has a job other than being a feature, and the flag that gave it."""
        given = {name: f"--{role}" for role in ("measured", "covariates", "time") for name in getattr(self, role) or ()}
        roles = ("groups", "size_factors", "dose", "domain", "labels", "id", "sequence", "env")
        return given | {getattr(self, role): f"--{role.replace('_', '-')}" for role in roles if getattr(self, role)}

    @property
    def names(self) -> list[str]:
        """Every column that is named."""
        return list(dict.fromkeys([*self.roles, *(self.features or ()), *self.include, *self.exclude]))


@dataclass
class Table:
    """Cells under their column names, as numbers or as text. Beside a ``matrix`` they only describe its rows."""

    names: list[str]
    columns: list[np.ndarray]
    lines: np.ndarray  # each row's place in the file, from 1
    unit: str = "row"
    marks: set[str] = field(default_factory=set)  # the decimal marks known to be in use
    points_usual: bool = True  # whether 1.234 is a fraction, if no cell of the file settles it
    matrix: Any = None
    described: Sequence[str] = ()  # the columns from a sheet of samples
    gone: Sequence[str] = ()  # those that were excluded or included before it was turned
    categories: Sequence[str] = ()  # those that the file declares to be groups

    @property
    def headings(self) -> list[str]:
        """The names, with one for each column that lacks it."""
        spare = ["column 1" if "row" in self.names else "row", *(f"column {j + 2}" for j in range(len(self.names)))]
        return [other if UNNAMED.fullmatch(name) else name for name, other in zip(self.names, spare, strict=False)]

    def place(self, rows: np.ndarray, name: str) -> str:
        return f"{self.unit.capitalize()} {self.lines[rows.argmax()]}, column {name!r},"

    def take(self, rows: np.ndarray | slice) -> "Table":
        matrix: Any = None if self.matrix is None else self.matrix[rows]
        matrix = matrix.to_memory(copy=True) if hasattr(matrix, "to_memory") else matrix
        return replace(self, columns=[cells[rows] for cells in self.columns], lines=self.lines[rows], matrix=matrix)


@dataclass
class Data:
    """A file's content, ready for an estimator."""

    X: Any  # a DataFrame, an array (memory-mapped for npy) or an AnnData, with NaN for missing numbers
    rows: pd.DataFrame  # the ids and labels, as text
    env: np.ndarray | None = None
    features: list[str] | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # why each other column is no feature
    notes: list[str] = field(default_factory=list)  # what was skipped or assumed
    measured: pd.DataFrame | None = None
    domain: np.ndarray | None = None
    dose: np.ndarray | None = None
    groups: np.ndarray | None = None
    label: str | None = None  # the column of ``rows`` that holds the names of several files or subfolders
    frames: bool = False  # whether the rows come from image files


def require(package: str, extra: str) -> Any:
    """Import a package that only one format needs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise _needs(package, extra) from error


def _needs(package: str, extra: str) -> ValueError:
    remedy = f'Run pip install {package}, or pip install ".[{extra}]" in a clone of pyrocrl.'
    return ValueError(f"This format needs {package}. {remedy}")


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Turn whatever another library raises on a damaged file into one message."""
    try:
        yield
    except (MemoryError, MemoryLimitError, PermissionError, AmbiguousStackError):
        raise
    except Exception as error:
        if "imagecodecs" in str(error):  # tifffile asks for it by name
            raise _needs("imagecodecs", "images") from error
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(f"This is damaged, or is not {kind} ({cause:.160}). Save or copy it again.") from error
