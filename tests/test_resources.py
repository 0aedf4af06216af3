"""Threads, memory and disk."""

import errno

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import pyrocrl as crl
from pyrocrl.estimators.estimator import entry_point


def threads():
    return {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}


class Probe:
    @entry_point
    def fit(self, X):
        raise RuntimeError(threads())


@pytest.mark.parametrize(("shape", "expected"), [((500, 20), {1}), ((10**6, 100), {2})])
def test_small_problems_get_one_thread_and_the_callers_come_back(shape, expected):
    with threadpool_limits(2):
        torch.set_num_threads(2)
        try:
            with pytest.raises(RuntimeError) as seen:
                Probe().fit(torch.zeros(1).expand(shape))
            assert (seen.value.args[0], threads()) == (expected, {2})
        finally:
            torch.set_num_threads(1)


def test_draws_beyond_memory_are_refused(fitted, correlated):
    steps = crl.datasets.make_switching(2, 60, num_regimes=2, random_state=0).X
    switching = crl.SwitchingDynamics(2, lags=1, dynamics="linear", num_restarts=1, random_state=0).fit(steps)
    for model, X in ((fitted, correlated[1].X), (switching, steps)):
        with pytest.raises(ValueError, match="n=1,000,000,000,000 needs about .* GB.*Lower n"):
            model.sample(10**12)
        with pytest.raises(ValueError, match="GB are free. Lower num_draws"):
            model.pointwise(X, num_draws=10**11)


def test_a_full_disk_is_named_and_keeps_the_earlier_file(fitted, tmp_path):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "model.pt").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="model.pt: the disk or quota is full") as error:
            fitted.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (error.value.errno, path.read_text(), list(tmp_path.iterdir())) == (errno.EFBIG, "earlier", [path])
