import numpy as np
import pandas as pd
import pyro.poutine as poutine
import pytest
from sklearn.linear_model import RidgeCV

import pyrocrl as crl
from pyrocrl.cli import main
from pyrocrl.datasets import make_domains, make_factors, make_interventions, make_pairs
from pyrocrl.signatures import Measured

QUICK = {"progress": False, "random_state": 0, "max_steps": 30}
SMALL = {"num_columns": 15, "degree": 1, "noise": 0.05, "random_state": 0}


def sparse(values, count=40):
    return np.where(np.random.default_rng(0).permutation(len(values)) < count, values, np.nan)


def column(model, X, name):
    return model.transform(X)[:, list(model.get_feature_names_out()).index(name)]


def alone(**options):
    return crl.CausalRepresentation([Measured()], **{"latent_dim": 3, "degree": 1, **QUICK, **options})


@pytest.fixture(scope="module")
def data():
    return make_factors(800, 3, law="gaussian", **SMALL)


@pytest.fixture(scope="module")
def heat(data):
    return 300 - 20 * data.Z[:, 1]


@pytest.fixture(scope="module")
def model(data, heat):
    noisy = heat + np.random.default_rng(1).normal(0, 2, len(heat))
    return alone().fit(data.X, measured={"heat": sparse(noisy)})


def test_a_measured_factor_has_its_name_sign_and_units(data, heat, model):
    assert list(model.get_feature_names_out()) == ["heat", "z1", "z2"]
    assert np.sqrt(np.mean((column(model, data.X, "heat") - heat) ** 2)) < 1.5
    assert 1.3 < model.measured_.loc["heat", "noise"] < 3
    assert np.corrcoef(model.inverse_transform(model.transform(data.X))[:, 0], data.X[:, 0])[0, 1] > 0.99


def test_only_the_measured_factor_is_claimed(data, model):
    assert (model.diagnose(data.X).factors["verdict"] == "identified").tolist() == [True, False, False]


def test_values_that_the_columns_do_not_hold_are_not_claimed(data):
    with pytest.warns(UserWarning, match="luck"):
        model = alone().fit(data.X, measured={"luck": sparse(np.random.default_rng(1).normal(size=800))})
    assert "identified" not in set(model.diagnose(data.X).factors["verdict"])


def test_the_values_are_an_observed_site(data, heat, model):
    batch = model.prepare(data.X[:4], measured={"heat": [heat[0], np.nan, np.nan, 0.0]})
    trace = poutine.trace(model.model_).get_trace(**batch)
    trace.compute_log_prob()
    assert trace.nodes["measured"]["is_observed"]
    assert (trace.nodes["measured"]["log_prob"] != 0).tolist() == [True, False, False, True]


def test_a_measured_fit_is_saved_whole(data, model, tmp_path):
    model.save(tmp_path / "model.pt")
    loaded = crl.load(tmp_path / "model.pt")
    np.testing.assert_array_equal(loaded.transform(data.X), model.transform(data.X))
    pd.testing.assert_frame_equal(loaded.measured_, model.measured_)
    assert loaded.diagnose(data.X).factors.loc["heat", "verdict"] == "identified"


def test_a_short_table_is_matched_by_its_index(data, heat):
    X = pd.DataFrame(data.X, index=[f"r{i}" for i in range(800)]).add_prefix("s")
    short = pd.DataFrame({"heat": heat}, X.index).sample(30, random_state=0)
    by_index = alone().fit(X, measured=short)
    by_name = alone().fit(X.join(short), measured=["heat"])
    np.testing.assert_allclose(by_index.transform(X), by_name.transform(X.join(short)), atol=1e-3)
    assert np.abs(column(by_index, X, "heat") - heat).mean() < 1


@pytest.mark.parametrize("kind", ["support", "interventions", "domains", "auxiliary", "pairs"])
@pytest.mark.slow_after_first
def test_it_works_beside_every_estimator(kind):
    if kind == "support":
        data, model, more = make_factors(800, 3, **SMALL), crl.IndependentSupport(3), ()
    elif kind == "interventions":
        data, model = make_interventions(300, 3, **SMALL), crl.Interventional(3)
    elif kind == "pairs":
        data, model = make_pairs(800, 3, shared_dim=2, **SMALL), crl.PairedViews(3)
        more = (data.X_other,)
    elif kind == "domains":
        data, model = make_domains(1600, 4, num_domains=4, **SMALL), crl.MultiDomain(4)
    else:
        data, model = crl.datasets.make_modulated(1600, 3, num_domains=8, **SMALL), crl.AuxiliaryICA(3)
    more = more if kind in ("support", "pairs") else (data.env,)
    true = 5 - 2 * data.Z[:, 0]
    model.set_params(degree=1, **QUICK).fit(data.X, *more, measured={"dose": sparse(true)})
    assert np.abs(column(model, data.X, "dose") - true).mean() < 0.15 * true.std()
    assert model.diagnose(data.X, *more).factors.loc["dose", "verdict"] == "identified"
    assert np.isfinite(model.sample(5, do={"dose": 5.0})).all()
    if kind in ("support", "interventions", "auxiliary"):
        assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.97


def test_curved_mixing_is_followed_far_better_than_by_ridge():
    train, test = make_factors(2000, 3, law="uniform", mixing="mlp", noise=0.05, num_columns=20, random_state=0).split(
        500
    )
    known = pd.DataFrame({name: sparse(values, 100) for name, values in zip("abc", train.Z.T, strict=True)})
    model, seen = crl.CausalRepresentation([Measured()], **QUICK).fit(train.X, measured=known), known["a"].notna()
    ridge = RidgeCV(np.logspace(-3, 3)).fit(train.X[seen], known[seen]).predict(test.X)
    assert np.square(model.transform(test.X)[:, :3] - test.Z).mean() < 0.3 * np.square(ridge - test.Z).mean()


@pytest.mark.parametrize(
    ("measured", "message"),
    [
        (None, "Pass measured="),
        ({"a": sparse(np.arange(800.0), 3)}, "at least 5"),
        ({"a": np.ones(800)}, "1 of them distinct"),
        ({"a": np.arange(10.0)}, "10 rows, but X has 800"),
        ({name: np.arange(800.0) for name in "abcd"}, "latent_dim=3"),
    ],
)
def test_unusable_values_are_refused(data, measured, message):
    with pytest.raises(ValueError, match=message):
        alone().fit(data.X, measured=measured)


def test_the_command_line_reads_measured_columns_with_empty_cells(data, heat, tmp_path, capsys):
    file, out = tmp_path / "rig.csv", tmp_path / "out"
    pd.DataFrame(data.X).add_prefix("s").assign(Heat=sparse(heat)).to_csv(file, sep=";", decimal=",", index=False)
    flags = ["--method", "measured", "--measured", "heat", "--max-steps", "30", "--seed", "0", "--outliers", "keep"]
    assert main(["fit", str(file), *flags, "--nuisance-dim", "0", "--out", str(out)]) == 0
    assert "heat: identified" in capsys.readouterr().out
    assert main(["transform", str(out), str(file), "--out", str(tmp_path / "again.csv")]) == 0
    for path in (out / "factors.csv", tmp_path / "again.csv"):
        assert np.abs(pd.read_csv(path)["heat"] - heat).mean() < 1
