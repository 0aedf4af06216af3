import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO

from pyrocrl.models import Frame, LatentModel, MixturePrior, NormalLikelihood, SensorModel, Sensors, penalty_factor


@pytest.mark.parametrize("in_guide", [False, True])
@pytest.mark.parametrize("num_particles", [1, 4])
def test_penalty_adds_weight_times_value_to_the_loss_per_row(in_guide, num_particles):
    theta = torch.tensor(2.0, requires_grad=True)

    def program(penalised):
        with pyro.plate("rows", 1000, subsample=torch.arange(50)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        if penalised:
            penalty_factor("p", theta**2 + 0 * z.mean(-1), weight=3.0, num_rows=1000, in_guide=in_guide)

    elbo = Trace_ELBO(num_particles, max_plate_nesting=1, vectorize_particles=True)
    loss = elbo.differentiable_loss(lambda: program(not in_guide), lambda: program(in_guide)) / 1000
    assert loss.item() == pytest.approx(12)
    assert torch.autograd.grad(loss, theta)[0].item() == pytest.approx(12)


def test_penalty_refuses_a_plate_or_a_vector():
    with pytest.raises(ValueError, match="inside plate 'rows'"), pyro.plate("rows", 5):
        penalty_factor("p", torch.tensor(1.0), weight=1, num_rows=5)
    with pytest.raises(ValueError, match="scalar"):
        penalty_factor("p", torch.ones(5), weight=1, num_rows=5)


def test_mixture_prior_scores_and_samples_like_the_stock_mixture():
    frame = Frame(2)
    prior = MixturePrior(2, 3, frame)
    for parameter in prior.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    mixture = prior().base_dist
    covariance = frame.weight.T @ (mixture.whitener @ mixture.whitener.mT).inverse() @ frame.weight
    components = dist.MultivariateNormal(frame(mixture.loc), (covariance + covariance.mT) / 2)
    stock = dist.MixtureSameFamily(dist.Categorical(logits=mixture.logits), components)
    z = prior().sample((50_000,)).clone()
    torch.testing.assert_close(prior().log_prob(z), stock.log_prob(z), atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(z.T.cov(), stock.sample((50_000,)).T.cov(), atol=0.05, rtol=0.05)


def test_a_model_with_sensors_answers_to_do_by_a_factors_name():
    inner = LatentModel(MixturePrior(2), Frame(2), torch.nn.Identity(), NormalLikelihood(2))
    inner.names = ["heat", "light"]
    model = SensorModel(inner, Sensors(3, 2, rank=1))
    drawn = pyro.do(model, {"heat": torch.tensor(5.0)})(num_rows=2000)
    assert drawn[:, 0].mean().item() == pytest.approx(5, abs=0.1)
