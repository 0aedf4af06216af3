"""What the command says. Results go to stdout, and everything else to stderr."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from pyrocrl.cli.arguments import in_flags
from pyrocrl.inference import ranks
from pyrocrl.io.arrays import MAX_NAMES, listing
from pyrocrl.io.files import Data


class Console:
    """Of the processes that torchrun starts, only the one that ``leads`` prints or writes."""

    def __init__(self, quiet: bool) -> None:
        self.leads = ranks.leads()
        self.quiet = quiet
        self.shows_bars = self.leads and not quiet and sys.stderr.isatty()
        self._warned: set[str] = set()

    def result(self, text: str) -> None:
        self._print(text, sys.stdout)

    def say(self, text: str) -> None:
        if not self.quiet:
            self._print(text, sys.stderr)

    def note(self, text: str) -> None:
        self._print(f"note: {text}", sys.stderr)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._print(f"warning: {text}", sys.stderr)

    def error(self, text: str) -> None:
        self._print(f"pyrocrl: {text}", sys.stderr)

    def describe(self, data: Data) -> None:
        """Say what was read, and why any column is no feature. Notes are said even when quiet."""
        for note in data.notes:
            self.note(note)
        if data.features:
            self.say(
                f"Read {len(data.rows):,} rows. {len(data.features):,} features: {listing(data.features, MAX_NAMES)}."
            )
        else:
            self.say(f"Read {len(data.rows):,} rows, each of shape {data.X.shape[1:]}.")
        names = defaultdict(list)
        for name, reason in data.left_out.items():
            names[reason].append(name)
        for reason, group in names.items():
            self.say(f"Not used as a feature: {listing(group, MAX_NAMES)} ({reason}).")

    @contextmanager
    def plain_warnings(self) -> Iterator[None]:
        """Show warnings as lines of text, except those that libraries address to programmers."""

        def show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
            if not issubclass(category, DeprecationWarning | FutureWarning | ResourceWarning):
                self.warn(in_flags(" ".join(str(message).split())))

        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = show
            yield

    def _print(self, text: str, stream: TextIO) -> None:
        if self.leads:
            encoding = stream.encoding or "utf-8"
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
            stream.flush()
