"""Choose the reader for a path."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pyrocrl.io.files.columns import arrange
from pyrocrl.io.files.excel import read_excel
from pyrocrl.io.files.folders import SUFFIXES, read_folder
from pyrocrl.io.files.matrices import read_h5ad, read_npy, read_npz, read_parquet
from pyrocrl.io.files.records import Data, Request
from pyrocrl.io.files.text import read_text


class _Format(NamedTuple):
    name: str
    read: Callable[[Path, Request], Data]
    options: tuple[str, ...]


_COLUMNS = (
    "features",
    "include",
    "exclude",
    "covariates",
    "size_factors",
    "measured",
    "domain",
    "dose",
    "time",
    "labels",
)
_CELLS = (*_COLUMNS, "missing", "decimal")
_TEXT = _Format("text", lambda path, ask: arrange(read_text(path, ask), ask), (*_CELLS, "header", "sep", "encoding"))
_EXCEL = _Format("a workbook", lambda path, ask: arrange(read_excel(path, ask), ask), (*_CELLS, "header", "sheet"))
_PARQUET = _Format("Parquet", read_parquet, _CELLS)
_FOLDER = _Format("a folder of images", read_folder, ())
_FORMATS = {
    ".xlsx": _EXCEL,
    ".xlsm": _EXCEL,
    ".parquet": _PARQUET,
    ".pq": _PARQUET,
    ".npy": _Format("npy", read_npy, _COLUMNS),
    ".npz": _Format("npz", read_npz, (*_COLUMNS, "array")),
    ".h5ad": _Format("h5ad", read_h5ad, (*_COLUMNS, "layer")),
}
_PARTICULAR = (*_TEXT.options, "sheet", "array", "layer")
_UNREAD = (
    ".xls",
    ".xlsb",
    ".ods",
    ".json",
    ".jsonl",
    ".h5",
    ".hdf5",
    ".mat",
    ".pkl",
    ".pt",
    ".rds",
    ".zip",
    ".bz2",
    ".xz",
)


def read(path: str | os.PathLike[str], **options: Any) -> Data:
    """Read CSV or other delimited text (also gzipped), xlsx, Parquet, npy, npz, h5ad, or a folder of images.

    The options are those of `Request`. A file that is unclear or damaged raises a ``ValueError`` that gives the place
    and the remedy.

    Examples
    --------
    >>> data = read("plates.csv", env="treatment")
    >>> model = Interventional(control="none").fit(data.X, data.env)
    """
    request, file = Request(**options), Path(path).expanduser()
    suffix = file.suffix.lower()
    try:
        file.stat()
        kind = _FOLDER if file.is_dir() and _FORMATS.get(suffix) is not _PARQUET else _FORMATS.get(suffix, _TEXT)
        if kind is _TEXT and suffix in SUFFIXES:
            raise ValueError("This is a single image. Name the folder that holds the images.")
        if kind is _TEXT and suffix in _UNREAD:
            raise ValueError(f"{suffix} files are not read. Save the data as CSV, xlsx, Parquet, npy, npz or h5ad.")
        for name in _PARTICULAR:
            if name not in kind.options and getattr(request, name) not in (None, []):
                raise ValueError(f"--{name.replace('_', '-')} does not apply to {kind.name}. Leave it out.")
        return kind.read(file, request)
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename or path}: {error.strerror or error}. Check the path.") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
