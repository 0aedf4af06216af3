"""Keep the library's work from touching, or being touched by, global state."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators inside the block, and put them back afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else range(0)
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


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
