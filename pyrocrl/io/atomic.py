"""Write a file whole or not at all."""

import errno
import os
import platform
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

_PREFIX = ".pyrocrl-draft"
# Whether a process on another machine still runs cannot be known, so its drafts stay for this many seconds.
_PATIENCE = 24 * 3600


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """A hidden name beside ``target``, with its suffix. Drafts that killed processes left there are removed.

    `tempfile` would make the file private and, on Windows, retry for ever in a folder that cannot be written to.
    """
    machine = str(zlib.crc32(platform.node().encode()))
    for path in target.parent.glob(f"{_PREFIX}-*-*-*"):
        owner, process = path.name.removeprefix(_PREFIX).split("-")[1:3]
        with suppress(OSError, ValueError):
            if (
                owner == machine and not psutil.pid_exists(int(process))
            ) or path.stat().st_mtime < time.time() - _PATIENCE:
                path.unlink()
    draft = target.with_name(f"{_PREFIX}-{machine}-{os.getpid()}-{uuid.uuid4().hex[:8]}{target.suffix[:9]}")
    try:
        yield draft
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        problem = f"Cannot save {target}: the disk or quota is full. Any earlier file is kept."
        raise OSError(error.errno, f"{problem} Free some space, or save elsewhere.") from error
    finally:
        draft.unlink(missing_ok=True)


def put_in_place(draft: Path, target: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)
    os.replace(draft, target)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Whatever happens, ``path`` ends up with all that the block wrote, or with whatever it held before."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist. Create it first.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file in it.")
    with draft_of(target) as draft:
        with draft.open("xb") as file:
            yield file
        put_in_place(draft, target)
