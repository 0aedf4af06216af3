import numpy as np
import pytest

import pyrocrl as crl

QUIET = {"progress": False, "random_state": 0, "max_steps": 0, "degree": 1}


@pytest.mark.slow
def test_spare_directions_of_noise_are_not_taken_for_the_block():
    data = crl.datasets.make_domains(3000, 4, num_domains=8, degree=1, num_columns=20, noise=0.05, random_state=0)
    with pytest.warns(UserWarning, match="one of several"):
        model = crl.MultiDomain(8, 2, nuisance_dim=0, **QUIET).fit(data.X, data.env)
    assert crl.metrics.block_r2(data.Z, model.transform(data.X), 2).stable > 0.97


@pytest.mark.slow
def test_where_nothing_is_invariant_the_block_holds_signal():
    """Each domain mixes in its own way, so faint directions vary least. One strong factor is far from stable."""
    rng, env = np.random.default_rng(101), np.arange(6000) % 6
    Z = rng.normal(size=(6000, 12))
    Z[:, :2] += 0.3 * rng.normal(size=(6, 2))[env]
    Z[:, 2] += 3 * rng.normal(size=6)[env]
    bent = np.einsum("ni,nij->nj", Z, (np.eye(12) + 0.05 * rng.normal(size=(6, 12, 12)))[env])
    X = bent * [3, 3, 3, *[0.3] * 9] @ rng.normal(size=(12, 40)) + 0.05 * rng.normal(size=(6000, 40))
    with pytest.warns(UserWarning, match="nearest that holds signal"):
        model = crl.MultiDomain(12, 2, **QUIET).fit(X, env)
    assert crl.metrics.block_r2(Z, model.transform(X), 2).stable > 0.8


@pytest.mark.slow
def test_a_faint_bounded_factor_is_preferred_to_normal_nuisance():
    data = crl.datasets.make_domains(5000, 3, stable_dim=1, num_domains=8, degree=1, random_state=0)
    data = crl.datasets.make_rough(data, shares=[0.003, 0.7, 0.1], nuisance_dim=6, noise=0.02, random_state=0)
    model = crl.MultiDomain(3, 1, **QUIET).fit(data.X, data.env)
    assert crl.metrics.block_r2(data.Z, model.transform(data.X), 1).stable > 0.95
