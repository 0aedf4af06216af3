"""Binary formats: Parquet, npy, npz and h5ad."""

import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.bookkeeping import bookkeeping
from pyrocrl.io.files.columns import arrange, as_covariate, beside, table_of
from pyrocrl.io.files.names import locate
from pyrocrl.io.files.records import Data, Request, decoding, require
from pyrocrl.io.memory import check_memory

_USE_NPY = "Save the numbers as npy, which is read from disk as needed, or keep fewer rows."
_NUMPY = "a NumPy file of numbers or text; arrays of Python objects are not opened, as that can run code"
# An h5ad file whose matrix is larger than this many bytes stays on disk.
BACKED_SIZE = 500_000_000


def read_parquet(path: Path, request: Request) -> Data:
    parquet = require("pyarrow.parquet", "parquet")
    with decoding("a Parquet file"):
        dataset = parquet.ParquetDataset(path)
        cells = sum(part.count_rows() for part in dataset.fragments) * len(dataset.schema)
    check_memory(24 * cells, "Reading this file", _USE_NPY)
    with decoding("a Parquet file"):
        frame = dataset.read().to_pandas()
    _check_rows(len(frame))
    return arrange(table_of(frame), request)


def read_npy(path: Path, request: Request) -> Data:
    with decoding(_NUMPY):
        X = np.lib.format.open_memmap(path, mode="r")
    return _from_array(X, {}, request)


def read_npz(path: Path, request: Request) -> Data:
    with decoding(_NUMPY), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_memory(1.2 * size, "Reading this file", _USE_NPY)
    arrays, notes = {}, []
    with decoding(_NUMPY), np.load(path, allow_pickle=False) as content:
        if {"format", "shape", "data"} <= set(content):
            arrays["X"] = sparse.load_npz(path).tocsr()
        for name in () if arrays else content:
            try:
                arrays[name] = np.asarray(content[name])
            except ValueError:
                notes.append(f"Skipped {name!r}: it holds Python objects. Save it with .astype(str).")
    matrices = [name for name, array in arrays.items() if array.ndim > 1] or list(arrays)
    usual = [name for name in matrices if name.lower() in ("x", "data", "images")]
    choices = [request.array] if request.array else usual or matrices
    if len(choices) != 1 or choices[0] not in arrays:
        raise ValueError(" ".join([*notes, f"Choose among the arrays [{listing(list(arrays))}] with --array."]))
    X = arrays.pop(choices[0])
    sides = {name: array for name, array in arrays.items() if array.shape == X.shape[:1] and array.ndim == 1}
    try:
        data = _from_array(X, sides, request)
    except ValueError as error:
        raise ValueError(" ".join([str(error), *notes])) from error
    data.left_out |= {name: f"an array beside {choices[0]!r}" for name in arrays if name not in data.left_out}
    data.notes += notes
    return data


def _from_array(X: Any, sides: dict[str, np.ndarray], request: Request) -> Data:
    """``sides`` are the file's other arrays that have a value for each row."""
    _check_rows(X.shape[0] if X.ndim and all(X.shape) else 0)
    if X.dtype.names and X.ndim == 1:
        check_memory(3 * X.nbytes, "Reading these records", _USE_NPY)
        with decoding("a table of single values"):
            frame = pd.DataFrame({**{name: X[name] for name in X.dtype.names}, **sides})
        return arrange(table_of(frame), request)
    if X.dtype.kind not in "biuf":
        raise ValueError(f"The array holds {X.dtype}, not real numbers. Save the measurements alone, as floats.")
    X = X[:, None] if X.ndim == 1 else X
    labels = pd.DataFrame(sides, index=range(X.shape[0]))
    names = [f"x{j}" for j in range(X.shape[1])] if X.ndim == 2 else []
    notes = []
    if request.features and len(request.features) == len(names) and not set(request.features) & set(names):
        notes.append(f"The array has no column names, so its columns are taken as {listing(request.features)}.")
        names = list(request.features)
    in_frame = request.features or request.exclude or request.covariates or request.size_factors or request.sequence
    if X.ndim == 2 and (in_frame or set(request.roles) & set(names)):
        check_memory(24 * X.shape[0] * X.shape[1], "Choosing columns of this array", "Save only the features in it.")
        frame = pd.DataFrame(X.toarray() if sparse.issparse(X) else X.astype(float), columns=names)
        taken = {*request.roles, *request.exclude}
        request = replace(request, features=request.features or [n for n in names if n not in taken], include=())
        table = table_of(pd.concat([labels, frame], axis=1))
        return arrange(replace(table, notes=notes), request)
    if request.features or request.exclude or request.covariates or request.size_factors:
        raise ValueError(f"The array has shape {X.shape}, so there are no columns to choose. Pass a table.")
    if request.roles and not sides:
        raise ValueError(
            f"The array has no labels for {listing(list(request.roles))}. Save them beside it, as in "
            "numpy.savez('data.npz', X=X, env=env)."
        )
    for j in range(min(len(names), 200)) if not sparse.issparse(X) else ():
        if names[j] not in request.include and (reason := bookkeeping("", np.array(X[:1000, j], float))):
            notes.append(f"Column {names[j]!r} is a feature, but looks like {reason}. --exclude leaves it out.")
    return beside(X, replace(table_of(labels), notes=notes), request)


def read_h5ad(path: Path, request: Request) -> Data:
    anndata, h5py = require("anndata", "h5ad"), require("h5py", "h5ad")
    with decoding("an h5ad file"), h5py.File(path) as file:
        sizes: dict[str, int] = {}
        file.visititems(lambda name, node: sizes.update({name: getattr(node, "nbytes", 0)}))
    matrix = sum(size for name, size in sizes.items() if name.split("/")[0] in ("X", "raw"))
    backed = matrix > BACKED_SIZE
    remedy = "Only X can stay on disk: save a copy that has the matrix in X, and no layers."
    check_memory(1.2 * (sum(sizes.values()) - backed * matrix), "Reading this file", remedy)
    with decoding("an h5ad file"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")
        X = anndata.read_h5ad(path, backed="r" if backed else None)
    if request.layer is not None or not any(name.split("/")[0] == "X" for name in sizes):
        if request.layer not in X.layers:
            raise ValueError(
                f"Choose among the layers [{listing(list(X.layers))}] with --layer, or save the data in X."
            )
        X = anndata.AnnData(X.layers[request.layer], obs=X.obs, var=X.var)
    _check_rows(X.n_obs if X.n_vars else 0)
    table = table_of(X.obs)
    if not X.var_names.is_unique:
        table.notes.append("Some variables share a name, so the later ones end in -1, -2 and so on.")
        X.var_names_make_unique()
    for name, position in locate([n for n in (*request.covariates, request.size_factors) if n], list(X.obs)).items():
        column = X.obs.iloc[:, position]
        unsure = name in request.covariates and pd.api.types.is_numeric_dtype(column)
        X.obs[name] = as_covariate(table, name, column.to_numpy(), request) if unsure else column
    names = X.var_names.tolist()
    found = locate([*(request.features or ()), *request.exclude], names)
    if request.features:
        kept, reason = {name: found[name] for name in request.features}, "not among the features asked for"
    else:
        excluded, reason = set(found.values()), "given to --exclude"
        kept = {name: j for j, name in enumerate(names) if j not in excluded}
    data = beside(X, table, request)
    if list(kept) != names:
        data.X = _some_variables(anndata, X, kept, matrix)
        data.left_out |= dict.fromkeys(X.var_names.delete(list(kept.values())), reason)
    data.features = list(kept)
    return data


def _some_variables(anndata: Any, X: Any, kept: dict[str, int], size: int) -> Any:
    """Copy some columns into memory, a block of rows at a time, sparse if they were."""
    check_memory(2.5 * size * len(kept) / X.n_vars, "Choosing these variables", "Save a file that has only them.")
    step = max(1, 20_000_000 // X.n_vars)
    blocks = [X.X[start : start + step][:, list(kept.values())] for start in range(0, X.n_obs, step)]
    values = sparse.vstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)
    return anndata.AnnData(values, obs=X.obs, var=pd.DataFrame(index=list(kept)))


def _check_rows(count: int) -> None:
    if not count:
        raise ValueError("The file holds no rows of data. Check the export that made it.")
