"""Run a benchmark's cases, keep each result on disk, and print a table for each section.

A benchmark script maps section names to a measuring function and its cases. A run that is stopped resumes where it
was; pass --fresh after changing the library.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import psutil
from sklearn.decomposition import FastICA
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

RESULTS = Path(__file__).parent / "results"
SENSORS = ["ir_1", "vis_1", "ir_2", "vis_2", "ir_3", "vis_3", "current", "angle_1", "angle_2"]
TUNNEL_FACTORS = ["red", "green", "blue", "pol_1", "pol_2"]


class Section(NamedTuple):
    """``measure(seed=..., **case)`` returns named figures. Seeds count from 0; defaults were chosen on 100 and up."""

    measure: Callable[..., dict[str, float]]
    cases: Sequence[dict[str, Any]] = ({},)
    num_seeds: int = 5


class Result(NamedTuple):
    """A row of the scorecard. ``output`` holds the test rows' factors, or their regimes as integers."""

    score: float
    baseline: float
    ceiling: float
    false_claims: float
    confirmed: float
    cpu_seconds: float
    output: Any
    pca_of_our_size: float = float("nan")


class Case(NamedTuple):
    """``measure(draw, seed)`` fits with the ``random_state`` ``seed``. ``draw`` seeds a simulator or a split."""

    measure: Callable[[int, int], Result]
    real: bool
    quick: bool = False


def grid(**axes: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def data_file(name: str) -> Path:
    if "PYROCRL_DATA" not in os.environ:
        raise FileNotFoundError(f"set PYROCRL_DATA to the folder that holds {name}")
    return Path(os.environ["PYROCRL_DATA"]) / name


def fast_ica(latent_dim: int, seed: int) -> Pipeline:
    return make_pipeline(StandardScaler(), FastICA(latent_dim, random_state=seed))


def cost(fit: Callable[[], Any], X: Any, latent_dim: int) -> dict[str, float]:
    """Time a fit beside FastICA's. The memory is the whole process's peak, so run such a section by itself."""
    figures = {}
    for name, job in (("seconds", fit), ("fastica_seconds", lambda: fast_ica(latent_dim, 0).fit(X))):
        start = time.perf_counter()
        job()
        figures[name] = time.perf_counter() - start
    return {**figures, "peak_gb": peak_gb()}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, so that `peak_gb` there is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gb() -> float:
    if sys.platform == "linux":  # where a new process inherits its parent's ru_maxrss
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def main(name: str, sections: dict[str, Section]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    parser.add_argument("--fresh", action="store_true", help="measure again instead of reading kept results")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    RESULTS.mkdir(exist_ok=True)
    for title in arguments.sections or sections:
        path = RESULTS / f"{name}-{title}.jsonl"
        if arguments.fresh:
            path.unlink(missing_ok=True)
        try:
            print(f"\n{title}\n{_run(sections[title], path)}", flush=True)
        except FileNotFoundError as error:
            print(f"\n{title}: skipped, {error}")


def _run(section: Section, path: Path) -> str:
    kept = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
    records = []
    for case, seed in itertools.product(section.cases, range(section.num_seeds)):
        key = json.dumps({**case, "seed": seed})
        if key not in kept:
            kept[key] = {figure: float(value) for figure, value in section.measure(seed=seed, **case).items()}
            with path.open("a") as file:
                print(json.dumps([key, kept[key]]), file=file)
        records.append({"case": " ".join(f"{axis}={value}" for axis, value in case.items()), **kept[key]})
    table = pd.DataFrame(records).groupby("case", sort=False).agg(["mean", "min", "max"])
    return table.to_string(float_format="{:.4f}".format)
