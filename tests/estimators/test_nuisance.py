import numpy as np
import pandas as pd
import pyro.poutine as poutine
import pytest
from sklearn.decomposition import PCA

import pyrocrl as crl
from pyrocrl.datasets import make_factors, make_interventions, make_rough

QUICK = {"progress": False, "random_state": 0, "max_steps": 50}
ROUGH = {"num_columns": 40, "nuisance_dim": 10, "random_state": 0}


@pytest.fixture(scope="module")
def rough():
    return make_rough(make_factors(3000, 3, law="uniform", degree=1, random_state=0), **ROUGH).split(500)


@pytest.fixture(scope="module")
def model(rough):
    return crl.IndependentSupport(**QUICK).fit(rough[0].X)


@pytest.fixture(scope="module")
def narrow(rough):
    return crl.IndependentSupport(3, **QUICK).fit(rough[0].X)


def test_a_faint_factor_is_found_where_the_leading_components_lose_it(rough, model):
    train, test = rough
    assert crl.metrics.affine_r2(test.Z[:, 2:], PCA(3).fit(train.X).transform(test.X)) < 0.2
    assert model.latent_dim_ == 13
    assert np.abs(crl.metrics.match_factors(test.Z, model.transform(test.X)).correlations).min() > 0.95
    report = model.diagnose(train.X)
    assert (report.level, (report.factors["verdict"] == "identified").tolist()) == ("blocks", [True] * 3 + [False] * 10)
    assert (np.diff(model.explained_variance_ratio_[3:]) <= 0).all()
    assert model.explained_variance_ratio_.sum() > 0.95


def test_nuisance_is_a_site_that_the_guide_serves(rough, narrow):
    model = narrow
    batch = model.prepare(rough[1].X[:7])
    for program in (model.model_, model.guide_):
        assert poutine.trace(program).get_trace(**batch).nodes["nuisance"]["value"].shape == (7, 10)


def test_a_fit_among_nuisance_is_saved_whole(rough, narrow, tmp_path):
    model = narrow
    model.save(tmp_path / "model.pt")
    loaded, X = crl.load(tmp_path / "model.pt"), rough[1].X
    assert loaded.nuisance_dim_ == 10
    np.testing.assert_array_equal(loaded.transform(X), model.transform(X))
    assert loaded.score(X) == pytest.approx(model.score(X), abs=0.1)


def test_no_nuisance_keeps_the_leading_components(rough):
    model = crl.IndependentSupport(3, nuisance_dim=0, degree=1, **QUICK).fit(rough[0].X)
    assert model.nuisance_dim_ == 0
    assert crl.metrics.affine_r2(rough[1].Z[:, 2:], model.transform(rough[1].X)) < 0.2


def test_experiments_find_a_faint_factor():
    data = make_rough(make_interventions(500, 3, degree=1, random_state=0), **ROUGH)
    model = crl.Interventional(**QUICK).fit(data.X, data.env)
    assert model.latent_dim_ == 3
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.97


def test_normal_factors_among_nuisance_are_not_claimed():
    X = make_rough(make_factors(1500, 3, law="gaussian", degree=1, random_state=0), **ROUGH).X
    report = crl.IndependentSupport(3, **QUICK).fit(X).diagnose(X)
    assert "identified" not in set(report.factors["verdict"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nuisance_dim": -1}, "nuisance_dim"),
        ({"nuisance_dim": 60}, "Lower it"),
        ({"nuisance_dim": 2, "decoder": "mlp"}, "polynomial decoder"),
        ({"outliers": "drop"}, "outliers"),
    ],
)
def test_unusable_options_are_named(rough, options, message):
    with pytest.raises(ValueError, match=message):
        crl.IndependentSupport(3, degree=1, **options, **QUICK).fit(rough[1].X)


def test_a_glitch_is_set_aside_by_its_column_and_a_cluster_is_not():
    X = pd.DataFrame(make_factors(1000, 2, degree=1, num_columns=20, noise=0.05, random_state=0).X).add_prefix("s")
    X.loc[7, "s3"] += 30 * X["s3"].std()
    X.loc[100:139, ["s5", "s6"]] += 4 * X[["s5", "s6"]].std()
    options = {"degree": 1, "nuisance_dim": 0, **QUICK, "max_steps": 0}
    with pytest.warns(UserWarning, match="'s3'.*outliers='keep'"):
        model = crl.IndependentSupport(2, **options).fit(X)
    assert (list(model.outliers_), list(model.outlier_columns_)) == ([7], ["s3"])
    assert not len(crl.IndependentSupport(2, outliers="keep", **options).fit(X).outliers_)


def test_unclaimed_factors_are_principal_components_even_where_they_overlap_a_claimed_one():
    rng = np.random.default_rng(0)
    Z = np.column_stack([rng.uniform(-1, 1, 2000), rng.normal(size=(2000, 7)) * np.geomspace(1.5, 0.3, 7)])
    X = Z @ rng.normal(size=(8, 30)) + 0.05 * rng.normal(size=(2000, 30))
    found = crl.IndependentSupport(max_steps=0, progress=False, random_state=0).fit_transform(X)
    components = np.linalg.svd((X - X.mean(0)) / X.std(0), full_matrices=False)[0][:, :3]
    assert abs(np.corrcoef(found[:, 0], Z[:, 0])[0, 1]) > 0.98
    assert crl.metrics.mcc(components, found[:, 1:]) > 0.995


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_column_that_is_mostly_zero_does_not_swamp_the_factors(rough):
    rng, X = np.random.default_rng(0), rough[0].X
    sparse = np.where(rng.random((len(X), 3)) < 0.03, rng.lognormal(0, 4, (len(X), 3)).clip(0, 50), 0)
    model = crl.IndependentSupport(max_steps=0, outliers="keep", progress=False, random_state=0)
    Z = model.fit_transform(X := np.hstack([X, sparse]))
    assert model.prepare(X)["x"].std(0).max() < 1.5
    assert np.abs(crl.metrics.match_factors(rough[0].Z, Z).correlations).min() > 0.95
