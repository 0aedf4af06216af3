import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import nn

from pyrocrl.inference import DivergenceError, PenalizedELBO, Rows, Schedule, register, train


class Mean(nn.Module):
    """Learns the mean of x, and calls ``fault`` with the number of each training step."""

    def __init__(self, fault=lambda step: 1.0):
        super().__init__()
        self.value, self.fault, self.steps = nn.Parameter(torch.zeros(())), fault, 0

    def forward(self, x):
        self.steps += self.training
        return {"loss": (x - self.value).square().mean() * (self.fault(self.steps) if self.training else 1)}


def run(objective, validation=3.0):
    rows, held = Rows(x=torch.full((20, 1), 3.0)), Rows(x=torch.full((5, 1), validation))
    return train(objective, [([objective.value], 0.05)], rows, held, Schedule(2000, check_every=5, tolerance=1e-4))


def test_stops_early_with_the_best_held_out_weights():
    objective = Mean()
    assert run(objective, validation=1.0).status == "converged"
    assert objective.steps < 100
    assert objective.value.item() == pytest.approx(1, abs=0.15)


def test_recovers_from_one_divergence_and_explains_many():
    objective = Mean(lambda step: math.nan if step == 12 else 1)
    run(objective)
    assert objective.value.item() == pytest.approx(3, abs=0.05)
    with pytest.raises(DivergenceError, match="training loss not finite.*Try"):
        run(Mean(lambda step: math.nan if step > 12 else 1))


def test_ctrl_c_keeps_the_best_weights():
    def fault(step):
        if step == 13:
            raise KeyboardInterrupt
        return 1

    objective = Mean(fault)
    result = run(objective)
    assert result.status == "interrupted"
    assert (3 - objective.value.item()) ** 2 == pytest.approx(result.history[-1]["loss"])


def test_objective_equals_pyros_and_separates_the_penalty(fitted, correlated):
    batch = fitted.prepare(correlated[1].X)
    torch.manual_seed(1)
    terms = PenalizedELBO(fitted.model_, fitted.guide_)(**batch)
    for model, expected in ((fitted.model_, terms["loss"]), (fitted.model_.without_penalties(), -terms["elbo"])):
        torch.manual_seed(1)
        assert Trace_ELBO().loss(model, fitted.guide_, **batch) / 1000 == pytest.approx(expected.item(), rel=1e-4)
    assert terms["ioss"] > 0


def test_elbo_is_indifferent_to_the_frame(fitted, correlated):
    terms = PenalizedELBO(fitted.model_, fitted.guide_)(**fitted.prepare(correlated[1].X))
    gradient = torch.autograd.grad(terms["elbo"], fitted.model_.frame.weight)[0]
    assert gradient.abs().max() < 1e-6


def test_latent_missing_from_the_guide_is_an_error():
    objective = PenalizedELBO(lambda x: pyro.sample("w", dist.Normal(0.0, 1.0)), lambda x: None)
    with pytest.raises(ValueError, match="latent 'w'"):
        objective(torch.zeros(3))


def test_register_trains_under_stock_svi_and_refuses_a_taken_name():
    class Located(Mean):
        def forward(self, x):
            pyro.sample("x", dist.Normal(self.value, 1.0), obs=x)

    with pyro.get_param_store().scope():
        model = Located()
        svi = SVI(*register("pair", model, nn.Identity()), pyro.optim.SGD({"lr": 1.0}), Trace_ELBO())
        svi.step(torch.tensor(3.0))
        assert model.value.item() == pytest.approx(3)
        with pytest.raises(ValueError, match="already belongs"):
            register("pair", Located(), nn.Identity())
