import contextlib
import datetime
import sys

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse

from pyrocrl.io.files import matrices, read

VALUES = np.random.default_rng(0).poisson(2, (12, 3)).astype(float)
LABELS = ["NA", "01", "None"] * 4
IDS = [f"s{i}" for i in range(12)]
FRAME = pd.DataFrame(VALUES, pd.Index(IDS, name="id"), ["a", "b", "c"]).assign(env=LABELS)


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def save_h5ad(path):
    obs = pd.DataFrame({"env": pd.Categorical(LABELS)}, np.array(IDS, object))
    with anndata.settings.override(allow_write_nullable_strings=True):
        data = anndata.AnnData(sparse.csr_matrix(VALUES), obs, layers={"twice": 2 * VALUES})
        data.var_names = ["a", "b", "c"]
        data.write_h5ad(path)


WRITERS = {
    "xlsx": FRAME.to_excel,
    "parquet": FRAME.to_parquet,
    "tsv.gz": lambda path: FRAME.to_csv(path, sep="\t"),
    "npz": lambda path: np.savez(path, X=VALUES, env=LABELS, id=IDS, truth=VALUES),
    "npy": lambda path: np.save(path, FRAME.to_records(index_dtypes="U3", column_dtypes={"env": "U4"})),
    "h5ad": save_h5ad,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for suffix, write in WRITERS.items():
        write(folder / f"data.{suffix}")
    return {suffix: folder / f"data.{suffix}" for suffix in WRITERS}


def dense(X):
    return X.to_df().to_numpy() if isinstance(X, anndata.AnnData) else np.asarray(X)


@pytest.mark.parametrize("suffix", WRITERS)
def test_formats_agree(saved, suffix):
    data = read(saved[suffix], env="env")
    np.testing.assert_array_equal(dense(data.X), VALUES)
    assert (list(data.env), list(data.rows.drop(columns="env").squeeze())) == (LABELS, IDS)
    chosen = ["x2", "x0"] if suffix == "npz" else ["c", "a"]
    np.testing.assert_array_equal(dense(read(saved[suffix], features=chosen).X), VALUES[:, [2, 0]])
    np.testing.assert_array_equal(dense(read(saved[suffix], exclude=chosen).X), VALUES[:, [1]])


@pytest.mark.parametrize("suffix", WRITERS)
@settings(max_examples=8)
@given(share=st.floats(0, 0.9), tail=st.binary(max_size=20))
def test_a_file_cut_short_gives_our_own_error(saved, suffix, share, tail):
    content, path = saved[suffix].read_bytes(), saved[suffix].with_name(f"cut.{suffix}")
    path.write_bytes(content[: max(4, int(share * len(content)))] + tail)
    with pytest.raises(ValueError, match=f"cut.{suffix}: This is damaged"):
        read(path)


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [("xlsx", "openpyxl", "excel"), ("h5ad", "anndata", "h5ad")],
)
def test_a_missing_extra_is_named(saved, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf'pip install "\.\[{extra}\]"'):
        read(saved[suffix])


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_beyond_memory_is_refused(saved, monkeypatch, suffix):
    monkeypatch.setattr("pyrocrl.io.stored.free_memory", lambda: 100)
    with pytest.raises(ValueError, match="GB are free"):
        read(saved[suffix])


def test_paths_and_options_that_cannot_work(saved, tmp_path):
    (tmp_path / "old.xls").touch()
    for path, options, message in [
        (tmp_path / "absent.csv", {}, "No such file"),
        (tmp_path / "old.xls", {}, "Save the data as CSV"),
        (tmp_path, {}, "holds no images"),
        (saved["parquet"], {"sheet": "a"}, "--sheet does not apply"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(path, **options)


def test_a_sheet_as_people_lay_it_out(tmp_path):
    day = datetime.datetime(2024, 1, 31)
    rows = [
        ["Plate 7"],
        [],
        [None, "when", "env", "a", "b"],
        [None, day, 1, 1.234, "2,5"],
        [],
        [None, day, 2.0, " 3,5 ", None],
    ]
    rows += [[None, day, 1, 7, 1.125], [None, "Total", None, 11.734, 3.625]]
    data = read(save_workbook(tmp_path / "a.xlsx", about=[["Read me"]], results=rows), env="env")
    np.testing.assert_array_equal(data.X, [[1.234, 2.5], [3.5, np.nan], [7, 1.125]])
    assert data.rows.to_numpy().tolist() == [["2024-01-31", label] for label in "121"]


def test_sheets_and_formulas(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", one=[["a"], [1], [5], [2]], two=[["b"], [1], [5], [2], ["=A2+A3"]])
    assert read(path, sheet="One").features == ["a"]
    for sheet, message in [(None, "'one', 'two'.*--sheet"), ("two", "A5 has a formula"), ("three", "no sheet")]:
        with pytest.raises(ValueError, match=message):
            read(path, sheet=sheet)


def test_arrays(tmp_path):
    np.save(tmp_path / "a.npy", np.c_[np.arange(12), VALUES])
    data = read(tmp_path / "a.npy")
    assert isinstance(data.X, np.memmap)
    assert "'x0' is a feature, but looks like a counter" in data.notes[0]
    with pytest.raises(ValueError, match="numpy.savez"):
        read(tmp_path / "a.npy", env="env")
    sparse.save_npz(tmp_path / "sparse.npz", sparse.coo_matrix(VALUES))
    np.testing.assert_array_equal(read(tmp_path / "sparse.npz").X.toarray(), VALUES)
    np.savez(tmp_path / "two.npz", one=VALUES, two=2 * VALUES, env=np.array(LABELS, object))
    np.testing.assert_array_equal(read(tmp_path / "two.npz", array="two").X, 2 * VALUES)
    with pytest.raises(ValueError, match="'env': it holds Python objects.*'one', 'two'.*--array"):
        read(tmp_path / "two.npz")


def test_a_large_h5ad_stays_on_disk(saved, monkeypatch):
    assert sparse.issparse(read(saved["h5ad"]).X.X)
    np.testing.assert_array_equal(read(saved["h5ad"], layer="twice").X.X, 2 * VALUES)
    monkeypatch.setattr(matrices, "BACKED_SIZE", 10)
    with contextlib.closing((X := read(saved["h5ad"]).X).file):
        assert X.isbacked
    np.testing.assert_array_equal(read(saved["h5ad"], features=["c", "a"]).X.X.toarray(), VALUES[:, [2, 0]])


def test_a_folder_of_images(tmp_path):
    pictures = {"01/2.png": ("L", 2), "01/10.PNG": ("RGB", (10, 0, 0)), "NA/1.png": ("RGBA", (0, 0, 0, 0))}
    for name, (mode, colour) in pictures.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, (6, 4), colour).save(tmp_path / name)
    for name in ("NA/Thumbs.db", "NA/._1.png"):
        (tmp_path / name).touch()
    data = read(tmp_path)
    assert (data.X.shape, list(data.env), list(data.rows["file"])) == ((3, 4, 6, 3), ["01", "01", "NA"], list(pictures))
    assert data.X[:, 0, 0].tolist() == [[2, 2, 2], [10, 0, 0], [255, 255, 255]]
    assert read(tmp_path / "NA").env is None
    Image.new("L", (5, 4)).save(tmp_path / "NA/2.png")
    with pytest.raises(ValueError, match="2.png has 5 by 4 pixels"):
        read(tmp_path)
    (tmp_path / "NA/2.png").write_text("not a picture")
    with pytest.raises(ValueError, match="damaged.*2.png"):
        read(tmp_path)
    (tmp_path / "NA/2.png").rename(tmp_path / "2.png")
    with pytest.raises(ValueError, match="2.png lies beside the subfolders"):
        read(tmp_path)
