"""A whole perturbation screen, beside scVI and a truncated SVD. docs/benchmarks.md has the figures."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from harness import Section, apart, grid, main, peak_gb
from scipy import optimize, sparse
from sklearn.decomposition import TruncatedSVD

import pyrocrl as crl

NUM_FACTORS, NUM_GENES, NUM_PERTURBATIONS, NUM_TEST = 10, 2000, 100, 2000
EXCESS = 0.2


def make_screen(seed: int, kind: str = "perfect", times: int = 1) -> Iterator[anndata.AnnData]:
    """Held-out cells, then blocks of the training cells: 10,000 controls and 400 for each perturbation, ``times`` over.

    Each factor loads on a random tenth of the genes. The genes' levels put a third of the entries above zero.
    """
    rng, targets = np.random.default_rng(seed), [[k % NUM_FACTORS] for k in range(NUM_PERTURBATIONS)]
    sizes = {"rows_each": 400 * times + NUM_TEST // 125, "control_rows": 10_000 * times + NUM_TEST // 5}
    data = crl.datasets.make_interventions(
        latent_dim=NUM_FACTORS, kind=kind, targets=targets, num_columns=1, random_state=seed, **sizes
    )
    control = data.Z[data.env == "ctrl"]
    Z, loadings = (data.Z - control.mean(0)) / control.std(0), np.zeros((NUM_FACTORS, NUM_GENES))
    for row in loadings:
        row[rng.choice(NUM_GENES, NUM_GENES // 10, replace=False)] = rng.normal(0, 0.5, NUM_GENES // 10)
    levels, depths = rng.normal(size=NUM_GENES), rng.lognormal(0, 0.3, (len(Z), 1))

    def rates(rows: slice, level: float) -> np.ndarray:
        return depths[rows] * np.exp(level + levels + Z[rows] @ loadings)

    level = optimize.brentq(lambda at: ((1 + EXCESS * rates(slice(1000), at)) ** (-1 / EXCESS)).mean() - 2 / 3, -9, 9)
    ends = [0, *range(NUM_TEST, len(Z) + 1, 10_000)]
    for rows in map(slice, ends, ends[1:]):
        counts = rng.poisson(rng.gamma(1 / EXCESS, EXCESS * rates(rows, level))).astype(np.float32)
        obs = pd.DataFrame({"target": data.env[rows]}, [f"cell{i}" for i in range(rows.start, rows.stop)])
        yield anndata.AnnData(sparse.csr_matrix(counts), obs, obsm={"truth": Z[rows]})


def in_memory(seed: int, kind: str = "perfect") -> tuple[anndata.AnnData, anndata.AnnData]:
    test, *blocks = make_screen(seed, kind)
    return anndata.concat(blocks), test


def ours(cells: anndata.AnnData, seed: int) -> tuple[crl.Interventional, float]:
    start = time.perf_counter()
    model = crl.Interventional(likelihood="negative_binomial", progress=False, random_state=seed).fit(cells, "target")
    model.transform(cells)
    return model, time.perf_counter() - start


def svd(seed: int, kind: str) -> dict:
    """The SVD has 50 components, and its best ten are matched to the truth."""
    (cells, test), start = in_memory(seed, kind), time.perf_counter()
    baseline = TruncatedSVD(50, random_state=seed)
    baseline.fit_transform(cells.X.log1p())
    floor, (model, seconds) = time.perf_counter() - start, ours(cells, seed)
    return {
        "seconds": seconds,
        "svd_seconds": floor,
        "times_svd": seconds / floor,
        "latent_dim": model.latent_dim_,
        "mcc": crl.metrics.mcc(test.obsm["truth"], model.transform(test)),
        "svd_mcc": crl.metrics.mcc(test.obsm["truth"], baseline.transform(test.X.log1p())),
        "elbo": model.score(test, "target"),
    }


def scvi(seed: int) -> dict:
    """scVI trains for its default number of epochs, which takes most of an hour."""
    import scvi

    cells, test = in_memory(seed)
    start = time.perf_counter()
    scvi.settings.seed = seed
    scvi.model.SCVI.setup_anndata(cells)
    model = scvi.model.SCVI(cells)
    model.train(enable_progress_bar=False)
    model.get_latent_representation()
    seconds = time.perf_counter() - start
    theirs = {
        "scvi_seconds": seconds,
        "scvi_epochs": len(model.history["elbo_train"]),
        "scvi_mcc": crl.metrics.mcc(test.obsm["truth"], model.get_latent_representation(test)),
        "scvi_elbo": float(model.get_elbo(test)),
    }
    figures = apart(svd, seed, "perfect")
    return {**figures, **theirs, "times_faster": seconds / figures["seconds"]}


def from_file(path: Path, test: anndata.AnnData, seed: int) -> dict:
    model, seconds = ours(anndata.read_h5ad(path, backed="r"), seed)
    return {"seconds": seconds, "mcc": crl.metrics.mcc(test.obsm["truth"], model.transform(test)), "gb": peak_gb()}


def backed(seed: int) -> dict:
    """Each size is fitted from a backed file, in a process of its own, whose peak memory counts."""
    figures = {}
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            (test, *blocks), path = make_screen(seed, times=times), Path(folder, "cells.h5ad")
            anndata.concat(blocks).write_h5ad(path)
            del blocks
            figures |= {f"{name}_{times}x": value for name, value in apart(from_file, path, test, seed).items()}
    return {**figures, "ratio": figures["seconds_10x"] / figures["seconds_1x"]}


SECTIONS = {
    "svd": Section(svd, grid(kind=["perfect", "shift"]), num_seeds=2),
    "scvi": Section(scvi, num_seeds=1),
    "backed": Section(backed, num_seeds=1),
}

if __name__ == "__main__":
    main("screen", SECTIONS)
