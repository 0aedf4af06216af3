import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer

import pyrocrl as crl
from pyrocrl.datasets import make_interventions, make_rough
from pyrocrl.mixing.wide_code import wide_code_of
from pyrocrl.signatures.interventions.directions import experiment_directions

SMALL = {"degree": 1, "num_columns": 10, "random_state": 100}


def searched(X, env):
    torch.manual_seed(0)
    wide = wide_code_of(torch.tensor((X - X.mean(0)) / X.std(0)).float())
    codes = torch.tensor(pd.factorize(np.where(env == "ctrl", "", env), sort=True)[0])
    return (wide.codes @ experiment_directions(wide, codes, 20)).numpy()


@pytest.fixture(scope="module")
def levels():
    design = {"targets": [[0], [0], [1], [1], [2], [2]], "value": [4, -4] * 3, "control_rows": 250}
    return make_rough(
        make_interventions(100, 3, law="uniform", **design, **SMALL), noise=0.2, curvature=0.1, random_state=0
    )


@pytest.fixture(scope="module")
def screen():
    design = {"targets": [[j % 4] for j in range(24)], "shift": 4, "control_rows": 400}
    return make_rough(make_interventions(6, 4, kind="perfect", **design, **SMALL), random_state=0)


def test_two_levels_tell_a_factor_from_its_products(levels):
    z = searched(levels.X, levels.env)
    assert z.shape[1] == 3
    assert np.abs(crl.metrics.match_factors(levels.Z, z).correlations).min() > 0.93


def test_labels_of_six_rows_show_every_factor(screen):
    z = searched(screen.X, screen.env)
    assert z.shape[1] == 4
    assert crl.metrics.affine_r2(screen.Z, z) > 0.95


@pytest.mark.parametrize("name", ["levels", "screen"])
def test_shuffled_labels_show_nothing(name, request):
    data = request.getfixturevalue(name)
    assert searched(data.X, np.random.default_rng(0).permutation(data.env)).shape[1] == 0


@pytest.mark.slow
def test_a_few_wild_rows_of_the_control_pin_nothing():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 8))
    X[:5, 0] += 40
    X = X @ rng.normal(size=(8, 8))
    model = crl.Interventional(max_steps=0, outliers="keep", progress=False, random_state=0)
    with pytest.warns(UserWarning, match="No target was found"):
        assert set(model.fit(X, np.repeat(["ctrl", *"abcd"], 300)).kinds_.values()) == {"none"}


def test_labels_reach_a_faint_factor_in_precise_columns_beside_rough_ones():
    rng, env = np.random.default_rng(0), np.repeat([0, 1, 2], [600, 150, 150])
    strong, faint = rng.normal(size=(900, 4)), np.choose(env, [rng.uniform(-1, 1, 900), -1, 1])
    X = strong @ rng.normal(size=(4, 40)) + rng.normal(size=(900, 40)) * np.repeat([0.01, 1], [25, 15])
    X += 0.03 * np.outer(faint, rng.normal(size=40))
    model = crl.Interventional(control=0, nuisance_dim=4, max_steps=0, progress=False, random_state=0).fit(X, env)
    assert abs(np.corrcoef(model.transform(X[:600])[:, 0], faint[:600])[0, 1]) > 0.95


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow_after_first
def test_a_pinned_product_does_not_stand_in_for_a_blurred_factor(seed):
    design = {"targets": [[0], [1], [2]], "value": [4] * 3, "control_rows": 1300, "random_state": seed}
    clean = make_interventions(100, 3, law="uniform", degree=1, **design)
    data = make_rough(clean, noise=0.1, curvature=0.1, random_state=seed)
    model = crl.Interventional(max_steps=0, progress=False, random_state=seed).fit(data.X[1000:], data.env[1000:])
    assert crl.metrics.affine_r2(data.Z[:1000, 1:2], model.transform(data.X[:1000])) > 0.5


def test_a_large_change_of_spread_does_not_hide_the_shift_of_the_mean():
    X, benign = load_breast_cancer(return_X_y=True)
    assert crl.metrics.affine_r2(benign[:, None], searched(X, np.where(benign, "ctrl", "malignant"))) > 0.7
