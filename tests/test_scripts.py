"""The demo, the scripts and the README's code, run as a user would."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import anndata
import pyro
import pytest

import pyrocrl as crl
from pyrocrl import cli, demo

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        with pyro.get_param_store().scope():
            runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(label, output):
    return float(re.search(rf"{label}\s+(-?\d+\.\d+)", output)[1])


def test_import_loads_no_plotting_library_and_changes_no_state():
    code = (
        "import sys, torch; state = torch.get_rng_state(); from pyrocrl import *;"
        "print([name for name in ('arviz', 'matplotlib', 'seaborn') if name in sys.modules],"
        "torch.equal(state, torch.get_rng_state()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] True"


def test_demo(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "pyrocrl.cli.commands.run_demo", lambda folder: demo.run_demo(folder, num_rows=2000, vae_steps=50)
    )
    assert cli.main(["demo", "--out", str(tmp_path / "new")]) == 0
    output = capsys.readouterr().out
    assert figure("pyrocrl", output) > 0.99 > max(figure(name, output) for name in ("PCA", "FastICA", "VAE"))
    assert cli.main(["demo", "--out", str(tmp_path / "new" / "demo.png")]) == 1
    assert "Choose another --out" in capsys.readouterr().err


def test_readme_code(run, tmp_path):
    script = tmp_path / "readme.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)))
    assert figure("MCC", run(str(script))) > 0.99


@pytest.mark.slow
def test_own_model(run):
    output = run("models/outcome_model.py", "--rows", 2500)
    assert figure("MCC", output) > 0.98
    assert "level 'factors'" in output
    assert "weight[3]" in output


def test_own_signature(run):
    output = run("models/own_signature.py")
    assert figure("MCC", output) > 0.98
    assert "level 'factors'" in output
    assert "the level is affine" in output
    assert len((ROOT / "models" / "own_signature.py").read_text().splitlines()) <= 60


@pytest.mark.slow
def test_own_scm(run):
    output = run("models/own_scm.py")
    assert figure("MCC", output) > 0.98
    assert figure(r"do\(heat=1\)", output) == pytest.approx(1.93, rel=0.1)


@pytest.mark.slow
def test_stable_block(run):
    assert figure("stable block", run("models/stable_block.py")) > 0.95


@pytest.mark.slow
def test_fractions(run):
    assert figure("MCC", run("models/fractions_model.py")) > 0.98


@pytest.mark.slow
def test_hierarchy(run):
    output = run("models/hierarchy.py")
    assert figure("MCC", output) > 0.98
    assert figure("noise", output) == pytest.approx(0.05, rel=0.2)


@pytest.mark.slow
def test_stock_svi(run):
    output = run("inference/stock_svi.py", "--steps", 200)
    assert figure("after: held-out MCC", output) > 0.98 > figure("before: held-out MCC", output)
    assert output.strip().endswith("level 'factors'")


@pytest.mark.slow
def test_light_tunnel(run, data_folder):
    assert figure("MCC", run("examples/light_tunnel.py", data_folder / "light_tunnel.csv")) >= 0.8


@pytest.mark.slow
def test_hand_written_scm(run):
    assert "edges: [('heat', 'growth'), ('light', 'heat')]" in run("models/hand_written_scm.py")


@pytest.mark.slow
def test_effect_from_rows(run):
    output = run("examples/effect_from_rows.py")
    assert abs(figure("adjusted effect", output)) == pytest.approx(1, abs=0.1)
    assert abs(figure("plain regression", output)) > 1.2


@pytest.mark.slow
def test_experiments_at_sites(run):
    output = run("models/experiments_at_sites.py")
    assert figure("both: health is identified up to its ancestors, at correlation", output) > 0.98
    assert "experiments: health is not identified" in output
    assert "sites: health is identified as a block" in output


@pytest.mark.slow
def test_tunnel_domains(run, data_folder):
    assert figure("polarisers", run("examples/tunnel_domains.py", data_folder / "light_tunnel.csv")) >= 0.93


@pytest.mark.slow
def test_balls(run, tmp_path):
    assert figure("MCC", run("examples/balls.py", "--images", 3000, "--size", 32, "--steps", 0)) > 0.95
    assert (tmp_path / "balls.png").exists()


@pytest.mark.slow
def test_coloured_digits(run, monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 1800)
    output = run("examples/coloured_digits.py", "--steps", 0)
    assert figure("accuracy", output) > 0.8
    assert figure("colour R²", output) < 0.1


def test_switching_model(run):
    output = run("models/switching_model.py")
    assert figure("regime F1", output) > 0.85
    assert figure("staying in regime 0", output) == pytest.approx(0.97, abs=0.025)


@pytest.mark.slow
def test_mocap6(run, originals):
    assert figure("accuracy", run("examples/mocap6.py")) >= 0.72


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("light_tunnel.py", r"MCC +(0\.99|1\.0)"),
        ("tunnel_domains.py", r"polarisers (0\.99|1\.0)"),
        ("salsa.py --steps 0", r"neural -?\d.*\nSaved salsa.png"),
        ("papalexi.py --factors 3 --steps 0", r"env0 moves .*\nenv1 moves .*\nenv2 moves"),
    ],
)
@pytest.mark.slow_after_first
def test_without_its_file_an_example_simulates_and_says_so(run, monkeypatch, command, result):
    monkeypatch.delenv("PYROCRL_DATA", raising=False)
    assert re.search(f"(?s)SIMULATED.*{result}", run(*f"examples/{command}".split()))


@pytest.mark.slow
def test_salsa(run, data_folder):
    output = run("examples/salsa.py", data_folder / "cmu_salsa.csv", "--joints", "Foot", "--steps", 100)
    assert figure("neural", output) > figure("linear", output)


@pytest.mark.slow
def test_guide_against_nuts(run):
    output = run("inference/guide_against_nuts.py", "--rows", 3, "--draws", 60)
    assert figure("largest gap between the means", output) < 1
    assert figure("mean ratio of the spreads", output) == pytest.approx(1, abs=0.3)


@pytest.mark.slow
def test_diagnose_with_arviz(run, tmp_path):
    assert "level 'factors'" in run("inference/diagnose_with_arviz.py", "--rows", 1500)
    assert (tmp_path / "posterior.nc").exists()


@pytest.mark.slow
def test_papalexi(run, data_folder, tmp_path):
    cells = anndata.read_h5ad(data_folder / "papalexi.h5ad")
    kept = cells.obs["target"].isin(["non-targeting", "IFNGR1", "IFNGR2", "JAK2", "STAT1", "SMAD4", "CAV1"])
    cells[kept & (cells.obs.groupby("target", observed=True).cumcount() < 450)].copy().write_h5ad(tmp_path / "few.h5ad")
    output = run("examples/papalexi.py", "few.h5ad", "--factors", 4, "--steps", 0)
    moved = dict(re.findall(r"(\w+) moves (z\d+)", output))
    assert moved["IFNGR1"] == moved["IFNGR2"] == moved["JAK2"] == moved["STAT1"] != moved["SMAD4"]
    assert re.search("No visible effect: .*CAV1", output)
    assert re.search(f"{moved['STAT1']}: .*PSMB9", output)


def test_every_script_is_run_here():
    scripts = [path for name in ("models", "inference", "examples") for path in (ROOT / name).glob("*.py")]
    source = Path(__file__).read_text()
    assert [path.stem for path in scripts if f'run("{path.parent.name}/{path.name}"' not in source] == ["data_path"]


def test_the_api_reference_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text()
    modules = [crl, crl.datasets, crl.diagnostics, crl.geometry, crl.inference, crl.models, crl.plots, crl.signatures]
    assert [name for module in modules for name in module.__all__ if not re.search(rf"`(crl\.)?{name}\b", page)] == []
