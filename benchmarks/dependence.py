"""Targets, edges and intervals where rows share a well, or are stored in time order.

Three independent factors have an experiment each, of 2 standard deviations, and four more labels do nothing. The
baseline gives a label a target if a t-test on some principal component, with Bonferroni's correction, says so.
"""

import time

import numpy as np
from harness import Section, grid, main
from posteriors import aligned
from scipy.signal import lfilter
from scipy.stats import ttest_ind
from sklearn.decomposition import PCA

import pyrocrl as crl

ACTIVE, IDLE = ["A", "B", "C"], ["i1", "i2", "i3", "i4"]
LABELS = ["ctrl", "A", "i1", "B", "C", "i2", "i3", "i4"]
SPREADS = {"hard": 0.0, "perfect": 0.4, "shift": 1.0}


def judged(seed: int, Z: np.ndarray, kind: str, groups: np.ndarray | None = None) -> dict:
    rng, env = np.random.default_rng([seed, 1]), np.repeat(LABELS, len(Z) // len(LABELS))
    for j, label in enumerate(ACTIVE):
        Z[env == label, j] = 2 + SPREADS[kind] * Z[env == label, j]
    X = Z @ rng.normal(size=(3, 20))
    X += 0.05 * X.std(0).mean() * rng.normal(size=X.shape)
    start = time.process_time()
    model = crl.Interventional(control="ctrl", progress=False, random_state=seed).fit(X, env, groups=groups)
    fitted, codes = time.process_time(), PCA(3).fit_transform(X)
    if seed == 0:
        model.diagnose(X, env, groups=groups)
    chances = [ttest_ind(codes[env == label], codes[env == "ctrl"]).pvalue.min() for label in IDLE]
    order, scale, _ = aligned(Z[env == "ctrl"], model.transform(X[env == "ctrl"]))
    shifts = model.shifts_.set_index("experiment").loc[ACTIVE + IDLE]
    true = (2 * np.eye(len(ACTIVE + IDLE), 3)[:, order] * scale).ravel()
    return {
        "shifts_covered": ((shifts["low"] <= true) & (true <= shifts["high"])).mean(),
        "weights_covered": ((model.edges_["low"] <= 0) & (model.edges_["high"] >= 0)).mean(),
        "false_targets": np.mean([bool(model.targets_[label]) for label in IDLE]),
        "false_edges": len(model.graph_.edges) / 6,
        "found": np.mean([bool(model.targets_[label]) for label in ACTIVE]),
        "t_test_false": np.mean(np.array(chances) < 0.05 / 3),
        "diagnose_over_fit": (time.process_time() - fitted) / (fitted - start) if seed == 0 else np.nan,
    }


def wells(seed: int, kind: str, count: int, named: bool) -> dict:
    """Each label has ``count`` wells of 50 rows, stored well by well. A well moves each factor by 0.4."""
    rng, well = np.random.default_rng([seed, count]), np.arange(count * len(LABELS)).repeat(50)
    Z = rng.normal(size=(len(well), 3)) + 0.4 * rng.normal(size=(well.max() + 1, 3))[well]
    return judged(seed, Z, kind, well if named else None)


def series(seed: int, kind: str, memory: float, sessions: bool = False) -> dict:
    """Each label has 400 steps of one autoregression or, with ``sessions``, of a run of its own."""
    noise = np.random.default_rng([seed, 2]).normal(size=(len(LABELS) if sessions else 1, 2000 + 400 * len(LABELS), 3))
    Z = lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=1)
    return judged(seed, Z[:, -400 * len(LABELS) // len(Z) :].reshape(-1, 3), kind)


SECTIONS = {
    "wells": Section(wells, grid(kind=list(SPREADS), count=[2, 4], named=[True, False]), 6),
    "series": Section(series, grid(kind=list(SPREADS), memory=[0.5, 0.9, 0.98, 0.995]), 5),
    "sessions": Section(series, grid(kind=["shift"], memory=[0.9, 0.995], sessions=[True]), 5),
}

if __name__ == "__main__":
    main("dependence", SECTIONS)
