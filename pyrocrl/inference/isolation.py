"""Keep the library's work from touching, or being touched by, global state."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import TypeVar

import joblib
import pyro
import torch
from pyro.poutine import runtime
from threadpoolctl import ThreadpoolController
from torch.distributions import Distribution

from pyrocrl.inference import ranks
from pyrocrl.models.latent import default_dtype

Result = TypeVar("Result")

# The threads of a Dask worker share Pyro's handler stack and torch's generator.
_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators inside the block, and put them back afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else range(0)
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


def bookmark(device: torch.device) -> Callable[[], None]:
    """Return a function that puts the generators of the CPU and of ``device`` back to where they are now."""
    state = torch.get_rng_state()
    module = None if device.type == "cpu" else getattr(torch, device.type)
    own = None if module is None else module.get_rng_state(device)

    def rewind() -> None:
        torch.set_rng_state(state)
        if module is not None:
            module.set_rng_state(own, device)

    return rewind


@contextmanager
def shielded() -> Iterator[None]:
    """Set the caller's default type, inference mode, autocast, Pyro handlers and plates aside, and put them back."""
    # Neither library has a public way to do this. Pyro's own switch of validation overwrites torch's.
    validates, stacks = Distribution._validate_args, (runtime._PYRO_STACK, runtime._DIM_ALLOCATOR._stack)  # noqa: SLF001
    outer, grads = [list(stack) for stack in stacks], torch.is_grad_enabled()
    for stack in stacks:
        stack.clear()
    try:
        with default_dtype(torch.float32), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            torch.set_grad_enabled(grads)  # leaving inference mode switched them on
            yield
    finally:
        Distribution.set_default_validate_args(validates)
        stacks[0][:], stacks[1][:] = outer  # type: ignore[assignment]


@lru_cache(maxsize=1)
def _thread_pools(num_modules: int) -> ThreadpoolController:
    """Finding them takes longer than a small transform, and only an import can add one."""
    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    """For small arrays, on which threads gain nothing and, when the cores are busy, wait long for each other."""
    threads, pools = torch.get_num_threads(), _thread_pools(len(sys.modules))
    # What is already 1 is left alone, or else a call that overlaps another in a second thread would restore that 1.
    wide = pools.select(filepath=[pool["filepath"] for pool in pools.info() if pool["num_threads"] > 1])
    with wide.limit(limits=1), ExitStack() as stack:
        if threads > 1:
            torch.set_num_threads(1)
            stack.callback(torch.set_num_threads, threads)
        yield


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run `shielded`, with private generators and an empty parameter store."""
    with shielded(), seeded(seed), pyro.get_param_store().scope():
        yield


def each_seeded(jobs: Sequence[Callable[[], Result]], n_jobs: int | None) -> Iterable[Result]:
    """Run jobs through joblib, each from a seed of its own, so that their results do not depend on where they run.

    With one worker they run as they are asked for. So they do in a process group, whose ranks must keep in step.
    """
    seeds = torch.randint(2**31, (len(jobs),)).tolist()
    if len(jobs) == 1 or joblib.effective_n_jobs(n_jobs) == 1 or ranks.world_size() > 1:
        return map(_run, jobs, seeds)
    if isinstance(joblib.parallel.get_active_backend()[0], joblib.parallel.ThreadingBackend):
        return map(_run, jobs, seeds)  # threads would share Pyro's handler stack and torch's generator
    return _in_workers(jobs, seeds, n_jobs)


def _run(job: Callable[[], Result], seed: int) -> Result:
    with isolated(seed), torch.enable_grad():
        return job()


def _run_in_worker(job: Callable[[], Result], seed: int) -> list[Result]:
    with _ONE_AT_A_TIME, suppress(KeyboardInterrupt):
        return [_run(job, seed)]
    return []


def _in_workers(jobs: Sequence[Callable[[], Result]], seeds: list[int], n_jobs: int | None) -> Iterator[Result]:
    """A first Ctrl-C starts no more jobs, and is raised after the results of those that ran. A second stops at once."""
    results: list[Result] = []
    backend = joblib.parallel.get_active_backend()[0]
    streamed = {"return_as": "generator"} if backend.supports_return_generator else {}
    with _deferred_interrupt() as interrupted:
        calls = (joblib.delayed(_run_in_worker)(*pair) for pair in zip(jobs, seeds, strict=True) if not interrupted)
        try:
            for result in joblib.Parallel(n_jobs, pre_dispatch="n_jobs", batch_size=1, **streamed)(calls):
                results += result
        except BaseException:  # Ctrl-C also kills an idle worker
            if not interrupted:
                raise
    yield from results
    if interrupted or len(results) < len(jobs):
        raise KeyboardInterrupt


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread() or (usual := signal.getsignal(signal.SIGINT)) is None:
        yield received
        return

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, usual)
