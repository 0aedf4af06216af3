"""Images, MLP mixing, and users' own networks."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch import nn

import pyrocrl as crl

pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")
QUIET = {"progress": False, "random_state": 0}


@pytest.fixture
def short_pretraining(monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 30)


@pytest.fixture(scope="module")
def balls():
    return crl.datasets.make_balls(4000, size=32, random_state=0).split(600)


@pytest.fixture(scope="module")
def ball_model(balls):
    train = balls[0]
    model = crl.Interventional(4, targets=train.targets, values=train.values, decoder="conv", max_steps=400, **QUIET)
    return model.fit(train.X, train.env)


@pytest.mark.slow
def test_balls_are_found_in_their_own_units(balls, ball_model):
    assert np.abs(ball_model.transform(balls[1].X) - balls[1].Z).mean() < 0.04


@pytest.mark.slow
def test_shuffled_labels_do_not_find_the_balls(balls, ball_model):
    train, test = balls
    model = crl.Interventional(4, decoder="conv", max_steps=0, **QUIET)
    with pytest.warns(UserWarning, match="only as blocks"):
        model.fit(train.X, np.random.default_rng(0).permutation(train.env))
    # The centres are nearly linear in the pixels, so an arbitrary frame of them can score well.
    assert (
        crl.metrics.mcc(test.Z, model.transform(test.X)) < crl.metrics.mcc(test.Z, ball_model.transform(test.X)) - 0.03
    )


def test_a_counterfactual_image_moves_the_right_ball(balls, ball_model):
    test = balls[1]
    truth = test.mixing(np.where([0, 0, 0, 1], 0.3, test.Z)).astype(float)
    error = np.square(ball_model.counterfactual(test.X, {"y2": 0.3}) - truth).mean()
    assert error < 0.6 * np.square(test.X - truth).mean()


def test_pictures_tile_the_models_images(balls, ball_model):
    X = balls[1].X
    shown = crl.plots.reconstructions(ball_model, X, num_images=3).images[0].get_array()
    np.testing.assert_allclose(shown[1:33, 35:67], X[1] / 255)
    ax = crl.plots.traversals(ball_model, X, factors=["y1", "x2"], num_steps=4)
    assert ax.images[0].get_array().shape == (2 * 34, 4 * 34, 3)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["y1", "x2"]
    shown = crl.plots.counterfactuals(ball_model, X, "x1", [0.3]).images[0].get_array()
    np.testing.assert_allclose(shown[1:33, 35:67], ball_model.counterfactual(X[:1], {"x1": 0.3})[0] / 255, atol=1e-4)
    with pytest.raises(ValueError, match="unknown 'z9'"):
        crl.plots.traversals(ball_model, X, factors="z9")
    plt.close("all")


@pytest.mark.slow
def test_mlp_mixing_is_straightened_by_interventions(monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 1200)
    data = crl.datasets.make_interventions(1500, 3, kind="perfect", mixing="mlp", num_columns=10, random_state=0)
    train, test = data.split(1000)
    scores = {
        decoder: crl.metrics.mcc(
            test.Z,
            crl.Interventional(3, decoder=decoder, max_steps=0, **QUIET).fit(train.X, train.env).transform(test.X),
        )
        for decoder in ("mlp", "polynomial")
    }
    assert scores["mlp"] > 0.98 > scores["polynomial"]


ESTIMATORS = [crl.IndependentSupport, crl.Interventional, crl.MultiDomain, crl.AuxiliaryICA, crl.PairedViews]
INPUTS = {
    "colour": ((9, 14, 3), np.uint8, {"decoder": "conv"}),
    "binary": ((7, 5), bool, {"decoder": "conv", "likelihood": "bernoulli"}),
    "random start": ((8, 8, 1), np.float32, {"decoder": "conv", "init": "random"}),
    "flat image": ((6, 6), np.float64, {"decoder": "mlp"}),
    "vector": ((10,), np.float64, {"decoder": "mlp"}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("short_pretraining")
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.slow_after_first
def test_every_estimator_takes_every_input(estimator, kind, tmp_path):
    (shape, dtype, options), rng = INPUTS[kind], np.random.default_rng(0)
    values = rng.random((2, 150, *shape))
    X, other = (values > 0.5) if dtype is bool else (256 * values).astype(dtype)
    second = other if estimator is crl.PairedViews else np.resize(["ctrl", "a", "b"], 150)
    block = (1,) if estimator in (crl.MultiDomain, crl.PairedViews) else ()
    model = estimator(2, *block, max_steps=3, **options, **QUIET).fit(X, second)
    Z = model.transform(X)
    assert Z.shape == (150, 2)
    assert Z.std(0).min() > 0.5
    assert model.inverse_transform(Z[:4]).shape == model.sample(4).shape == (4, *shape)
    model.save(tmp_path / "model.pt")
    assert crl.load(tmp_path / "model.pt").score(X, second) == model.score(X, second)


@pytest.mark.usefixtures("short_pretraining")
@pytest.mark.slow
def test_a_frozen_backbone_stays_as_it_is_and_is_passed_again_to_load(balls, tmp_path):
    def backbone():
        return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Tanh()).requires_grad_(False)

    mine, X = backbone(), balls[1].X
    model = crl.IndependentSupport(4, decoder="conv", encoder=mine, max_steps=5, **QUIET).fit(X)
    torch.testing.assert_close(model.guide_.encoder.backbone.module.state_dict(), mine.state_dict())
    model.save(tmp_path / "model.pt")
    with pytest.raises(crl.ModelFileError, match="encoder=module"):
        crl.load(tmp_path / "model.pt")
    np.testing.assert_array_equal(crl.load(tmp_path / "model.pt", encoder=backbone()).transform(X), model.transform(X))
