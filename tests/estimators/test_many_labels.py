import numpy as np
import pytest
import torch

import pyrocrl as crl

QUIET = {"progress": False, "random_state": 0, "degree": 1, "max_steps": 0}
SHAPE = {"num_domains": 4200, "degree": 1, "num_columns": 12, "noise": 0.02, "random_state": 0}


@pytest.fixture
def screen():
    env = torch.cat([torch.zeros(2000, dtype=torch.long), 1 + torch.arange(4200 * 25) // 25])
    return crl.inference.Rows(x=torch.zeros(len(env), 1), env=env)


def test_a_sample_holds_the_control_and_some_whole_labels(screen):
    some = screen.some(4000)
    counts = screen.env[some].unique(return_counts=True)[1]
    assert 4000 <= len(some) <= 5000
    assert counts[0] > 500
    assert set(counts[1:].tolist()) == {25}
    assert screen.env[torch.cat([some, screen.missed_by(some)]).unique()].bincount().min() == 25


def test_labels_take_turns_in_batches_of_the_size_asked_for(screen):
    batches = screen.batches(512, torch.Generator().manual_seed(0))
    drawn = [next(batches).env for _ in range(300)]
    assert {len(env) for env in drawn} == {512}
    assert set(drawn[0].unique(return_counts=True)[1].tolist()) == {16}
    assert len(torch.cat(drawn).unique()) == 4201
    assert torch.equal(next(screen.batches(512, torch.Generator().manual_seed(0), skip=299)).env, drawn[-1])


def test_the_held_out_rows_keep_to_their_limit(screen):
    assert 2000 <= screen.hold_out().sum() <= 2100


@pytest.mark.slow
def test_thousands_of_domains_give_the_stable_block():
    data = crl.datasets.make_domains(4200 * 25, 3, stable_dim=1, **SHAPE)
    model = crl.MultiDomain(**QUIET).fit(data.X, data.env)
    assert (model.latent_dim_, model.stable_dim_) == (3, 1)
    assert crl.metrics.block_r2(data.Z, model.transform(data.X), 1).stable > 0.98
    report = model.diagnose(data.X[1:], data.env[1:])
    assert report.level == "blocks"
    assert len(report.predictive)


@pytest.mark.slow
def test_every_one_of_thousands_of_labels_gets_its_own_prior():
    data = crl.datasets.make_modulated(4200 * 25, 2, **SHAPE)
    model = crl.AuxiliaryICA(**QUIET).fit(data.X, data.env)
    Z = model.transform(data.X)
    assert crl.metrics.mcc(data.Z, Z) > 0.98
    means = np.bincount(data.env, Z[:, 0]) / 25
    assert np.corrcoef(means, model.model_.prior.loc[:, 0].detach())[0, 1] > 0.99


@pytest.mark.parametrize("estimator", [crl.Interventional, crl.MultiDomain, crl.AuxiliaryICA])
@pytest.mark.parametrize("num_rows", [500, 6000])
def test_one_label_a_row_is_refused_before_any_size_is_chosen(estimator, num_rows, monkeypatch):
    monkeypatch.setattr("pyrocrl.fitting.study.select_size", None)
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="dose="):
        estimator().fit(rng.normal(size=(num_rows, 10)), rng.random(num_rows))
