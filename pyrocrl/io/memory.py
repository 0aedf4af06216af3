"""Refuse work that cannot fit in memory, before the operating system kills it."""

from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """The bytes that this process can still take, within its container's limit if it has one."""
    free = psutil.virtual_memory().available
    try:
        return min(free, int((_CGROUP / "memory.max").read_text()) - psutil.Process().memory_full_info().uss)
    except (OSError, ValueError):  # no container, or no limit
        return free


def check_memory(needed: float, what: str, remedy: str) -> None:
    if needed > (free := free_memory()):
        raise ValueError(f"{what} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. {remedy}")
