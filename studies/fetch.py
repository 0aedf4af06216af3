"""Download two more real data sets from their makers, into the folder PYROCRL_DATA, or else ./data."""

import argparse
import io
import os
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import pandas as pd

OCCUPANCY = "https://archive.ics.uci.edu/static/public/357/occupancy+detection.zip"


def light_tunnel() -> pd.DataFrame:
    from causalchamber.datasets import Dataset

    with tempfile.TemporaryDirectory() as folder:
        chamber = Dataset("lt_interventions_standard_v1", root=folder)
        runs = ["reference", *(f"{colour}_{step}" for colour in ("red", "green", "blue") for step in ("mid", "strong"))]
        return pd.concat(chamber.get_experiment(f"uniform_{run}").as_pandas_dataframe().assign(env=run) for run in runs)


def occupancy() -> pd.DataFrame:
    with urllib.request.urlopen(OCCUPANCY) as response, zipfile.ZipFile(io.BytesIO(response.read())) as archive:
        weeks = [pd.read_csv(archive.open(f"data{name}.txt")) for name in ("test", "training", "test2")]
    table = pd.concat(week.assign(sequence=index) for index, week in enumerate(weeks))
    table = table.rename(columns={"Occupancy": "occupied"})
    return table.assign(time=table.pop("date"))


FILES = {"light_tunnel.csv": light_tunnel, "occupancy.csv": occupancy}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=FILES)
    path = Path(os.getenv("PYROCRL_DATA", "data"), parser.parse_args().name)
    if path.exists():
        parser.exit(message=f"{path} is already there.\n")
    table = FILES[path.name]()
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False)
    print(f"Saved {path}")
