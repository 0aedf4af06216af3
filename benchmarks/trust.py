"""The verdict and the automatic sizes."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from conditions import REAL, ROUGH, UNSEEN
from harness import SENSORS, TUNNEL_FACTORS, Section, data_file, fast_ica, grid, main

import pyrocrl as crl

ROWS = 5000
LEVELS = ["none", "affine", "blocks", "factors"]


def examine(seed: int, case: str) -> crl.diagnostics.Report:
    """Fit to 5,000 rows of 60 columns, and diagnose those. The seed also picks the number of factors and the noise."""
    rng, options = np.random.default_rng(seed), {"progress": False, "random_state": seed}
    d, noise = 2 + seed % 5, [0.02, 0.05, 0.1][seed % 3]
    setting: dict[str, Any] = {"num_columns": 60, "noise": noise, "random_state": seed}
    method, _, detail = case.partition(": ")
    if method == "support":
        sizes = {"low degree": (d, 1 + seed % 2), "few factors": (d, 2), "spare factor": (d + 1, 2)}
        law, true_dim = "correlated" if detail in sizes else detail, d + (detail == "few factors")
        degree = 2 + (detail == "low degree") * (seed % 2)
        X = crl.datasets.make_factors(ROWS, true_dim, law=law, degree=degree, **setting).X
        dim, degree = sizes.get(detail, (d, "auto"))
        # With nuisance, the factors that were asked for can be right without the rest. Section `some` scores that.
        options["nuisance_dim"] = 0 if detail == "few factors" else "auto"
        return crl.IndependentSupport(dim, degree=degree, **options).fit(X).diagnose(X)
    if method == "regimes":
        count = 1 if detail == "identical" else 3
        X = crl.datasets.make_switching(25, 200, min(d, 4), num_regimes=count, random_state=seed).X
        return crl.SwitchingDynamics(3 if count > 1 else 2 + seed % 2, **options).fit(X).diagnose(X)
    if method == "pairs":
        data = crl.datasets.make_pairs(ROWS // 2, d + 1, shared_dim=2, law="correlated", **setting)
        other = rng.permutation(data.X_other) if detail == "shuffled" else data.X_other
        return crl.PairedViews(d + 1, 2, **options).fit(data.X, other).diagnose(data.X, other)
    if method == "interventions":
        kind = detail if detail != "shuffled" else "hard"
        data, model = crl.datasets.make_interventions(ROWS // (d + 1), d, kind=kind, **setting), crl.Interventional(d)
    elif method == "domains":
        data = crl.datasets.make_domains(ROWS, d + 1, stable_dim=2, num_domains=8, law="scale_matched", **setting)
        model = crl.MultiDomain(d + 1, 2)
    else:
        data, model = crl.datasets.make_modulated(ROWS, d, num_domains=10, **setting), crl.AuxiliaryICA(d)
    env = rng.permutation(data.env) if detail in ("shuffled", "identical") else data.env
    return model.set_params(**options).fit(data.X, env).diagnose(data.X, env)


def broken(seed: int, case: str, true_level: str) -> dict:
    return {"overclaims": LEVELS.index(examine(seed, case).level) > LEVELS.index(true_level)}


def sound(seed: int, case: str, true_level: str) -> dict:
    level = LEVELS.index(examine(seed, case).level)
    return {"confirms": level == LEVELS.index(true_level), "overclaims": level > LEVELS.index(true_level)}


def rough(seed: int, condition: str) -> dict:
    """Counts of factors, judged on the training rows and scored on others. The baseline claims all of FastICA's."""
    study = (ROUGH | UNSEEN | REAL)[condition](seed)
    X, true, count = study.data.X, study.data.Z[-study.num_test :], study.num_test
    model = study.model.set_params(progress=False, random_state=seed).fit(**study.training)
    claimed = (model.diagnose(**study.training).factors["verdict"] == "identified").to_numpy()
    flat = X.reshape(len(X), -1).astype(float)
    best, peer = (
        np.abs(crl.metrics.match_factors(true, Z, study.correlation).matrix).max(0)
        for Z in (model.transform(X[-count:]), fast_ica(len(claimed), seed).fit(flat[:-count]).transform(flat[-count:]))
    )
    return {
        "factors": len(claimed),
        "claims": claimed.sum(),
        "false_claims": (claimed & (best < 0.9)).sum(),
        "weakest_claim": best[claimed].min(initial=1),
        "good": (best >= 0.97).sum(),
        "confirmed": (claimed & (best >= 0.97)).sum(),
        "fastica_false": (peer < 0.9).sum(),
    }


def some(seed: int, degree: int) -> dict:
    """One factor fewer than there are. A false claim correlates below 0.9 with every true factor."""
    d = 3 + seed % 4
    data = crl.datasets.make_factors(ROWS, d, degree=degree, num_columns=60, noise=0.05, random_state=seed)
    model = crl.IndependentSupport(d - 1, progress=False, random_state=seed).fit(data.X)
    claimed = (model.diagnose(data.X).factors["verdict"] == "identified").to_numpy()
    best = np.abs(crl.metrics.match_factors(data.Z, model.transform(data.X)).matrix).max(0)
    return {"factors": d - 1, "claims": claimed.sum(), "false_claims": (claimed & (best < 0.9)).sum()}


def many_factors(seed: int, size: tuple[int, int], law: str) -> dict:
    """The share of factors that are identified on the training rows and on as many fresh ones. Mixing is linear."""
    rng, (num_rows, d) = np.random.default_rng(seed), size
    X = getattr(rng, law)(size=(2 * num_rows, d)) @ rng.normal(size=(d, 168))
    X += 0.05 * X.std(0) * rng.normal(size=X.shape)
    start = time.perf_counter()
    model = crl.IndependentSupport(progress=False, random_state=seed).fit(X[:num_rows])
    fitted = time.perf_counter()
    training = model.diagnose(X[:num_rows])
    figures = {"fit_seconds": fitted - start, "diagnose_seconds": time.perf_counter() - fitted}
    reports = {"training": training, "fresh": model.diagnose(X[num_rows:])}
    return {**{name: (each.factors["verdict"] == "identified").mean() for name, each in reports.items()}, **figures}


def tunnel(seed: int) -> dict:
    table = pd.read_csv(data_file("light_tunnel.csv")).query("env == 'reference'").sample(frac=1, random_state=seed)
    X, true = table[SENSORS], table[TUNNEL_FACTORS][8000:]
    model = crl.IndependentSupport(5, progress=False, random_state=seed).fit(X[:8000])
    report, matching = model.diagnose(X[:8000]), crl.metrics.match_factors(true, model.transform(X[8000:]))
    found = report.factors.iloc[matching.estimated].reset_index().set_axis(TUNNEL_FACTORS)
    return {**(found["verdict"] == "identified"), "green_is_weakest": found["factor"]["green"] == report.weakest}


def auto(seed: int, d: int, degree: int) -> dict:
    """The sizes are settled before any training, so none is done."""
    X = crl.datasets.make_factors(ROWS, d, degree=degree, noise=0.05, random_state=10 * d + degree + 1000 * seed).X
    both, one = (crl.IndependentSupport(dim, init="random", max_steps=0, progress=False).fit(X) for dim in ("auto", d))
    return {"both": (both.latent_dim_, both.degree_) == (d, degree), "degree_alone": one.degree_ == degree}


def cost(seed: int, method: str) -> dict:
    """Run by itself, the first case also pays for importing matplotlib."""
    if method == "support":
        model, data = crl.IndependentSupport(6), [crl.datasets.make_factors(noise=0.05, random_state=seed).X]
    elif method == "regimes":
        model, data = crl.SwitchingDynamics(3), [crl.datasets.make_switching(100, 200, 5, random_state=seed).X]
    else:
        make = crl.datasets.make_domains if method == "domains" else crl.datasets.make_interventions
        simulation = make(noise=0.05, random_state=seed)
        model = crl.MultiDomain(6, 3) if method == "domains" else crl.Interventional(6)
        data = [simulation.X, simulation.env]
    start = time.perf_counter()
    model.set_params(progress=False, random_state=seed).fit(*data)
    fitted = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        model.diagnose(*data).to_html(Path(folder, "report.html"))
    seconds = time.perf_counter() - fitted
    return {"fit_seconds": fitted - start, "report_seconds": seconds, "ratio": seconds / (fitted - start)}


def cases(true_level: str, *names: str) -> list[dict[str, Any]]:
    return grid(case=names, true_level=[true_level])


BROKEN = [
    *cases("affine", *(f"support: {law}" for law in ("gaussian", "ball", "simplex", "triangle"))),
    *cases("none", "support: low degree", "support: few factors", "regimes: identical"),
    *cases("blocks", "support: spare factor"),
    *cases("affine", "interventions: shuffled", "auxiliary: shuffled", "pairs: shuffled", "domains: identical"),
]
SOUND = [
    *cases("factors", *(f"support: {law}" for law in ("uniform", "correlated", "discrete", "bell"))),
    *cases("factors", "interventions: hard", "interventions: perfect", "auxiliary", "regimes"),
    *cases("blocks", "domains", "pairs"),
]
SIZES = [(300, 12), (1000, 12), (1000, 30), (2000, 20), (5000, 30)]
SECTIONS = {
    "rough": Section(rough, grid(condition=list(ROUGH)), num_seeds=10),
    "unseen": Section(rough, grid(condition=list(UNSEEN)), num_seeds=10),
    "real": Section(rough, grid(condition=list(REAL)), num_seeds=3),
    "broken": Section(broken, BROKEN, num_seeds=10),
    "sound": Section(sound, SOUND, num_seeds=10),
    "some": Section(some, grid(degree=[1, 2]), num_seeds=4),
    "normal": Section(many_factors, grid(size=SIZES, law=["normal"]), num_seeds=4),
    "uniform": Section(many_factors, grid(size=SIZES, law=["uniform"]), num_seeds=4),
    "tunnel": Section(tunnel),
    "auto": Section(auto, grid(d=range(2, 11), degree=[1, 2, 3]), num_seeds=1),
    "cost": Section(cost, grid(method=["support", "interventions", "domains", "regimes"]), num_seeds=2),
}

if __name__ == "__main__":
    main("trust", SECTIONS)
