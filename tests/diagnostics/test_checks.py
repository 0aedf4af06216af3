"""Each setting's checks, on true factors, where the answer is known without a fit."""

import numpy as np
import pytest
import torch

import pyrocrl as crl
from pyrocrl.diagnostics.tolerances import EXPLAINED
from pyrocrl.geometry.linear import whiten
from pyrocrl.inference.box import smallest_box
from pyrocrl.inference.residuals import lack_of_fit
from pyrocrl.mixing.sizing import choose_size
from pyrocrl.mixing.working import working_values
from pyrocrl.signatures.domains.checks import assess_domains
from pyrocrl.signatures.modulation import assess_modulation
from pyrocrl.signatures.pairs import assess_pairs
from pyrocrl.signatures.support.checks import assess_support

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ["a", "b", "c"]


def factors(law):
    return torch.tensor(crl.datasets.make_factors(4000, 3, law=law, num_columns=1, random_state=0).Z).float()


def failures(assessment):
    return {check.assumption for check in assessment.checks if not check.passed}


@pytest.mark.parametrize("law", ["uniform", "correlated", "discrete", "bell"])
def test_a_box_passes(law):
    assert assess_support(factors(law), NAMES).level(affine=True) == "factors"


@pytest.mark.parametrize(
    ("law", "assumption"),
    [
        ("gaussian", "The support is bounded"),
        ("ball", "The box has one orientation"),
        ("simplex", "The support is a product"),  # its smallest box shows only full squares in pairs
    ],
)
def test_other_shapes_fail_even_in_their_best_frame(law, assumption):
    z = factors(law)
    found = assess_support(z @ smallest_box(z), NAMES)
    assert found.level(affine=True) == "affine"
    assert assumption in failures(found)


def test_only_the_factors_of_a_triangle_are_blamed():
    z = torch.cat([factors("triangle")[:, :2], torch.rand(4000, 1)], 1)
    found = assess_support(z, NAMES)
    assert found.factor_table(NAMES)["verdict"].tolist() == ["not identified", "not identified", "identified"]
    assert found.level(affine=True) == "blocks"


def test_too_few_rows_confirm_nothing():
    assert failures(assess_support(factors("uniform")[:100], NAMES)) == {"There are enough rows"}


def test_a_leak_into_the_stable_block_is_seen():
    env, z, variation = torch.arange(2000) % 4, torch.randn(2000, 2), torch.tensor([0.5, 0.6, 30])
    assert assess_domains(z, env, range(4), NAMES, variation, True).level(True) == "blocks"
    z[:, 0] += env == 2
    found = assess_domains(z, env, range(4), NAMES, variation, True)
    assert found.level(True) == "affine"
    assert "a is not the same in domain 2" in found.factor_table(NAMES)["reason"]["b"]


def test_modulated_factors_must_be_uncorrelated_and_differ():
    data = crl.datasets.make_modulated(3000, 3, num_domains=6, num_columns=1, random_state=0)
    z, env = torch.tensor(data.Z).float(), torch.tensor(data.env)
    assert not failures(assess_modulation(z, env, NAMES))
    assert "The factors are independent given the label" in failures(assess_modulation(z.cumsum(1), env, NAMES))
    assert failures(assess_modulation(whiten(z), env[torch.randperm(3000)], NAMES)) == {"The labels vary enough"}


def test_views_that_do_not_differ_identify_nothing():
    z = torch.randn(500, 1, 3) + torch.randn(500, 2, 3) * torch.tensor([0, 0, 1])
    assert assess_pairs(z, NAMES, 2, False).level(True) == "blocks"
    assert failures(assess_pairs(z, NAMES, 1, False)) == {"The views differ enough"}


def test_residuals_tell_noise_from_a_missing_factor_and_from_curvature():
    z, noise = torch.randn(2000, 2), 0.3 * torch.randn(2000, 30) * torch.linspace(0.1, 2, 30)
    signal, hidden = z @ torch.randn(2, 30), 0.3 * torch.randn(1, 30)
    assert lack_of_fit(z, signal, noise, 1).share < EXPLAINED
    missing = lack_of_fit(z, signal, noise + torch.randn(2000, 1) * hidden, 1)
    assert missing.curved < EXPLAINED < missing.shared
    assert lack_of_fit(z, signal, noise + z.prod(1, keepdim=True) * hidden, 1).curved > 5 * EXPLAINED


@pytest.mark.parametrize("size", [(2, 3), (3, 2), (9, 1)])
def test_sizes_that_span_the_same_nine_directions_are_told_apart(size):
    X = crl.datasets.make_factors(1500, size[0], degree=size[1], num_columns=40, random_state=0).X
    X = X / X.std(0) + np.random.default_rng(0).normal(size=X.shape) * np.linspace(0.02, 0.1, 40)
    found = choose_size(torch.tensor(X - X.mean(0)).float(), None, None)
    assert found[:2] == size
    assert found.evidence.query("chosen")[["latent_dim", "degree", "directions_seen"]].values.tolist() == [[*size, 9]]


@pytest.mark.parametrize(("size", "mean_count", "seed"), [((6, 1), 3, 135), ((4, 2), 20, 134)])
def test_a_curve_through_counts_does_not_stand_in_for_further_factors(size, mean_count, seed):
    data = crl.datasets.make_interventions(500, size[0], degree=size[1], num_columns=150, random_state=seed)
    x = torch.tensor(data.as_counts(mean_count, random_state=seed).X).float()
    assert choose_size(working_values(crl.inference.Rows(x=x), True, 60).values, None, None, counts=True)[:2] == size


@pytest.mark.parametrize(("law", "expected"), [("gaussian", 0), ("uniform", 8)])
@pytest.mark.slow_after_first
def test_a_box_is_not_believed_for_fitting_its_own_rows(law, expected):
    X = crl.datasets.make_factors(400, 8, law=law, degree=1, num_columns=30, noise=0.02, random_state=0).X
    model = crl.IndependentSupport(8, degree=1, max_steps=0, progress=False, random_state=0).fit(X)
    for copy in (X, X[::-1].round(4).astype("float32")):
        assert (model.diagnose(copy).factors["verdict"] == "identified").sum() == expected
