"""What a reader is asked, what it finds, and what the caller gets."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.options import check_choice, check_count


@dataclass(frozen=True)
class Request:
    """The options of `read`. Each is also a flag of the command line, which is how messages name it.

    Parameters
    ----------
    features
        The columns to model. By default, all that hold numbers and look like no id, time or label.
    include, exclude
        Columns to add to that default, and to take from it.
    env, id, sequence
        The columns that label each row's environment, name the row, and say which sequence it belongs to.
    covariates, size_factors
        Columns that are no features, but stay in ``X`` for the estimator's options of the same names.
    similar_labels
        ``"merge"`` or ``"keep"`` labels that differ only in case or spaces. By default they are refused.
    missing
        Further spellings of a missing number, such as ``"-999"``.
    header
        The line of the column names, counting from 1, or 0 if there is none.
    sep, decimal, encoding
        The separator and decimal mark of a text file, and its encoding.
    sheet, array, layer
        The part to read of a workbook, an npz file and an h5ad file.
    measured
        Columns that hold the values of factors on some rows, and are empty in the others.
    domain, dose
        The columns of each row's batch, and of how much of its experiment it got.
    time, labels
        For sequences, the columns of each step's time, and of its regime where that is known.
    """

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
    time: str | None = None
    labels: str | None = None

    def __post_init__(self) -> None:
        for name in ("features", "include", "exclude", "covariates", "missing", "measured"):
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
        for name in self.measured:
            if self.roles[name] != "--measured":
                raise ValueError(f"{name!r} is named by --measured and by {self.roles[name]}. Keep one.")
        for name in (*(self.features or ()), *self.include):
            if name in self.roles or name in self.exclude:
                raise ValueError(
                    f"{name!r} is named as a feature and by {self.roles.get(name, '--exclude')}. Keep one."
                )

    @property
    def roles(self) -> dict[str, str]:
        """Each column that has a job other than being a feature, and the flag that gave it."""
        given: list[tuple[str | None, str]] = [(name, "--measured") for name in self.measured]
        given += [*((name, "--covariates") for name in self.covariates), (self.size_factors, "--size-factors")]
        given += [(self.dose, "--dose"), (self.domain, "--domain"), (self.time, "--time"), (self.labels, "--labels")]
        given += [(self.id, "--id"), (self.sequence, "--sequence"), (self.env, "--env")]
        return {name: flag for name, flag in given if name is not None}

    @property
    def names(self) -> list[str]:
        """Every column that is named."""
        return list(dict.fromkeys([*self.roles, *(self.features or ()), *self.include, *self.exclude]))


@dataclass
class Table:
    """Cells under their column names. A column is of a numeric type only where that loses nothing of its text."""

    names: list[str]
    columns: list[np.ndarray]
    lines: np.ndarray  # each row's place in the file, from 1
    unit: str = "row"
    marks: frozenset[str] = frozenset()  # the decimal marks known to be in use
    usual_mark: str | None = "."  # how to read 1.234 if no cell of the file settles it
    notes: list[str] = field(default_factory=list)

    def place(self, row: int, name: str) -> str:
        return f"{self.unit.capitalize()} {self.lines[row]}, column {name!r},"


@dataclass
class Data:
    """A file's content, ready for an estimator.

    Attributes
    ----------
    X
        A DataFrame, an array (memory-mapped for npy) or an AnnData. Missing numbers are NaN.
    rows
        The ids and labels, with one row for each of ``X``.
    env
        Each row's environment, as text, if a column was named for it or the file is a folder of subfolders.
    features
        The names of the features, if they have any.
    left_out
        Why each other column is no feature.
    notes
        What was skipped or assumed in reading.
    measured
        The columns that were named as measured factors, with NaN where a cell is empty.
    domain, dose
        Each row's batch as text, and its dose or NaN, if columns were named for them.
    """

    X: Any
    rows: pd.DataFrame
    env: np.ndarray | None = None
    features: list[str] | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    measured: pd.DataFrame | None = None
    domain: np.ndarray | None = None
    dose: np.ndarray | None = None


def require(package: str, extra: str) -> Any:
    """Import a package that only one format needs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0]
        raise ValueError(
            f'This format needs {name}. Run pip install {name}, or pip install ".[{extra}]" in a clone of pyrocrl.'
        ) from error


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Turn whatever another library raises on a damaged file into one message."""
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(f"This is damaged, or is not {kind} ({cause:.160}). Save or copy it again.") from error
