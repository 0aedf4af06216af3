"""Real recordings, and simulated ones with their troubles. docs/benchmarks.md has the figures.

Only the number of regimes is given. The baseline hmmlearn needs the extra: pip install ".[benchmark]".
"""

import time
from typing import Any

import numpy as np
import pandas as pd
import recording_data as data
from harness import Section, grid, main
from recording_data import Task, follow
from sklearn.metrics import adjusted_rand_score

import pyrocrl as crl
from pyrocrl.datasets import make_switching

REAL = {"muscles": data.muscles, "bees": data.bees, "office": data.office, "mocap": data.mocap}
REAL |= {f"phone {person}": lambda person=person: data.phone(person) for person in range(3)}


def fit(count: Any, seed: int, X: Any, known: dict | None = None, **options: Any) -> crl.SwitchingDynamics:
    return crl.SwitchingDynamics(count, progress=False, random_state=seed, **options).fit(X, **known or {})


def judged(seed: int, task: Task, count: Any = None, known: dict | None = None, **options: Any) -> dict:
    start = time.process_time()
    model = fit(count or task.count, seed, task.train, known, **options)
    seconds, path, scored = time.process_time() - start, np.hstack(model.predict(task.test)), task.labels >= 0
    return {
        "accuracy": task.accuracy(path),
        "rand_index": adjusted_rand_score(task.labels[scored], path[scored]),
        "regimes": model.num_regimes_,
        "switches": np.count_nonzero(np.diff(path)),
        "true_switches": np.count_nonzero(np.diff(task.labels)),
        "claims": (model.diagnose(task.train).factors["verdict"] == "identified").sum(),
        "cpu_seconds": seconds,
    }


def real(seed: int, name: str, count: Any = None) -> dict:
    return judged(seed, REAL[name](), count)


def baselines(seed: int, name: str) -> dict:
    task, figures = REAL[name](), {}
    for method in (data.gaussian_hmm, data.k_means, data.supervised):
        start = time.process_time()
        figures[method.__name__] = task.accuracy(method(task, seed))
        figures[f"{method.__name__}_cpu_seconds"] = time.process_time() - start
    return figures


def other_phones(seed: int, change: str, person: int) -> dict:
    return judged(seed, data.phone(person, change, seed))


def labelled(seed: int, person: int) -> dict:
    """The labelled steps are the first ten seconds of each activity."""
    task = data.phone(person)
    early = pd.Series(task.train_labels).groupby(task.train_labels).cumcount() < 500
    return judged(seed, task, known={"labels": np.where(early, task.train_labels, -1)})


def troubles(seed: int, trouble: str) -> dict:
    """The baseline is the plain model, with nothing left to choose."""
    task = data.subjects(4, seed) if trouble == "unshared regimes" else data.flawed(trouble, seed)
    ours, plain = judged(seed, task), judged(seed, task, lags=1, shrinkage=1)
    return {"accuracy": ours["accuracy"], "claims": ours["claims"], "plain": plain["accuracy"]}


def rare(seed: int, share: float) -> dict:
    """Two usual regimes, and a third that holds this ``share`` of the steps."""
    rng = np.random.default_rng(seed)
    visits = np.where(rng.random(1000) < share, 2, np.arange(1000) % 2)
    regimes = visits.repeat(rng.geometric(1 / 20, 1000))[:12_000].reshape(24, 500)
    model = fit("auto", seed, (X := follow(regimes, rng))[:16])
    path, unusual = np.array(model.predict(X[16:])), regimes[16:] == 2
    overlaps = [2 * (unusual & (path == k)).sum() / max(1, unusual.sum() + (path == k).sum()) for k in np.unique(path)]
    return {"found": max(overlaps) > 0.8, "regimes": model.num_regimes_}


def durations(seed: int, law: str) -> dict:
    """Regimes that are hard to tell apart. The error is the Kolmogorov distance from a visit's true law."""
    rng, means = np.random.default_rng(seed), np.array([15, 25, 40])

    def draw(mean: np.ndarray) -> np.ndarray:
        laws = {"poisson": rng.poisson(mean), "gamma": rng.gamma(5, mean / 5), "geometric": rng.geometric(1 / mean)}
        return np.rint(laws[law]).astype(int).clip(1)

    visits = rng.integers(1, 3, 2000).cumsum() % 3
    regimes = visits.repeat(draw(means[visits]))[:24_000].reshape(12, 2000)
    model = fit(3, seed, (X := follow(regimes, rng, 0.7))[:9])
    matching, steps = crl.metrics.match_regimes(regimes[9:], model.predict(X[9:])), np.arange(1, 400)
    true = [(draw(np.full(20_000, mean))[:, None] <= steps).mean(0) for mean in means]
    ours = [model.duration_laws_[matching.pairs[k]] for k in range(3)]
    return {
        "error": np.mean([np.abs(fitted.cdf(steps) - cdf).max() for fitted, cdf in zip(ours, true, strict=True)]),
        "geometric_error": np.mean(
            [np.abs(1 - (1 - 1 / m) ** steps - cdf).max() for m, cdf in zip(means, true, strict=True)]
        ),
        "accuracy": matching.accuracy,
    }


def counts(seed: int, mean_count: float) -> dict:
    """A state of 2 dimensions behind 60 Poisson columns. The baseline is the normal likelihood on their logs."""
    rng, truth = np.random.default_rng(seed), make_switching(60, 200, 2, random_state=seed)
    X = rng.poisson(
        mean_count * np.exp((truth.Z - truth.Z.mean((0, 1))) / truth.Z.std((0, 1)) @ rng.normal(0, 0.4, (2, 60)))
    )
    model, plain = (
        fit(3, seed, X[:50], latent_dim="auto", likelihood="poisson"),
        fit(3, seed, np.log1p(X[:50]), latent_dim=2),
    )
    return {
        "f1": crl.metrics.regime_f1(truth.regimes[50:], model.predict(X[50:])),
        "latent_dim": model.latent_dim_,
        "normal": crl.metrics.regime_f1(truth.regimes[50:], plain.predict(np.log1p(X[50:]))),
    }


def null(seed: int, kind: str) -> dict:
    return {"claims": judged(seed, data.no_regimes(kind, seed))["claims"]}


TROUBLES = ["none", "offsets", "gains", "unshared regimes", "glitches", "rounded", "stuck", "collinear"]
SECTIONS = {
    "real": Section(real, grid(name=list(REAL)), 3),
    "baselines": Section(baselines, grid(name=list(REAL)), 1),
    "auto": Section(real, grid(name=list(REAL), count=["auto"]), 1),
    "phones": Section(other_phones, grid(change=["rotated", "25 Hz", "100 Hz", "second half"], person=range(3)), 3),
    "labelled": Section(labelled, grid(person=range(3)), 1),
    "troubles": Section(troubles, grid(trouble=TROUBLES), 3),
    "rare": Section(rare, grid(share=[0.03]), 10),
    "durations": Section(durations, grid(law=["poisson", "gamma", "geometric"]), 3),
    "counts": Section(counts, grid(mean_count=[2, 10]), 3),
    "null": Section(null, grid(kind=["noise", "walk", "smooth", "rounded walk"]), 3),
    "identity": Section(null, grid(kind=["identity"]), 20),
}

if __name__ == "__main__":
    main("recordings", SECTIONS)
