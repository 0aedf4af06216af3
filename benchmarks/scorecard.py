"""Fit every real set and each signature's simulators with default options, beside a baseline and a ceiling.

Results are kept under a name, so a run that is stopped resumes, and two versions can be compared:

    python benchmarks/scorecard.py --quick --name before
    python benchmarks/scorecard.py --quick --name after --against before
"""

import argparse
import json
import re
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import scorecard_recordings
import scorecard_tables
from harness import RESULTS, Case
from sklearn.metrics import adjusted_rand_score

import pyrocrl as crl

CASES = scorecard_tables.CASES | scorecard_recordings.CASES
SCORES = ["score", "baseline", "pca_of_our_size", "ceiling", "agreement"]
COUNTS = ["false_claims", "confirmed", "cpu_seconds"]


def agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The adjusted Rand index of regimes, or the mean correlation of matched factors, counting a spare one as 0."""
    if first.dtype.kind in "iu":
        return adjusted_rand_score(first, second)
    correlations = crl.metrics.match_factors(first, second).correlations
    return np.abs(correlations).sum() / max(first.shape[1], second.shape[1])


def measure(case: Case, draw: int, num_seeds: int) -> dict[str, float]:
    """The figures of the first seed, and its agreement with the second. A fit that is refused or crashes scores 0."""
    try:
        results = [case.measure(draw, draw + seed) for seed in range(num_seeds)]
    except (ValueError, RuntimeError) as error:
        print(f"  failed: {error}")
        return {"score": 0.0}
    figures = {name: float(value) for name, value in results[0]._asdict().items() if name != "output"}
    outputs = [np.asarray(result.output) for result in results if result.output is not None]
    return figures | ({"agreement": agreement(*outputs)} if len(outputs) == 2 else {})


def kept(name: str) -> tuple[Path, list[dict]]:
    path = RESULTS / f"scorecard-{name}.jsonl"
    return path, list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def card(records: list[dict], wanted: list[tuple[str, int]]) -> pd.DataFrame:
    rows = [record for record in records if (record["case"], record["draw"]) in wanted]
    return pd.DataFrame(rows, columns=["case", *SCORES, *COUNTS]).groupby("case", sort=False).mean().astype(float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases that match this regular expression")
    parser.add_argument("--quick", action="store_true", help="only the cases that take under 10 minutes together")
    parser.add_argument("--draws", type=int, nargs="+", default=[0], help="seeds of the simulators and splits")
    parser.add_argument("--seeds", type=int, choices=[1, 2], default=2, help="fits of each draw; 2 gives the agreement")
    parser.add_argument("--name", default="latest", help="what the results are kept under")
    parser.add_argument("--against", help="the name of earlier results to show beside these")
    parser.add_argument("--fresh", action="store_true", help="measure again instead of reading kept results")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    RESULTS.mkdir(exist_ok=True)
    names = [name for name, case in CASES.items() if re.search(given.pattern, name) and case.quick >= given.quick]
    wanted = [(name, draw) for draw, name in product(given.draws, names)]
    if given.fresh:
        kept(given.name)[0].unlink(missing_ok=True)
    path, records = kept(given.name)
    for name, draw in wanted:
        if not any((record["case"], record["draw"]) == (name, draw) for record in records):
            print(name, flush=True)
            try:
                records.append({"case": name, "draw": draw, **measure(CASES[name], draw, given.seeds)})
            except FileNotFoundError as error:
                print(f"  skipped: {error}")
                continue
            with path.open("a") as file:
                print(json.dumps(records[-1]), file=file)
    table = card(records, wanted)
    if given.against:
        table = table.join(card(kept(given.against)[1], wanted)[["score", *COUNTS]].add_prefix("earlier_"))
    totals = {column: "sum" if column.endswith(tuple(COUNTS)) else "mean" for column in table}
    for title, part in table.groupby(lambda name: "Real" if CASES[name].real else "Simulated"):
        whole = pd.concat([part, part.agg(totals).to_frame("mean score, total count").T])
        print(f"\n{title}\n{whole.to_string(float_format='{:.3f}'.format, na_rep='')}")


if __name__ == "__main__":
    main()
