"""Files in the shapes that trackers, profilers, sequencers, spectrometers and microscopes write."""

import gzip
import shutil
import sys

import anndata
import h5py
import imagecodecs
import numpy as np
import pandas as pd
import pytest
import scipy.io
import tifffile
from PIL import Image, ImageOps
from scipy import sparse

from pyrocrl.io.files import read

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(30, 4)).round(3), columns=list("abcd"))
COUNTS = RNG.poisson(2, (30, 4))
SAMPLES, ENV = [f"S{i}" for i in range(30)], ["ctrl", "x", "y"] * 10


@pytest.fixture
def saved(tmp_path):
    def save(frame, name="table.csv", index=False):
        frame.to_excel(tmp_path / name) if name.endswith("xlsx") else frame.to_csv(tmp_path / name, index=index)
        return tmp_path / name

    return save


def test_a_long_table_is_refused_unless_the_feature_is_named(saved):
    path = saved(FRAME.assign(animal=SAMPLES).melt("animal", var_name="sensor", value_name="reading"))
    with pytest.raises(ValueError, match="long form.*Pivot"):
        read(path)
    assert read(path, features="reading").X.shape == (120, 1)


def test_features_by_samples_are_turned_and_joined_to_their_sheet(saved):
    genes = pd.DataFrame(COUNTS.T, pd.Index(list("ABCD"), name="gene_id"), SAMPLES).assign(Length=[900, 70, 300, 20])
    path, sheet = saved(genes, index=True), pd.DataFrame({"age": RNG.random(30), "name": SAMPLES, "drug": ENV})
    assert "--transpose" in read(path).notes[0]
    options = {"samples": saved(sheet[::-1], "sheet.csv"), "env": "drug"}
    data = read(path, transpose=True, exclude="Length", **options)
    assert (data.features, list(data.X.index), list(data.env)) == (list("ABCD"), SAMPLES, ENV)
    np.testing.assert_array_equal(data.X, COUNTS)
    pd.testing.assert_frame_equal(read(path, transpose=True, **options).X, data.X)
    with pytest.raises(ValueError, match="must name 'Length'"):
        read(path, transpose=True, include="Length", **options)
    with pytest.raises(ValueError, match="pass --transpose"):
        read(path, **options)


def test_an_array_is_turned_and_takes_a_sheet_in_order(saved, tmp_path):
    np.save(tmp_path / "a.npy", FRAME.T)
    assert "--transpose" in read(tmp_path / "a.npy").notes[0]
    data = read(tmp_path / "a.npy", transpose=True, samples=saved(pd.DataFrame({"drug": ENV})), env="drug")
    np.testing.assert_array_equal(data.X, FRAME)
    assert (list(data.env), data.notes) == (ENV, [])


def test_a_profilers_metadata_and_patterns(saved):
    extra = {"Metadata_dose": RNG.random(30), "ObjectNumber": COUNTS[:, 0], "Nuclei_e": RNG.random(30)}
    path, cells = saved(FRAME.add_prefix("Cells_").assign(**extra)), [f"Cells_{name}" for name in FRAME]
    assert read(path).features == [*cells, "Nuclei_e"]
    assert read(path, features="Cells_*", exclude="*_d").features == cells[:3]
    assert read(path, include="Metadata_*", exclude="Cells_?").features == ["Metadata_dose", "Nuclei_e"]
    with pytest.raises(ValueError, match="no column 'Cyto_\\*'"):
        read(path, exclude="Cyto_*")


def test_what_only_repeats_the_label_is_left_out(saved):
    data = read(saved(FRAME.assign(code=[0.5, 7, 2] * 10, gain=5, drug=ENV)), env="drug")
    assert (data.features, data.left_out["gain"]) == (list("abcd"), "constant")
    assert "'drug'" in data.left_out["code"]


@pytest.mark.parametrize("sweep", [np.linspace(0, 5, 30), np.arange(30), np.arange(300, 0, -10)])
def test_a_swept_quantity_is_a_feature(saved, sweep):
    assert read(saved(FRAME.assign(voltage=sweep, Messung=np.arange(30), time=sweep))).features == [*"abcd", "voltage"]


@pytest.mark.parametrize("axis", [np.arange(12, 0, -1) * 250, np.geomspace(900, 1, 12).round(2), [0.1, 0.2, 0.3, 0.4]])
@pytest.mark.parametrize("rising_rows", [False, True])
def test_a_numeric_header_that_runs_one_way_gives_names(saved, axis, rising_rows):
    values = RNG.random((30, len(axis))).round(3) + 0.001
    data = read(saved(pd.DataFrame(values := values.cumsum(1) if rising_rows else values, columns=axis)))
    assert data.features == list(map(str, axis))
    np.testing.assert_array_equal(data.X, values)


def test_a_second_axis_is_skipped_and_rising_rows_are_not(saved, tmp_path):
    values, nm = RNG.random((30, 10)).cumsum(1), np.arange(900, 1000, 10)
    data = read(saved(pd.DataFrame([1e7 / nm, *values], ["wavenumber", *SAMPLES], nm), index=True))
    np.testing.assert_array_equal(data.X, values)
    assert "Skipped line 2" in data.notes[0]
    np.savetxt(tmp_path / "bare.txt", values)
    np.testing.assert_array_equal(read(tmp_path / "bare.txt").X, values)


@pytest.mark.parametrize("name", ["pose.csv", "pose.xlsx"])
@pytest.mark.parametrize("animals", [[], [["m1", "m2"]]])
@pytest.mark.parametrize("index", [None, "frame"])
def test_headers_of_several_rows_are_joined(saved, name, animals, index):
    levels = [["net"], *animals, ["nose", "ear", "paw", "tail"], ["x", "y", "likelihood"]]
    titles = ["scorer", "individuals", "bodyparts", "coords"]
    columns = pd.MultiIndex.from_product(levels, names=titles if animals else [titles[0], *titles[2:]])
    pose = pd.DataFrame(RNG.random((30, len(columns))).round(3), pd.RangeIndex(500, 530, name=index), columns)
    data = read(saved(pose, name, index=True))
    kept = [column for column in columns if column[-1] != "likelihood"]
    assert data.features == ["_".join(column[1:]) for column in kept]
    np.testing.assert_array_equal(data.X, pose[kept])


def test_several_files_are_labelled_by_their_names(saved, tmp_path):
    paths = [saved(FRAME[:10], "day2.csv"), saved(FRAME.iloc[10:, ::-1], "day10.csv")]
    (tmp_path / "README.md").touch()
    for data in (read(tmp_path), read(paths, sequence="take")):
        assert list(data.env) == list(data.rows[data.label]) == ["day2"] * 10 + ["day10"] * 20
        np.testing.assert_array_equal(data.X, FRAME)
    saved(FRAME.assign(b=["4O", *FRAME["b"][1:]]), "day3.csv")
    with pytest.raises(ValueError, match="Line 2 of day3.csv, column 'b'"):
        read(tmp_path)
    saved(FRAME.drop(columns="b"), "day3.csv")
    with pytest.raises(ValueError, match="day3.csv and day2.csv differ.*'b'"):
        read(tmp_path)


@pytest.mark.parametrize("packed", [False, True])
def test_a_10x_folder(tmp_path, packed):
    scipy.io.mmwrite(tmp_path / "matrix.mtx", sparse.coo_matrix(COUNTS.T))
    (tmp_path / "barcodes.tsv").write_text("\n".join(SAMPLES))
    kinds = ["Gene Expression"] * 3 + ["CRISPR Guide Capture"]
    (tmp_path / "features.tsv").write_text("".join(f"E{j}\t{'AAB_'[j]}\t{kinds[j]}\n" for j in range(4)))
    for path in list(tmp_path.iterdir()) if packed else ():
        (tmp_path / f"GSM1_{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    data = read(tmp_path)
    assert (data.features, list(data.rows["barcode"])) == (["A", "A-1", "B"], SAMPLES)
    np.testing.assert_array_equal(data.X.X.toarray(), COUNTS[:, :3])
    assert "CRISPR Guide Capture" in data.notes[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_raw_counts_and_unassigned_cells(tmp_path, name):
    obs = pd.DataFrame({"guide": pd.Categorical([None, *ENV[1:]])}, np.array(SAMPLES, object))
    cells = anndata.AnnData(FRAME.to_numpy()[:, :2], obs)
    cells.raw = anndata.AnnData(sparse.csr_matrix(COUNTS))
    with anndata.settings.override(allow_write_nullable_strings=True):
        getattr(cells, f"write_{name[-4:]}")(tmp_path / name)
    with pytest.raises(ValueError, match="no label.*--drop-unlabelled"):
        read(tmp_path / name, env="guide")
    data = read(tmp_path / name, env="guide", layer="raw", drop_unlabelled=True)
    np.testing.assert_array_equal(data.X.X.toarray(), COUNTS[1:])
    assert list(data.env) == ENV[1:]


def test_matlab(tmp_path):
    scipy.io.savemat(
        tmp_path / "a.mat", {"rate": 50, "run": {"volts": FRAME.to_numpy()}, "drug": np.array(ENV, object)}
    )
    data = read(tmp_path / "a.mat", env="drug")
    np.testing.assert_array_equal(data.X, FRAME)
    assert list(data.env) == ENV
    scipy.io.savemat(tmp_path / "a.mat", {"one": FRAME.to_numpy(), "two": COUNTS})
    np.testing.assert_array_equal(read(tmp_path / "a.mat", array="two").X, COUNTS)
    with pytest.raises(ValueError, match="'one', 'two'.*--array"):
        read(tmp_path / "a.mat")


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_deep_colour_keeps_its_bits(tmp_path, suffix):
    images = RNG.integers(300, 4000, (2, 5, 6, 3), dtype=np.uint16)
    for index, image in enumerate(images):
        (tifffile if suffix == "tif" else imagecodecs).imwrite(tmp_path / f"{index}.{suffix}", image)
    np.testing.assert_array_equal(read(tmp_path).X, images)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"compression": "lzw"}, {"photometric": "miniswhite"}])
def test_a_stack_is_read_the_right_way_up(tmp_path, orientation, options):
    frames, expected = RNG.integers(255, size=(5, 6, 7), dtype=np.uint8), []
    for image in map(Image.fromarray, frames):
        image.getexif()[274] = orientation
        expected.append(np.asarray(ImageOps.exif_transpose(image)))
    stored = 255 - frames if "photometric" in options else frames.astype(np.uint16)
    tifffile.imwrite(tmp_path / "movie.tif", stored, extratags=[(274, "H", 1, orientation, False)], **options)
    for path in (tmp_path, tmp_path / "movie.tif"):
        np.testing.assert_array_equal(read(path).X, expected)


def test_stacks_keep_their_channels_and_are_labelled_by_file(tmp_path):
    movie = RNG.integers(4000, size=(3, 2, 5, 6), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", movie, imagej=True, metadata={"axes": "TCYX"})
    shutil.copy(tmp_path / "a.tif", tmp_path / "b.tif")
    data = read(tmp_path)
    np.testing.assert_array_equal(data.X[3:], np.moveaxis(movie, 1, -1))
    assert list(data.env) == list("aaabbb")


def test_a_turned_photograph_is_upright(tmp_path):
    image = Image.fromarray(RNG.integers(255, size=(6, 7, 3), dtype=np.uint8))
    (exif := image.getexif())[274] = 6
    image.save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path).X[0], np.rot90(image, -1))


def test_a_thumbnail_is_no_frame_and_time_is_not_depth(tmp_path):
    movie = RNG.integers(255, size=(5, 16, 12), dtype=np.uint8)
    for flag in (0, 1):
        with tifffile.TiffWriter(tmp_path / "a.tif") as file:
            file.write(movie[0, ::4, ::2], subfiletype=flag)
            file.write(movie)
        np.testing.assert_array_equal(read(tmp_path / "a.tif").X, movie)
    tifffile.imwrite(tmp_path / "a.tif", np.stack([movie, movie]), imagej=True, metadata={"axes": "TZYX"})
    with pytest.raises(ValueError, match="tif: The stack has the axes {'T': 2, 'Z': 5}.*one plane"):
        read(tmp_path / "a.tif")


def test_the_extra_for_rare_codecs_is_named(tmp_path, monkeypatch):
    imagecodecs.imwrite(tmp_path / "deep.png", np.ones((5, 6, 3), np.uint16))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ValueError, match=r"needs imagecodecs.*\[images\]"):
        read(tmp_path)


@pytest.mark.parametrize("shape", [(30, 8, 8), (30, 8, 6), (7, 9, 9), (30, 8, 6, 3)])
def test_matlab_counts_images_along_the_last_axis(tmp_path, shape):
    images = RNG.random(shape)
    scipy.io.savemat(tmp_path / "a.mat", {"faces": np.moveaxis(images, 0, -1)})
    np.testing.assert_array_equal(read(tmp_path / "a.mat").X, images)
    scipy.io.savemat(tmp_path / "a.mat", {"faces": images})
    if shape == (30, 8, 6):
        with pytest.raises(ValueError, match="--sample-axis"):
            read(tmp_path / "a.mat")
    np.testing.assert_array_equal(read(tmp_path / "a.mat", sample_axis=1 if shape == (30, 8, 6) else None).X, images)


@pytest.mark.parametrize("keys", [{"x": np.arange(30) % 6 * 0.5, "y": np.arange(30) // 6 * 1.5}, {"well": SAMPLES}])
def test_numbers_as_keys_make_a_long_table(saved, tmp_path, keys):
    wide = FRAME.set_axis([410.5, 520.0, 633.5, 700.0], axis=1).assign(**keys)
    long = wide.melt(list(keys), var_name="nm", value_name="counts")
    (tmp_path / "map.txt").write_text(
        "#" + "\t\t#".join(long) + "\n" + long.to_csv(sep="\t", header=False, index=False)
    )
    for path in (saved(long[:-1]), tmp_path / "map.txt"):
        with pytest.raises(ValueError, match="long form: 'counts' holds the values.*'nm'"):
            read(path)
    assert read(saved(long.assign(other=RNG.random(120)))).X.shape[0] == 120
    assert read(saved(pd.DataFrame(COUNTS, columns=list("abcd")))).X.shape == (30, 4)


@pytest.mark.parametrize(("code", "count"), [(-200, 3), (9999, 1), (-99.9, 4), (32767, 5), (-1, 3)])
def test_a_code_for_missing_is_not_fitted_unasked(saved, tmp_path, code, count):
    frame = 20 + 5 * FRAME
    frame.iloc[4 : 4 + count, 1] = code
    np.save(tmp_path / "a.npy", frame)
    for path in (saved(frame), tmp_path / "a.npy"):
        with pytest.raises(ValueError, match=f"has {code} .*--missing={code}\\. .*--missing none"):
            read(path)
        np.testing.assert_allclose(read(path, missing=str(code)).X, frame.replace(code, np.nan))
        np.testing.assert_allclose(read(path, missing="none").X, frame)


def test_saturation_and_zeros_are_readings(saved):
    frame = FRAME.assign(a=FRAME["a"].clip(-1, 1), b=(FRAME["b"] + 50) * (FRAME["c"] > -0.5))
    np.testing.assert_allclose(read(saved(frame)).X, frame)


def test_annotation_and_tallies_are_no_data(saved):
    genes = pd.DataFrame(COUNTS.T, pd.Index(["A", "B", "N_unmapped", "__ambiguous"], name="gene"), SAMPLES)
    notes = pd.DataFrame({"exons": [4, 1, 9, 2], "biotype": "coding", "gene_length": [90, 7, 30, 20]}, genes.index)
    data = read(saved(notes.join(genes), index=True), transpose=True)
    np.testing.assert_array_equal(data.X, COUNTS[:, :2])
    assert "'exons', 'biotype', 'gene_length'" in data.notes[0]
    assert "'N_unmapped', '__ambiguous'" in data.notes[1]


def cells_in(path, genes="ABCD", var=None, **obs):
    index = pd.Index(list(genes), dtype=object)
    cells = anndata.AnnData(COUNTS[:, ["ABCD".index(gene) for gene in genes]], var=pd.DataFrame(var, index))
    cells.obs = cells.obs.assign(**obs)
    with anndata.settings.override(allow_write_nullable_strings=True):
        cells.write_h5ad(path)
    return path


def test_what_an_h5ad_declares(tmp_path):
    kinds = {"feature_types": ["Gene Expression", "Antibody Capture", "Gene Expression", "Gene Expression"]}
    path = cells_in(tmp_path / "a.h5ad", var=kinds, lane=pd.Categorical([1, 2] * 15), pool=pd.Categorical([7, 8] * 15))
    data = read(path, covariates="pool")
    assert (data.features, list(data.X.obs["pool"])) == (list("ACD"), ["7", "8"] * 15)
    assert data.notes == ["Left out 1 features that are 'Antibody Capture'."]
    assert read(path, include="B").features == list("ABCD")


def test_files_with_other_genes_are_joined_only_if_asked(saved, tmp_path):
    paths = [cells_in(tmp_path / "a.h5ad", "ABC"), cells_in(tmp_path / "b.h5ad", "DCB")]
    tables = [saved(FRAME[["a", "b", "c"]], "a.csv"), saved(FRAME[["d", "c", "b"]], "b.csv")]
    for files in (paths, tables):
        with pytest.raises(ValueError, match="differ in 2 of their columns.*--shared-columns"):
            read(files)
    np.testing.assert_array_equal(read(paths, shared_columns=True).X.X, np.tile(COUNTS[:, 1:3], (2, 1)))
    np.testing.assert_array_equal(read(tables, shared_columns=True).X, np.tile(FRAME[["b", "c"]], (2, 1)))


def test_the_text_nan_is_no_label(tmp_path):
    path = cells_in(tmp_path / "a.h5ad", guide=["nan", "NA", *ENV[2:]])
    with pytest.raises(ValueError, match="Row 1, column 'guide', has no label"):
        read(path, env="guide")
    assert list(read(path, env="guide", drop_unlabelled=True).env) == ENV[2:]


@pytest.mark.parametrize(("group", "names"), [("matrix", "features/name"), ("mm10", "gene_names")])
def test_a_10x_h5_file(tmp_path, group, names):
    X = sparse.csc_matrix(COUNTS.T)
    content = {"data": X.data, "indices": X.indices, "indptr": X.indptr, "shape": X.shape}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, values in (content | {"barcodes": np.array(SAMPLES, "S"), names: np.array([*"ABCD"], "S")}).items():
            file[f"{group}/{name}"] = values
    data = read(tmp_path / "a.h5")
    np.testing.assert_array_equal(data.X.X.toarray(), COUNTS)
    assert (data.features, list(data.rows["barcode"])) == (list("ABCD"), SAMPLES)


@pytest.mark.parametrize("first", [{"date": "2020-05-06"}, {"id": np.arange(700, 730)}, {"timestamp": 1.6e9}])
def test_r_row_names_before_a_date_or_id(tmp_path, first):
    frame = pd.DataFrame(first, FRAME.index).join(FRAME).set_axis(range(1, 31))
    frame.to_csv(tmp_path / "r.txt", index_label=False)
    np.testing.assert_array_equal(read(tmp_path / "r.txt").X, FRAME)


def test_columns_that_are_left_out_may_share_a_name(saved):
    spare = pd.DataFrame([[0, 5]] * 30, columns=["aux", "aux"])
    assert read(saved(pd.concat([FRAME, spare], axis=1))).features == list("abcd")
    assert read(saved(FRAME.set_axis(["a", "aux", "aux", "d"], axis=1)), exclude="aux").features == ["a", "d"]


def test_units_under_few_columns(saved):
    data = read(saved(pd.concat([pd.DataFrame([["", "", "mm", ""]], columns=list("abcd")), FRAME])))
    np.testing.assert_array_equal(data.X, FRAME)
