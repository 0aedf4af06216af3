"""Choose the reader for a path, and take its table through the steps that were asked for."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyrocrl.io.arrays import listing
from pyrocrl.io.files import matrices, reshaping
from pyrocrl.io.files.columns import arrange
from pyrocrl.io.files.folders import IMAGES, files_in, read_images
from pyrocrl.io.files.records import Data, Request, Table
from pyrocrl.io.files.text import read_excel, read_text
from pyrocrl.io.matrices import is_anndata

_CELLS = ("missing", "decimal")
# Each format's reader, and the options that only some formats take.
_FORMATS: dict[str, tuple[Callable[[Path, Request], Table], tuple[str, ...]]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), (read_text, (*_CELLS, "header", "sep", "encoding"))),
    **dict.fromkeys((".xlsx", ".xlsm"), (read_excel, (*_CELLS, "header", "sheet"))),
    **dict.fromkeys((".parquet", ".pq"), (matrices.read_parquet, _CELLS)),
    **dict.fromkeys((".h5ad", ".zarr"), (matrices.read_anndata, ("layer",))),
    **dict.fromkeys((".h5", ".hdf5"), (matrices.read_10x_h5, ())),
    ".npy": (matrices.read_npy, ("missing", "sample_axis")),
    ".npz": (matrices.read_npz, ("missing", "sample_axis", "array")),
    ".mat": (matrices.read_mat, ("missing", "sample_axis", "array")),
    ".mtx": (matrices.read_mtx, ()),
}
_UNREAD = (".xls", ".xlsb", ".ods", ".json", ".jsonl", ".pkl", ".pt", ".rds", ".zip")


def read(path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any) -> Data:
    """Read delimited text, xlsx, Parquet, npy, npz, MATLAB, h5ad, zarr, 10x files or images.

    ``path`` is a file, a folder or a list of files, whose names then label their rows. The options are those of
    `Request`. A file that is unclear or damaged raises a ``ValueError`` that gives the place and the remedy.

    Examples
    --------
    >>> data = read("plates.csv", env="treatment")
    >>> model = Interventional(control="none").fit(data.X, data.env)
    """
    request = Request(**options)
    paths = [Path(each).expanduser() for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    try:
        table, label = _opened(paths, request)
        exclude, include = ([n for n in given if n not in table.gone] for given in (request.exclude, request.include))
        request = replace(request, env=request.env or label, exclude=exclude, include=include)
        if request.samples:
            unset: dict[str, Any] = dict.fromkeys(("header", "sep", "sheet", "array", "layer", "sample_axis"))
            ask = replace(request, **unset, transpose=False)
            table = reshaping.joined(table, _read_file(Path(request.samples).expanduser(), ask), request)
        table = reshaping.labelled(table, request) if request.drop_unlabelled else table
        if not len(table.lines) or 0 in getattr(table.matrix, "shape", ()):
            raise ValueError("The file holds no rows of data. Check the export that made it.")
        finish = matrices.from_anndata if is_anndata(table.matrix) else matrices.from_array
        data = arrange(table, request) if table.matrix is None else finish(table, request)
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename or path}: {error.strerror or error}. Check the path.") from error
    except ValueError as error:
        raise ValueError(f"{paths[0]}: {error}" if len(paths) == 1 else str(error)) from error
    reshaping.hint_at_turning(data, request)
    return replace(data, label=label, frames=table.unit == "image")


def _suffix(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() in (".gz", ".bz2", ".xz") else path.name).suffix.lower()


def _opened(paths: list[Path], request: Request) -> tuple[Table, str | None]:
    """The table, and its column that holds the names of several files or subfolders."""
    folder = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    label = request.env or request.sequence
    if listed := len(paths) == 1 and paths[0].is_dir() and _suffix(paths[0]) not in (".parquet", ".pq", ".zarr"):
        folder, files = paths[0].absolute(), files_in(paths[0])
        files = [file for file in files if not (request.samples and file.samefile(request.samples))]
        kinds = ([file for file in files if _suffix(file) in kind] for kind in ([".mtx"], IMAGES, _FORMATS))
        if not (paths := next(filter(None, kinds), [])):
            raise ValueError("The folder holds no images or tables. Name the file, or another folder.")
        if _suffix(paths[0]) != ".mtx" and (others := sorted(file.name for file in {*files} - {*paths})):
            request.notes.append(f"Skipped files of another kind: {listing(others, 4)}.")
    if all(_suffix(path) in IMAGES for path in paths):
        _check_options((), "images", request)
        if len((table := read_images(folder, [path.absolute() for path in paths], request)).lines) == 1 and not listed:
            raise ValueError("This is a single image. Name the folder that holds the images.")
        return table, (label or "env") if (label or "env") in table.names else None
    tables = {}
    for path in paths:
        try:
            tables[path.absolute().relative_to(folder)] = table = _read_file(path, request)
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") if paths[1:] else error from error.__cause__
    if not paths[1:]:
        return table, None
    label = label or ("env" if "env" not in table.names else "file")
    return reshaping.stacked(tables, label, request), label


def _read_file(path: Path, request: Request) -> Table:
    path.stat()
    if (suffix := _suffix(path)) in (*_UNREAD, *IMAGES):
        raise ValueError(f"{suffix} files are not read as tables. Save the data as CSV, xlsx, Parquet, npz or h5ad.")
    reader, options = _FORMATS.get(suffix, _FORMATS[".csv"])
    _check_options(options, f"{suffix} files", request)
    table = reader(path, request)
    return reshaping.transposed(table, request) if request.transpose and table.matrix is None else table


def _check_options(taken: Sequence[str], what: str, request: Request) -> None:
    for name in (*_CELLS, "header", "sep", "encoding", "sheet", "array", "layer", "sample_axis"):
        if name not in taken and getattr(request, name) not in (None, []):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {what}. Leave it out.")
