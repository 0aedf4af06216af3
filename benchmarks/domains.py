"""MultiDomain, AuxiliaryICA and PairedViews."""

import time
from typing import Any

import numpy as np
import pandas as pd
from harness import SENSORS, Section, cost, data_file, fast_ica, grid, main
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl


def blocks(seed: int, d: int = 6, degree: int = 2, domains: int = 16, law: str = "dynamic", **options: Any) -> dict:
    """``floor`` is the R²_U of the true stable factors; ``reverse`` goes from our other columns to the stable ones."""
    columns = 2 * d if degree == 1 else 200
    data = crl.datasets.make_domains(
        15_000, d, num_domains=domains, law=law, degree=degree, num_columns=columns, random_state=seed
    )
    (train, test), size = data.split(5000), data.stable_dim
    model = crl.MultiDomain(d, **{"stable_dim": size, **options}, degree=degree, progress=False, random_state=seed)
    Z = model.fit(train.X, train.env).transform(test.X)
    return {
        **crl.metrics.block_r2(test.Z, Z, size)._asdict(),
        "floor": crl.metrics.block_r2(test.Z, test.Z, size).unstable,
        "reverse": crl.metrics.affine_r2(test.Z[:, :size], Z[:, size:]),
    }


def auto(seed: int, d: int, domains: int, law: str) -> dict:
    size = 1 + seed % (d - 1)
    data = crl.datasets.make_domains(10_000, d, stable_dim=size, num_domains=domains, law=law, random_state=seed)
    return {"right": crl.MultiDomain(d, progress=False, random_state=seed).fit(data.X, data.env).stable_dim_ == size}


def tunnel(seed: int) -> dict:
    table = pd.read_csv(data_file("light_tunnel.csv"))
    train = table.sample(frac=0.8, random_state=seed)
    test = table.drop(train.index)
    model = crl.MultiDomain(5, 2, progress=False, random_state=seed).fit(train[SENSORS], train["env"])
    scores = crl.metrics.block_r2(test[["pol_1", "pol_2", "red", "green", "blue"]], model.transform(test[SENSORS]), 2)
    return {"polarisers": scores.stable, "colours": scores.unstable}


def auxiliary(seed: int, mixing: str) -> dict:
    train, test = crl.datasets.make_modulated(15_000, 5, mixing=mixing, random_state=seed).split(5000)
    model = crl.AuxiliaryICA(5, decoder=mixing, progress=False, random_state=seed).fit(train.X, train.env)
    ica = fast_ica(5, seed).fit(train.X)
    return {
        "mcc": crl.metrics.mcc(test.Z, model.transform(test.X)),
        "fastica": crl.metrics.mcc(test.Z, ica.transform(test.X)),
    }


def timed(model: Any, X: np.ndarray, env: np.ndarray) -> dict:
    start = time.perf_counter()
    model.fit(X, env)
    return {"seconds": time.perf_counter() - start}


def pca(count: int, X: np.ndarray) -> Any:
    return make_pipeline(StandardScaler(), PCA(count)).fit(X)


def labelled(law: str, num_rows: int, seed: int, **options: Any) -> tuple[Any, Any]:
    """A simulation, and the estimator for it with its defaults."""
    options = {"num_columns": 100, "noise": 0.02, "random_state": seed, **options}
    if law == "modulated":
        return crl.datasets.make_modulated(num_rows, 5, **options), crl.AuxiliaryICA(progress=False, random_state=seed)
    return crl.datasets.make_domains(num_rows, 6, law=law, **options), crl.MultiDomain(
        progress=False, random_state=seed
    )


def recovered(model: Any, data: Any, train: np.ndarray, **tests: np.ndarray) -> dict:
    """The block's R² beside that of as many principal components, or the MCC beside FastICA's."""
    size, figures = data.stable_dim, timed(model, data.X[train], data.env[train])
    peer = pca(size, data.X[train]) if size else fast_ica(data.Z.shape[1], 0).fit(data.X[train])
    for name, rows in tests.items():
        ours, theirs = model.transform(data.X[rows]), peer.transform(data.X[rows])
        for key, Z in ((name, ours[:, : max(1, model.stable_dim_)] if size else ours), (f"peer_{name}", theirs)):
            figures[key] = crl.metrics.affine_r2(data.Z[rows, :size], Z) if size else crl.metrics.mcc(data.Z[rows], Z)
    return figures


def sensors(seed: int, law: str, degree: int, trouble: float = 0.3) -> dict:
    """16 domains are fitted. The last two are unseen, and are scored together."""
    data, model = labelled(law, 13_500, seed, num_domains=18, degree=degree)
    data = crl.datasets.make_miscalibrated(data, gain=trouble, offset=trouble, random_state=seed)
    known, late = data.env < 16, np.arange(13_500) >= 11_250
    figures = recovered(model, data, known & ~late, seen=known & late, unseen=~known)
    return {**figures, "calibrated": hasattr(model, "gains_")}


def small(seed: int, law: str, degree: int) -> dict:
    """400 labels of three rows are fitted, and two more rows of each are scored."""
    data, model = labelled(law, 2000, seed, num_domains=400, degree=degree)
    train = pd.Series(data.env).groupby(data.env).cumcount().to_numpy() < 3
    return recovered(model, data, train, score=~train)


def faint(seed: int, factor: str, nuisance: str) -> dict:
    """R² of a factor with 0.3% of the variance: from the stable block, or from all factors if it is unstable."""
    tail, stable = 1 / np.arange(1, 21), factor == "stable"
    shares = [0.05, 0.003, 0.7, 0.047] if stable else [0.05, 0.047, 0.7, 0.003]
    shares += list(0.2 * tail / tail.sum()) if nuisance == "varying" else []
    data = crl.datasets.make_domains(12_000, len(shares), stable_dim=2, degree=1, random_state=seed)
    data = crl.datasets.make_rough(data, shares=shares, nuisance_dim=24 - len(shares), random_state=seed)
    (train, test), model = data.split(2000), crl.MultiDomain(stable_dim=2, progress=False, random_state=seed)
    figures, truth = timed(model, train.X, train.env), test.Z[:, [1 if stable else 3]]
    return {
        "r2": crl.metrics.affine_r2(truth, model.transform(test.X)[:, : 2 if stable else None]),
        "pca": crl.metrics.affine_r2(truth, pca(4, train.X).transform(test.X)),
        "latent_dim": model.latent_dim_,
        **figures,
    }


def pairs(seed: int, law: str, shared_dim: int | None = None) -> dict:
    train, test = crl.datasets.make_pairs(15_000, 6, shared_dim=shared_dim, law=law, random_state=seed).split(5000)
    model = crl.PairedViews(6, shared_dim or "auto", progress=False, random_state=seed).fit(train.X, train.X_other)
    Z = model.transform(test.X)
    if shared_dim is None:
        return {"mcc": crl.metrics.mcc(test.Z, Z)}
    floor = crl.metrics.block_r2(test.Z, test.Z, shared_dim).unstable
    return {**crl.metrics.block_r2(test.Z, Z, shared_dim)._asdict(), "floor": floor}


def speed(seed: int, d: int) -> dict:
    data = crl.datasets.make_domains(10_000, d, random_state=seed)
    model = crl.MultiDomain(d, d // 2, progress=False, random_state=seed)
    return cost(lambda: model.fit(data.X, data.env), data.X, d)


LAWS = ["independent", "dynamic", "scale_matched"]
BEYOND = [{"law": "shapes"}, {"law": "densities", "invariance": "support"}]
ABLATION = [{}, {"penalty_weight": 0}, {"init": "affine"}, {"init": "affine", "penalty_weight": 0}]
SECTIONS = {
    "speed": Section(speed, grid(d=[6, 14]), num_seeds=3),
    "linear": Section(blocks, grid(domains=[16, 2], d=[32], degree=[1], law=LAWS)),
    "polynomial": Section(blocks, grid(domains=[16, 2], d=[6, 14], law=LAWS)),
    "cubic": Section(blocks, grid(d=[14], degree=[3], law=LAWS)),
    "multi_node": Section(blocks, grid(law=["multi_node", "multi_node_coupled"], domains=[8])),
    "penalties": Section(blocks, [{**law, **case} for law in BEYOND for case in ABLATION]),
    "auto": Section(auto, grid(d=[6], domains=[8, 16], law=["dynamic", "scale_matched"]), num_seeds=10),
    "tunnel": Section(tunnel),
    "auxiliary": Section(auxiliary, grid(mixing=["polynomial", "mlp"])),
    "sensors": Section(sensors, grid(law=["dynamic", "scale_matched", "modulated"], degree=[1, 2]), num_seeds=3),
    "same_sensors": Section(sensors, grid(law=["dynamic", "modulated"], degree=[2], trouble=[0.0]), num_seeds=3),
    "small": Section(small, grid(law=["scale_matched", "modulated"], degree=[1, 2]), num_seeds=3),
    "faint": Section(
        faint,
        [*grid(factor=["stable"], nuisance=["varying", "stable"]), {"factor": "unstable", "nuisance": "stable"}],
        num_seeds=3,
    ),
    "views": Section(pairs, grid(law=["uniform", "linear"], shared_dim=[3])),
    "one_factor": Section(pairs, grid(law=["uniform", "linear"])),
}

if __name__ == "__main__":
    main("domains", SECTIONS)
