"""Keep the library's work from touching, or being touched by, global state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import joblib
import pyro
import torch

from pyrocrl.inference import ranks

Result = TypeVar("Result")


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
def isolated(seed: int = 0) -> Iterator[None]:
    """Run with private generators, an empty parameter store and float32 as the default type."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with seeded(seed), pyro.get_param_store().scope():
            yield
    finally:
        torch.set_default_dtype(dtype)


def each_seeded(jobs: Sequence[Callable[[], Result]], n_jobs: int | None) -> Iterable[Result]:
    """Run jobs through joblib, each from a seed of its own, so that their results do not depend on where they run.

    With one worker they run as they are asked for. So they do in a process group, whose ranks must keep in step.
    """
    seeds = torch.randint(2**31, (len(jobs),)).tolist()
    if len(jobs) == 1 or joblib.effective_n_jobs(n_jobs) == 1 or ranks.world_size() > 1:
        return map(_run, jobs, seeds)
    if isinstance(joblib.parallel.get_active_backend()[0], joblib.parallel.ThreadingBackend):
        return map(_run, jobs, seeds)  # threads would share Pyro's handler stack and torch's generator
    return joblib.Parallel(n_jobs)(map(joblib.delayed(_run), jobs, seeds))


def _run(job: Callable[[], Result], seed: int) -> Result:
    with isolated(seed), torch.enable_grad():
        return job()
