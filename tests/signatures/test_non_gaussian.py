import numpy as np
import pytest
import torch

import pyrocrl as crl
from pyrocrl.datasets import make_factors, make_non_gaussian
from pyrocrl.geometry.linear import random_rotation, whiten
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.rows import Rows
from pyrocrl.signatures.non_gaussian import Sources, assess_independence
from pyrocrl.signatures.refits import found_again, standardize


def solve(Z):
    torch.manual_seed(0)
    codes = whiten(torch.tensor(Z).float()) @ random_rotation(Z.shape[1])
    return codes @ find_mode(Sources(codes)).frame


def identified(z, refit=False):
    names, z, again = [f"z{j}" for j in range(z.shape[1])], standardize(z), None
    if refit:
        singles = [[j] for j in range(z.shape[1])]
        again = found_again(lambda codes, *_: find_mode(Sources(codes)).frame.split(1, 1), z, Rows(x=z), singles)
    return (assess_independence(z, names, again).factor_table(names)["verdict"] == "identified").to_numpy()


@pytest.mark.parametrize("law", ["laplace", "uniform", "exponential", "student_t", "bimodal", "skewed", "mixed"])
@pytest.mark.slow_after_first
def test_each_law_is_recovered_and_confirmed(law):
    Z = make_non_gaussian(3000, 6, law=law, random_state=0).Z
    z = solve(Z)
    assert crl.metrics.mcc(Z, z.numpy()) > 0.99
    assert identified(z).all()


def test_factors_with_a_normal_kurtosis_are_recovered():
    """Two-valued factors with this probability defeat a contrast that looks at the tails alone."""
    rng = np.random.default_rng(0)
    Z = (rng.random((3000, 4)) < 0.211) + 0.3 * rng.standard_normal((3000, 4))
    assert crl.metrics.mcc(Z, solve(Z).numpy()) > 0.99


@pytest.mark.parametrize(("num_normal", "expected"), [(1, 4), (2, 2)])
def test_one_normal_factor_is_identified_and_two_are_not(num_normal, expected):
    Z = make_non_gaussian(4000, 4, law=["laplace"] * (4 - num_normal) + ["normal"] * num_normal, random_state=0).Z
    z = solve(Z)
    found = identified(z)
    assert found.sum() == expected
    assert np.abs(np.corrcoef(z.T, Z.T)[:4, 4:])[found, :expected].max(1).min() > 0.98


@pytest.mark.parametrize("shape", [(60, 3), (300, 2), (300, 12), (1000, 30)])
@pytest.mark.slow_after_first
def test_a_search_in_noise_certifies_nothing(shape):
    z = solve(np.random.default_rng(0).normal(size=shape))
    assert not identified(z, refit=True).any()


@pytest.mark.parametrize(
    "data",
    [
        make_non_gaussian(5000, 4, law="normal", dependence="scale", random_state=0),
        make_non_gaussian(5000, 4, law="laplace", dependence="pairs", random_state=0),
        make_factors(3000, 4, law="ball", random_state=0),
        make_factors(3000, 4, law="correlated", random_state=0),
    ],
    ids=["multivariate t", "copula", "ball", "box"],
)
def test_dependent_factors_are_refused(data):
    assert not identified(solve(data.Z)).any()


def test_a_wrong_frame_is_refused_on_fresh_rows():
    z = torch.tensor(make_non_gaussian(3000, 3, law="laplace", random_state=0).Z).float()
    torch.manual_seed(0)
    turn = torch.tensor([[0.87, -0.5, 0], [0.5, 0.87, 0], [0, 0, 1]])
    assert identified(z @ turn).tolist() == [False, False, True]
