"""Measured rows among spectra: readings, their intervals, and transfer to another instrument."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

import pyrocrl as crl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"max_steps": 0, "progress": False, "random_state": 0}
NAMES = ["fat", "water", "starch"]


def spectra(num_rows, rng):
    """Three fractions and twenty minor constituents, through a detector that saturates."""
    bands = np.exp(-np.square(np.linspace(0, 1, 60) - np.random.default_rng(0).random((23, 1))) / 0.004)
    fractions = rng.dirichlet([2, 2, 2], num_rows)
    absorbed = np.hstack([3 * fractions, 0.3 * rng.random((num_rows, 20))]) @ bands
    X = 1 - np.exp(-absorbed) + 0.002 * rng.normal(size=absorbed.shape)
    return pd.DataFrame(X, columns=[f"nm{1100 + 4 * j}" for j in range(60)]), pd.DataFrame(fractions, columns=NAMES)


@pytest.fixture(scope="module")
def study():
    X, Z = spectra(300, np.random.default_rng(1))
    return X, Z[:50], crl.IndependentSupport(**QUICK).fit(X, measured=Z[:50].reindex(X.index))


def test_readings_beat_ridge_and_flag_unlike_rows(study, tmp_path):
    (X, known, model), (new, true) = study, spectra(500, np.random.default_rng(2))
    model.save(tmp_path / "model.pt")
    readings = crl.load(tmp_path / "model.pt").readings(new)
    ridge = RidgeCV(np.logspace(-6, 2, 17)).fit(X[:50], known).predict(new)
    assert np.square(readings[NAMES] - true).mean(axis=None) < np.square(ridge - true).mean(axis=None)
    factors = pd.DataFrame(model.transform(new), columns=model.get_feature_names_out())
    np.testing.assert_allclose(factors[NAMES], readings[NAMES], atol=1e-4)
    assert readings["outside"].mean() < 0.05
    assert model.readings(new + 0.1 * (new.columns == "nm1200"))["outside"].mean() > 0.9


def test_intervals_cover_on_average_over_the_rows_that_are_measured():
    (X, Z), (new, true), covered = spectra(300, np.random.default_rng(1)), spectra(500, np.random.default_rng(2)), []
    for start in (0, 50, 100):
        found = crl.IndependentSupport(**QUICK).fit(X, measured=Z[start : start + 50].reindex(X.index)).readings(new)
        covered += [true[name].between(found[f"{name}_low"], found[f"{name}_high"]) for name in NAMES]
    assert 0.85 < np.mean(covered) < 0.97


def test_fractions_that_sum_to_one_keep_their_verdict_and_the_report_shows_them(study, tmp_path):
    X, known, model = study
    report = model.diagnose(X, measured=known.reindex(X.index))
    assert (report.factors["verdict"][NAMES] == "identified").all()
    assert report.readings.groupby("quantity").size().to_dict() == dict.fromkeys(NAMES, 50)
    assert {"calibration", "spectra", "explained_variance"} <= {name for _, name, _ in report.pictures}
    assert report.to_html(tmp_path / "report.html").stat().st_size > 0


def test_loadings_are_correlations(study):
    X, _, model = study
    expected = np.corrcoef(model.transform(X).T, X.T)[: model.latent_dim_, model.latent_dim_ :]
    np.testing.assert_allclose(model.loadings_, expected, atol=0.02)
    assert list(model.loadings_) == list(X)


def test_a_specimen_on_both_sides_of_a_fold_confirms_nothing():
    rng, specimen = np.random.default_rng(3), np.arange(300) % 20
    X = rng.normal(size=(20, 40))[specimen] + 0.05 * rng.normal(size=(300, 40))
    y = np.where(np.arange(300) < 100, rng.normal(size=20)[specimen], np.nan)
    for side in ({"measured": {"y": y}}, {"measured": {"y": y + 0.01 * rng.normal(size=300)}, "groups": specimen}):
        assert crl.IndependentSupport(**QUICK).fit(X, **side).measured_["correlation"]["y"] < 0.8  # by rows it is 1


def test_values_measured_on_one_instrument_are_read_on_the_others():
    rng, instrument = np.random.default_rng(4), np.arange(450) % 3
    X, Z = spectra(450, rng)
    X += 0.05 * rng.normal(size=(3, 60)).cumsum(1)[instrument]
    model = crl.MultiDomain(**QUICK).fit(X, instrument, measured=Z[instrument == 0][:50].reindex(X.index))
    assert r2_score(Z[instrument > 0], model.readings(X[instrument > 0])[NAMES]) > 0.9
    assert any("put down to their sensors" in caveat for caveat in model.diagnose(X, instrument).caveats)
    stable = pd.DataFrame(model.transform(X)[:, : model.stable_dim_])
    assert (stable.groupby(instrument).mean().std() / stable.std()).max() < 0.2


def test_intervals_widen_on_a_noisier_instrument_that_had_no_measured_rows():
    rng, instrument = np.random.default_rng(5), np.arange(600) % 2
    z = rng.normal(size=(600, 3))
    X = (z + 0.7 * instrument[:, None] * rng.normal(size=z.shape)) @ rng.normal(size=(3, 30))
    X += 0.05 * rng.normal(size=X.shape) + instrument[:, None] * rng.normal(size=30)
    known = {"y": np.where((instrument == 0) & (np.arange(600) < 100), z[:, 0], np.nan)}
    model = crl.MultiDomain(**QUICK).fit(X, instrument, measured=known)
    for found in (model.readings(X, domain=instrument), model.readings(X)):
        assert 0.8 < ((found["y_low"] < z[:, 0]) & (z[:, 0] < found["y_high"]))[instrument == 1].mean() < 0.99
    assert model.readings(X, domain=instrument).eval("y_high - y_low")[instrument == 0].max() < 0.3


def test_rows_that_a_line_explains_still_get_a_curved_reading_where_it_is_better():
    data = crl.datasets.make_factors(3000, 4, law="gaussian", mixing="mlp", noise=0.05, random_state=0)
    known = {f"f{j}": np.where(np.arange(3000) < 100, data.Z[:, j], np.nan) for j in range(4)}
    model = crl.CausalRepresentation([crl.signatures.Measured()], max_steps=0, progress=False, random_state=0)
    ours = model.fit(data.X, measured=known).readings(data.X)[list(known)].to_numpy()
    line = RidgeCV().fit(data.X[:100], data.Z[:100]).predict(data.X)
    assert (ours - data.Z).std() < 0.9 * (line - data.Z).std()
