"""Rows as the estimators take them, never copied whole: dense, sparse, on disk, in an AnnData, images or two views."""

import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from pyrocrl import budgets
from pyrocrl.io.arrays import as_array, as_matrix, blocks, check_cells, check_shape, column_names, column_order, listing
from pyrocrl.io.stored import check_memory, chunk_blocks, row_blocks
from pyrocrl.progress import counted

_MAX_CHANNELS = 8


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
    for rows in counted(chunk_blocks(X.shape), "Checking the cells"):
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
        if (order := column_order(names, columns, name)) is not None:
            names = list(columns or ())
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
    parts = []
    for rows in row_blocks(X.n_obs, max(1, budgets.MAX_CELLS // X.n_vars)):
        parts.append(X.X[rows][:, list(kept.values())])
        if not rows.start:
            size = 2 * parts[0].data.nbytes if sparse.issparse(parts[0]) else parts[0].nbytes
            check_memory(
                2.5 * size * X.n_obs / parts[0].shape[0], "Choosing these variables", "Save a file of only them."
            )
    values = sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
    return type(X)(values, obs=X.obs, var=pd.DataFrame(index=list(kept)))


def holds_images(X: Any) -> bool:
    """Whether ``X`` is an array, or a list of arrays, with more than one axis to a row."""
    if isinstance(X, list | tuple):
        return len(X) > 0 and as_array(X[0], "X").ndim > 1
    return getattr(X, "ndim", 0) > 2


def as_images(X: Any, name: str = "X", shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return finite images, ``(rows, height, width[, channels])``. ``shape`` is that of one training image."""
    if isinstance(X, list | tuple):
        X = _stack(X, name)
    images: Any = LazyMatrix(X) if is_on_disk(X) and shape in (None, X.shape[1:]) else as_array(X, name)
    if (
        shape is not None
        and images.ndim > 2
        and images.shape[1:] != shape
        and _plain(images.shape[1:]) == _plain(shape)
    ):
        images = images.reshape(len(images), *shape)
    if images.shape == shape:
        raise ValueError(f"{name} is a single image, of shape {shape}. Pass {name}[None].")
    if images.ndim not in (3, 4):
        raise ValueError(f"{name} must hold images, (rows, height, width[, channels]), got shape {images.shape}.")
    if images.shape[1:] != shape and images.ndim == 4 and images.shape[1] <= _MAX_CHANNELS:
        first, *_, last = images.shape[1:]
        if first < last and last > 4:
            raise ValueError(
                f"{name} has shape {images.shape}, which looks like channels first. Images must be (rows, height, "
                f"width, channels): pass numpy.moveaxis({name}, 1, -1)."
            )
    if shape is not None and images.shape[1:] != shape:
        raise ValueError(
            f"{name} has images of size {images.shape[1:]}, but the training images had size {shape}. Resize them."
        )
    if 0 in images.shape:
        raise ValueError(f"{name} is empty: it has shape {images.shape}. Pass at least one image.")
    if images.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, got {images.dtype}. Pass uint8 or float images.")
    for start, block in blocks(images) if images.dtype.kind == "f" else ():
        if not (finite := np.isfinite(block)).all():
            row, *pixel = np.argwhere(~finite)[0].tolist()
            raise ValueError(
                f"{name} has NaN or an infinite value in image {start + row}, at pixel {tuple(pixel)}. Drop that "
                "image or fill the pixel in."
            )
    return images


def _plain(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:2] if shape[2:] == (1,) else shape


def _stack(images: Any, name: str) -> np.ndarray:
    arrays = [as_array(image, name) for image in images]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{name} has images of mixed sizes: image 0 is {arrays[0].shape} and image {index} is {array.shape}. "
                "Resize or crop them to one size."
            )
    return np.array(arrays)


def side_by_side(X: Any, X_other: Any) -> tuple[Any, int] | None:
    """One table of both views, and the width of the first, unless they have the same columns or share a name."""
    if X_other is None or holds_images(X) or holds_images(X_other):
        return None
    names, other_names = feature_names(X), feature_names(X_other)
    if names is not None and other_names is not None and set(names) & set(other_names):
        return None
    first, second = as_rows(X), as_rows(X_other, "X_other")
    named = None if names is None or other_names is None else [*names, *other_names]
    if named is None and first.shape[1] == second.shape[1]:
        return None
    check_pairing(len(first), len(second))
    table = np.hstack([first[:], second[:]])
    return table if named is None else pd.DataFrame(table, columns=named), first.shape[1]


def check_pairing(num_rows: int, num_others: int) -> None:
    if num_rows != num_others:
        raise ValueError(f"X has {num_rows} rows and X_other {num_others}. Pass one row of X_other for each row of X.")


def widened(X: Any, name: str, columns: list[str] | None, width: int, split: int) -> np.ndarray:
    """Rows of either view, which is known by its names or else by its width, over all ``width`` columns."""
    views, names = (slice(0, split), slice(split, width)), feature_names(X)
    if columns is not None and names is not None:
        index = int(len(set(names) & set(columns[split:])) > len(set(names) & set(columns[:split])))
        values = as_rows(X, name, columns[views[index]])[:]
    else:
        values = as_rows(X, name)[:]
        matches = [j for j, size in enumerate((split, width - split)) if size == values.shape[1]]
        if len(matches) != 1:
            remedy = f"Name the columns, as in {listing(columns or [], 3)}." if matches else "Pass one of the views."
            raise ValueError(
                f"{name} has {values.shape[1]} features, and the views {split} and {width - split}. {remedy}"
            )
        index = matches[0]
    result = np.full((len(values), width), np.nan)
    result[:, views[index]] = values
    return result
