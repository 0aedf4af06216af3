"""Speed against the published recipe, and large data."""

import tempfile
import threading
import time
from copy import deepcopy
from pathlib import Path

import numpy as np
import psutil
import pyro
import torch
from harness import Section, apart, grid, main, peak_gb
from plain_torch import published_seconds, seconds_a_step, support_loss
from sklearn.decomposition import PCA

import pyrocrl as crl


def timed_fit(X: np.ndarray, seed: int, d: int = 6) -> tuple[crl.IndependentSupport, float]:
    start = time.perf_counter()
    model = crl.IndependentSupport(d, degree=2, progress=False, random_state=seed).fit(X)
    return model, time.perf_counter() - start


def recipe(seed: int) -> dict:
    """The first fit of a process also pays for what torch imports on its first optimiser."""
    train, test = crl.datasets.make_factors(15_000, 6, random_state=seed).split(5000)
    model, seconds = timed_fit(train.X, seed)
    baseline = published_seconds(model.prepare(train.X)["x"], 6)
    mcc = crl.metrics.mcc(test.Z, model.transform(test.X))
    return {"mcc": mcc, "seconds": seconds, "recipe_seconds": baseline, "ratio": baseline / seconds}


def step(seed: int) -> dict:
    """Both sides take whole steps of fused Adam at batch 512, in turns, and the best of five rounds counts."""
    X = crl.datasets.make_factors(noise=0.05, random_state=seed).X
    ours = timed_fit(X, seed)[0]
    ours.guide_.refines = "gaps"  # as it is during training
    plain, x, objective = (
        deepcopy(ours),
        ours.prepare(X)["x"][:512],
        crl.inference.PenalizedELBO(ours.model_, ours.guide_),
    )
    sides = [(lambda: objective(x)["loss"], ours), (lambda: support_loss(plain, x), plain)]
    with pyro.validation_enabled(False):
        losses = [float(np.mean([loss().item() for _ in range(50)])) for loss, _ in sides]
        weights = [torch.nn.ModuleList([side.model_, side.guide_]).parameters() for _, side in sides]
        optimizers = [torch.optim.Adam(each, 1e-6, fused=True) for each in weights]
        rounds = [
            [seconds_a_step(side[0], adam, 40) for side, adam in zip(sides, optimizers, strict=True)] for _ in range(5)
        ]
    pyro_ms, plain_ms = 1000 * np.min(rounds, 0)
    return {"ms": pyro_ms, "plain_ms": plain_ms, "ratio": pyro_ms / plain_ms, "loss_difference": losses[0] - losses[1]}


def rows(seed: int) -> dict:
    train, test = crl.datasets.make_factors(505_000, 6, noise=0.05, random_state=seed).split(5000)
    timed_fit(train.X[:1000], seed)  # pays for the imports
    (_, few), (model, many) = timed_fit(train.X[:50_000], seed), timed_fit(train.X, seed)
    mcc = crl.metrics.mcc(test.Z, model.transform(test.X))
    return {"seconds_50k": few, "seconds_500k": many, "ratio": many / few, "mcc": mcc}


def mapped(seed: int, num_rows: int = 1_000_000, num_columns: int = 500) -> dict:
    """``gb`` is the peak, sampled every 10 ms, of the resident memory that no file backs. It needs Linux."""
    rng, first = (
        np.random.default_rng(seed),
        crl.datasets.make_factors(5000, num_columns=num_columns, random_state=seed),
    )
    Z, peak, done = crl.datasets.make_factors(num_rows, num_columns=1, random_state=seed + 1).Z, [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            memory = psutil.Process().memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)

    with tempfile.TemporaryDirectory() as folder:
        X = np.lib.format.open_memmap(Path(folder, "X.npy"), "w+", np.float32, (num_rows, num_columns))
        for start in range(0, num_rows, 10_000):
            block = first.mixing(Z[start : start + 10_000])
            X[start : start + 10_000] = block + 0.05 * first.X.std(0) * rng.standard_normal(block.shape, np.float32)
        X.flush()
        X = np.load(Path(folder, "X.npy"), mmap_mode="r")
        threading.Thread(target=watch, daemon=True).start()
        (model, seconds), start = timed_fit(X[:-5000], seed), time.perf_counter()
        found = model.transform(X)
        figures = {"fit_seconds": seconds, "transform_seconds": time.perf_counter() - start, "gb": peak[0] / 1e9}
        model.diagnose(X), model.to_arviz(X)
        done.set()
    return {**figures, "gb_with_diagnostics": peak[0] / 1e9, "mcc": crl.metrics.mcc(Z[-5000:], found[-5000:])}


def large(seed: int, d: int, columns: int, rows: int) -> dict:
    train, test = crl.datasets.make_factors(rows + 1000, d, num_columns=columns, noise=0.05, random_state=seed).split(
        1000
    )
    model, seconds = timed_fit(train.X, seed, d)
    return {"mcc": crl.metrics.mcc(test.Z, model.transform(test.X)), "seconds": seconds, "peak_gb": peak_gb()}


def _fit_wide(path: Path, seed: int) -> dict:
    X, start = np.load(path), time.perf_counter()
    model = crl.IndependentSupport(progress=False, random_state=seed).fit(X)
    figures = {"seconds": time.perf_counter() - start, "peak_gb": peak_gb(), "latent_dim": model.latent_dim_}
    return {**figures, "model": model}


def wide(seed: int) -> dict:
    """500 rows of 100,000 columns, with automatic sizes. The fit has a process of its own, whose peak memory counts."""
    train, test = crl.datasets.make_factors(700, 4, num_columns=100_000, noise=0.05, random_state=seed).split(200)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "X.npy"), train.X)
        figures = apart(_fit_wide, path, seed)
    mcc, start = crl.metrics.mcc(test.Z, figures.pop("model").transform(test.X)), time.perf_counter()
    pca = PCA(4, random_state=seed).fit(train.X)
    baseline = {"pca_seconds": time.perf_counter() - start, "pca_mcc": crl.metrics.mcc(test.Z, pca.transform(test.X))}
    return {**figures, "mcc": mcc, **baseline}


def _fit_screen(seed: int, rows: int, columns: int, labels: int) -> dict:
    targets = [[k % 4] for k in range(labels)]
    shape = {"num_columns": columns, "noise": 0.05, "control_rows": rows // 5, "random_state": seed}
    data = crl.datasets.make_interventions(rows // labels, 4, targets=targets, **shape)
    start = time.process_time()
    crl.Interventional(progress=False, random_state=seed).fit(data.X, data.env)
    return {"seconds": time.process_time() - start, "gb": peak_gb()}


def tenfold(seed: int) -> dict:
    """Default fits of experiments, each in a process of its own. The figures are ratios to the smallest."""
    sizes = {"rows": 10_000, "columns": 100, "labels": 20}
    first, figures = apart(_fit_screen, seed, *sizes.values()), {}
    for name, size in sizes.items():
        more = apart(_fit_screen, seed, *(sizes | {name: 10 * size}).values())
        figures |= {f"{name}_{cost}": more[cost] / first[cost] for cost in first}
    return figures


def seeds(seed: int) -> dict:
    train, test = crl.datasets.make_factors(12_000, 6, random_state=seed).split(2000)
    model = crl.IndependentSupport(6, progress=False, random_state=seed).fit(train.X)
    return {"mcc": crl.metrics.mcc(test.Z, model.transform(test.X))}


SECTIONS = {
    "recipe": Section(recipe, num_seeds=3),
    "step": Section(step),
    "rows": Section(rows, num_seeds=1),
    "mapped": Section(mapped, num_seeds=1),
    "large": Section(
        large, [*grid(d=[20], columns=[500], rows=[10_000]), *grid(d=[6], columns=[20_000], rows=[5000])], 2
    ),
    "wide": Section(wide, num_seeds=2),
    "tenfold": Section(tenfold, num_seeds=1),
    "seeds": Section(seeds, num_seeds=100),
}

if __name__ == "__main__":
    main("scale", SECTIONS)
