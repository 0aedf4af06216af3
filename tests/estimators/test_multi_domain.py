import numpy as np
import pyro
import pytest
import torch

import pyrocrl as crl

QUIET = {"progress": False, "random_state": 0}


def simulate(law="scale_matched", num_rows=4000, **options):
    options = {"num_domains": 8, "degree": 1, "num_columns": 10, "noise": 0.01, "random_state": 0, **options}
    return crl.datasets.make_domains(num_rows, 4, law=law, **options)


def scores(data, stable_dim=2, **options):
    train, test = data.split(1000)
    model = crl.MultiDomain(4, stable_dim, **{"degree": 1, "max_steps": 0, **QUIET, **options})
    return crl.metrics.block_r2(test.Z, model.fit(train.X, train.env).transform(test.X), 2)


@pytest.fixture(scope="module")
def study():
    data = simulate(degree=2, num_columns=30, num_domains=9)
    seen = data.env < 8
    return data, crl.MultiDomain(4, **QUIET).fit(data.X[seen], data.env[seen])


def test_the_stable_block_is_found_and_serves_an_unseen_domain(study):
    data, model = study
    assert model.stable_dim_ == 2
    assert model.stable_dim_evidence_["invariant"].tolist() == [True, True, False, False]
    Z = model.transform(data.X)
    assert crl.metrics.affine_r2(data.Z[data.env == 8, :2], Z[data.env == 8, :2]) > 0.99
    assert crl.metrics.block_r2(data.Z, Z, 2).unstable < 0.02


def test_penalties_are_factor_sites_and_columns_of_the_history(study):
    data, model = study
    trace = pyro.poutine.trace(model.model_).get_trace(**model.prepare(data.X[data.env < 8], data.env[data.env < 8]))
    assert set(trace.observation_nodes) == {"x", "support", "distribution"}
    assert {"support", "distribution"} < set(model.history_)


def test_labels_raise_the_score_and_samples_match_the_rows(study):
    data, model = study
    X, env = data.X[data.env < 8], data.env[data.env < 8]
    assert model.score(X, env) > model.score(X) + 1
    np.testing.assert_allclose(model.sample(5000, random_state=0).std(0), X.std(0), rtol=0.15)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("law", "invariance"), [("shapes", ("support", "distribution")), ("densities", "support")])
@pytest.mark.slow_after_first
def test_differences_beyond_moments_need_the_penalty(law, invariance):
    data = simulate(law, 9000)
    assert scores(data, invariance=invariance).stable > 0.95
    assert scores(data, invariance=invariance, penalty_weight=0).stable < 0.9


@pytest.mark.slow
def test_the_penalties_alone_turn_a_rotated_frame():
    assert scores(simulate("shapes", 6000), init="affine", max_steps=400).stable > 0.95


def test_multi_node_interventions():
    assert scores(simulate("multi_node", 8000)).stable > 0.97


def test_domains_of_very_unequal_size():
    data = simulate(num_rows=16_000)
    keep = (data.env == 0) | (np.arange(len(data.env)) < 400)
    model = crl.MultiDomain(4, 2, degree=1, **QUIET).fit(data.X[keep], data.env[keep])
    assert crl.metrics.block_r2(data.Z, model.transform(data.X), 2).stable > 0.97


@pytest.mark.parametrize("stable_dim", [2, "auto"])
@pytest.mark.slow_after_first
def test_shuffled_labels_identify_nothing_and_say_so(stable_dim):
    data = simulate()
    with pytest.warns(UserWarning, match="nothing is identified"):
        crl.MultiDomain(4, stable_dim, degree=1, max_steps=0, **QUIET).fit(data.X, np.roll(data.env, 1))


def test_the_prior_scores_its_own_draws_as_a_normal_would():
    z, env = torch.randn(4000, 3) @ torch.tensor([[1, 0.5, 0], [0, 1, 0.7], [0, 0, 1]]), torch.arange(4000) % 2
    prior = crl.models.DomainPrior(3, 0, 2)
    prior.start_from(z + env[:, None], env)
    drawn = prior(torch.ones(20_000).long()).sample()
    oracle = torch.distributions.MultivariateNormal(drawn.mean(0), drawn.T.cov())
    torch.testing.assert_close(
        prior(torch.ones(50).long()).log_prob(drawn[:50]), oracle.log_prob(drawn[:50]), atol=0.15, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "relabel", "message"),
    [
        ({}, lambda env: env * 0, "only the label 0"),
        ({}, lambda env: None, "one label for each row"),
        ({}, lambda env: np.where(env == 1, np.nan, env), "missing label"),
        ({}, lambda env: np.arange(len(env)), "too few rows that share a label"),
        ({"stable_dim": 4}, lambda env: env, "stable_dim=4 must be below latent_dim=4"),
        ({"invariance": "mean"}, lambda env: env, "invariance must be one of"),
    ],
)
def test_bad_input(options, relabel, message, no_training):
    data = simulate()
    with pytest.raises(ValueError, match=message):
        crl.MultiDomain(4, **options).fit(data.X, relabel(data.env))
