"""Real recordings, and simulated ones with their troubles. docs/benchmarks.md has the figures.

Only the number of regimes is given. The baseline hmmlearn needs the extra: pip install ".[benchmark]".
"""

import time
from typing import Any

import numpy as np
import pandas as pd
from harness import Section, data_file, grid, main
from scipy.stats import ortho_group
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from switching import read_mocap

import pyrocrl as crl
from pyrocrl.datasets import make_switching


def accuracy(true: Any, found: Any) -> float:
    return crl.metrics.match_regimes(true, found).accuracy


def fit(count: Any, seed: int, X: Any, known: dict | None = None, **options: Any) -> crl.SwitchingDynamics:
    return crl.SwitchingDynamics(count, progress=False, random_state=seed, **options).fit(X, **known or {})


def baselines(seed: int, count: int, train: np.ndarray, test: np.ndarray) -> dict[str, np.ndarray]:
    from hmmlearn.hmm import GaussianHMM

    scale = StandardScaler().fit(train).transform
    starts = [GaussianHMM(count, "full", n_iter=50, random_state=3 * seed + i).fit(scale(train)) for i in range(3)]
    return {
        "hmmlearn": max(starts, key=lambda model: model.score(scale(train))).predict(scale(test)),
        "kmeans": make_pipeline(StandardScaler(), KMeans(count, n_init=5, random_state=seed)).fit(train).predict(test),
    }


def judged(seed: int, count: int, X: list, labels: list, scored: np.ndarray, known: Any = None, **options: Any) -> dict:
    """Fit the first recording, and score the ``scored`` steps of the second."""
    start = time.perf_counter()
    model = fit(count, seed, X[0], None if known is None else {"labels": known}, **options)
    seconds, path = time.perf_counter() - start, model.predict(X[1])[0]
    figures = {"accuracy": accuracy(labels[1][scored], path[scored]), "seconds": seconds}
    figures |= {"switches": np.count_nonzero(np.diff(path)), "true_switches": np.count_nonzero(np.diff(labels[1]))}
    figures["called_factors"] = model.diagnose(X[0]).level == "factors"
    if known is not None:
        return figures | {"by_name": np.mean(np.array(model.regime_names_)[path[scored]] == labels[1][scored])}
    peers = {} if options else baselines(seed, count, *X)
    return figures | {name: accuracy(labels[1][scored], found[scored]) for name, found in peers.items()}


def phone(seed: int, person: int, labelled: bool = False, **options: Any) -> dict:
    """The labelled steps are the first ten seconds of each activity."""
    data = dict(np.load(data_file("activities.npz")))
    own = data["user"] == np.unique(data["user"])[person]
    parts = [own & (data["sequence"] == each) for each in np.unique(data["sequence"][own])]
    X, labels = [data["X"][part] for part in parts], [data["label"][part] for part in parts]
    early = (pd.Series(labels[0]).groupby(labels[0]).cumcount() < 500) & (labels[0] >= 1) & (labels[0] <= 6)
    known = np.where(early, labels[0].astype(int), -1) if labelled else None
    return judged(seed, 6, X, labels, (labels[1] >= 1) & (labels[1] <= 6), known, **options)


def office(seed: int, **options: Any) -> dict:
    table = pd.read_csv(data_file("occupancy.csv"))
    parts = [table[table["sequence"] == each] for each in (1, 2)]
    X, labels = [part.iloc[:, :5].to_numpy() for part in parts], [part["occupied"].to_numpy() for part in parts]
    return judged(seed, 2, X, labels, labels[1] >= 0, **options)


def mocap(seed: int) -> dict:
    """Scored on the fitted steps, as no two takes hold the same exercises."""
    sequences, labels = read_mocap()
    model, X = fit(12, seed, sequences), np.concatenate(sequences)
    figures = {name: accuracy(labels, found) for name, found in baselines(seed, 12, X, X).items()}
    called = model.diagnose(sequences).level == "factors"
    return {"accuracy": accuracy(labels, model.predict(sequences)), "called_factors": called, **figures}


def follow(regimes: np.ndarray, rng: np.random.Generator, apart: float = 1.0) -> np.ndarray:
    """Three variables under stable linear dynamics, along paths of shape ``(sequences, steps)``."""
    count, X = regimes.max() + 1, 0.5 * rng.normal(size=(*regimes.shape, 3))
    slopes, levels = ortho_group.rvs(3, count + 1, rng), rng.normal(size=(count, 3))
    slopes = 0.7 * (apart * slopes[1:] + (1 - apart) * slopes[0])
    for step, now in enumerate(regimes.T[1:], 1):
        X[:, step] += np.einsum("ni,nij->nj", X[:, step - 1], slopes[now]) + 0.5 * apart * levels[now]
    return X


def troubles(seed: int, trouble: str) -> dict:
    """Ten of forty sequences are held out. The baseline is the plain model, with nothing left to choose."""
    rng, data = np.random.default_rng(seed), make_switching(40, 300, 3, random_state=seed)
    X, spread = data.X.copy(), data.X.std((0, 1))
    if trouble in ("offsets", "gains"):
        X = X * np.exp(0.3 * (trouble == "gains") * rng.normal(size=(40, 1, 3))) + spread * rng.normal(size=(40, 1, 3))
    elif trouble == "glitches":
        X += 20 * spread * rng.normal(size=X.shape) * (rng.random(X.shape) < 0.003)
    elif trouble == "rounded":
        X = np.round(2 * X / spread)
    elif trouble == "stuck":
        for sequence, start, column in rng.integers((40, 280, 3), size=(40, 3)):
            X[sequence, start : start + 20, column] = X[sequence, start, column]
    elif trouble == "collinear":
        X = np.concatenate([X, X[..., :1] - 2 * X[..., 1:2]], 2)
    models = {"accuracy": fit(3, seed, X[:30]), "plain": fit(3, seed, X[:30], lags=1, shrinkage=1)}
    figures = {name: accuracy(data.regimes[30:], model.predict(X[30:])) for name, model in models.items()}
    return figures | {f"{name}_confirmed": model.diagnose(X[:30]).level == "factors" for name, model in models.items()}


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
    rng, data = np.random.default_rng(seed), make_switching(60, 200, 2, random_state=seed)
    X = rng.poisson(
        mean_count * np.exp((data.Z - data.Z.mean((0, 1))) / data.Z.std((0, 1)) @ rng.normal(0, 0.4, (2, 60)))
    )
    model, plain = (
        fit(3, seed, X[:50], latent_dim="auto", likelihood="poisson"),
        fit(3, seed, np.log1p(X[:50]), latent_dim=2),
    )
    return {
        "f1": crl.metrics.regime_f1(data.regimes[50:], model.predict(X[50:])),
        "latent_dim": model.latent_dim_,
        "normal": crl.metrics.regime_f1(data.regimes[50:], plain.predict(np.log1p(X[50:]))),
    }


def null(seed: int, kind: str) -> dict:
    noise = np.random.default_rng(seed).normal(size=(6000, 3))
    smooth = pd.DataFrame(noise).rolling(20, min_periods=1).mean().ewm(span=10).mean()
    X = {"noise": noise, "walk": noise.cumsum(0), "smooth": smooth, "rounded walk": (noise.cumsum(0) / 3).round()}[kind]
    return {"claims": (fit(3, seed, X).diagnose(X).factors["verdict"] == "identified").sum()}


SECTIONS = {
    "phone": Section(phone, grid(person=range(3)), 3),
    "labelled": Section(phone, grid(person=range(3), labelled=[True]), 1),
    "office": Section(office, num_seeds=3),
    "mocap": Section(mocap, num_seeds=20),
    "plain_phone": Section(phone, grid(person=range(3), lags=[1]), 1),
    "plain_office": Section(office, grid(lags=[1]), 1),
    "troubles": Section(
        troubles, grid(trouble=["none", "offsets", "gains", "glitches", "rounded", "stuck", "collinear"]), 3
    ),
    "rare": Section(rare, grid(share=[0.03]), 10),
    "durations": Section(durations, grid(law=["poisson", "gamma", "geometric"]), 3),
    "counts": Section(counts, grid(mean_count=[2, 10]), 3),
    "null": Section(null, grid(kind=["noise", "walk", "smooth", "rounded walk"]), 3),
}

if __name__ == "__main__":
    main("recordings", SECTIONS)
