"""Recover a real optical device's five settings from its nine sensors, with no labels.

The data are lt_interventions_standard_v1 of the Causal Chambers (Gamella, Peters and Bühlmann, 2025; CC BY 4.0).
`python studies/fetch.py light_tunnel.csv` gets them.
"""

import numpy as np
import pandas as pd
from data_path import parse_arguments
from sklearn.decomposition import FastICA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl

SENSORS = ["ir_1", "vis_1", "ir_2", "vis_2", "ir_3", "vis_3", "current", "angle_1", "angle_2"]
FACTORS = ["red", "green", "blue", "pol_1", "pol_2"]


def simulate_tunnel() -> pd.DataFrame:
    """A linear stand-in. As in the device, each of six further runs moves the range of one colour."""
    rng = np.random.default_rng(0)
    moved = [f"{colour}_{step}" for colour in FACTORS[:3] for step in ("mid", "strong")]
    env = pd.Series(np.repeat(["reference", *moved], [4000, *[500] * 6]), name="env")
    Z = pd.DataFrame(rng.random((len(env), 5)), columns=FACTORS)
    for colour in FACTORS[:3]:
        Z[colour] += (env == f"{colour}_mid") + 2 * (env == f"{colour}_strong")
    X = Z.to_numpy() @ rng.normal(size=(5, 9)) + 0.01 * rng.normal(size=(len(env), 9))
    return pd.concat([env, Z, pd.DataFrame(X, columns=SENSORS)], axis=1)


def read_tunnel(description: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read the file named on the command line. Return a random 80% of its rows, and the rest."""
    path = parse_arguments(description, "light_tunnel.csv").path
    table = pd.read_csv(path) if path else simulate_tunnel()
    train = table.sample(frac=0.8, random_state=0)
    return train, table.drop(train.index)


if __name__ == "__main__":
    train, test = (part.query("env == 'reference'") for part in read_tunnel(__doc__))
    methods = {
        "pyrocrl": crl.IndependentSupport(5, degree=1, random_state=0),
        "FastICA": make_pipeline(StandardScaler(), FastICA(5, random_state=0)),
    }
    scores = pd.DataFrame(index=FACTORS)
    for name, method in methods.items():
        estimate = method.fit(train[SENSORS]).transform(test[SENSORS])
        scores[name] = np.abs(crl.metrics.match_factors(test[FACTORS], estimate).correlations)
    scores.loc["MCC"] = scores.mean()
    print("Correlation with each true setting, on held-out rows:")
    print(scores.round(3))
    print("In the real device two spectral channels watch three colours, so green is barely observed.")
