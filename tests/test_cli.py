import os
import runpy
import sys
import warnings

import anndata
import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray
from PIL import Image
from scipy import sparse

import pyrocrl as crl
from pyrocrl import cli
from pyrocrl.cli.commands import DERIVED
from pyrocrl.cli.outputs import Outputs

RESULTS = ["factors.csv", "loadings.csv", "model.pt", "posterior.nc", "report.html"]
QUICK = ["--latent-dim", 2, "--degree", 1, "--max-steps", 0, "--seed", 0]
FEATURES = list("abcd")


def run(*arguments):
    try:
        return cli.main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def written(path, **options):
    return pd.read_csv(path, keep_default_na=False, dtype={"env": str}, **options)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    z, env = rng.uniform(-1, 1, (240, 2)), np.tile(["NA", "01", "=x"], 80)
    z[env == "01", 0] *= 0.1
    z[env == "=x", 1] *= 0.1
    values = (z @ rng.normal(size=(2, 4)) + rng.normal(0, 0.01, (240, 4))).round(4)
    return pd.DataFrame({"id": rng.permutation(240) + 1000, "env": env, **dict(zip(FEATURES, values.T, strict=True))})


@pytest.fixture(scope="module")
def table(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "table.csv"
    frame.to_csv(path, sep=";", decimal=",", index=False)
    return path


@pytest.fixture(scope="module")
def results(table):
    assert run("fit", table, "--method", "support", "--env", "env", "--out", table.parent / "a" / "b", *QUICK) == 0
    return table.parent / "a" / "b"


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes most of a small fit's time."""
    for name in ("report.html", "posterior.nc"):
        monkeypatch.delitem(DERIVED, name)


@pytest.mark.filterwarnings("ignore:240 rows are too few")
def test_fit_gives_what_the_estimator_gives(frame, results):
    model = crl.IndependentSupport(2, degree=1, max_steps=0, progress=False, random_state=0).fit(frame[FEATURES])
    factors = written(results / "factors.csv")
    assert sorted(path.name for path in results.iterdir()) == RESULTS
    assert list(factors) == ["id", "env", "z0", "z1"]
    assert (list(factors["id"]), list(factors["env"][:3])) == (list(frame["id"]), ["NA", "01", "'=x"])
    np.testing.assert_allclose(factors[["z0", "z1"]], model.transform(frame[FEATURES]), atol=1e-4)


def test_the_posterior_holds_rows_only_on_request(frame, table, results, tmp_path, monkeypatch):
    plain = az.from_netcdf(results / "posterior.nc")
    assert plain["posterior"]["frame"].shape == (2, 100, 2, 2)
    with xarray.open_datatree(results / "posterior.nc") as tree:
        assert {dim for group in tree.subtree for dim in group.dims}.isdisjoint({"row", "column"})
    monkeypatch.delitem(DERIVED, "report.html")
    assert run("fit", table, "--method", "support", "--out", tmp_path, "--posterior-rows", *QUICK) == 0
    whole = az.from_netcdf(tmp_path / "posterior.nc")
    np.testing.assert_allclose(whole["observed_data"]["x"], frame[FEATURES], atol=1e-4)
    assert whole["posterior"]["z"].shape == (2, 100, 240, 2)


def test_transform_finds_its_columns_by_name(frame, results, tmp_path):
    frame.assign(extra=0.5, z0="mine").iloc[::-1, ::-1].rename(columns={"a": "A"}).to_parquet(
        tmp_path / "new.parquet", index=False
    )
    assert run("transform", results / "model.pt", tmp_path / "new.parquet", "--out", tmp_path / "out.tsv") == 0
    found, expected = written(tmp_path / "out.tsv", sep="\t"), written(results / "factors.csv")[::-1]
    assert list(found) == ["input_z0", "env", "id", "z0", "z1"]
    pd.testing.assert_frame_equal(found[list(expected)], expected.reset_index(drop=True), atol=1e-5)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("flags", "kind", "option", "value"),
    [
        (["interventions", "--control", "NA"], crl.Interventional, "control", "NA"),
        (["domains", "--stable-dim", 1], crl.MultiDomain, "stable_dim", 1),
        (["auxiliary", "--restarts", 2], crl.AuxiliaryICA, "num_restarts", 2),
    ],
)
def test_labelled_methods(table, tmp_path, capsys, flags, kind, option, value):
    assert run("fit", table, "--env", "env", "--out", tmp_path, *QUICK, "--method", *flags) == 0
    model, said = crl.load(tmp_path / "model.pt"), capsys.readouterr().err
    assert (type(model), getattr(model, option), set(model.environments_)) == (kind, value, {"NA", "01", "=x"})
    assert "4 features: 'a', 'b', 'c', 'd'" in said
    assert "Not used as a feature: 'id' (an id" in said


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("flags", "signature"),
    [(["mixture", "--num-components", 3], "Mixture(num_components=3)"), (["non-gaussian"], "NonGaussian()")],
)
def test_methods_that_are_a_signature(table, tmp_path, flags, signature):
    assert run("fit", table, "--env", "env", "--out", tmp_path, *QUICK, "--method", *flags) == 0
    assert repr(crl.load(tmp_path / "model.pt").signatures) == f"[{signature}]"
    assert run("transform", tmp_path / "model.pt", table, "--env", "env", "--out", tmp_path / "again.csv") == 0
    pd.testing.assert_frame_equal(written(tmp_path / "again.csv"), written(tmp_path / "factors.csv"))


@pytest.mark.usefixtures("no_report")
def test_interleaved_sequences_keep_their_rows(table, frame, tmp_path):
    flags = ["--sequence", "env", "--num-regimes", 2, "--dynamics", "linear", "--restarts", 1, "--max-steps", 0]
    assert run("fit", table, "--method", "switching", "--features", "a,b", "--out", tmp_path, *flags) == 0
    factors, model = written(tmp_path / "factors.csv"), crl.load(tmp_path / "model.pt")
    np.testing.assert_allclose(factors[["a", "b"]], frame[["a", "b"]], atol=1e-5)
    np.testing.assert_array_equal(factors["regime"][1::3], model.predict([frame[["a", "b"]][1::3]])[0])
    assert run("transform", tmp_path / "model.pt", table, "--out", tmp_path / "again.csv") == 0
    pd.testing.assert_frame_equal(written(tmp_path / "again.csv"), factors)
    np.save(tmp_path / "stacked.npy", np.stack([frame[["a", "b"]][start::3] for start in range(3)]))
    assert run("fit", tmp_path / "stacked.npy", "--method", "switching", "--out", tmp_path, "--force", *flags[2:]) == 0
    np.testing.assert_allclose(
        written(tmp_path / "factors.csv").query("sequence == 1")["x0"], frame["a"][1::3], atol=1e-5
    )


def test_images_get_a_convolutional_decoder(tmp_path, monkeypatch, capsys):
    def refuse(model, X, env):
        raise ValueError(f"{model.decoder} {X.shape} {list(env)} at latent_dim={model.latent_dim}")

    monkeypatch.setattr(crl.AuxiliaryICA, "fit", refuse)
    for label in ("dark", "light"):
        (tmp_path / label).mkdir()
        Image.new("L", (8, 8)).save(tmp_path / label / "1.png")
    command = ["fit", tmp_path, "--method", "auxiliary", "--out", tmp_path / "out"]
    assert (run(*command), run(*command, "--latent-dim", 2)) == (1, 1)
    said = capsys.readouterr().err
    assert "Pass it to --latent-dim" in said
    assert "conv (2, 8, 8) ['dark', 'light'] at --latent-dim 2" in said


@pytest.mark.usefixtures("no_report")
def test_counts_with_a_covariate_from_h5ad(tmp_path):
    rng = np.random.default_rng(0)
    depth = rng.uniform(5, 10, 200)
    counts = rng.poisson(depth[:, None] * np.exp(rng.random((200, 2)) @ rng.normal(size=(2, 8))))
    with anndata.settings.override(allow_write_nullable_strings=True):
        obs = pd.DataFrame({"batch": [1, 2, 3, 4] * 50, "depth": depth}, [f"c{i}" for i in range(200)])
        anndata.AnnData(sparse.csr_matrix(counts), obs).write_h5ad(tmp_path / "cells.h5ad")
    flags = ["--likelihood", "poisson", "--covariates", "batch", "--size-factors", "depth", *QUICK]
    assert run("fit", tmp_path / "cells.h5ad", "--method", "support", "--out", tmp_path, *flags) == 0
    assert run("transform", tmp_path / "model.pt", tmp_path / "cells.h5ad", "--out", tmp_path / "again.csv") == 0
    factors = written(tmp_path / "factors.csv")
    assert crl.load(tmp_path / "model.pt").spec_.side.levels == {"batch": list("1234")}
    assert (list(factors["row"]), crl.load(tmp_path / "model.pt").size_factors) == (list(obs.index), "depth")
    pd.testing.assert_frame_equal(written(tmp_path / "again.csv"), factors, atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", ["category", float])
def test_transform_reads_a_covariate_as_python_fitted_it(frame, tmp_path, dtype):
    X = frame[FEATURES].assign(batch=pd.Series([1, 2, 5] * 80, dtype=dtype))
    model = crl.IndependentSupport(2, degree=1, covariates="batch", max_steps=0, progress=False).fit(X)
    model.save(tmp_path / "model.pt")
    X.to_csv(tmp_path / "new.csv")
    assert run("transform", tmp_path / "model.pt", tmp_path / "new.csv", "--out", tmp_path / "out.csv") == 0
    np.testing.assert_allclose(written(tmp_path / "out.csv")[["z0", "z1"]], model.transform(X), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["support", "--lags", 2], 2, "--lags does not apply to --method support"),
        (["switching", "--size-factors", "id"], 2, "--size-factors does not apply"),
        (["support", "--latent-dim", 0], 2, "not a whole number from 1 or auto"),
        (["domains", "--env", "env", "--covariates", "env"], 2, "both --env and a covariate"),
        (["domains"], 1, "--env, perhaps 'env'"),
        (["interventions", "--env", "env"], 1, "the labels are 'NA', '01', '=x'"),
        (["support", "--features", "a,q"], 1, "no column 'q'"),
        (["support", "--latent-dim", 200, "--degree", 5], 1, "--latent-dim 200 at --degree 5"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(table, tmp_path, capsys, no_training, flags, code, message):
    assert run("fit", table, "--out", tmp_path / "out", "--method", *flags) == code
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_places_are_checked_before_any_work(table, results, tmp_path, capsys, no_training):
    (tmp_path / "report.html").mkdir()
    fit, transform = ["fit", table, "--method", "support", "--out"], ["transform", results / "model.pt", table, "--out"]
    for command, message in [
        ([*fit, results], "Pass --force"),
        ([*fit, table / "below"], "is not a folder"),
        ([*fit, tmp_path, "--force"], "is a folder"),
        ([*transform, results / "factors.csv"], "Pass --force"),
        ([*transform, table, "--force"], "is the input"),
        ([*transform, tmp_path / "out.xlsx"], "CSV or TSV"),
        (["transform", table, table, "--out", tmp_path / "out.csv"], "not a pyrocrl model"),
        (["transform", tmp_path / "absent.pt", table, "--out", tmp_path / "out.csv"], "No such file"),
    ]:
        assert run(*command) == 1
        assert message in capsys.readouterr().err


def test_a_failure_after_the_fit_keeps_the_model_and_nothing_stale(table, tmp_path, monkeypatch, capsys):
    class Posterior:
        def to_netcdf(self, file, engine):
            file.write(b"half")
            warnings.warn("The disk is\nnearly full.", stacklevel=1)
            raise OSError("disk full")

    monkeypatch.setattr(crl.IndependentSupport, "to_arviz", lambda *_: Posterior())
    for name in [*RESULTS, "mine.txt"]:
        (tmp_path / name).write_text("old")
    flags = ["--force", "--quiet", "--posterior-rows"]
    assert run("fit", table, "--method", "support", "--out", tmp_path, *flags, *QUICK) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "factors.csv",
        "loadings.csv",
        "mine.txt",
        "model.pt",
        "report.html",
    ]
    assert crl.load(tmp_path / "model.pt").n_features_in_ == 4
    said = capsys.readouterr()
    assert "z0" in said.out
    assert "warning: The disk is nearly full.\npyrocrl: Could not write posterior.nc" in said.err
    assert "features" not in said.err


def test_an_interrupted_fit_leaves_earlier_results(table, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(crl.IndependentSupport, "fit", interrupt)
    (tmp_path / "model.pt").write_text("old")
    assert run("fit", table, "--method", "support", "--out", tmp_path, "--force") == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_two_runs_into_one_folder_both_keep_their_results(tmp_path):
    first, second = (Outputs(tmp_path, ["model.pt"], [], force=False) for _ in range(2))
    first.write("model.pt", lambda path: path.write_text("first"))
    second.write("model.pt", lambda path: path.write_text("second"))
    assert [(folder / "model.pt").read_text() for folder in (tmp_path, second.folder)] == ["first", "second"]


def test_other_ranks_fit_in_silence(table, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    fitted = []
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(crl.IndependentSupport, "fit", lambda model, X: fitted.append(model.progress))
    assert run("fit", table, "--method", "support", "--out", tmp_path) == 0
    assert (fitted, capsys.readouterr(), list(tmp_path.iterdir())) == ([False], ("", ""), [])


def test_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pyrocrl", "fit", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("pyrocrl", run_name="__main__")
    assert "--method METHOD" in capsys.readouterr().out


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_a_screen_with_doses_plates_controls_and_combinations(tmp_path):
    data = crl.datasets.make_interventions(
        250, 2, kind="shift", shift=3, targets=[[0], [1], []], doses=[1, 3, 9], degree=1, num_columns=12, random_state=0
    )
    plate = np.arange(1000) % 3
    X = crl.datasets.make_miscalibrated(data, gain=0, offset=1, noise=0.05, domain=plate, random_state=0).X
    drug = pd.Series(data.env).replace({"ctrl": "water", "env2": "oil, 1%"})
    table = pd.DataFrame(X).add_prefix("x").assign(drug=drug, uM=data.dose, tray=plate)
    table.to_csv(tmp_path / "screen.csv", index=False)
    columns = ["--env", "drug", "--dose", "uM", "--domain", "tray"]
    options = ["--control", "Water", "--control", "oil, 1%", "--kind", "env0=shift", "--separator", "+", *QUICK]
    assert run("fit", tmp_path / "screen.csv", "--method", "interventions", *columns, *options, "--out", tmp_path) == 0
    model, factors = crl.load(tmp_path / "model.pt"), written(tmp_path / "factors.csv")
    assert (model.control, model.kind, model.separator) == (["water", "oil, 1%"], {"env0": "shift"}, "+")
    assert (model.n_features_in_, model.domains_) == (12, ["0", "1", "2"])
    assert crl.metrics.affine_r2(data.Z, factors[["z0", "z1"]]) > 0.99
    experiments = written(tmp_path / "experiments.csv", index_col="experiment")
    assert experiments["targets"].to_dict() == {label: ", ".join(hit) for label, hit in model.targets_.items()}
    assert experiments["half_dose"].between(0.5, 20).all()
    assert list(written(tmp_path / "edges.csv"))[:4] == ["cause", "effect", "probability", "weight"]
    assert run("transform", tmp_path, tmp_path / "screen.csv", "--domain", "tray", "--out", tmp_path / "new.csv") == 0
    np.testing.assert_allclose(written(tmp_path / "new.csv")[["z0", "z1"]], factors[["z0", "z1"]], atol=1e-4)


@pytest.mark.usefixtures("no_report")
def test_edges_has_every_pair_and_marks_those_of_the_graph(tmp_path):
    data = crl.datasets.make_interventions(300, 2, degree=1, num_columns=6, random_state=0)
    np.savez(tmp_path / "data.npz", X=data.X, env=data.env)
    assert (
        run("fit", tmp_path / "data.npz", "--method", "interventions", "--env", "env", "--out", tmp_path, *QUICK) == 0
    )
    model, edges = crl.load(tmp_path / "model.pt"), written(tmp_path / "edges.csv")
    pd.testing.assert_frame_equal(edges.drop(columns="in_graph"), model.edges_, atol=1e-6)
    assert edges.query("in_graph")[["cause", "effect"]].to_numpy().tolist() == [list(*model.graph_.edges)]


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["support", "--dose", "a"], 2, "--dose does not apply"),
        (["interventions", "--kind", "gentle"], 2, "'gentle' is none of"),
        (["interventions", "--kind", "soft", "--kind", "hard"], 2, "two kinds"),
        (["interventions", "--dose", "env"], 2, "both --dose and a label"),
        (["interventions", "--control", "NA,02"], 1, "the control's label, '02'"),
        (["interventions", "--control", "NA", "--kind", "02=soft"], 1, "Correct it in --kind"),
        (["interventions", "--control", "NA", "--dose", "a"], 1, "dose is negative"),
    ],
)
def test_mistakes_about_experiments(table, tmp_path, capsys, flags, code, message):
    assert run("fit", table, "--env", "env", "--out", tmp_path, "--method", *flags) == code
    assert message in capsys.readouterr().err


def test_a_stray_rank_variable_silences_nothing(table, tmp_path, monkeypatch, no_report):
    monkeypatch.setenv("RANK", "1")
    assert run("fit", table, "--method", "support", "--env", "env", "--out", tmp_path, *QUICK) == 0
    assert (tmp_path / "factors.csv").exists()


def test_a_locked_result_loses_no_fit(table, tmp_path, monkeypatch, no_report, capsys):
    (tmp_path / "factors.csv").write_text("old")
    unlink = os.unlink

    def locked(path, **options):
        if os.fspath(path) == str(tmp_path / "factors.csv"):
            raise PermissionError(13, "In use by another process", str(path))
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", locked)
    assert run("fit", table, "--method", "support", "--env", "env", "--out", tmp_path, "--force", *QUICK) == 0
    (folder,) = tmp_path.glob("pyrocrl-*")
    assert sorted(path.name for path in folder.iterdir()) == ["factors.csv", "loadings.csv", "model.pt"]
    (tmp_path / "usual").mkdir()
    assert folder.stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert "another program has it open" in capsys.readouterr().err


def test_few_rows_get_a_hint_and_a_report(tmp_path, capsys):
    np.save(tmp_path / "x.npy", crl.datasets.make_factors(200, 2, num_columns=16, noise=0.05, random_state=0).X.T)
    assert run("fit", tmp_path / "x.npy", "--method", "support", "--out", tmp_path, *QUICK) == 0
    said = capsys.readouterr()
    assert "--transpose" in said.err
    assert "not identified" in said.out


SWITCHING = ["--method", "switching", "--num-regimes", 2, "--dynamics", "linear", "--lags", 1, "--seed", 0]


def test_skipped_frames_are_missing_steps(tmp_path, no_report, capsys):
    steps = pd.DataFrame(crl.datasets.make_switching(1, 120, num_regimes=2, random_state=0).X[0]).add_prefix("v")
    steps.assign(frame_idx=np.r_[:60, 90:150]).to_csv(tmp_path / "track.csv", index=False)
    assert run("fit", tmp_path / "track.csv", *SWITCHING, "--out", tmp_path) == 0
    assert "'frame_idx' skips steps" in capsys.readouterr().err
    model = crl.load(tmp_path / "model.pt")
    assert model.prepare(pd.read_csv(tmp_path / "track.csv"))["x"].shape[1] == 150
    assert len(written(tmp_path / "factors.csv")) == 120


def test_one_column_may_be_both_sequence_and_subject(tmp_path, no_report):
    parts = crl.datasets.make_switching(2, 60, num_regimes=2, random_state=0).X
    steps = pd.concat(
        [pd.DataFrame(part).add_prefix("v").assign(who=who) for who, part in zip("ab", parts, strict=True)]
    )
    steps.sort_index(kind="stable").to_csv(path := tmp_path / "steps.csv", index=False)
    assert run("fit", path, *SWITCHING, "--sequence", "who", "--domain", "who", "--out", tmp_path) == 0
    assert run("transform", tmp_path, path, "--out", tmp_path / "again.csv") == 0
    pd.testing.assert_frame_equal(written(tmp_path / "again.csv"), written(tmp_path / "factors.csv"))
