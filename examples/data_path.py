"""The command line of the examples that read a file of real data if there is one, and otherwise simulate it."""

import argparse
import os
from pathlib import Path
from typing import Any


def parse_arguments(description: str | None, name: str, **options: Any) -> argparse.Namespace:
    """``path`` is the file, by default ``name`` in the folder PYROCRL_DATA, or ``None``. ``options`` become flags."""
    parser, usual = argparse.ArgumentParser(description=description), Path(os.getenv("PYROCRL_DATA", "data"), name)
    parser.add_argument("path", nargs="?", type=Path, default=usual if usual.is_file() else None)
    for option, default in options.items():
        parser.add_argument(f"--{option}", type=type(default), default=default)
    arguments = parser.parse_args()
    if arguments.path is None:
        print(f"These results are for SIMULATED data. For the real {name}, pass its path: see docs/data.md.")
    elif not arguments.path.is_file():
        parser.error(f"{arguments.path} is not a file. Pass the path of {name}, or none for a simulation.")
    return arguments
