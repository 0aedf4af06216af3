"""The ``pyrocrl`` command."""

import time
from collections.abc import Sequence
from pathlib import Path

from pyrocrl.cli.arguments import parse
from pyrocrl.cli.commands import run_fit, run_transform
from pyrocrl.cli.console import Console
from pyrocrl.demo import run_demo
from pyrocrl.inference import DivergenceError

# torchrun ends every rank once one fails, so the silent ones give the first this many seconds to say why.
_GRACE = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, 1 after a failure or 130 after Ctrl-C. A mistake in the flags exits with 2."""
    arguments = parse(argv)
    console = Console(getattr(arguments, "quiet", False))
    try:
        with console.plain_warnings():
            if arguments.command == "demo":
                return _demo(arguments.out)
            return (run_fit if arguments.command == "fit" else run_transform)(arguments, console)
    except (ValueError, DivergenceError) as error:
        console.error(str(error))
    except OSError as error:
        console.error(f"{error.filename}: {error.strerror}. Check the path." if error.filename else str(error))
    except MemoryError:
        console.error("Ran out of memory. Use fewer rows or columns, or save the data as npy or h5ad.")
    except KeyboardInterrupt:
        console.error("Interrupted.")
        return 130
    if not console.leads:
        time.sleep(_GRACE)
    return 1


def _demo(folder: Path) -> int:
    try:
        run_demo(folder)
    except OSError as error:
        raise ValueError(f"Cannot write to {folder} ({error.strerror}). Choose another --out.") from error
    return 0
