"""Rows as the estimators take them: dense, memory-mapped, sparse or in an AnnData, and never copied whole."""

import importlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from pyrocrl.io.arrays import as_matrix, blocks, check_cells, check_names, check_shape, column_names, listing
from pyrocrl.io.memory import check_memory
from pyrocrl.io.stored import chunk_rows
from pyrocrl.progress import counted


class LazyMatrix:
    """Looks like an array whose rows can be selected, and makes only those rows dense.

    ``source`` is a CSR matrix or a dataset on disk. ``columns`` puts its columns in another order.
    """

    def __init__(self, source: Any, columns: np.ndarray | None = None) -> None:
        self.source, self.columns, self.shape = source, columns, tuple(source.shape)
        self.ndim, self.dtype = len(self.shape), np.dtype(source.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        wanted = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        block = self.stored(wanted)
        block = block.toarray() if sparse.issparse(block) else block
        return block if self.columns is None else block[:, self.columns]

    def stored(self, wanted: np.ndarray) -> Any:
        """These rows as the source keeps them, sparse or dense, and with its order of columns."""
        if sparse.issparse(self.source):
            return self.source[wanted]
        # HDF5 reads each row once and in order, and a run of rows far faster than a list of them.
        rows, order = np.unique(wanted, return_inverse=True)
        if len(rows) and rows[-1] - rows[0] < 2 * len(rows):
            block, order = self.source[int(rows[0]) : int(rows[-1]) + 1], wanted - rows[0]
        else:
            block = self.source[rows]
        block = block if sparse.issparse(block) else np.asarray(block)
        return block if np.array_equal(order, np.arange(block.shape[0])) else block[order]

    def __reduce__(self) -> tuple[Any, ...]:
        """An open HDF5 file cannot go to another process, so that opens it again."""
        node = getattr(self.source, "group", self.source)
        if isinstance(node, h5py.Dataset | h5py.Group):
            return _reopened, (node.file.filename, node.name, self.columns)
        return LazyMatrix, (self.source, self.columns)


def _reopened(path: str, name: str, columns: np.ndarray | None) -> LazyMatrix:
    try:
        node = h5py.File(path)[name]
    except OSError:  # the first process has it open for writing
        node = h5py.File(path, locking=False)[name]
    is_dense = isinstance(node, h5py.Dataset)
    return LazyMatrix(node if is_dense else importlib.import_module("anndata.io").sparse_dataset(node), columns)


Matrix = np.ndarray | LazyMatrix


def all_values(X: Matrix, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether every cell passes a test that 0 does. Sparse rows are not made dense for it."""
    size = chunk_rows(math.prod(X.shape[1:]))
    for start in counted(starts := range(0, len(X), size), "Checking the cells", len(starts)):
        rows = slice(start, start + size)
        block = X.stored(np.arange(*rows.indices(len(X)))) if isinstance(X, LazyMatrix) else X[rows]
        if not test(np.asarray(block.data) if sparse.issparse(block) else block).all():
            return False
    return True


def is_anndata(X: Any) -> bool:
    """An AnnData or its ``raw``. Known by their attributes, so that anndata need not be installed or imported."""
    return not isinstance(X, pd.DataFrame) and all(hasattr(X, name) for name in ("var", "var_names", "obs_names"))


def is_on_disk(X: Any) -> bool:
    """Whether ``X`` is an HDF5, zarr or Dask array, or AnnData's sparse matrix in a file."""
    return not isinstance(X, pd.DataFrame | pd.Series) and (hasattr(X, "chunks") or hasattr(X, "group"))


def annotations(X: Any) -> pd.DataFrame | None:
    """The table in which a column can be named: a DataFrame itself, or an AnnData's ``obs``."""
    return getattr(X, "_adata", X).obs if is_anndata(X) else X if isinstance(X, pd.DataFrame) else None


def named_column(X: Any, name: Hashable, argument: str) -> pd.Series:
    table = annotations(X)
    if table is None:
        raise ValueError(f"{argument}={name!r} names a column, but X has no names. Pass a DataFrame or an AnnData.")
    if list(table.columns).count(name) != 1:
        place = "X.obs" if is_anndata(X) else "X"
        raise ValueError(f"{argument}={name!r} must name one column of {place}, which has {listing(list(table), 20)}.")
    return table[name]


def without_columns(X: Any, names: Sequence[Hashable]) -> Any:
    return X.drop(columns=list(names), errors="ignore") if names and isinstance(X, pd.DataFrame) else X


def feature_names(X: Any) -> list[str] | None:
    return column_names(pd.DataFrame(columns=X.var_names) if is_anndata(X) else X)


def row_names(X: Any, num_rows: int) -> pd.Index:
    table = annotations(X)
    return pd.RangeIndex(num_rows) if table is None else table.index


def as_rows(X: Any, name: str = "X", columns: Sequence[str] | None = None) -> Matrix:
    """As `as_matrix` with missing cells allowed, but what is sparse or on disk stays so."""
    names, order = feature_names(X), None
    if is_anndata(X):
        if X.X is None:
            raise ValueError(
                f"{name}.X is empty. Put the measurements there, as in {name}.X = {name}.layers['counts']."
            )
        if columns is not None and names is not None and names != list(columns):
            check_names(names, columns, name)
            order, names = pd.Index(names).get_indexer(columns), list(columns)
        X = X.X
    elif not (sparse.issparse(X) or is_on_disk(X)) and not (
        type(X) in (np.ndarray, np.memmap) and X.dtype.kind in "biuf"
    ):
        return as_matrix(X, name, columns, allow_missing=True)
    check_shape(X.shape, name)
    if X.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got {X.dtype}.")
    values = (
        X if isinstance(X, np.ndarray) and order is None else LazyMatrix(X.tocsr() if sparse.issparse(X) else X, order)
    )
    if X.dtype.kind == "f" and not all_values(values, lambda cells: ~np.isinf(cells)):
        check_cells(values, name, names, allow_missing=True)
    return values


def check_measured(values: Matrix, names: Sequence[str] | None, row: str = "row") -> None:
    """Refuse a column that is missing in every row."""
    empty = np.ones(values.shape[1], bool)
    for _, block in blocks(values):
        if not (empty := empty & np.isnan(block).all(0)).any():
            return
    labels = np.array(names or range(len(empty)), dtype=object)
    raise ValueError(f"Columns {listing(labels[empty].tolist())} are missing in every {row}. Leave them out.")


def some_variables(X: Any, kept: Mapping[str, int]) -> Any:
    """An AnnData with the columns at these positions, under these names. It is in memory, and sparse if it was."""
    parts, step = [], max(1, 20_000_000 // X.n_vars)
    for start in range(0, X.n_obs, step):
        parts.append(X.X[start : start + step][:, list(kept.values())])
        if not start:
            size = 2 * parts[0].data.nbytes if sparse.issparse(parts[0]) else parts[0].nbytes
            check_memory(
                2.5 * size * X.n_obs / parts[0].shape[0], "Choosing these variables", "Save a file of only them."
            )
    values = sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
    return type(X)(values, obs=X.obs, var=pd.DataFrame(index=list(kept)))
