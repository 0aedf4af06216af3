import math
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import nn

from pyrocrl.inference import DivergenceError, PenalizedELBO, Rows, Schedule, register, train
from pyrocrl.models import penalty_factor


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


class NormalMean(nn.Module):
    """Each column has a mean of its own, with a standard normal prior, and noise of unit scale."""

    def __init__(self, plate="data"):
        super().__init__()
        self.plate = plate

    def forward(self, x):
        with pyro.plate("columns", x.shape[1], dim=-1):
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            with pyro.plate(self.plate, len(x), dim=-2):
                pyro.sample("x", dist.Normal(mean, 1.0), obs=x)


class NormalGuide(nn.Module):
    def __init__(self, scale=0.1, point=False):
        super().__init__()
        self.loc, self.log_scale = nn.Parameter(torch.zeros(())), nn.Parameter(torch.tensor(scale).log())
        self.point = point

    def forward(self, x):
        with pyro.plate("columns", x.shape[1], dim=-1):
            pyro.sample("mean", dist.Delta(self.loc) if self.point else dist.Normal(self.loc, self.log_scale.exp()))


def fit_normal_mean(schedule, scale=0.1, rate=0.02):
    """Return the guide's error in the mean and its scale, both in exact posterior standard deviations, and the run."""
    x, guide = 0.5 + torch.randn(11_000, 1), NormalGuide(scale)
    rates = [(list(guide.parameters()), rate)]
    result = train(PenalizedELBO(NormalMean(), guide), rates, Rows(x=x[:10_000]), Rows(x=x[10_000:]), schedule)
    return 100 * (guide.loc - x[:10_000].mean()).item(), 100 * guide.log_scale.exp().item(), result


def test_minibatches_give_a_global_latent_its_exact_posterior():
    error, scale, _ = fit_normal_mean(Schedule(batch_size=100, check_every=50, num_decays=3))
    assert scale == pytest.approx(1, abs=0.2)
    assert abs(error) < 1.5


@pytest.mark.parametrize("plate", ["rows", "data"])
@pytest.mark.parametrize("num_columns", [2, 5])
def test_batches_add_up_to_the_whole_elbo(plate, num_columns):
    x, model, guide = torch.randn(20, num_columns), NormalMean(plate), NormalGuide(point=True)
    objective = PenalizedELBO(model, guide, num_rows=20)
    total = sum(5 * objective(batch)["loss"].item() for batch in x.split(5))
    assert total == pytest.approx(Trace_ELBO().loss(model, guide, x), rel=1e-5)
    assert 20 * PenalizedELBO(model, guide)(x)["loss"].item() == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("plate", [nullcontext, lambda: pyro.plate("data", 1000, subsample=torch.arange(4))])
def test_global_observations_count_once_and_penalties_for_each_row(plate):
    def model(x):
        pyro.sample("known", dist.Exponential(1.0), obs=torch.tensor(500.0))
        penalty_factor("penalty", torch.tensor(2.0), weight=1, num_rows=len(x))
        with plate():
            pyro.sample("x", dist.Exponential(1.0), obs=x[:, 0])

    terms = PenalizedELBO(model, lambda x: None, num_rows=1000)(torch.ones(4, 1))
    assert terms["elbo"].item() == pytest.approx(-1.5 * (1 if plate is nullcontext else 250))
    assert terms["penalty"].item() == 2


@pytest.mark.parametrize("batch_size", [10, 50, 200])
def test_factor_statements_outside_the_plate_give_the_exact_posterior(batch_size):
    """A prior, 200 rows with a latent each, one term about the mean alone, and one that sums over the rows."""
    x = 1 + torch.randn(200, 2)

    class Model(torch.nn.Module):
        def forward(self, x):
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            pyro.factor("expert", -100 * (mean + 1) ** 2 / 2)
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Normal(0.0, 1.0))
                pyro.sample("x", dist.Normal(mean, 1.0), obs=x[:, 0])
            pyro.factor("second column", -((x[:, 1] - mean) ** 2 + 0 * z).sum() / 2)

    class Guide(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.loc, self.log_scale = torch.nn.Parameter(torch.tensor(0.0)), torch.nn.Parameter(torch.tensor(-2.0))

        def forward(self, x):
            pyro.sample("mean", dist.Normal(self.loc, self.log_scale.exp()))
            with pyro.plate("rows", len(x)):
                pyro.sample("z", dist.Normal(0.0, 1.0))

    guide, precision = Guide(), 1 + 100 + x.numel()
    schedule = Schedule(500, batch_size, check_every=100, patience=1, num_decays=4, tolerance=math.inf)
    train(PenalizedELBO(Model(), guide), [(guide.parameters(), 0.03)], Rows(x=x), Rows(x=x), schedule)
    assert guide.loc.item() == pytest.approx((x.sum().item() - 100) / precision, abs=0.02)
    assert guide.log_scale.exp().item() == pytest.approx(precision**-0.5, rel=0.2)


def test_a_pair_reflects_global_draws_and_repeats_those_of_rows():
    seen = []

    def program(x):
        rate = pyro.sample("rate", dist.LogNormal(torch.ones(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            seen.append((rate.log(), pyro.sample("z", dist.Normal(0.0, 1.0))))

    PenalizedELBO(program, program)(torch.zeros(3, 1))
    (first, z), (second, again) = seen[::2]
    assert torch.allclose(first + second, torch.tensor(2.0))
    assert torch.equal(z, again)


def test_infinite_tolerance_anneals_at_fixed_steps():
    result = fit_normal_mean(Schedule(check_every=10, patience=3, num_decays=1, tolerance=math.inf))[2]
    assert (result.status, result.history[-1]["step"], result.kept_step) == ("converged", 60, 60)
