import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal

import pyrocrl as crl
from pyrocrl.datasets import make_factors, make_mixture
from pyrocrl.geometry.linear import random_rotation, whiten
from pyrocrl.inference.frame import find_mode
from pyrocrl.signatures.mixture.checks import assess_mixture
from pyrocrl.signatures.mixture.em import fit_components, row_products
from pyrocrl.signatures.mixture.signature import Clusters


def solve(Z, num_components=None):
    torch.manual_seed(0)
    codes = whiten(torch.tensor(Z).float()) @ random_rotation(Z.shape[1])
    mode = find_mode(Clusters.of(codes, num_components, num_starts=1))
    return codes @ mode.frame, len(mode.sites["logits"])


def assess(z):
    names = [f"z{j}" for j in range(z.shape[1])]
    found = assess_mixture(z, names)
    failed = {check.assumption for check in found.checks if not check.passed}
    return (found.factor_table(names)["verdict"] == "identified").to_numpy(), failed


def test_the_density_from_products_is_that_of_normals():
    torch.manual_seed(0)
    rows = torch.randn(200, 3).double()
    mixture = fit_components(rows, "full", 2)
    expected = MultivariateNormal(mixture.means, mixture.covariances).log_prob(rows[:, None]) + mixture.weights.log()
    torch.testing.assert_close(mixture.log_joint(row_products(rows)), expected.T)


@pytest.mark.parametrize(("count", "separation"), [(4, 1.5), (10, 20)])
def test_the_factors_and_the_number_of_clusters_are_found(count, separation):
    Z = make_mixture(2500, 4, num_components=count, separation=separation, random_state=0).Z
    z, found = solve(Z)
    assert found == count
    assert crl.metrics.mcc(Z, z.numpy()) > 0.99
    assert assess(z)[0].all()


def test_a_given_number_of_clusters_is_kept():
    assert solve(make_mixture(500, 2, random_state=0).Z, 7)[1] == 7


@pytest.mark.parametrize("shape", [(60, 3), (300, 12), (1000, 30)])
def test_one_normal_certifies_nothing_however_many_clusters_are_forced(shape):
    assert not assess(solve(np.random.default_rng(0).normal(size=shape), 3)[0])[0].any()


@pytest.mark.parametrize(
    ("data", "assumption"),
    [
        (make_mixture(2000, 4, covariance="shared", random_state=0), "The clusters differ in spread"),
        (make_mixture(2000, 4, covariance="rotated", random_state=0), "The clusters share their axes"),
        (make_factors(2000, 2, law="triangle", random_state=0), "The clusters share their axes"),
    ],
    ids=["shared", "rotated", "triangle"],
)
@pytest.mark.slow_after_first
def test_a_broken_assumption_is_named(data, assumption):
    identified, failed = assess(solve(data.Z)[0])
    assert not identified.any()
    assert assumption in failed


def test_only_the_factor_with_its_own_pattern_of_variances_is_identified():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=2000)
    spreads = np.array([[0.5, 0.5, 2], [1, 1, 0.4], [2, 2, 1]])
    Z = rng.normal(rng.normal(0, 3, (3, 3))[labels], spreads[labels])
    torch.manual_seed(0)
    assert assess(torch.tensor(Z).float())[0].tolist() == [False, False, True]
