"""How long the command line takes, and its CSV reader beside pandas'."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Section, data_file, grid, main

from pyrocrl.io.files import read


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def python(*arguments: object) -> float:
    return seconds(lambda: subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True))


def start(seed: int) -> dict:
    return {"help_seconds": python("-m", "pyrocrl", "--help"), "import_torch_seconds": python("-c", "import torch")}


def hydraulic(seed: int, method: str) -> dict:
    """From typing the command to the last of its files."""
    labels = ["--env", "experiment", "--control", "control", "--drop-unlabelled"] if method == "interventions" else []
    flags = ["--method", method, "--exclude", "cooler,valve,pump_leakage,accumulator", "--seed", seed, *labels]
    with tempfile.TemporaryDirectory() as folder:
        return {"seconds": python("-m", "pyrocrl", "fit", data_file("hydraulic.csv"), *flags, "--out", folder)}


def csv(seed: int, kind: str) -> dict:
    """A file of about 100 MB. pandas is told its separator and decimal mark."""
    rng, width = np.random.default_rng(seed), 5000 if kind == "wide" else 50
    table = pd.DataFrame(rng.normal(size=(11_000_000 // width, width)).round(6)).add_prefix("v")
    form = {"sep": ";", "decimal": ","} if kind == "commas and gaps" else {}
    if form:
        table = table.mask(rng.random(table.shape) < 0.02)
    if kind == "labelled":
        table["drug"] = rng.choice(["none", "a", "b"], len(table))
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "table.csv"), index=False, **form)
        theirs = seconds(lambda: pd.read_csv(path, **form))
        ours = seconds(lambda: read([path], env="drug" if kind == "labelled" else None))
    return {"seconds": ours, "pandas_seconds": theirs, "ratio": ours / theirs}


SECTIONS = {
    "start": Section(start, num_seeds=3),
    "hydraulic": Section(hydraulic, grid(method=["support", "interventions"]), 2),
    "csv": Section(csv, grid(kind=["plain", "labelled", "commas and gaps", "wide"]), 1),
}

if __name__ == "__main__":
    main("command", SECTIONS)
