"""Downloads, from a server on the loopback address."""

import hashlib
import shlex

import numpy as np
import pandas as pd
import pytest

import pyrocrl as crl
from pyrocrl.cli import main
from pyrocrl.cli.arguments import parse
from pyrocrl.datasets import published
from pyrocrl.io.files import read


@pytest.fixture
def made_up(serve, tmp_path, monkeypatch):
    """A plate of our own in the place of ``lincs``."""
    data = crl.datasets.make_interventions(60, 2, kind="perfect", degree=1, num_columns=6, noise=0.1, random_state=0)
    compound = np.where(data.env == "ctrl", "DMSO", data.env)
    known = {"Well": range(180), "broad_sample": compound, "mmoles_per_liter": 1.0 * (data.env != "ctrl"), "moa": "x"}
    table = pd.DataFrame(known).add_prefix("Metadata_").join(pd.DataFrame(data.X).add_prefix("Cells_"))
    table.to_csv(file := tmp_path / "plate.txt", index=False)
    registry = f"name,path,sha256\nlincs,plate.txt,{hashlib.sha256(file.read_bytes()).hexdigest()}\n"
    (tmp_path / "registry").write_text(registry)
    monkeypatch.setattr(published, "REGISTRY", tmp_path / "registry")
    return serve(tmp_path), file, data.X


def test_a_set_is_downloaded_once_and_checked(made_up, tmp_path):
    server, file, X = made_up
    content = file.read_bytes()
    file.write_bytes(content[:-9])
    with pytest.raises(ValueError, match="SHA-256 differs"):
        crl.datasets.fetch("lincs")
    file.write_bytes(content)
    np.testing.assert_allclose(crl.datasets.fetch("lincs").X, X, 1e-6)
    server.shutdown()
    server.server_close()
    assert "Way et al." in repr(crl.datasets.fetch("lincs"))
    (tmp_path / "cache" / "lincs" / "plate.txt").write_text("damaged")
    with pytest.raises(OSError, match="Cannot download http://127.0.0.1.*plate.txt.*Check the connection"):
        crl.datasets.fetch("lincs")
    with pytest.raises(ValueError, match="'mocap6'"):
        crl.datasets.fetch("mocap")


def test_two_commands_give_a_report(made_up, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["fetch", "lincs", "--out", "my plate.csv"]) == 0
    *credit, command = capsys.readouterr().out.splitlines()
    assert "Credit: Broad" in credit[1]
    assert main([*shlex.split(command)[1:], "--max-steps", "0", "--seed", "0"]) == 0
    assert (tmp_path / "lincs-results" / "report.html").exists()
    assert main(["fetch", "lincs", "--out", "my plate.csv"]) == 1
    assert "--force" in capsys.readouterr().err


SHAPES = {"air": (8991, 8), "corn": (240, 700), "emg": (59675, 8), "korkut": (89, 87), "lincs": (384, 454)}


@pytest.mark.parametrize("name", published.SOURCES)
def test_the_flags_of_each_set_take_its_measurements(name, originals, tmp_path):
    data = crl.datasets.fetch(name)
    assert main(["fetch", name, "--out", str(tmp_path)]) == 0
    flags = vars(parse(["fit", "file", *data.flags.split(), "--out", "out"]))
    roles = {role: flags[role] for role in ("env", "dose", "measured", "sequence", "exclude") if flags[role]}
    np.testing.assert_allclose(read(tmp_path / f"{name}.csv", **roles).X, data.X)
    assert data.X.shape == SHAPES.get(name, (2058, 12))
    assert data.X.notna().all(axis=None)


def test_rows_agree_with_tables_that_were_prepared_apart(originals, data_folder):
    mocap, korkut, corn, air = map(crl.datasets.fetch, ("mocap6", "korkut", "corn", "air"))
    assert mocap.rows["exercise"].equals(pd.read_csv(data_folder / "mocap6.csv")["label"])
    drugs = pd.read_csv(data_folder / "korkut.csv")
    np.testing.assert_allclose(korkut.rows["dose"], drugs["rel_dose"])
    assert [{*d.replace("Fm", "F").split("+")} for d in korkut.rows["drug"]] == [{*d.split("+")} for d in drugs["drug"]]
    spectra = np.load(data_folder / "corn.npz")
    np.testing.assert_allclose(corn.rows[spectra["z_names"]], spectra["Z"], 1e-5)
    assert list(corn.rows["instrument"]) == list(spectra["env"])
    assert air.rows["time"].is_monotonic_increasing
    assert air.rows["CO"].min() > 0
