import numpy as np
import pytest
import torch
from scipy.stats import norm

import pyrocrl as crl
from pyrocrl.datasets import make_mixture, make_non_gaussian
from pyrocrl.signatures import Mixture, NonGaussian

SETTING = {"num_columns": 20, "noise": 0.03, "random_state": 0}


def fit(signature, X, **options):
    return crl.CausalRepresentation([signature], 3, progress=False, random_state=0, max_steps=200, **options).fit(X)


@pytest.mark.parametrize(
    ("signature", "data"),
    [
        (Mixture(), make_mixture(2500, 3, num_components=4, **SETTING)),
        (NonGaussian(), make_non_gaussian(2500, 3, **SETTING)),
    ],
    ids=["mixture", "non_gaussian"],
)
@pytest.mark.slow_after_first
def test_factors_are_recovered_confirmed_and_reloaded(signature, data, tmp_path):
    train, test = data.split(500)
    model = fit(signature, train.X)
    z = model.transform(test.X)
    assert crl.metrics.mcc(test.Z, z) > 0.98
    assert model.diagnose(train.X).level == "factors"
    # A prior that was left behind by the canonical order and signs would score well below a standard normal.
    assert model.model_.prior().log_prob(torch.tensor(z).float()).mean() > norm.logpdf(z).sum(1).mean() + 0.1
    model.save(tmp_path / "model.pt")
    loaded = crl.load(tmp_path / "model.pt")
    np.testing.assert_allclose(loaded.transform(test.X), z, atol=1e-5)
    assert loaded.score(test.X) == pytest.approx(model.score(test.X), abs=0.05)
    if isinstance(signature, Mixture):
        assert loaded.num_components_ == model.num_components_ == 4


@pytest.mark.parametrize("signature", [Mixture(), NonGaussian()], ids=["mixture", "non_gaussian"])
@pytest.mark.slow_after_first
def test_one_normal_leaves_an_affine_map(signature):
    X = make_non_gaussian(1000, 3, law="normal", **SETTING).X
    with pytest.warns(UserWarning, match="normal"):
        model = fit(signature, X)
    assert model.diagnose(X).level == "affine"


@pytest.mark.parametrize("count", [0, "many", 2.5, 200])
def test_a_bad_number_of_components_is_named(count):
    with pytest.raises(ValueError, match="num_components"):
        fit(Mixture(count), make_mixture(300, 3, **SETTING).X, degree=2)
