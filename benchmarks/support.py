"""IndependentSupport and the IOSS score."""

from typing import Any

import numpy as np
import pandas as pd
from harness import SENSORS, TUNNEL_FACTORS, Section, cost, data_file, fast_ica, grid, main

import pyrocrl as crl

LEVELS = {
    "MPI3D": [4, 4, 2, 3, 3, 40, 40],
    "SmallNORB": [5, 9, 18, 6],
    "dSprites": [3, 6, 40, 32, 32],
    "Cars3D": [4, 24, 183],
}


def recovery(seed: int, d: int = 6, degree: int = 2, rows: int = 10_000, fault: str = "", **settings: Any) -> dict:
    options = {name: settings.pop(name) for name in ("init", "penalty_weight", "max_steps") if name in settings}
    train, test = crl.datasets.make_factors(rows + 5000, d, degree=degree, random_state=seed, **settings).split(5000)
    X, X_test, rng = train.X, test.X, np.random.default_rng(seed)
    if fault == "units":
        unit = 10 ** rng.uniform(-6, 6, X.shape[1])
        offset = unit * 10 ** rng.uniform(0, 5, X.shape[1])
        X, X_test = X * unit + offset, X_test * unit + offset
    elif fault == "outliers":
        X[: rows // 200] += 20 * X.std(0) * rng.standard_normal((rows // 200, X.shape[1]))
    model = crl.IndependentSupport(d, degree=degree, progress=False, random_state=seed, **options).fit(X)
    Z = model.transform(X_test)
    return {"mcc": crl.metrics.mcc(test.Z, Z), "r2": crl.metrics.affine_r2(test.Z, Z)}


def score_comparison(seed: int, data: str) -> dict:
    """One repeat of Wang and Jordan's experiment: does each score prefer the true factors to a mixture of them?"""
    rng, levels = np.random.default_rng(seed), np.array(LEVELS[data])
    normal = 0.9**0.5 * rng.standard_normal((1000, 1)) + 0.1**0.5 * rng.standard_normal((1000, len(levels)))
    clipped = normal.clip(*np.quantile(normal, [0.1, 0.9]))
    true = np.minimum(np.floor((clipped - clipped.min(0)) / np.ptp(clipped, axis=0) * levels), levels - 1)
    mixed = sum(true / true.std(0) ** order @ rng.uniform(-2.5, 2.5, (len(levels),) * 2) for order in (1, 2, 3))
    mixed = mixed + rng.standard_normal(true.shape)
    scores = {
        "ioss": lambda Z: crl.metrics.ioss(Z, estimator="published", trim=0, random_state=rng),
        "total_correlation": crl.metrics.total_correlation,
        "wasserstein": crl.metrics.wasserstein_dependency,
        "irs": lambda Z: -crl.metrics.irs(true, Z),
    }
    return {name: score(true) < score(mixed) for name, score in scores.items()}


def tunnel(seed: int, degree: int) -> dict:
    table = pd.read_csv(data_file("light_tunnel.csv")).query("env == 'reference'").sample(frac=1, random_state=seed)
    X, true = table[SENSORS], table[TUNNEL_FACTORS][8000:]
    Z = crl.IndependentSupport(5, degree=degree, progress=False, random_state=seed).fit(X[:8000]).transform(X[8000:])
    ica = fast_ica(5, seed).fit(X[:8000]).transform(X[8000:])
    each = dict(zip(TUNNEL_FACTORS, np.abs(crl.metrics.match_factors(true, Z).correlations), strict=True))
    return {"mcc": crl.metrics.mcc(true, Z), "fastica": crl.metrics.mcc(true, ica), **each}


def speed(seed: int, noise: float) -> dict:
    X = crl.datasets.make_factors(10_000, 6, noise=noise, random_state=seed).X
    model = crl.IndependentSupport(6, progress=False, random_state=seed)
    return cost(lambda: model.fit(X), X, 6)


ROUGH = [{"fault": "units"}, {"fault": "outliers"}, {"num_columns": 15}, {"rows": 500}, {"law": "discrete"}]
ABLATION = [{"max_steps": 0}, {"init": "random"}, {}, {"init": "affine"}, {"init": "affine", "penalty_weight": 0}]
SECTIONS = {
    "speed": Section(speed, grid(noise=[0, 0.05])),
    "grid": Section(recovery, grid(law=["uniform", "correlated"], d=[2, 4, 6, 10], degree=[1, 2, 3], noise=[0, 0.05])),
    "laws": Section(recovery, grid(law=["gaussian_mixture", "scm_sparse", "scm_dense"], d=[6, 10], degree=[2, 3])),
    "rough": Section(recovery, ROUGH),
    "ablation": Section(recovery, [{"noise": 0.05, **case} for case in ABLATION]),
    "scores": Section(score_comparison, grid(data=list(LEVELS)), num_seeds=500),
    "tunnel": Section(tunnel, grid(degree=[1, 2])),
}

if __name__ == "__main__":
    main("support", SECTIONS)
