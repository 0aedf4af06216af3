"""One table, in every file format and container, gives the same factors."""

import anndata
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.io
import torch
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse

import pyrocrl as crl
from pyrocrl.io.files import read
from pyrocrl.io.matrices import LazyMatrix

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"degree": 1, "max_steps": 0, "progress": False, "random_state": 0}
DATA = crl.datasets.make_factors(120, 2, num_columns=5, noise=0.05, random_state=0)
TABLE = pd.DataFrame(DATA.X.astype(float).round(4), columns=["a", "b", "é", "d e", "f"])


def cells(table, form=np.asarray):
    return anndata.AnnData(form(table.to_numpy()), var=pd.DataFrame(index=np.array(table.columns, object)))


def with_raw(table):
    (whole := anndata.AnnData(np.zeros((len(table), 1)))).raw = cells(table)
    return whole


def in_parts(table, path):
    path.mkdir()
    table[:50].to_csv(path / "1.csv", index=False)
    table.iloc[50:, ::-1].to_excel(path / "2.xlsx", index=False)


def as_10x(table, path):
    path.mkdir()
    scipy.io.mmwrite(path / "matrix.mtx", sparse.coo_matrix(table.T))
    (path / "barcodes.tsv").write_text("\n".join(f"c{i}" for i in table.index))
    (path / "genes.tsv").write_text("\n".join(table.columns), encoding="utf-8")


FILES = {
    "csv": lambda table, path: table.to_csv(path),
    "txt": lambda table, path: table.to_csv(path, sep=";", decimal=",", encoding="cp1252", index=False),
    "tsv.xz": lambda table, path: table.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "turned.csv": lambda table, path: table.rename("s{}".format).T.to_csv(path),
    "xlsx": lambda table, path: table.to_excel(path, startrow=2, startcol=1),
    "parquet": lambda table, path: table.to_parquet(path),
    "npy": lambda table, path: np.save(path, table.to_records(index=False)),
    "h5ad": lambda table, path: cells(table, sparse.csc_matrix).write_h5ad(path),
    "raw.h5ad": lambda table, path: with_raw(table).write_h5ad(path),
    "zarr": lambda table, path: cells(table).write_zarr(path),
    "parts": in_parts,
    "10x": as_10x,
}
CONTAINERS = {
    "pandas": lambda table: table,
    "nullable": lambda table: table.convert_dtypes(),
    "polars": pl.from_pandas,
    "lazy polars": lambda table: pl.from_pandas(table).lazy(),
    "Arrow": pa.Table.from_pandas,
    "xarray": xr.DataArray,
    "xarray's dataset": xr.Dataset,
    "AnnData": cells,
    "raw": lambda table: with_raw(table).raw,
}


@pytest.fixture(scope="module")
def model():
    return crl.IndependentSupport(2, **QUICK).fit(TABLE)


@pytest.fixture(scope="module")
def refitted():
    """The forms that have been fitted, which takes far longer than reading them."""
    return set()


@pytest.mark.parametrize("form", [*FILES, *CONTAINERS])
@settings(max_examples=3)
@given(order=st.permutations(list(TABLE)))
@pytest.mark.slow_after_first
def test_shuffled_columns_give_the_same_factors(model, refitted, tmp_path_factory, form, order):
    if form in FILES:
        with anndata.settings.override(allow_write_nullable_strings=True):
            FILES[form](TABLE[order], path := tmp_path_factory.mktemp("form") / f"table.{form}")
        X = read(path, transpose=form == "turned.csv", layer="raw" if form == "raw.h5ad" else None).X
    else:
        X = CONTAINERS[form](TABLE[order])
    np.testing.assert_allclose(model.transform(X), model.transform(TABLE), atol=1e-5)
    if order[0] != "a" and form not in refitted:
        refitted.add(form)
        assert crl.metrics.mcc(crl.IndependentSupport(2, **QUICK).fit_transform(X), model.transform(TABLE)) > 0.999


def test_forms_without_names_go_by_position(model, tmp_path):
    values, file = TABLE.to_numpy(), h5py.File(tmp_path / "a.h5", "w")
    anndata.io.write_elem(file, "sparse", sparse.csr_matrix(values))
    scipy.io.savemat(tmp_path / "a.mat", {"X": values})
    np.savez(tmp_path / "a.npz", values)
    stored = [file.create_dataset("X", data=values), anndata.io.sparse_dataset(file["sparse"]), zarr.array(values)]
    loaded = [values.tolist(), torch.tensor(values), pd.DataFrame(values), sparse.coo_array(values)]
    for X in (*stored, *loaded, read(tmp_path / "a.mat").X, read(tmp_path / "a.npz").X):
        np.testing.assert_allclose(model.transform(X), model.transform(TABLE), atol=1e-5)
    assert all(isinstance(crl.io.matrices.as_rows(X), LazyMatrix) for X in stored)


@pytest.mark.parametrize("names", [[400.5, 410, 420, 430, 440], [1, "b", 3, "d", 5], range(5), [3, 1, 0, 2, 4]])
@pytest.mark.slow_after_first
def test_numbers_are_names_too(names):
    table = TABLE.set_axis(list(names), axis=1)
    model = crl.IndependentSupport(2, **QUICK).fit(table)
    for other in (table.iloc[:, ::-1], table.sort_index(axis=1, key=lambda index: index.map(str))):
        np.testing.assert_allclose(model.transform(other), model.transform(table.to_numpy()), atol=1e-5)


def test_labels_in_any_vector():
    env = np.arange(120) % 2
    expected = (model := crl.AuxiliaryICA(2, **QUICK).fit(TABLE, env)).score(TABLE, env)
    forms = [pa.array, lambda v: pa.chunked_array([v]), pl.Series, xr.DataArray, torch.tensor]
    for labels in (*(form(env) for form in forms), list(torch.tensor(env))):
        assert model.score(TABLE, labels) == expected
    assert model.score(pl.from_pandas(TABLE.assign(side=env)), "side") == expected


def test_sequences_in_any_form():
    x = crl.datasets.make_switching(1, 90, num_regimes=2, random_state=0).X[0].astype(float)
    model = crl.SwitchingDynamics(2, 1, "linear", progress=False, random_state=0)
    apart = model.fit([x[:60], x[60:]]).score([x[:60], x[60:]])
    assert model.fit(x, [60, 30]).score(x, [60, 30]) == apart != model.score(x)
    assert model.fit(x.tolist()).score(x.tolist()) == model.fit(x).score(x)
    assert model.forecast(x[-1:], 3)[0].mean.shape == (3, x.shape[1])
    table = pd.DataFrame(x).add_prefix("v")
    assert model.fit(table).score([pl.from_pandas(table.iloc[:, ::-1])]) == model.score(table)
    with pytest.raises(ValueError, match="must add up to the 90 steps"):
        model.fit(x, [60, 20])
    with pytest.raises(ValueError, match="may be steps or sequences"):
        model.fit(np.ones((40, 12)).tolist())


def test_palette_images_and_images_on_disk(tmp_path):
    pixels = np.random.default_rng(0).integers(2, size=(20, 8, 8, 3), dtype=np.uint8) * 255
    model = crl.IndependentSupport(1, **QUICK).fit(h5py.File(tmp_path / "a.h5", "w").create_dataset("X", data=pixels))
    palettes = [Image.fromarray(image).quantize(8) for image in pixels]
    np.testing.assert_array_equal(model.transform(palettes), model.transform(pixels))
