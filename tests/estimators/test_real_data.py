"""Floors on real sets. The scorecard in benchmarks/ has them all."""

import numpy as np
import pandas as pd
import pytest

import pyrocrl as crl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"max_steps": 0, "progress": False, "random_state": 0}


def test_the_rigs_experiments_find_its_four_settings(data_folder):
    table = pd.read_csv(data_folder / "hydraulic.csv")
    train, test = table[table["experiment"].notna()], table[table["split"] == "test"]
    model = crl.Interventional(control="control", **QUICK).fit(train.iloc[:, 7:], train["experiment"].to_numpy())
    true = test[["cooler", "valve", "pump_leakage", "accumulator"]].to_numpy()
    assert crl.metrics.mcc(true, model.transform(test.iloc[:, 7:])) >= 0.94


def test_more_measured_columns_than_the_automatic_size_are_all_returned():
    rng = np.random.default_rng(0)
    Z = np.hstack([rng.uniform(-1, 1, (1000, 2)), rng.normal(size=(1000, 9))])
    X = np.tanh(Z @ rng.normal(size=(11, 14)) / 4) + 0.05 * rng.normal(size=(1000, 14))
    known = {f"m{j}": np.where(np.arange(1000) < 50, Z[:, 2 + j], np.nan) for j in range(7)}
    model = crl.IndependentSupport(**QUICK).fit(X, measured=known)
    factors = pd.DataFrame(model.transform(X), columns=model.get_feature_names_out())
    assert factors[list(known)].corrwith(pd.DataFrame(Z[:, 2:9], columns=list(known))).min() > 0.7


@pytest.mark.slow
def test_a_surface_that_many_straight_factors_span_is_still_unrolled(data_folder):
    ears = np.load(data_folder / "hrtf.npz")
    own = np.random.default_rng(1).permutation(np.flatnonzero(ears["subject"] == np.unique(ears["subject"])[1]))[:1000]
    model = crl.IndependentSupport(**QUICK | {"random_state": 1}).fit(X := ears["X"][own].astype(float))
    assert model.latent_dim_ == 2
    assert crl.metrics.mcc(ears["Z"][own], model.transform(X), "spearman") > 0.86


@pytest.mark.slow
def test_lit_faces_keep_their_leading_components_and_claim_no_brightness(data_folder):
    faces = np.load(data_folder / "yaleb.npz")
    X, test = faces["X"].astype(float), faces["split"] == 1
    model = crl.IndependentSupport(**QUICK).fit(X[~test])
    assert crl.metrics.mcc(faces["Z"][test], model.transform(X[test])) > 0.65
    assert "identified" not in set(model.diagnose(X[~test]).factors["verdict"])
