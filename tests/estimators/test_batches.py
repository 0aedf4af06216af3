import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine

import pyrocrl as crl
from pyrocrl.datasets import make_interventions, make_miscalibrated
from pyrocrl.geometry.linear import group_moments
from pyrocrl.mixing.design import fit_gains
from pyrocrl.mixing.offsets import TwoWay, linked_groups

QUICK = {"degree": 1, "mechanisms": "linear", "max_steps": 0, "progress": False, "random_state": 0}
SMALL = {"degree": 1, "num_columns": 24, "noise": 0.05, "random_state": 0}
PLATE = np.arange(1200) % 4


@pytest.fixture(scope="module")
def clean():
    return make_interventions(300, 3, **SMALL)


def fitted(X, env, options=None, **side):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = crl.Interventional(**{**QUICK, **(options or {})}).fit(X, env, **side)
    return model, " ".join(str(each.message) for each in caught)


def test_an_offset_for_each_label_is_no_factor(clean):
    data = make_miscalibrated(clean, gain=0, random_state=0)
    model, said = fitted(data.X, data.env)
    assert model.latent_dim_ == 3
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.98
    true = pd.DataFrame(data.X - clean.X).groupby(data.env).mean()
    assert np.corrcoef((true - true.mean()).to_numpy().ravel(), model.offsets_.to_numpy().ravel())[0, 1] > 0.85
    assert "removed as batch offsets" in said
    assert "confounded" in " ".join(model.diagnose(data.X, data.env).caveats)


@pytest.mark.parametrize(
    "setting", [{}, {"noise": 0.0}, {"kind": "shift"}, {"mixing": "mlp"}, {"degree": 2, "value": 6.0, "noise": 0.2}]
)
@pytest.mark.slow_after_first
def test_experiments_alone_show_no_offsets(setting):
    data = make_interventions(500, 4, **{**SMALL, "num_columns": 100, "random_state": 100, **setting})
    model, said = fitted(data.X, data.env, {"latent_dim": 4, "degree": setting.get("degree", 1), "nuisance_dim": 0})
    assert (hasattr(model, "offsets_"), "confounded" in said) == (False, False)


@pytest.mark.parametrize("effects", ["one each", "unequal", "shared"])
@pytest.mark.slow_after_first
def test_effects_in_directions_without_variance_are_not_taken_for_offsets(effects):
    """Beside its factor, each experiment moves columns in which no rows vary, as a drug moves genes that were off."""
    data = make_interventions(100, 2, targets=[[0], [1]] * 4, **{**SMALL, "num_columns": 80})
    rng, code = np.random.default_rng(0), np.unique(data.env, return_inverse=True)[1]
    moves = 0.3 * rng.normal(size=(9, 80)) * (np.arange(9) > 0)[:, None]
    moves *= rng.lognormal(size=(9, 1)) if effects == "unequal" else 1
    moves += rng.choice([-0.5, 0.5], (9, 1)) * rng.normal(size=80) if effects == "shared" else 0
    model, _ = fitted(data.X + moves[code] * data.X.std(0), data.env, {"latent_dim": 2, "nuisance_dim": 0})
    assert not hasattr(model, "offsets_")


@pytest.mark.slow
def test_a_direction_that_labels_share_but_never_vary_in_is_called_confounded():
    data = make_interventions(100, 2, targets=[[0], [1]] * 3, **SMALL)
    level = pd.factorize(data.env)[0] % 3
    X = data.X + level[:, None] * np.random.default_rng(0).normal(size=24) * data.X.std(0)
    model, said = fitted(X, data.env, {"kind": "hard"})
    assert (model.latent_dim_, hasattr(model, "offsets_")) == (3, False)
    assert "the two are confounded" in said
    assert "confounded" in str(model.diagnose(X, data.env))


@pytest.fixture(scope="module")
def plates(clean):
    """Each plate has controls and one experiment, so centring the plates would take out the effects."""
    plate = np.where(clean.env == "ctrl", PLATE % 3, np.unique(clean.env, return_inverse=True)[1] - 1)
    data = make_miscalibrated(clean, gain=0, offset=1, domain=plate, random_state=0)
    table = pd.DataFrame(data.X).add_prefix("x").assign(plate=plate)
    return table, *fitted(table, data.env, domain="plate")


def test_controls_on_every_plate_settle_the_offsets(clean, plates):
    table, model, said = plates
    assert (model.latent_dim_, model.domains_, said) == (3, [0, 1, 2], "")
    assert crl.metrics.mcc(clean.Z, model.transform(table)) > 0.99
    assert model.diagnose(table, clean.env).level == "factors"


def test_plates_are_named_or_recognised_or_new(clean, plates, tmp_path):
    table, model, _ = plates
    X, Z = table.drop(columns="plate"), model.transform(table)
    model.save(tmp_path / "model.pt")
    np.testing.assert_allclose(crl.load(tmp_path / "model.pt").transform(X, domain=table["plate"]), Z, atol=1e-5)
    np.testing.assert_allclose(model.transform(X), Z, atol=1e-4)
    assert not np.allclose(model.transform(X, domain=(table["plate"] + 1) % 3), Z, atol=0.05)
    new = make_miscalibrated(clean, gain=0, offset=1, domain=PLATE * 0, random_state=1).X
    assert crl.metrics.mcc(clean.Z, model.transform(pd.DataFrame(new, columns=X.columns), domain=["new"] * 1200)) > 0.97


@pytest.mark.slow
def test_batches_that_nothing_links_are_confounded_in_few_columns():
    data = make_miscalibrated(make_interventions(200, 2, **{**SMALL, "num_columns": 4}), gain=0, random_state=0)
    model, said = fitted(data.X, data.env, {"latent_dim": 2, "kind": "hard"}, domain=data.env)
    assert "batch and experiment are confounded" in said
    assert "identified" not in set(model.diagnose(data.X, data.env, domain=data.env).factors["verdict"])


@pytest.mark.slow
def test_batches_become_a_covariate_beside_others(clean):
    data = make_miscalibrated(clean, gain=0, offset=1, domain=PLATE, random_state=0)
    age = np.random.default_rng(0).normal(size=1200)
    table = pd.DataFrame(data.X + age[:, None] * np.linspace(-1, 1, 24)).add_prefix("x").assign(age=age)
    model, _ = fitted(table, data.env, {"covariates": "age"}, domain=PLATE)
    assert model.latent_dim_ == 3
    assert crl.metrics.mcc(data.Z, model.transform(table, domain=PLATE)) > 0.98
    assert model.diagnose(table, data.env, domain=PLATE).level == "factors"
    with pytest.warns(UserWarning, match="1,200 rows name no batch"):
        model.transform(table)


@pytest.mark.parametrize("moved", [0.0, 1.0])
@pytest.mark.slow_after_first
def test_controls_that_differ_are_reported(moved):
    data = make_interventions(200, 2, targets=[[0], [1], []], **SMALL)
    X = data.X + data.mixing(data.Z + moved * data.Z.std(0) * (data.env == "env2")[:, None]) - data.mixing(data.Z)
    assert ("The controls differ" in fitted(X, data.env, {"control": ["ctrl", "env2"], "kind": "hard"})[1]) == bool(
        moved
    )


def test_images_take_no_batches():
    X = np.random.default_rng(0).random((120, 8, 8))
    with pytest.raises(ValueError, match="no offsets in images"):
        crl.Interventional(2, control=0).fit(X, np.arange(120) % 2, domain=np.arange(120) % 3)


def test_the_two_way_shifts_are_those_of_least_squares():
    batch, condition, rows = torch.randint(4, (200,)), torch.randint(5, (200,)), torch.randn(200, 2).double()
    design = torch.cat([torch.eye(4)[batch], torch.eye(5)[condition]], 1).double()
    expected, found = (design.pinverse(1e-9) @ rows)[:4], TwoWay(batch, condition).mode(rows, torch.full((2,), 1e3))
    torch.testing.assert_close(found - found.mean(0), expected - expected.mean(0), atol=1e-4, rtol=0)
    assert linked_groups(torch.tensor([0, 1, 1, 2, 3]), torch.tensor([0, 0, 1, 1, 2])).tolist() == [0, 0, 0, 1]


def test_the_mode_of_the_gains_is_the_truth_though_the_groups_factors_differ():
    loadings, log_gains = torch.randn(3, 20).double(), 0.3 * torch.randn(5, 20).double()
    log_gains = log_gains - log_gains.mean(0) - log_gains.mean(1, keepdim=True) + log_gains.mean()
    values = torch.randn(5, 400, 3).double() @ torch.randn(5, 3, 3).double() @ loadings + 0.02 * torch.randn(5, 400, 20)
    covariances = torch.stack([rows.T.cov() for rows in values * log_gains.exp()[:, None]])
    found, spread = fit_gains(covariances, torch.full((5,), 400.0).double())
    torch.testing.assert_close(found, log_gains, atol=0.01, rtol=0)
    assert spread == pytest.approx(float(log_gains.std()), rel=0.05)


def test_three_classes_in_few_columns_are_not_taken_for_batches():
    X, cultivar = load_wine(return_X_y=True)
    model, _ = fitted(X, cultivar, {"control": 1})
    assert not hasattr(model, "offsets_")
    assert crl.metrics.affine_r2(np.eye(3)[cultivar], model.transform(X)) > 0.7


def test_rows_without_noise_get_no_gains():
    data = crl.datasets.make_domains(15_000, 6, num_domains=2, law="independent", random_state=2).split(5000)[0]
    counts, _, covariances = group_moments(torch.tensor(data.X / data.X.std(0)), torch.tensor(data.env))
    assert fit_gains(covariances, counts.double())[0].abs().max() < 0.01
