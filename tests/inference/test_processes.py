"""Fits that are killed, spread over ranks, or sent to workers."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import anndata
import dask.distributed
import joblib
import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.base import clone

import pyrocrl as crl
from pyrocrl.inference.checkpoints import Slot
from pyrocrl.inference.isolation import each_seeded

pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")
OPTIONS = {"max_steps": 100, "batch_size": 128, "progress": False, "random_state": 0}
SETUP = f"""
import os, signal, sys, torch
import pyrocrl as crl
torch.set_num_threads(1)
X = crl.datasets.make_factors(1500, 2, num_columns=12, noise=0.02, random_state=0).X
model = crl.IndependentSupport(2, **{OPTIONS})
"""
KILLED = """
model.set_params(max_steps=0).fit(X).save("model.pt")
write = crl.inference.checkpoints.Slot.write

def die_while_saving(descriptor):
    os.ftruncate(descriptor, 100)
    os.kill(os.getpid(), signal.SIGKILL)

def write_then_die(slot, state, tensors):
    write(slot, state, tensors)
    slot.next_write = 0
    if state["step"]:
        os.fsync = die_while_saving
        model.save("model.pt")

crl.inference.checkpoints.Slot.write = write_then_die
model.set_params(max_steps=100, checkpoint="kept").fit(X)
"""
RANK = """
model.set_params(init="affine", max_steps=240, random_state=1).fit(X).save(f"rank{os.environ['RANK']}.pt")
torch.save([model.model_.state_dict(), model.guide_.state_dict()], f"weights{os.environ['RANK']}")

class Level(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.level, self.calls = torch.nn.Parameter(torch.zeros(())), 0

    def forward(self, x):
        self.calls += self.training
        return {"loss": (self.level - x.mean()) ** 2}

level, rows = Level(), crl.inference.Rows(x=torch.ones(64, 4096))
run = crl.inference.train(level, [([level.level], 1e-3)], rows, rows, crl.inference.Schedule(40, 64, 20))
assert (level.calls, run.kept_step) == (20, 40), "large batches are shared"
assert abs(level.level.item() - 20e-3 * 2**0.5) < 1e-3
"""


@pytest.fixture(scope="module")
def data():
    return crl.datasets.make_factors(1500, 2, num_columns=12, noise=0.02, random_state=0)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_fit_resumes_to_the_same_result_and_a_killed_save_keeps_the_old_file(data, tmp_path, monkeypatch):
    assert subprocess.run([sys.executable, "-c", SETUP + KILLED], cwd=tmp_path).returncode == -signal.SIGKILL
    assert crl.load(tmp_path / "model.pt").max_steps == 0
    assert list(tmp_path.glob(".*"))
    crl.load(tmp_path / "model.pt").save(tmp_path / "other.pt")
    assert not list(tmp_path.glob(".*"))
    unbroken, folder = crl.IndependentSupport(2, **OPTIONS).fit(data.X), tmp_path / "kept"
    with pytest.raises(ValueError, match="unfinished fit with other data or options"):
        clone(unbroken).set_params(checkpoint=folder).fit(data.X[1:])
    (folder / "notes.txt").touch()
    steps, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: steps.append(step(self)))
    resumed = clone(unbroken).set_params(checkpoint=folder).fit(data.X)
    assert len(steps) == 60
    assert resumed.history_.equals(unbroken.history_)
    np.testing.assert_array_equal(resumed.transform(data.X), unbroken.transform(data.X))
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_fit_without_a_seed_resumes_through_several_training_runs(tmp_path, monkeypatch):
    X = crl.datasets.make_switching(6, 40, emission="vector", num_columns=6, noise=0.05, random_state=0).X
    options = {"decoder": "polynomial", "degree": 1, "num_restarts": 1, "max_steps": 10, "progress": False}
    model, write = crl.SwitchingDynamics(2, latent_dim=2, checkpoint=tmp_path, **options), Slot.write

    def fail_in_the_last_run(slot, state, tensors):
        write(slot, state, tensors)
        if "now/guide.context.0.weight" in tensors:
            raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Slot, "write", fail_in_the_last_run)
        with pytest.raises(MemoryError):
            model.fit(X)
    monkeypatch.setattr("pyrocrl.inference.checkpoints.clear", lambda _: None)
    first = pickle.loads(pickle.dumps(model.fit(X)))
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: pytest.fail("a finished run was trained again"))
    np.testing.assert_array_equal(model.fit(X).transform(X), first.transform(X))
    assert model.diagnose(X).factors.index.tolist() == ["regime 0", "regime 1", "z0", "z1"]
    assert model.to_arviz(X, num_draws=3)["posterior"]["z"].shape == (2, 3, 240, 2)


@pytest.mark.slow
def test_what_follows_a_ctrl_c_is_not_resumed_from(tmp_path, monkeypatch):
    data = crl.datasets.make_interventions(100, 2, num_columns=12, noise=0.02, random_state=0)
    model = crl.Interventional(2, mechanisms="linear", checkpoint=tmp_path, **{**OPTIONS, "max_steps": 20})
    expected, forward = clone(model).fit(data.X, data.env).score(data.X, data.env), crl.inference.PenalizedELBO.forward

    def interrupt(objective, **batch):
        if objective.training:
            raise KeyboardInterrupt
        return forward(objective, **batch)

    with monkeypatch.context() as patch:
        patch.setattr(crl.inference.PenalizedELBO, "forward", interrupt)
        with pytest.warns(UserWarning, match="interrupted"):
            model.fit(data.X, data.env)
    assert list(tmp_path.iterdir())
    assert model.fit(data.X, data.env).score(data.X, data.env) == expected


@pytest.mark.slow
def test_two_ranks_end_with_equal_weights_and_only_the_first_writes(data, tmp_path):
    (tmp_path / "fit.py").write_text(SETUP + RANK)
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "fit.py"]
    subprocess.run(command, cwd=tmp_path, env=loopback, check=True, timeout=300)
    torch.testing.assert_close(*(torch.load(tmp_path / f"weights{rank}") for rank in (0, 1)), rtol=0, atol=0)
    assert not (tmp_path / "rank1.pt").exists()
    # From a rotated start, only training finds the factors.
    shared = crl.load(tmp_path / "rank0.pt")
    alone = clone(shared).fit(data.X)
    scores = [crl.metrics.mcc(data.Z, model.transform(data.X)) for model in (alone, shared)]
    assert not alone.history_.equals(shared.history_)
    assert min(scores) > 0.97
    assert scores[0] == pytest.approx(scores[1], abs=0.01)


@pytest.mark.slow
def test_restarts_do_not_depend_on_the_number_of_workers(data):
    model = crl.IndependentSupport(2, num_restarts=2, **{**OPTIONS, "max_steps": 5})
    here, there = model.fit(data.X), clone(model).set_params(n_jobs=2).fit(data.X)
    np.testing.assert_allclose(there.history_["loss"], here.history_["loss"], rtol=1e-3)
    assert here.history_.groupby("restart")["loss"].first().nunique() == 2


@pytest.mark.slow
def test_restarts_run_on_a_dask_cluster(data):
    model = crl.IndependentSupport(2, num_restarts=2, **{**OPTIONS, "max_steps": 5})
    local = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None, "host": "127.0.0.1"}
    with dask.distributed.Client(**local), joblib.parallel_config(backend="dask"):
        there = clone(model).set_params(n_jobs=2).fit(data.X)
    np.testing.assert_allclose(there.history_["loss"], model.fit(data.X).history_["loss"], rtol=1e-3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.slow_after_first
def test_workers_open_a_backed_file_themselves(data, form, tmp_path, monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.MAX_CELLS", 100)
    anndata.AnnData(form(data.X)).write_h5ad(tmp_path / "cells.h5ad")
    cells = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    model = crl.IndependentSupport(2, num_restarts=2, n_jobs=2, **{**OPTIONS, "max_steps": 5}).fit(cells)
    assert crl.metrics.mcc(data.Z, model.transform(cells)) > 0.99


@pytest.mark.skipif(os.name != "posix", reason="sends itself SIGINT")
def test_ctrl_c_keeps_what_the_workers_finish(tmp_path):
    def job(index):
        (tmp_path / str(index)).touch()
        while not (tmp_path / "go on").exists():
            time.sleep(0.01)
        return index

    def interrupt():
        while not (tmp_path / "0").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        (tmp_path / "go on").touch()

    threading.Thread(target=interrupt, daemon=True).start()
    kept = []
    with pytest.raises(KeyboardInterrupt):
        kept.extend(each_seeded([partial(job, index) for index in range(20)], 2))
    assert kept[:2] == [0, 1]
    assert len(kept) < 20


def test_cpu_work_gets_a_group_of_its_own_beside_nccl(monkeypatch):
    seen, fakes = (
        {},
        {"is_initialized": True, "get_world_size": 2, "get_backend_config": "cuda:nccl", "new_group": "gloo"},
    )
    for name, value in fakes.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, value=value, **__: value)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _, **options: seen.update(options))
    crl.inference.ranks.average_gradients(torch.zeros(()), list(torch.nn.Linear(1, 1).parameters()))
    assert seen["group"] == "gloo"
