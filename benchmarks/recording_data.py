"""Recordings with known regimes, real and simulated, and the baselines that they are compared with."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from harness import data_file
from scipy.signal import resample_poly
from scipy.stats import ortho_group
from sklearn.cluster import KMeans
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl
from pyrocrl.datasets import make_switching


class Task(NamedTuple):
    """Fit ``train`` with ``count`` regimes, and score ``test``. ``labels`` has its steps' regimes, -1 if unknown.

    ``window`` is the baselines' window, in steps. ``train_labels`` serve only the supervised ceiling.
    """

    count: int
    train: list[np.ndarray]
    test: list[np.ndarray]
    labels: np.ndarray
    window: int
    train_labels: np.ndarray | None = None

    def accuracy(self, path: Any) -> float:
        known = self.labels >= 0
        return crl.metrics.match_regimes(self.labels[known], np.hstack(path)[known]).accuracy


def phone(person: int, change: str = "none", seed: int = 0) -> Task:
    """A person's first recording is fitted and the second scored. ``change`` imitates another phone.

    A second half has three kinds of walking, and unlabelled pauses between them, which count as a fourth regime.
    """
    data = dict(np.load(data_file("activities.npz")))
    own = data["user"] == np.unique(data["user"])[person]
    parts = [own & (data["sequence"] == each) for each in np.unique(data["sequence"][own])]
    X, labels = [data["X"][part].astype(float) for part in parts], [data["label"][part].astype(int) for part in parts]
    window = 50
    if change == "rotated":
        rotation = ortho_group.rvs(3, random_state=10 * seed + person)
        X = [each @ rotation for each in X]
    elif change == "25 Hz":
        X = [resample_poly(each, 1, 2, padtype="line") for each in X]
        labels, window = [each[::2] for each in labels], 25
    elif change == "100 Hz":
        X = [resample_poly(each, 2, 1, padtype="line") for each in X]
        labels, window = [each.repeat(2) for each in labels], 100
    elif change == "second half":
        X, labels = ([each[len(each) // 2 :] for each in part] for part in (X, labels))
    labels = [np.where((each >= 1) & (each <= 6), each, -1) for each in labels]
    return Task(4 if change == "second half" else 6, X[:1], X[1:], labels[1], window, labels[0])


def office() -> Task:
    table = pd.read_csv(data_file("occupancy.csv"))
    parts = [table[table["sequence"] == each] for each in (1, 2)]
    X, labels = [part.iloc[:, :5].to_numpy() for part in parts], [part["occupied"].to_numpy() for part in parts]
    return Task(2, X[:1], X[1:], labels[1], 15, labels[0])


def mocap() -> Task:
    """Scored on the fitted steps, as no two takes hold the same exercises."""
    return _whole("mocap6.csv", "sequence", "label", ["t"], 15)


def muscles() -> Task:
    """Scored on the fitted steps, as each gesture is in one take."""
    return _whole("emg.csv", "take", "gesture", [], 50)


def bees() -> Task:
    """All six dances are fitted. The last three have phases, which are model-labelled from the makers' changepoints."""
    return _whole("bees.csv", "bee", "phase", ["changepoint"], 9)


def salsa(fold: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Dances to fit, and a fifth of them to score, with both partners of each. Joints are relative to the hip."""
    table = pd.read_csv(data_file("cmu_salsa.csv"))
    held, joints = table["sequence"].str[-2:].astype(int) % 15 % 5 == fold % 5, table.filter(regex="^(?!t$|hip|seq)")
    train, test = ([dance.to_numpy() for _, dance in joints[part].groupby(table["sequence"])] for part in (~held, held))
    return train, test


def _whole(name: str, sequence: str, label: str, unused: list[str], window: int) -> Task:
    table = pd.read_csv(data_file(name))
    readings = table.drop(columns=[sequence, label, *unused])
    X = [part.to_numpy(float) for _, part in readings.groupby(table[sequence], sort=False)]
    labels = pd.factorize(table[label])[0]
    return Task(int(labels.max()) + 1, X, X, labels, window)


def follow(regimes: np.ndarray, rng: np.random.Generator, apart: float = 1.0) -> np.ndarray:
    """Three variables under stable linear dynamics, along paths of shape ``(sequences, steps)``."""
    count, X = regimes.max() + 1, 0.5 * rng.normal(size=(*regimes.shape, 3))
    slopes, levels = ortho_group.rvs(3, count + 1, rng), rng.normal(size=(count, 3))
    slopes = 0.7 * (apart * slopes[1:] + (1 - apart) * slopes[0])
    for step, now in enumerate(regimes.T[1:], 1):
        X[:, step] += np.einsum("ni,nij->nj", X[:, step - 1], slopes[now]) + 0.5 * apart * levels[now]
    return X


def flawed(flaw: str, seed: int) -> Task:
    """Neural dynamics, of which ten of forty sequences are held out."""
    rng, data = np.random.default_rng(seed), make_switching(40, 300, 3, random_state=seed)
    X, spread = data.X.copy(), data.X.std((0, 1))
    if flaw in ("offsets", "gains"):
        X = X * np.exp(0.3 * (flaw == "gains") * rng.normal(size=(40, 1, 3))) + spread * rng.normal(size=(40, 1, 3))
    elif flaw == "glitches":
        X += 20 * spread * rng.normal(size=X.shape) * (rng.random(X.shape) < 0.003)
    elif flaw == "rounded":
        X = np.round(2 * X / spread)
    elif flaw == "stuck":
        for sequence, start, column in rng.integers((40, 280, 3), size=(40, 3)):
            X[sequence, start : start + 20, column] = X[sequence, start, column]
    elif flaw == "collinear":
        X = np.concatenate([X, X[..., :1] - 2 * X[..., 1:2]], 2)
    return _split(X, data.regimes, 30)


def subjects(count: int, seed: int) -> Task:
    """Sixteen subjects with gains and offsets, of whom four are held out.

    All show the first two regimes, and every other subject also one of the rest. With one, only identity differs.
    """
    rng, paths = np.random.default_rng(seed), []
    for subject in range(16):
        shown = [0, 1][:count] + [2 + subject // 2 % max(1, count - 2)] * (count > 2 and subject % 2 == 0)
        visits = rng.integers(1, max(2, len(shown)), 100).cumsum() % len(shown)
        paths.append(np.array(shown)[visits].repeat(rng.geometric(1 / 30, 100))[:500])
    X = follow(regimes := np.array(paths), rng)
    X = X * np.exp(0.3 * rng.normal(size=(16, 1, 3))) + X.std((0, 1)) * rng.normal(size=(16, 1, 3))
    return _split(X, regimes, 12)


def no_regimes(kind: str, seed: int) -> Task:
    """Three regimes are asked for where there is one."""
    if kind == "identity":
        return subjects(1, seed)._replace(count=3)
    noise = np.random.default_rng(seed).normal(size=(6000, 3))
    smooth = pd.DataFrame(noise).rolling(20, min_periods=1).mean().ewm(span=10).mean().to_numpy()
    X = {"noise": noise, "walk": noise.cumsum(0), "smooth": smooth, "rounded walk": (noise.cumsum(0) / 3).round()}[kind]
    return Task(3, [X], [X], np.zeros(len(X), int), 9)


def _split(X: np.ndarray, regimes: np.ndarray, count: int) -> Task:
    return Task(
        int(regimes.max()) + 1, list(X[:count]), list(X[count:]), regimes[count:].ravel(), 5, regimes[:count].ravel()
    )


def window_features(sequences: list[np.ndarray], window: int) -> np.ndarray:
    """The mean and the log standard deviation of each column, in the window around each step."""
    rolling = [pd.DataFrame(each).rolling(window, center=True, min_periods=2) for each in sequences]
    floor = 0.01 * np.concatenate(sequences).std(0)
    return np.concatenate([np.hstack([each.mean(), np.log(each.std() + floor)]) for each in rolling])


def k_means(task: Task, seed: int) -> np.ndarray:
    model = make_pipeline(StandardScaler(), KMeans(task.count, n_init=5, random_state=seed))
    return model.fit(window_features(task.train, task.window)).predict(window_features(task.test, task.window))


def gaussian_hmm(task: Task, seed: int, num_starts: int = 5) -> np.ndarray:
    """hmmlearn's best start. It needs the extra: pip install ".[benchmark]"."""
    from hmmlearn.hmm import GaussianHMM

    scale = StandardScaler().fit(np.concatenate(task.train)).transform
    train, test = ((scale(np.concatenate(part)), list(map(len, part))) for part in (task.train, task.test))
    starts = [
        GaussianHMM(task.count, "full", n_iter=100, random_state=seed * num_starts + i) for i in range(num_starts)
    ]
    return max((each.fit(*train) for each in starts), key=lambda model: model.score(*train)).predict(*test)


def supervised(task: Task, seed: int) -> np.ndarray:
    """Trees that are shown the truth. Where the fitted steps are scored, they are cross-validated over stretches."""

    def features(sequences: list[np.ndarray]) -> np.ndarray:
        changes = [np.diff(each, axis=0, prepend=each[:1]) for each in sequences]
        return np.hstack([np.concatenate(sequences), *(window_features(x, task.window) for x in (sequences, changes))])

    trees, test = ExtraTreesClassifier(30, min_samples_leaf=3, random_state=seed), features(task.test)
    if task.train_labels is not None:
        known = task.train_labels >= 0
        return trees.fit(features(task.train)[known], task.train_labels[known]).predict(test)
    known, path = np.flatnonzero(task.labels >= 0), np.zeros(len(test), int)
    folds = GroupKFold(4).split(known, groups=known // (4 * task.window))
    path[known] = cross_val_predict(trees, test[known], task.labels[known], cv=folds)
    return path
