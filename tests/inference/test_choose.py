import torch

from pyrocrl.inference.choose import choose


def test_a_gain_within_its_standard_error_keeps_the_simpler_candidate():
    noise = torch.tensor([1.0, -1.0]).repeat(50)
    assert choose([torch.zeros(100), noise + 0.05], 0) == 0
    assert choose([torch.zeros(100), noise + 0.2], 0) == 1


def test_a_sure_gain_must_also_be_large_enough():
    scores = [torch.zeros(100), torch.full((100,), 0.5), torch.full((100,), 0.51)]
    assert [choose(scores, least) for least in (0, 0.1, 1)] == [2, 1, 0]


def test_a_candidate_that_failed_is_passed_over():
    assert choose([torch.full((5,), torch.nan), torch.zeros(5), torch.full((5,), -torch.inf)], 0) == 1
