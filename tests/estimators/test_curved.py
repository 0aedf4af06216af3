"""Curved mixing without labels, and the automatic decoder."""

import numpy as np
import pytest
import torch

import pyrocrl as crl

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"progress": False, "random_state": 0}


@pytest.fixture(autouse=True)
def short_decoder_start(monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 200)


def tuned(law, num_rows=900):
    """Two factors behind 40 sensors that each answer to one place."""
    rng = np.random.default_rng(0)
    Z = crl.datasets.make_factors(num_rows, 2, law=law, num_columns=2, random_state=0).Z
    places = rng.uniform(-2, 2, (40, 2))
    return np.exp(-np.square(Z[:, None] / Z.std(0) - places).sum(2)) + 0.01 * rng.standard_normal((num_rows, 40)), Z


@pytest.mark.slow
def test_a_curved_table_is_unrolled_by_default_and_survives_a_file(tmp_path):
    X, Z = tuned("correlated")
    X[5] += 8 * np.random.default_rng(0).standard_normal(40) * X.std(0)
    model = crl.IndependentSupport(2, max_steps=40, **QUIET).fit(X[:700])
    assert model.decoder_ == "mlp"
    assert "fill a box" in model.chart_
    assert model.outliers_.tolist() == [5]
    estimate = model.transform(X[700:])
    assert crl.metrics.mcc(Z[700:], estimate, "spearman") > 0.97
    gappy = np.where(np.arange(40) % 8 == 0, np.nan, X[700:])
    assert crl.metrics.mcc(estimate, model.transform(gappy)) > 0.95

    model.save(tmp_path / "model.pt")
    loaded = crl.load(tmp_path / "model.pt")
    assert (loaded.decoder, loaded.decoder_, loaded.chart_) == ("auto", "mlp", model.chart_)
    np.testing.assert_array_equal(loaded.transform(X[700:]), estimate)


def test_normal_factors_are_never_claimed():
    X = tuned("gaussian", 700)[0]
    model = crl.IndependentSupport(2, decoder="mlp", max_steps=0, **QUIET).fit(X[:350])
    assert hasattr(model, "chart_")
    assert model.diagnose(X[350:]).level == "none"


@pytest.mark.parametrize("case", ["noise", "too few factors", "clusters", "asked", "labels"])
@pytest.mark.slow_after_first
def test_the_polynomial_stays_where_no_surface_is_shown_or_wanted(case):
    rng, options, X = np.random.default_rng(0), {"max_steps": 0, **QUIET}, tuned("uniform", 500)[0]
    if case == "noise":
        X = rng.standard_normal((500, 20))
    elif case == "too few factors":
        X = crl.datasets.make_factors(500, 5, num_columns=30, noise=0.1, random_state=0).X
    elif case == "clusters":
        X = X + rng.standard_normal((3, 40))[np.arange(500) % 3]
    if case == "labels":
        model = crl.AuxiliaryICA(2, **options).fit(X, np.arange(500) % 5)
    else:
        model = crl.IndependentSupport(2, decoder="polynomial" if case == "asked" else "auto", **options).fit(X)
    assert model.decoder_ == "polynomial"


def test_the_dimensions_of_a_surface_are_counted():
    model = crl.IndependentSupport(decoder="mlp", max_steps=0, **QUIET).fit(tuned("uniform", 400)[0])
    assert model.latent_dim_ == 2


@pytest.mark.slow
def test_correlated_squares_need_no_option_and_svi_leaves_their_chart_alone():
    train, test = crl.datasets.make_squares(2300, size=16, random_state=0).split(300)
    model = crl.IndependentSupport(3, max_steps=20, **QUIET).fit(train.X)
    assert model.decoder_ == "conv"
    assert crl.metrics.mcc(test.Z, model.transform(test.X), "spearman") > 0.96
    torch.testing.assert_close(model.guide_.encoder.linear.weight.detach(), torch.eye(3))
