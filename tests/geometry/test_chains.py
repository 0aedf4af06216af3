"""The recursions, against a sum over every path of regimes."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyrocrl.geometry.chains import log_marginal, smooth, stationary_law, viterbi


def enumerate_paths(evidence, transition, initial):
    steps, size = evidence.shape
    paths = torch.tensor(list(itertools.product(range(size), repeat=steps)))
    moves = transition[paths[:, :-1], paths[:, 1:]].log().sum(1)
    return paths, initial[paths[:, 0]].log() + moves + evidence[torch.arange(steps), paths].sum(1)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 3), st.integers(0, 999), st.booleans())
def test_recursions_equal_enumeration(lengths, size, seed, sharp):
    torch.manual_seed(seed)
    evidence = torch.randn(sum(lengths), size).double() * (300 if sharp else 2)
    transition, initial = torch.randn(size, size).double().softmax(1), torch.randn(size).double().softmax(0)
    arguments = (evidence, torch.tensor(lengths), transition, initial)
    posterior, best, counts = smooth(*arguments), viterbi(*arguments), torch.zeros(size, size).double()
    for index, rows in enumerate(torch.arange(len(evidence)).split(lengths)):
        paths, scores = enumerate_paths(evidence[rows], transition, initial)
        visits = torch.nn.functional.one_hot(paths, size).double()
        torch.testing.assert_close(posterior.log_likelihood[index], scores.logsumexp(0))
        torch.testing.assert_close(posterior.smoothed[rows], torch.tensordot(scores.softmax(0), visits, 1))
        assert best[rows].tolist() == paths[scores.argmax()].tolist()
        counts += torch.einsum("p,ptj,ptk->jk", scores.softmax(0), visits[:, :-1], visits[:, 1:])
        paths, scores = enumerate_paths(evidence[rows[:3]], transition, initial)
        torch.testing.assert_close(posterior.filtered[rows[:3][-1]], paths[:, -1].bincount(scores.softmax(0)))
    torch.testing.assert_close(posterior.counts, counts)


def test_gradients_match_finite_differences():
    evidence, transition, initial = (
        torch.rand(shape).double().add(0.1).requires_grad_() for shape in ((9, 2), (2, 2), 2)
    )
    assert torch.autograd.gradcheck(
        lambda a, b, c: log_marginal(a, torch.tensor([4, 2, 3]), b, c), (evidence, transition, initial)
    )


def test_a_long_one_way_chain_with_sharp_evidence_stays_exact_in_float32():
    truth = (torch.arange(100_000) >= 60_000).long()
    evidence = torch.where(torch.nn.functional.one_hot(truth).bool(), 17.0, -500.0)
    arguments = (evidence, torch.tensor([100_000]), torch.tensor([[0.5, 0.5], [0, 1]]), torch.tensor([1.0, 0]))
    posterior = smooth(*arguments)
    assert posterior.log_likelihood.item() == pytest.approx(1_700_000 - 60_000 * 0.69314718056, abs=1e-3)
    assert torch.equal(posterior.smoothed.argmax(1), truth)
    assert torch.equal(viterbi(*arguments), truth)


def test_stationary_law():
    torch.testing.assert_close(
        stationary_law(torch.tensor([[0.9, 0.1], [0.3, 0.7]])), torch.tensor([0.75, 0.25]).double()
    )
