import pandas as pd
import pyro
import pytest
import torch
from torch.distributions import MultivariateNormal

from pyrocrl.models import MarkovSwitching, SwitchingModel, Transitions


def two_regimes():
    coefficients = torch.tensor([[[1.0, 0], [0.5, 0.2], [0, 0.3]], [[-1, 0], [0, -0.4], [0.6, 0]]])
    covariances = torch.tensor([[[0.3, 0.1], [0.1, 0.2]], [[0.1, 0], [0, 0.4]]])
    return (
        MarkovSwitching.linear(torch.tensor([[0.9, 0.1], [0.3, 0.7]]), coefficients, covariances),
        coefficients,
        covariances,
    )


def test_statas_parameters_give_statas_likelihood(data_folder):
    rates = torch.tensor(pd.read_csv(data_folder / "fedfunds.csv")["fedfunds"].to_numpy())
    stay, back, noise = 0.6378175, 0.1306295, 0.6915759
    prior = MarkovSwitching.linear(
        torch.tensor([[stay, 1 - stay], [back, 1 - back]], dtype=float),
        torch.tensor([[0.724457, 0.7631424], [-0.0988764, 1.061174]], dtype=float)[..., None],
        torch.tensor([[[noise**2]]], dtype=float),
    )
    trace = pyro.poutine.trace(SwitchingModel(prior)).get_trace(rates[None, :, None])
    assert trace.log_prob_sum().item() == pytest.approx(-264.71069, abs=1e-5)


def test_missing_cells_are_integrated_out_and_doubt_widens_the_next_step():
    (prior, coefficients, covariances), z = two_regimes(), torch.randn(3, 2)
    observed, doubt = torch.tensor([[1, 1], [0, 1], [1, 1]]).bool(), torch.tensor([[0, 0], [0.7, 0], [0, 0]])
    evidence = prior.evidence(z, observed, doubt)
    for k, (weights, covariance) in enumerate(zip(coefficients, covariances, strict=True)):
        means = weights[0] + z[:2] @ weights[1:]
        partial = MultivariateNormal(means[0, 1:], covariance[1:, 1:]).log_prob(z[1, 1:])
        widened = MultivariateNormal(means[1], covariance + 0.7 * weights[1].outer(weights[1])).log_prob(z[2])
        torch.testing.assert_close(evidence[:, k], torch.stack([torch.zeros(()), partial, widened]))


def test_draws_follow_the_chain_and_each_regimes_law():
    prior, coefficients, covariances = two_regimes()
    states, regimes = prior.draw(3000, 20)
    assert (regimes[:, 0] == 0).float().mean() == pytest.approx(0.75, abs=0.03)
    assert regimes[:, 1:][regimes[:, :-1] == 1].float().mean() == pytest.approx(0.7, abs=0.02)
    residuals = (states[:, 1:] - coefficients[0, 0] - states[:, :-1] @ coefficients[0, 1:])[regimes[:, 1:] == 0]
    torch.testing.assert_close(residuals.T @ residuals / len(residuals), covariances[0], atol=0.01, rtol=0)
    assert SwitchingModel(prior)(num_sequences=4, num_steps=7).shape == (4, 7, 2)


def test_slopes_are_the_jacobian_and_survive_reordering_and_anchoring():
    transitions, past = Transitions(2, 2, lags=2, degree=2, hidden_dim=5), torch.randn(3, 4)
    for parameter in (transitions.correction, transitions.output_weight):
        parameter.data.normal_()
    jacobian = torch.autograd.functional.jacobian(lambda rows: transitions(rows).sum(1), past).permute(0, 2, 3, 1)
    transitions.anchor(transitions.coefficients, 3 * torch.eye(2)[None])
    transitions.reorder(torch.tensor([1, 0]))
    torch.testing.assert_close(transitions.slopes(past), jacobian.flip(0))
