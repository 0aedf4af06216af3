import numpy as np
import pytest

import pyrocrl as crl

QUIET = {"max_steps": 0, "progress": False, "random_state": 0}


@pytest.mark.parametrize("mixing", ["polynomial", "mlp"])
@pytest.mark.slow_after_first
def test_recovery(mixing, monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 1200)
    data = crl.datasets.make_modulated(5000, 3, num_domains=10, mixing=mixing, num_columns=20, random_state=0)
    train, test = data.split(1000)
    model = crl.AuxiliaryICA(3, decoder=mixing, **QUIET).fit(train.X, train.env)
    assert crl.metrics.mcc(test.Z, model.transform(test.X)) > 0.97
    assert model.blocks_ == []


def test_shuffled_labels_identify_nothing_and_say_so():
    data = crl.datasets.make_modulated(4000, 3, num_domains=10, num_columns=20, random_state=0)
    with pytest.warns(UserWarning, match="nothing is identified"):
        model = crl.AuxiliaryICA(3, **QUIET).fit(data.X, np.roll(data.env, 1))
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) < 0.95
