"""MultiDomain, AuxiliaryICA and PairedViews. docs/benchmarks.md has the figures."""

from typing import Any

import pandas as pd
from harness import SENSORS, Section, cost, data_file, fast_ica, grid, main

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
    "views": Section(pairs, grid(law=["uniform", "linear"], shared_dim=[3])),
    "one_factor": Section(pairs, grid(law=["uniform", "linear"])),
}

if __name__ == "__main__":
    main("domains", SECTIONS)
