"""What a long call shows of itself on stderr. A stage that is soon over shows nothing."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_SECONDS = 1.0
_shown = ContextVar("shown", default=False)


@contextmanager
def shown(wanted: bool) -> Iterator[None]:
    token = _shown.set(wanted)
    try:
        yield
    finally:
        _shown.reset(token)


def counted(items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    return tqdm(items, title, total, leave=False, delay=_SECONDS) if _shown.get() else items


@contextmanager
def stage(title: str) -> Iterator[None]:
    """Name work whose length is not known beforehand, beside a running clock. Also serves as a decorator."""
    if not _shown.get():
        yield
        return
    done = threading.Event()
    with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False, delay=_SECONDS, miniters=0) as line:

        def tick() -> None:
            while not done.wait(_SECONDS):
                line.update(0)

        (clock := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            clock.join()
