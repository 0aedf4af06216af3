import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in (item for item in items if item.get_closest_marker("slow_after_first")):
        if item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)


@pytest.fixture(scope="session")
def data_folder():
    if "PYROCRL_DATA" not in os.environ:
        pytest.skip("needs real data: set PYROCRL_DATA (see docs/data.md)")
    return Path(os.environ["PYROCRL_DATA"])


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Have ``fetch`` download from a folder, over the loopback address, into an empty cache."""
    servers = []

    def serve(folder):
        servers.append(server := HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PYROCRL_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PYROCRL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def originals(serve, data_folder):
    if not (data_folder / "originals").is_dir():
        pytest.skip("needs the published files in PYROCRL_DATA/originals (see docs/data.md)")
    serve(data_folder / "originals")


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
