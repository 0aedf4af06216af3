"""The command line of the examples that read a real data set."""

import argparse
import os
from pathlib import Path
from typing import Any


def parse_arguments(description: str | None, name: str, **options: Any) -> argparse.Namespace:
    """``path`` is the file, by default ``name`` in the folder PYROCRL_DATA. ``options`` are flags with defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("path", nargs="?", type=Path, default=Path(os.getenv("PYROCRL_DATA", ""), name))
    for option, default in options.items():
        parser.add_argument(f"--{option}", type=type(default), default=default)
    arguments = parser.parse_args()
    if not arguments.path.is_file():
        parser.error(f"{arguments.path} is not a file. Pass the path of {name}, or set PYROCRL_DATA to its folder.")
    return arguments
