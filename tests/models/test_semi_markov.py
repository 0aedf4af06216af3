"""Stages, covariates, labels and noise, against enumeration and closed forms."""

from itertools import product

import numpy as np
import pyro
import pytest
import torch
from scipy import stats

import pyrocrl as crl
from pyrocrl.dynamics.durations import duration_law
from pyrocrl.dynamics.steps import visits
from pyrocrl.geometry.chains import stationary_law
from pyrocrl.geometry.semi_markov import Chain, owners, staged

MATRIX = torch.tensor([[0.8, 0.2], [0.3, 0.7]], dtype=torch.float64)


def enumerated(evidence, tilt, stages):
    """Every path of stages, as regimes, with its joint probability."""
    moves, owner = staged(MATRIX, stages), owners(stages)
    paths = torch.tensor(list(product(range(len(owner)), repeat=len(evidence))))
    chances = stationary_law(moves)[paths[:, 0]] * evidence[torch.arange(len(evidence)), owner[paths]].sum(1).exp()
    for step in range(1, len(evidence)):
        tilted = moves * tilt[step, owner].exp()
        chances = chances * (tilted / tilted.sum(1, keepdim=True))[paths[:, step - 1], paths[:, step]]
    return owner[paths], chances


@pytest.mark.parametrize("stages", [(1, 1), (3, 1), (2, 2)])
@pytest.mark.parametrize("tilted", [False, True])
def test_the_recursions_equal_enumeration(stages, tilted):
    torch.manual_seed(0)
    evidence, tilt = torch.randn(8, 2).double(), tilted * torch.randn(8, 2).double()
    chain = Chain(MATRIX, stages, torch.tensor([3, 5]), tilt if tilted else None)
    found, (paths, chances) = chain.smooth(evidence), enumerated(evidence[3:], tilt[3:], stages)
    np.testing.assert_allclose(found.log_likelihood[1], chances.sum().log())
    np.testing.assert_allclose(found.log_likelihood[0], enumerated(evidence[:3], tilt[:3], stages)[1].sum().log())
    np.testing.assert_allclose(found.smoothed[3:, 1], chances @ paths.double() / chances.sum())
    np.testing.assert_array_equal(chain.viterbi(evidence)[3:], paths[chances.argmax()])
    np.testing.assert_allclose(chain.draw_paths(evidence, 4000).double().mean(0), found.smoothed[:, 1], atol=0.04)
    np.testing.assert_allclose(
        (chain.expected(evidence) * evidence.exp()).sum(1).log().sum(), found.log_likelihood.sum()
    )
    paths, chances = enumerated(evidence[3:6], tilt[3:6], stages)
    np.testing.assert_allclose(found.filtered[5, 1], chances @ paths[:, -1].double() / chances.sum())


def test_visits_last_as_their_law_says():
    torch.manual_seed(0)
    prior = crl.models.MarkovSwitching(crl.models.Transitions(2, 1), stages=(4, 1))
    prior.logits.data.copy_(torch.tensor([[0.9, 0.1], [0.2, 0.8]]).log())
    path = prior.draw(20, 1500).regimes.flatten()
    starts, lengths = visits(path, torch.full((20,), 1500))
    for regime, law in enumerate([duration_law(10, 4), stats.geom(0.2)]):
        seen, steps = lengths[path[starts] == regime].numpy(), np.arange(1, 40)
        np.testing.assert_allclose((seen[:, None] <= steps).mean(0), law.cdf(steps), atol=0.04)


def test_student_noise_has_its_density_with_and_without_gaps():
    transitions, z = crl.models.Transitions(1, 2, lags=0, df=4.0), torch.tensor([[0.5, -3.0], [2.0, 9.0]])
    transitions.anchor(torch.zeros(1, 1, 2), shape := torch.tensor([[[1.0, 0.5], [0.5, 2.0]]]))
    found = transitions.log_prob(z[:, :0], z, torch.tensor([[True, True], [True, False]]))[:, 0].detach()
    np.testing.assert_allclose(
        found, [stats.multivariate_t(shape=shape[0], df=4).logpdf(z[0]), stats.t(4).logpdf(2)], 1e-5
    )
    torch.manual_seed(0)
    assert stats.kstest(transitions.noise(3000)[0, :, 0].detach(), stats.t(4).cdf).pvalue > 0.01


def test_a_resolution_gives_the_mean_density_of_jittered_steps():
    torch.manual_seed(0)
    coarse, fine = crl.models.Transitions(1, 2, resolution=0.3), crl.models.Transitions(1, 2)
    coefficients, (past, z), errors = torch.randn(1, 3, 2), torch.randn(2, 1, 2), 0.3 * torch.randn(2, 50_000, 2)
    for each in (coarse, fine):
        each.anchor(coefficients, torch.eye(2)[None])
    jittered = fine.log_prob(past + errors[0], z + errors[1]).mean().item()
    assert coarse.log_prob(past, z).item() == pytest.approx(jittered, abs=0.03)
    assert fine.log_prob(past, z).item() > jittered + 0.1


def test_labels_in_the_pyro_model_give_the_joint_density():
    torch.manual_seed(0)
    model, x = crl.models.SwitchingModel(crl.models.MarkovSwitching(crl.models.Transitions(2, 1))), torch.randn(1, 4, 1)
    model.prior.transitions.anchor(torch.randn(2, 2, 1), torch.ones(2, 1, 1))

    def density(**known):
        return pyro.poutine.trace(model).get_trace(x, **known).log_prob_sum().exp().item()

    assert sum(density(labels=torch.tensor([[-1, -1, k, -1]])) for k in (0, 1)) == pytest.approx(density(), rel=1e-4)
