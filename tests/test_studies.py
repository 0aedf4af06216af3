"""The worked studies at a small size, and the pages that show them."""

import io
import re
import runpy
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
NAMES = [path.stem for path in sorted((ROOT / "studies").glob("*.py")) if path.read_text("utf-8").startswith("# %%")]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, size=None):
        monkeypatch.chdir(tmp_path)
        source = (ROOT / "studies" / f"{name}.py").read_text("utf-8")
        source, count = re.subn(r"^(ROWS|STEPS) = \S+", rf"\1 = {size}", source, flags=re.MULTILINE)
        assert count == (size is not None)
        Path("study.py").write_text(source, "utf-8")
        runpy.run_path("study.py")
        assert plt.get_fignums()
        return capsys.readouterr().out

    plt.close("all")
    yield run
    plt.close("all")


def figure(label, output):
    return float(re.search(rf"{label}\s+(\d+\.\d+)", output)[1])


def test_calibration(run, originals):
    assert figure("Mean R²", run("calibration")) > 0.6


def test_drug_pairs(run, originals):
    output = run("drug_pairs")
    assert figure("pyrocrl: RMSE", output) < 0.8 * figure("adding: RMSE", output)


@pytest.mark.slow
def test_doses(run, originals):
    output = run("doses")
    assert figure("pyrocrl: RMSE", output) < figure("adjacent doses: RMSE", output)


@pytest.mark.slow
def test_gestures(run, originals):
    assert figure("pyrocrl: accuracy", run("gestures", 2000)) > 0.7


@pytest.mark.slow
def test_own_model(run, originals):
    assert figure("our model: RMSE", run("own_model", 40)) < 0.3


@pytest.mark.slow
def test_images(run):
    output = run("images", 0)
    assert figure("pyrocrl: MCC", output) > 0.95 > figure("PCA: MCC", output)


@pytest.mark.parametrize("name", NAMES)
def test_the_page_shows_the_script_as_it_is(name):
    assert f"test_{name}" in globals()
    page = (ROOT / "docs" / "studies" / f"{name}.md").read_text("utf-8")
    lines = (ROOT / "studies" / f"{name}.py").read_text("utf-8").splitlines()
    assert [line for line in lines if not line.startswith("# %%") and line.removeprefix("#").strip() not in page] == []


def test_fetching_gets_every_run_of_the_tunnel(monkeypatch):
    def experiment(name):
        return SimpleNamespace(as_pandas_dataframe=lambda: pd.DataFrame({"source": [name]}))

    makers = SimpleNamespace(Dataset=lambda *_, **__: SimpleNamespace(get_experiment=experiment))
    monkeypatch.setitem(sys.modules, "causalchamber.datasets", makers)
    table = runpy.run_path(str(ROOT / "studies" / "fetch.py"))["light_tunnel"]()
    assert (table["env"].nunique(), list("uniform_" + table["env"])) == (7, list(table["source"]))


def test_fetching_converts_the_makers_files(monkeypatch, tmp_path):
    text = '"date","Temperature","Occupancy"\n"140","2015-02-02 14:19:00",23.7,1\n'
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in ("datatest.txt", "datatraining.txt", "datatest2.txt"):
            archive.writestr(name, text)
    monkeypatch.setattr("urllib.request.urlopen", lambda _: io.BytesIO(content.getvalue()))
    monkeypatch.setattr(sys, "argv", ["fetch.py", "occupancy.csv"])
    monkeypatch.setenv("PYROCRL_DATA", str(tmp_path / "new"))
    runpy.run_path(str(ROOT / "studies" / "fetch.py"), run_name="__main__")
    table = pd.read_csv(tmp_path / "new" / "occupancy.csv")
    assert table.iloc[2].to_dict() == {"Temperature": 23.7, "occupied": 1, "sequence": 2, "time": "2015-02-02 14:19:00"}
