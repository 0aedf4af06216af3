"""Work within memory: rows stay in the user's array until they are needed, and what cannot fit is refused."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from pyrocrl import budgets

_CGROUP = Path("/sys/fs/cgroup")
_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # of cgroup v2 and v1


@dataclass(frozen=True, eq=False)
class StoredRows:
    """Stands for a standardised tensor, ``(rows[, views], columns)``, with one array in ``sources`` for each view.

    Indexing only selects rows, or windows of them. Nothing is copied or converted before `read`.
    """

    sources: tuple[Any, ...]
    standardize: Callable[[np.ndarray], Tensor]
    positions: Tensor
    device: torch.device | None = None

    @property
    def shape(self) -> torch.Size:
        views = [len(self.sources)] if len(self.sources) > 1 else []
        return torch.Size([*self.positions.shape, *views, math.prod(self.sources[0].shape[1:])])

    @property
    def holds_images(self) -> bool:
        return self.sources[0].ndim > 2

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Tensor | slice) -> "StoredRows":
        return replace(self, positions=self.positions[index])

    def to(self, device: torch.device) -> "StoredRows":
        return replace(self, device=device)


Observations = Tensor | StoredRows


def read(x: Observations) -> Tensor:
    if isinstance(x, Tensor):
        return x
    views = [x.standardize(source[x.positions.flatten().cpu().numpy()]) for source in x.sources]
    return (torch.stack(views, 1) if len(views) > 1 else views[0]).unflatten(0, x.positions.shape).to(x.device)


def paired(first: Observations, second: Observations) -> Observations:
    """Join two views of the same rows."""
    if isinstance(first, StoredRows) and isinstance(second, StoredRows):
        return replace(first, sources=first.sources + second.sources)
    return torch.stack([read(first), read(second)], 1)


def one_view(x: Observations, index: int) -> Observations:
    return replace(x, sources=x.sources[index : index + 1]) if isinstance(x, StoredRows) else x[:, index]


def chunk_rows(row_size: int) -> int:
    """How many rows of this many numbers to handle at once."""
    return max(1, min(budgets.SOLVER_ROWS, budgets.CHUNK_CELLS // row_size))


def row_blocks(num_rows: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, num_rows, size)]


def chunk_blocks(shape: Sequence[int], copies: int = 1) -> list[slice]:
    """The rows of an array of this shape, in blocks that are small enough to hold ``copies`` of each."""
    return row_blocks(shape[0], chunk_rows(copies * math.prod(shape[1:])))


def cached_blocks(x: Tensor) -> list[slice]:
    """Rows in blocks that stay in the processor's cache, where arithmetic on each cell is several times faster."""
    return row_blocks(len(x), max(1, budgets.CACHE_CELLS // x.shape[1:].numel()))


def chunks(x: Observations) -> Iterator[Tensor]:
    return (read(x[rows]) for rows in chunk_blocks(x.shape))


def some_rows(x: Observations, count: int) -> Tensor:
    """About ``count`` evenly spaced rows, each view being a row."""
    return read(x[:: max(1, len(x) // count)]).flatten(0, -2)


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
