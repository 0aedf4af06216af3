"""Checkpoints, from which a fit that was killed goes on to the same result.

A fit is a fixed sequence of training runs, with deterministic solves between them. Each run keeps its state in a file
of its own. Resuming repeats the solves, which take seconds, and each run picks up from its file.
"""

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import Tensor

from pyrocrl.inference import ranks
from pyrocrl.io.model_file import read_model, write_model

Folder = str | os.PathLike[str] | None

_SUFFIX = ".checkpoint"
# Training goes on for this many times the duration of a write before the next one.
_WORK_PER_WRITE = 20
_paths: ContextVar[Iterator[Path] | None] = ContextVar("checkpoint paths", default=None)
_frozen = ContextVar("checkpoints frozen", default=False)


class Slot:
    """The file of the next training run, if checkpoints are being kept. Only rank 0 touches it."""

    def __init__(self) -> None:
        paths = None if _frozen.get() else _paths.get()
        self.path, self.next_write = None if paths is None else next(paths), 0.0

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if self.path is None:
            return None
        return ranks.gather(read_model(self.path) if ranks.rank() == 0 and self.path.exists() else None)[0]

    def is_due(self, last: bool) -> bool:
        return self.path is not None and ranks.rank() == 0 and (last or time.monotonic() >= self.next_write)

    def write(self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        assert self.path is not None
        start = time.monotonic()
        write_model(self.path, metadata, tensors)
        self.next_write = time.monotonic() + _WORK_PER_WRITE * (time.monotonic() - start)


@contextmanager
def kept_in(folder: Folder, name: str) -> Iterator[None]:
    """Give each training run inside the block a file in ``folder``."""
    token = _paths.set(None if folder is None else (_path(folder, f"{name}-{run}") for run in itertools.count()))
    try:
        yield
    finally:
        _paths.reset(token)
        _frozen.set(_frozen.get() and _paths.get() is not None)


def freeze() -> None:
    """Keep no more of this fit. What follows a Ctrl-C builds on unfinished work, and must not be resumed from."""
    _frozen.set(_paths.get() is not None)


def claim(folder: Folder, identity: str, seed: int) -> int:
    """Return the seed of the unfinished fit in ``folder``, which must be this one, or else record ``seed``."""
    if folder is None:
        return seed
    path = _path(folder, "fit")
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"checkpoint={str(folder)!r} must be a folder that can be written to: {error}") from error
        clear(folder)
        write_model(path, {"identity": identity, "seed": seed}, {})
    found = read_model(path)[0]
    if found["identity"] != identity:
        raise ValueError(
            f"checkpoint={str(folder)!r} holds an unfinished fit with other data or options. Repeat that fit, choose "
            f"another folder, or delete the folder's *{_SUFFIX} files."
        )
    return found["seed"]


def clear(folder: Folder) -> None:
    """Delete the checkpoints, and nothing else."""
    if folder is not None and ranks.rank() == 0:
        for path in Path(folder).expanduser().glob(f"pyrocrl-*{_SUFFIX}"):
            path.unlink()


def _path(folder: str | os.PathLike[str], name: str) -> Path:
    return Path(folder).expanduser() / f"pyrocrl-{name}{_SUFFIX}"
