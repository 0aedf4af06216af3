import numpy as np
import pytest
import torch
from sklearn.decomposition import FastICA

import pyrocrl as crl
from pyrocrl.datasets import make_factors
from pyrocrl.metrics import affine_r2, mcc


def fit(X, latent_dim=3, **options):
    return crl.IndependentSupport(latent_dim, progress=False, random_state=0, **options).fit(X)


def test_recovers_correlated_factors_where_ica_does_not(fitted, correlated):
    train, test = correlated
    assert mcc(test.Z, fitted.transform(test.X)) > 0.99
    assert mcc(test.Z, FastICA(3, random_state=0).fit(train.X).transform(test.X)) < 0.9


def test_a_round_support_is_identified_only_affinely(correlated):
    Z = np.random.default_rng(0).normal(size=(6000, 3))
    Z = 2 * Z[np.linalg.norm(Z, axis=1) < 1.6]
    X = correlated[0].mixing(Z)
    estimate = fit(X, max_steps=0).transform(X)
    assert affine_r2(Z, estimate) > 0.99
    assert mcc(Z, estimate) < 0.95


@pytest.mark.slow
def test_the_penalty_alone_turns_a_rotated_start(correlated):
    train, test = correlated
    assert mcc(test.Z, fit(train.X, init="affine").transform(test.X)) > 0.97
    assert mcc(test.Z, fit(train.X, init="affine", penalty_weight=0).transform(test.X)) < 0.9


@pytest.mark.parametrize(
    "setting", [{"degree": 1}, {"degree": 3}, {"law": "discrete"}, {"num_columns": 8}, {"num_columns": 700}], ids=str
)
@pytest.mark.slow_after_first
def test_warm_start_recovers(setting):
    train, test = make_factors(1100, 3, **{"num_columns": 40, **setting}, random_state=1).split(500)
    assert mcc(test.Z, fit(train.X, degree=setting.get("degree", 2), max_steps=0).transform(test.X)) > 0.97


def test_one_factor():
    data = make_factors(300, 1, num_columns=5, random_state=0)
    assert mcc(data.Z, fit(data.X, 1).transform(data.X)) > 0.99


@pytest.mark.parametrize("kind", ["noise", "scaled", "spike", "far along the surface"])
@pytest.mark.slow_after_first
def test_gross_rows_are_set_aside_and_named(correlated, kind):
    train, test = correlated
    X = train.X.copy()
    X[:10] = {
        "noise": 10 * X.std(0) * np.random.default_rng(0).normal(size=(10, 20)),
        "scaled": 100 * X[:10],
        "spike": X[:10] + 1e9 * np.eye(10, 20),
        "far along the surface": train.mixing(20 * train.Z[:10]),
    }[kind]
    with pytest.warns(UserWarning, match="10 rows .* set aside"):
        model = fit(X)
    assert model.outliers_.tolist() == list(range(10))
    assert mcc(test.Z, model.transform(test.X)) > 0.99


def test_units_constant_and_collinear_columns_and_read_only_input(correlated):
    def roughen(X):
        unit = np.logspace(-30, 30, 20)
        X = np.column_stack([(X + 1e8) * unit, np.full(len(X), 0.1), X[:, 0] - X[:, 1]])
        X.flags.writeable = False
        return X

    train, test = correlated
    model = fit(roughen(train.X)[::-1])
    Z = model.transform(roughen(test.X))
    assert mcc(test.Z, Z) > 0.99
    assert (model.inverse_transform(Z)[:, 20] == 0.1).all()


@pytest.mark.parametrize("options", [{"decoder": "mlp"}, {"likelihood": "student_t"}], ids=str)
@pytest.mark.slow_after_first
def test_other_parts_recover_and_reconstruct(correlated, options):
    train, test = correlated
    model = fit(train.X, **options)
    Z = model.transform(test.X)
    assert mcc(test.Z, Z) > 0.99
    assert ((model.inverse_transform(Z) - test.X).std(0) / test.X.std(0)).mean() < 0.07


def test_noise_is_learned(fitted):
    assert fitted.model_.likelihood.scale.mean().item() == pytest.approx(0.05, rel=0.15)


def test_transform_is_the_guides_mean_in_canonical_form(fitted, correlated):
    Z = fitted.transform(correlated[0].X)
    np.testing.assert_allclose([Z.mean(0), Z.std(0)], [[0] * 3, [1] * 3], atol=1e-3)
    with torch.no_grad():
        draws = torch.stack([fitted.guide_(**fitted.prepare(correlated[0].X[:5])) for _ in range(200)])
    np.testing.assert_allclose(draws.mean(0), Z[:5], atol=0.02)
    other = crl.IndependentSupport(3, progress=False, random_state=5, max_steps=0).fit(correlated[0].X)
    np.testing.assert_allclose(other.transform(correlated[0].X), Z, atol=0.2)


def test_samples_resemble_the_data_and_obey_do(fitted, correlated):
    X, drawn = correlated[0].X, fitted.sample(5000, random_state=0)
    np.testing.assert_allclose(drawn.std(0), X.std(0), rtol=0.15)
    np.testing.assert_allclose(np.corrcoef(drawn.T), np.corrcoef(X.T), atol=0.15)
    held = fitted.transform(fitted.sample(500, do={"z1": 1.0}, random_state=0))
    assert np.abs(held[:, 1] - 1).mean() < 0.05
    assert held[:, 0].std() > 0.8


def test_score_is_in_the_users_units_and_free_of_the_penalty(correlated):
    train, test = correlated
    first, second = fit(train.X, max_steps=0), fit(8 * train.X, max_steps=0, penalty_weight=1e4)
    assert first.score(test.X) - second.score(8 * test.X) == pytest.approx(20 * np.log(8), abs=0.05)
    assert first.score(test.X[:1]) > first.score(test.X[:1, ::-1])
