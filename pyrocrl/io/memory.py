"""Refuse work that cannot fit in memory, before the operating system kills it."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # of cgroup v2 and v1


class MemoryLimitError(ValueError):
    """The work would not fit in memory."""


def free_memory() -> int:
    """The bytes that this process can still take, within its container's limit if it has one."""
    free = psutil.virtual_memory().available
    for name in _LIMITS:
        with suppress(OSError, ValueError):  # no container, or no limit
            free = min(free, int((_CGROUP / name).read_text()) - psutil.Process().memory_full_info().uss)
    return max(0, free)


def check_memory(needed: float, what: str, remedy: str) -> None:
    if needed > (free := free_memory()):
        raise MemoryLimitError(
            f"{what} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. {remedy}"
        )
