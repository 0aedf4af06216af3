import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.inspect import get_model_relations

from pyrocrl.models import InterventionalPrior, LatentSCM
from pyrocrl.models.equations import Kind
from pyrocrl.models.interventions import CutSupportPenalty, PinPenalty


def chain(noise="normal"):
    """c <- b <- a, listed against the causal order, with weights 2 and -1."""
    weight = torch.tensor([[0.0, 0, 0], [-1, 0, 0], [0, 2, 0]])
    scm = LatentSCM("cba", weight, noise=noise).requires_grad_(False)
    scm.mechanisms.weight.copy_(weight)
    return scm


def test_three_spellings_of_do_agree():
    handlers = pytest.importorskip("chirho.interventional.handlers")
    scm, value = chain(), torch.tensor(3.0)
    programs = [
        lambda n: scm(n, {"b": 3}),
        pyro.do(scm, data={"b": value}),
        handlers.do(actions={"b": value})(scm.forward),
    ]
    for program in programs:
        torch.testing.assert_close(program(20_000).mean(0), torch.tensor([-3.0, 3, 0]), atol=0.04, rtol=0)


def test_trace_holds_the_intervened_value_and_names_are_checked():
    assert pyro.poutine.trace(chain()).get_trace(2, {"b": 3}).nodes["b"]["value"].tolist() == [3, 3]
    with pytest.raises(ValueError, match="Cannot intervene on 'd'"):
        chain()(2, {"d": 1})
    with pytest.raises(ValueError, match="cycle"):
        LatentSCM("ab", [[0, 1], [1, 0]])


def test_stochastic_interventions_cut_or_keep_the_parent():
    perfect = chain()(20_000, {"b": dist.Normal(0.0, 1.0)}).T.corrcoef()
    imperfect = chain()(20_000, {"b": lambda z: dist.Normal(z[:, 2], 1.0)}).T.corrcoef()
    assert (perfect[1, 2].item(), imperfect[1, 2].item()) == pytest.approx((0, 0.5**0.5), abs=0.03)


@pytest.mark.parametrize(("noise", "kurtosis"), [("normal", 3), ("uniform", 1.8), ("laplace", 6)])
def test_noise_families(noise, kurtosis):
    root = chain(noise)(100_000)[:, 2]
    assert (root.std().item(), root.pow(4).mean().item()) == pytest.approx((1, kurtosis), rel=0.08)


def test_counterfactual_keeps_each_rows_noise():
    z = torch.tensor([[0.5, 1.0, 0.2]])
    changed = chain().counterfactual(z, torch.tensor([False, False, True]), torch.tensor(1.2))
    torch.testing.assert_close(changed, torch.tensor([[-1.5, 3.0, 1.2]]))


@pytest.fixture
def prior():
    prior = InterventionalPrior(chain("flexible"), 4).requires_grad_(False)
    prior.scm.noise.shape.normal_(std=0.3)
    prior.scm.scale.copy_(torch.tensor([2.0, 0.5, 1.0]))
    prior.kinds[1:, 1] = torch.tensor([Kind.HARD, Kind.PERFECT, Kind.IMPERFECT])
    prior.loc.fill_(1.0)
    prior.slope.fill_(0.7)
    return prior


@pytest.mark.parametrize("env", range(4))
def test_vectorised_density_equals_the_programs(prior, env):
    trace = pyro.poutine.trace(prior.scm).get_trace(50, prior.interventions(env))
    trace.compute_log_prob()
    expected = sum(trace.nodes[name]["log_prob"] for name in "abc")
    actual = prior(torch.full((50,), env)).log_prob(trace.nodes["_RETURN"]["value"])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_hidden_causes_give_a_multivariate_normal():
    scm = LatentSCM("ab", torch.zeros(2, 2))
    scm.noise.correlation.copy_(torch.tensor([[1, 0.6], [0.6, 1]]))
    law = InterventionalPrior(scm, 1)()
    z = law.sample((20_000,))
    torch.testing.assert_close(z.T.cov(), scm.noise.correlation, atol=0.04, rtol=0)
    torch.testing.assert_close(
        law.log_prob(z), dist.MultivariateNormal(torch.zeros(2), scm.noise.correlation).log_prob(z)
    )


def test_penalties_measure_what_each_intervention_promises(prior):
    z, env = torch.rand(600, 3), torch.arange(600) % 3
    z[env == 1, 1] = 0.5 * 3  # 3 standardised units, where the do-value is 1
    assert PinPenalty(1, prior)(z, env).item() == pytest.approx(4)
    cut, tied = CutSupportPenalty(1, prior), z.clone()
    tied[env == 2, 0] = tied[env == 2, 1]
    assert cut(tied, env) < 0.08  # a descendant may follow the target
    tied[env == 2, 2] = tied[env == 2, 1]
    assert cut(tied, env) > 0.2


def test_pyro_reads_the_graph_from_the_program():
    assert get_model_relations(chain(), (5,))["sample_sample"] == {"a": [], "b": ["a"], "c": ["b"]}
    assert get_model_relations(chain(), (5, {"b": dist.Normal(0.0, 1.0)}))["sample_sample"] == {
        "a": [],
        "b": [],
        "c": ["b"],
    }


def test_drawing_without_sites_repeats_the_program(prior):
    prior.scm.noise.correlation[0, 2] = prior.scm.noise.correlation[2, 0] = 0.5
    torch.manual_seed(1)
    expected = prior.scm(20, prior.interventions(3))
    torch.manual_seed(1)
    assert torch.equal(prior.scm.draw(20, prior.interventions(3)), expected)


def test_the_prior_can_be_sampled_inside_plates(prior):
    with pyro.plate("copies", 500, dim=-2), pyro.plate("cells", 2, dim=-1):
        z = pyro.sample("z", prior(torch.tensor([0, 1])))
    assert z.shape == (500, 2, 3)
    assert z[..., 1].mean(0).tolist() == pytest.approx([0, 0.5], abs=0.2)
