"""Pins and non-responders in codes as rough as those of counts."""

import numpy as np
import pytest
import torch

import pyrocrl as crl
from pyrocrl.geometry.linear import whiten
from pyrocrl.signatures.interventions.non_responders import responses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.slow
def test_small_labels_are_not_pinned_by_chance():
    rng, env = np.random.default_rng(0), np.repeat(np.arange(41), [2000] + [40] * 40)
    Z = rng.normal(size=(len(env), 4))
    Z[env == 1, 0] = 2
    X = Z @ rng.normal(size=(4, 30)) + rng.normal(size=(len(env), 30))
    options = {"control": 0, "degree": 1, "max_steps": 0, "progress": False, "random_state": 0}
    kinds = crl.Interventional(4, **options).fit(X, env).kinds_
    assert [label for label, kind in kinds.items() if kind != "none"] == [1]


@pytest.mark.parametrize("efficacy", [0.75, 1.0])
def test_non_responders_are_seen_though_other_factors_are_skewed(efficacy):
    env = torch.arange(4000) // 2000
    z = torch.randn(4000, 5)
    z[:, 1:] = (0.4 * z[:, 1:]).exp()
    z[:, 0] += 3.0 * (env == 1) * (torch.rand(4000) < efficacy)
    assert float(responses(whiten(z), env, None, 2).efficacy[1]) == pytest.approx(efficacy, abs=0.05)
