import numpy as np
import pandas as pd
import pytest
import torch

import pyrocrl as crl
from pyrocrl.datasets import make_interventions, make_rough
from pyrocrl.geometry.linear import whiten
from pyrocrl.mixing.wide_code import wide_code_of
from pyrocrl.signatures.interventions.directions import _pinned, experiment_directions
from pyrocrl.signatures.interventions.levels import _discriminants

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


def test_a_few_wild_rows_of_the_control_pin_nothing():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 8))
    X[:5, 0] += 40
    X = X @ rng.normal(size=(8, 8))
    wide = crl.signatures.Wide(whiten(torch.tensor(X).float()), torch.ones(8))
    assert not _pinned(wide, torch.arange(1500) // 300)


def test_labels_reach_a_faint_factor_in_precise_columns_beside_rough_ones():
    rng, env = np.random.default_rng(0), np.repeat([0, 1, 2], [600, 150, 150])
    strong, faint = rng.normal(size=(900, 4)), np.choose(env, [rng.uniform(-1, 1, 900), -1, 1])
    X = strong @ rng.normal(size=(4, 40)) + rng.normal(size=(900, 40)) * np.repeat([0.01, 1], [25, 15])
    X += 0.03 * np.outer(faint, rng.normal(size=40))
    model = crl.Interventional(control=0, nuisance_dim=4, max_steps=0, progress=False, random_state=0).fit(X, env)
    assert abs(np.corrcoef(model.transform(X[:600])[:, 0], faint[:600])[0, 1]) > 0.95


def test_the_wild_rows_of_other_labels_steady_a_direction():
    """A glitch that the pinning labels never show would ruin a direction that leans on the second column."""
    torch.manual_seed(0)
    env = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([600, 100, 100]))
    z = torch.where(env == 0, 2 * torch.rand(800) - 1, 2.0 * env - 3)
    codes = torch.randn(800, 8)
    codes[:, :2] = z[:, None] + 0.1 * codes[:, :2]
    codes[:12, 1] += 1.5 * torch.randn(12).sign()
    first, second = _discriminants(codes.double(), env, torch.tensor([[1, 2]]), 1e-6 * torch.eye(8))[2, 0, :2]
    assert second / first < 0.25
