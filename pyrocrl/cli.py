"""The ``pyrocrl`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pyrocrl._version import __version__
from pyrocrl.demo import run_demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pyrocrl", description="Causal representation learning on Pyro.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="recover simulated correlated factors, beside PCA, FastICA and a VAE")
    demo.add_argument("--out", type=Path, default=Path("pyrocrl-demo"), help="folder for the picture (%(default)s)")
    arguments = parser.parse_args(argv)
    try:
        run_demo(arguments.out)
    except OSError as error:
        print(f"pyrocrl: cannot write to {arguments.out} ({error.strerror}). Choose another --out.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
