from itertools import combinations

import pytest
import torch

from pyrocrl.geometry import mmd, range_gaps
from pyrocrl.models import AgreementPenalty, MMDPenalty, RangePenalty


def shifted(shifts, rows_each=400):
    env = torch.arange(len(shifts)).repeat_interleave(rows_each)
    return torch.rand(len(env), 2) + torch.as_tensor(shifts)[env, None], env


def test_mmd_is_the_mean_over_pairs_of_the_exact_estimate():
    z, env = shifted([0.0, 0.3, 0.8], rows_each=150)

    def kernel(a, b):
        return sum((-torch.cdist(a, b).square() / (2 * width**2)).exp() for width in (0.25, 0.5, 1.0)) / 3

    def within(a):
        return (kernel(a, a).sum() - len(a)) / (len(a) * (len(a) - 1))

    exact = [within(a) + within(b) - 2 * kernel(a, b).mean() for a, b in combinations(z.split(150), 2)]
    torch.testing.assert_close(mmd(z, env, bandwidth=1.0, num_features=9000), sum(exact) / 3, rtol=0.05, atol=0)


def test_range_gaps_are_the_mean_over_pairs_and_ignore_an_outlier():
    z, env = shifted([0.0, 1.0, 3.0])
    z[0] = 1e3
    torch.testing.assert_close(range_gaps(z, env), torch.full((2,), (1 + 9 + 4) / 3), rtol=0.02, atol=0)


def test_a_larger_domain_does_not_look_wider():
    env = torch.cat([torch.zeros(20_000), torch.ones(200)]).long()
    assert range_gaps(torch.randn(len(env), 20), env).mean() < 0.3


@pytest.mark.parametrize("kind", [MMDPenalty, RangePenalty])
def test_a_penalty_means_the_same_for_few_and_many_domains(kind):
    few, many = (kind(1.0, 1)(*shifted(torch.arange(count) % 2 / 2)) for count in (10, 100))
    assert 0.7 < few / many < 1.4


@pytest.mark.parametrize("kind", [MMDPenalty, RangePenalty, AgreementPenalty])
def test_collapsing_the_block_does_not_lower_a_penalty(kind):
    z, env = shifted([0.0, 1.0])
    z = torch.stack(z.split(400), 1) if kind is AgreementPenalty else z

    def value(block):
        torch.manual_seed(0)
        return kind(1.0, 2)(block, env).item()

    assert value(1e-4 * z) == pytest.approx(value(z), rel=1e-2)
