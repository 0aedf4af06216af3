"""The ``pyrocrl`` command."""

from collections.abc import Sequence

from pyrocrl.cli.arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, 1 after a failure or 130 after Ctrl-C. A mistake in the flags exits with 2."""
    arguments = parse(argv)
    from pyrocrl.cli.commands import run  # takes seconds

    return run(arguments)
