import pickle

import numpy as np
import pandas as pd
import pyro
import pytest

import pyrocrl as crl

QUIET = {"progress": False, "random_state": 0, "max_steps": 0}


def simulate(degree=1, num_columns=40, law="scale_matched"):
    options = {"num_domains": 9, "law": law, "degree": degree, "num_columns": num_columns, "noise": 0.02}
    return crl.datasets.make_domains(4000, 4, random_state=0, **options)


def block_r2(model, data, rows):
    return crl.metrics.affine_r2(data.Z[rows, :2], model.transform(data.X[rows])[:, : model.stable_dim_])


@pytest.fixture(scope="module")
def study():
    clean = simulate(degree=2)
    data = crl.datasets.make_miscalibrated(clean, random_state=0)
    seen = data.env < 8
    return clean, data, seen, crl.MultiDomain(**{**QUIET, "max_steps": 3000}).fit(data.X[seen], data.env[seen])


def test_the_sizes_and_the_block_survive_gains_and_offsets(study):
    _, data, seen, model = study
    assert (model.latent_dim_, model.degree_, model.stable_dim_) == (4, 2, 2)
    assert block_r2(model, data, seen) > 0.99
    assert block_r2(model, data, ~seen) > 0.9
    report = model.diagnose(data.X[seen], data.env[seen])
    assert report.level == "blocks"
    assert "sensors differ" in " ".join(report.caveats)


def test_the_tables_take_two_domains_to_the_same_units(study):
    clean, data, seen, model = study
    env = data.env[seen]
    undone = (data.X[seen] - model.offsets_.to_numpy()[env]) / model.gains_.to_numpy()[env]
    assert pd.DataFrame(undone).corrwith(pd.DataFrame(clean.X[seen])).min() > 0.99
    assert pd.DataFrame(data.X).corrwith(pd.DataFrame(clean.X)).min() < 0.9


def test_a_row_is_recognised_by_itself_even_with_gaps(study):
    _, data, _, model = study
    X = data.X[:300].copy()
    X[::2, ::7] = np.nan
    assert (model.model_.sensors.recognise(model.prepare(X)["x"]).numpy() == data.env[:300]).mean() > 0.98
    np.testing.assert_allclose(model.transform(X)[:5], model.transform(X[:5]), atol=1e-3)


def test_the_programs_score_rows_as_they_were_read(study):
    _, data, seen, model = study
    X, env = data.X[seen][:200], data.env[seen][:200]
    trace = pyro.poutine.trace(model.guide_).get_trace(**model.prepare(X, env))
    assert (
        pyro.poutine.trace(pyro.poutine.replay(model.model_, trace))
        .get_trace(**model.prepare(X, env))
        .log_prob_sum()
        .isfinite()
    )
    assert model.score(X, env) > model.score(X, (env + 1) % 8) + 100
    assert model.score(X, env) == pytest.approx(model.pointwise(X, env, num_draws=25)["log_likelihood"].mean(), abs=1)
    assert model.score(X) - 200 < model.score(data.X[~seen]) < model.score(X)


def test_sensors_are_saved(study, tmp_path):
    _, data, _, model = study
    model.save(tmp_path / "model.pt")
    for twin in (crl.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(twin.transform(data.X[:100]), model.transform(data.X[:100]), atol=1e-5)
        pd.testing.assert_frame_equal(twin.gains_, model.gains_)


@pytest.mark.parametrize(("num_columns", "noise"), [(40, 0.05), (300, 0.0)])
@pytest.mark.slow_after_first
def test_faint_stable_factors_are_levelled_under_linear_mixing(num_columns, noise):
    data = crl.datasets.make_miscalibrated(simulate(1, num_columns, "dynamic"), noise=noise, random_state=0)
    model = crl.MultiDomain(4, degree=1, **QUIET).fit(data.X, data.env)
    assert model.stable_dim_ == 2
    assert block_r2(model, data, data.env >= 0) > 0.97


def test_auxiliary_ica_is_calibrated_too():
    data = crl.datasets.make_modulated(3000, 3, num_domains=10, degree=1, num_columns=30, noise=0.05, random_state=0)
    data = crl.datasets.make_miscalibrated(data, random_state=0)
    model = crl.AuxiliaryICA(degree=1, **QUIET).fit(data.X, data.env)
    assert model.latent_dim_ == 3
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.98


@pytest.mark.parametrize("saturating", [False, True])
def test_sensors_that_are_alike_are_left_alone(saturating):
    data = simulate(num_columns=30, law="dynamic")
    X = np.tanh((data.X - data.X.mean(0)) / data.X.std(0)) if saturating else data.X
    model = crl.MultiDomain(4, 2, degree=1, nuisance_dim=0, **QUIET)
    with pytest.warns() if saturating else np.errstate():
        model.fit(X, data.env)
    assert not hasattr(model, "gains_")
    assert isinstance(model.model_, crl.models.LatentModel)
