import os
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

import pyrocrl as crl
from pyrocrl.diagnostics.export import import_arviz

matplotlib.use("Agg")
import_arviz()  # before any worker starts, so that none races another for its daily stamp file
torch.set_num_threads(1)  # the models here are small, and a second thread only adds contention
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_folder():
    if "PYROCRL_DATA" not in os.environ:
        pytest.skip("needs real data: set PYROCRL_DATA (see docs/data.md)")
    return Path(os.environ["PYROCRL_DATA"])


@pytest.fixture(scope="session")
def correlated():
    """Training and test rows of three factors, two of them correlated."""
    return crl.datasets.make_factors(3000, 3, num_columns=20, noise=0.05, random_state=0).split(1000)


@pytest.fixture(scope="session")
def fitted(correlated):
    return crl.IndependentSupport(3, progress=False, random_state=0).fit(correlated[0].X)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr("pyrocrl.fitting.study.run_fit", lambda *_: pytest.fail("training began"))
