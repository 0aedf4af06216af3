import numpy as np
import pandas as pd
import pytest
import torch

import pyrocrl as crl

QUIET = {"progress": False, "random_state": 0, "degree": 1}
SHAPE = {"num_domains": 400, "degree": 1, "num_columns": 20, "noise": 0.02, "random_state": 0}


def test_three_rows_a_domain_give_the_stable_block():
    data = crl.datasets.make_domains(1200, 4, law="scale_matched", **SHAPE)
    model = crl.MultiDomain(**QUIET).fit(data.X, data.env)
    assert (model.latent_dim_, model.stable_dim_) == (4, 2)
    assert crl.metrics.block_r2(data.Z, model.transform(data.X), 2).stable > 0.98
    assert model.diagnose(data.X, data.env).level == "blocks"


def test_three_rows_a_label_give_independent_factors():
    data = crl.datasets.make_modulated(1200, 3, **SHAPE)
    model = crl.AuxiliaryICA(3, **QUIET).fit(data.X, data.env)
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.98
    assert model.diagnose(data.X, data.env).level == "factors"


@pytest.mark.parametrize("estimator", [crl.MultiDomain, crl.AuxiliaryICA])
def test_small_labels_that_mean_nothing_identify_nothing(estimator):
    X, env = (
        np.random.default_rng(0).normal(size=(1200, 3)) @ np.random.default_rng(1).normal(size=(3, 20)),
        np.arange(1200) // 3,
    )
    with pytest.warns(UserWarning, match="nothing is identified"):
        estimator(3, max_steps=0, **QUIET).fit(X, env)


def test_a_rare_label_beside_large_ones_changes_little():
    data = crl.datasets.make_domains(2000, 4, **{**SHAPE, "num_domains": 8})
    model = crl.MultiDomain(4, max_steps=0, **QUIET).fit(data.X, [99, *data.env[1:]])
    assert model.stable_dim_ == 2
    assert np.isfinite(model.score(data.X[:1], [99]))


def test_the_prior_of_a_small_label_predicts_its_next_row():
    means, env = 2 * torch.randn(300, 2), torch.arange(900) // 3
    prior = crl.models.DomainPrior(2, 0, 300)
    prior.start_from(means[env] + torch.randn(900, 2), env)
    # Knowing the means would give -2.84, three rows of each -3.1, and ignoring the labels -4.4.
    assert prior.log_prob(means[env] + torch.randn(900, 2), env).mean() > -3.25


def test_small_labels_stay_together_in_samples_and_batches():
    rows = crl.inference.Rows(x=torch.zeros(3000, 1), env=torch.arange(3000) // 3)
    for part in (rows[rows.some(300)], next(rows.batches(300))):
        assert part.env.unique(return_counts=True)[1].tolist() == [3] * 100
    held = rows.hold_out()
    assert held.sum() == 300
    assert rows.env[~held].bincount().min() == 2


def test_experiments_of_three_rows_are_placed():
    data = crl.datasets.make_interventions(300, 3, degree=1, num_columns=20, noise=0.02, random_state=0)
    place = pd.Series(data.env).groupby(data.env).cumcount().to_numpy()
    env = np.where((data.env == "env1") & (place < 60), [f"few{k // 3}" for k in place], data.env)
    model = crl.Interventional(3, max_steps=0, **QUIET).fit(data.X, env)
    assert (model.kinds_["few0"], model.kinds_["env1"]) == ("hard", "hard")
    assert model.targets_["few0"] == model.targets_["env1"]
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.99
    with pytest.raises(ValueError, match="too few rows that share a label"):
        crl.Interventional(3).fit(data.X, ["ctrl", *range(1, len(env))])
