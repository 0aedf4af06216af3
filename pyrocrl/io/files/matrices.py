"""Binary formats, each read by its own library."""

import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet
import scipy.io
from scipy import sparse

from pyrocrl import budgets
from pyrocrl.io.arrays import listing
from pyrocrl.io.files.bookkeeping import bookkeeping
from pyrocrl.io.files.columns import arrange, as_covariate, beside, table_of
from pyrocrl.io.files.names import locate, with_patterns
from pyrocrl.io.files.numbers import refuse_codes
from pyrocrl.io.files.records import TOO_LARGE, Data, Request, Table, decoding, require
from pyrocrl.io.matrices import some_variables
from pyrocrl.io.stored import check_memory

_NUMPY = "a NumPy file of numbers or text; arrays of Python objects are not opened, as that can run code"
# An h5ad file whose matrix is larger than this many bytes stays on disk.
BACKED_SIZE = 500_000_000


def read_parquet(path: Path, request: Request) -> Table:
    with decoding("a Parquet file"):
        dataset = pyarrow.parquet.ParquetDataset(path)
        cells = sum(part.count_rows() for part in dataset.fragments) * len(dataset.schema)
        check_memory(24 * cells, "Reading this file", TOO_LARGE)
        return table_of(dataset.read().to_pandas())


def read_npy(path: Path, request: Request) -> Table:
    with decoding(_NUMPY):
        X = np.lib.format.open_memmap(path, mode="r")
    return _chosen({"X": X}, request)


def read_npz(path: Path, request: Request) -> Table:
    arrays = {}
    with decoding(_NUMPY), zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as content:
        check_memory(1.2 * sum(member.file_size for member in archive.infolist()), "Reading this file", TOO_LARGE)
        for name in ["X"] if (is_sparse := {"format", "shape", "data"} <= set(content)) else content:
            try:
                arrays[name] = sparse.load_npz(path) if is_sparse else np.asarray(content[name])
            except ValueError:
                request.notes.append(f"Skipped {name!r}: it holds Python objects. Save it with .astype(str).")
    return _chosen(arrays, request)


def read_mat(path: Path, request: Request) -> Table:
    with decoding("a MATLAB file of version 7 or below, as save(..., '-v7') writes"):
        content = scipy.io.loadmat(path, simplify_cells=True)
    flat = pd.json_normalize(content).iloc[0]  # the fields of a struct are called struct.field
    return _chosen({name: value for name, value in flat.items() if getattr(value, "ndim", 0)}, request, matlab=True)


def read_anndata(path: Path, request: Request) -> Table:
    anndata, sizes, layer = require("anndata", "h5ad"), dict[str, int](), request.layer
    with decoding("an h5ad file or an AnnData in zarr"), warnings.catch_warnings(action="ignore"):
        if not path.is_dir():
            with h5py.File(path) as file:
                file.visititems(lambda name, node: sizes.update({name: getattr(node, "nbytes", 0)}))
        matrix = sum(size for name, size in sizes.items() if name.split("/")[0] in ("X", "raw"))
        backed, remedy = matrix > BACKED_SIZE, "Only X can stay on disk: save a copy with no layers."
        check_memory(1.2 * (sum(sizes.values()) - backed * matrix), "Reading this file", remedy)
        X = anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path, backed="r" if backed else None)
    if layer is not None or X.X is None:
        layers = {
            **({} if X.raw is None else {"raw": (X.raw.X, X.raw.var)}),
            **{n: (m, X.var) for n, m in X.layers.items()},
        }
        if layer not in layers:
            raise ValueError(f"Choose among the layers [{listing(list(layers))}] with --layer, or save the data in X.")
        X = anndata.AnnData(layers[layer][0], obs=X.obs, var=layers[layer][1])
    return _cells(X.to_memory().T if request.transpose else X, request)


def read_mtx(path: Path, request: Request) -> Table:
    """Matrix Market. With barcodes and features beside it, as 10x Genomics writes them, its columns are the cells."""
    prefix, listed = path.name.partition("matrix.mtx")[0], dict[str, pd.DataFrame]()
    with decoding("a Matrix Market file"):
        X = sparse.csr_matrix(scipy.io.mmread(path))
        for role, stem in (("obs", "barcodes"), ("var", "genes"), ("var", "features")):
            for file in path.parent.glob(f"{prefix}{stem}.tsv*"):
                listed[role] = pd.read_csv(file, sep="\t", header=None, dtype=object, na_filter=False).rename(
                    columns=str
                )
    if not listed:
        return _chosen({"X": X}, request)
    if len(listed) < 2 or (len(listed["var"]), len(listed["obs"])) != X.shape:
        raise ValueError(
            f"A matrix of shape {X.shape} needs so many lines in features.tsv and barcodes.tsv. Check them."
        )
    var = listed["var"]
    return _from_10x(X, listed["obs"]["0"], var.get("1", var["0"]), var.get("2"), request)


def read_10x_h5(path: Path, request: Request) -> Table:
    """As Cell Ranger writes it: one group, called matrix or, before version 3, after the genome."""
    with decoding("an HDF5 file"), h5py.File(path) as file:
        groups = [each for each in file.values() if isinstance(each, h5py.Group) and {"barcodes", "indptr"} <= {*each}]
        if len(groups) == 1:
            check_memory(5 * (group := groups[0])["data"].nbytes, "Reading this file", TOO_LARGE)
            X = sparse.csc_matrix(tuple(group[part][:] for part in ("data", "indices", "indptr")), group["shape"][:])
            genes = "features/name" if "features" in group else "gene_names"
            parts = ("barcodes", genes, "features/feature_type")
            barcodes, names, kinds = (group[part].asstr("utf-8")[:] if part in group else None for part in parts)
    if len(groups) != 1:
        raise ValueError("Of HDF5 files, only h5ad and one matrix from 10x Genomics are read. Save the data as npz.")
    return _from_10x(X, barcodes, names, kinds, request)


def _from_10x(X: Any, barcodes: Any, names: Any, kinds: Any, request: Request) -> Table:
    obs = pd.DataFrame(index=pd.Index(np.asarray(barcodes), name="barcode"))
    var = pd.DataFrame({} if kinds is None else {"feature_types": np.asarray(kinds)}, np.asarray(names))
    with warnings.catch_warnings(action="ignore"):
        return _cells(require("anndata", "h5ad").AnnData(X.T.tocsr(), obs, var), request)


def _cells(X: Any, request: Request) -> Table:
    if not X.var_names.is_unique:
        request.notes.append("Some variables share a name, so the later ones end in -1, -2 and so on.")
        X.var_names_make_unique()
    return table_of(X.obs, X)


def from_anndata(table: Table, request: Request) -> Data:
    X = table.matrix
    for name, j in locate([*filter(None, [*request.covariates, request.size_factors])], table.names).items():
        X.obs[name] = as_covariate(table, name, table.columns[j], request)
    request = with_patterns(request, names := X.var_names.tolist())
    found, data = locate([*(request.features or ()), *request.exclude], names), beside(table, request)
    left_out = {names[found[name]]: "given to --exclude" for name in request.exclude}
    kinds = X.var.filter(regex="(?i)^feature_?types?$").astype(str)
    if not request.features and (genes := kinds.eq("Gene Expression").any(axis=1)).any():
        others = kinds.iloc[:, 0][~genes].drop(list(request.include), errors="ignore")
        left_out |= others.to_dict()
        if len(others):
            request.notes.append(f"Left out {len(others):,} features that are {listing([*others.unique()])}.")
    kept = {name: found[name] for name in request.features or ()}
    kept = kept or {name: j for j, name in enumerate(names) if name not in left_out}
    if list(kept) != names:
        data.X, rest = some_variables(X, kept), X.var_names.delete(list(kept.values()))
        data.left_out |= {name: left_out.get(name, "not among the features asked for") for name in rest}
    return replace(data, features=list(kept))


def from_array(table: Table, request: Request) -> Data:
    X, codes = table.matrix, {*request.missing} - {"none"}
    asked = request.features or request.exclude or request.covariates or request.size_factors or codes
    names = [f"x{j}" for j in range(X.shape[1])] if X.ndim == 2 else []
    if request.features and len(request.features) == len(names) and not set(request.features) & set(names):
        request.notes.append(f"The array has no column names, so its columns are taken as {listing(request.features)}.")
        names = list(request.features)
    if names and (asked or request.sequence or set(request.roles) & set(names)):
        check_memory(24 * X.shape[0] * X.shape[1], "Choosing columns of this array", "Save only the features in it.")
        columns = [*table.columns, *(X.toarray() if sparse.issparse(X) else X).astype(float).T]
        request = replace(request, features=request.features or ["x[0-9]*"], include=())
        return arrange(replace(table, names=[*table.names, *names], columns=columns), request)
    if asked:
        raise ValueError(f"The array has shape {X.shape}, so there are no columns to choose. Pass a table.")
    if request.roles and not table.names:
        remedy = (
            "Name a sheet of them in --samples, or save them beside it, as in numpy.savez('data.npz', X=X, env=env)."
        )
        raise ValueError(f"The array has no labels for {listing(list(request.roles))}. {remedy}")
    for j, name in enumerate(() if sparse.issparse(X) else names[:200]):
        refuse_codes(table, name, X[: budgets.SOLVER_ROWS, j].astype(float), request)
        if name not in request.include and (reason := bookkeeping("", X[:1000, j])):
            request.notes.append(f"Column {name!r} is a feature, but looks like {reason}. --exclude leaves it out.")
    return beside(table, request)


def _sample_axis(shape: tuple[int, ...], request: Request) -> int:
    """Of a MATLAB array, which by custom is height x width x images, but is saved from Python with the images first."""
    if shape[-1] == max(shape) > shape[-2] or shape[0] == shape[1] != shape[-1] > 4:
        request.notes.append(f"The last axis of {shape} is taken to count the samples. --sample-axis chooses another.")
        return len(shape)
    if shape[1] == shape[2] != shape[0] or len(shape) == 4 and shape[3] in (1, 3) and shape[2] > 4:
        return 1
    raise ValueError(f"The array has shape {shape}. Pass the axis that counts its samples, from 1, to --sample-axis.")


def _chosen(arrays: dict[str, Any], request: Request, matlab: bool = False) -> Table:
    """One of a file's arrays, beside those that have a value for each of its rows."""
    matrices = [name for name, array in arrays.items() if array.ndim > 1] or list(arrays)
    usual = [name for name in matrices if name.lower() in ("x", "data", "images")]
    if len(choices := [request.array] if request.array else usual or matrices) != 1 or choices[0] not in arrays:
        raise ValueError(" ".join([*request.notes, f"Choose among the arrays [{listing(list(arrays))}] with --array."]))
    X = arrays.pop(choices[0])
    if (axis := request.sample_axis or (_sample_axis(X.shape, request) if matlab and X.ndim > 2 else 1)) > 1:
        if axis > X.ndim or X.ndim < 3:
            raise ValueError(f"--sample-axis {axis} does not suit the shape {X.shape}. For a matrix, use --transpose.")
        X = np.moveaxis(X, axis - 1, 0)
    X = X.T if request.transpose and X.ndim == 2 else X.swapaxes(-1, -2) if request.transpose and X.ndim > 2 else X
    sides = {name: array for name, array in arrays.items() if array.shape == X.shape[:1]}
    if others := [name for name in arrays if name not in sides]:
        request.notes.append(f"Read the array {choices[0]!r}, and not {listing(others)}. --array chooses another.")
    if X.dtype.names and X.ndim == 1:
        with decoding("a table of single values"):
            check_memory(3 * X.nbytes, "Reading these records", TOO_LARGE)
            return table_of(pd.DataFrame({**{name: X[name] for name in X.dtype.names}, **sides}))
    if X.dtype.kind not in "biuf" or not X.ndim:
        raise ValueError(
            f"The array holds {X.dtype}, not rows of real numbers. Save the measurements alone, as floats."
        )
    X = X.tocsr() if sparse.issparse(X) else X[:, None] if X.ndim == 1 else X
    return table_of(pd.DataFrame(sides, range(X.shape[0])), X)
