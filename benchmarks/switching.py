"""SwitchingDynamics. "peers" needs the extra: pip install ".[benchmark]"."""

import time
import tracemalloc
from typing import Any

import numpy as np
import pandas as pd
import recording_data
from harness import Section, cost, data_file, grid, main
from peers import fit_dynamax, fit_hmmlearn

import pyrocrl as crl

# About three parents a variable, itself included.
SPARSITY = {2: 0.5, 5: 0.5, 10: 0.75}


def simulate(seed: int, dim: int, num_sequences: int, dynamics: str = "cosine", **setting: Any) -> tuple[Any, Any]:
    sparsity = 0 if dynamics == "polynomial" else SPARSITY[dim]
    return crl.datasets.make_switching(
        num_sequences + 50, 200, dim, dynamics=dynamics, sparsity=sparsity, random_state=seed, **setting
    ).split(50)


def likeliest(model: crl.SwitchingDynamics, sequences: Any) -> list[np.ndarray]:
    return [probabilities.argmax(1) for probabilities in model.predict_proba(sequences)]


def observed(seed: int, dim: int, dynamics: str, missing: float = 0) -> dict:
    """``missing`` is the share of cells removed, in training and in testing."""
    train, test = simulate(seed, dim, 300, dynamics)
    rng = np.random.default_rng(seed)
    X, X_test = (np.where(rng.random(part.X.shape) < missing, np.nan, part.X) for part in (train, test))
    model = crl.SwitchingDynamics(3, progress=False, random_state=seed).fit(X)
    matching = crl.metrics.match_regimes(test.regimes, likeliest(model, X_test))
    return {
        "f1": matching.f1,
        "ceiling": crl.metrics.regime_f1(test.regimes, test.dynamics.predict(test.Z)),
        "graph_f1": crl.metrics.regime_graph_f1(test.dynamics.graphs, model.graphs_, matching),
    }


def auto(seed: int, dim: int) -> dict:
    model = crl.SwitchingDynamics("auto", progress=False, random_state=seed).fit(simulate(seed, dim, 100)[0].X)
    return {"chosen": model.num_regimes_, "right": model.num_regimes_ == 3}


def latent(seed: int, emission: str) -> dict:
    train, test = crl.datasets.make_switching(150, emission=emission, random_state=seed).split(50)
    decoder = "conv" if emission == "video" else "mlp"
    model = crl.SwitchingDynamics(3, latent_dim=2, decoder=decoder, progress=False, random_state=seed).fit(train.X)
    return {
        "f1": crl.metrics.regime_f1(test.regimes, likeliest(model, test.X)),
        "ceiling": crl.metrics.regime_f1(test.regimes, test.dynamics.predict(test.Z)),
        "r2": crl.metrics.affine_r2(np.concatenate(test.Z), np.concatenate(model.transform(test.X))),
    }


def fedfunds(seed: int) -> dict:
    model = crl.SwitchingDynamics(2, dynamics="linear", covariance="shared", progress=False, random_state=seed)
    rates = pd.read_csv(data_file("fedfunds.csv"))["fedfunds"]
    return {"log_likelihood": model.fit(rates).log_likelihood(rates)}


def read_mocap() -> tuple[list[np.ndarray], np.ndarray]:
    table = pd.read_csv(data_file("mocap6.csv"))
    return [part.iloc[:, 2:-1].to_numpy() for _, part in table.groupby("sequence", sort=False)], table["label"]


def salsa(seed: int) -> dict:
    (train, test), scores = recording_data.salsa(seed), {}
    for dynamics in ("linear", "neural"):
        model = crl.SwitchingDynamics(3, dynamics=dynamics, progress=False, random_state=seed)
        scores[dynamics] = model.fit(train).score(test)
    return {**scores, "gain": scores["neural"] - scores["linear"]}


def peers(seed: int, peer: str, data: str) -> dict:
    """Five starts each, on one joined sequence, since dynamax takes no unequal lengths. Ours is maximum likelihood."""
    sequences, labels = read_mocap() if data == "mocap6" else (None, None)
    if sequences is None:
        train = crl.datasets.make_switching(1, 20_000, 5, random_state=seed)
        sequences, labels = list(train.X), train.regimes
    X, size, lags = np.concatenate(sequences), 12 if data == "mocap6" else 3, int(peer == "dynamax")

    def ours(X: np.ndarray, size: int, num_starts: int, seed: int) -> tuple[float, np.ndarray]:
        model = crl.SwitchingDynamics(size, lags, "linear", shrinkage=0, num_restarts=num_starts, progress=False)
        return model.set_params(random_state=seed).fit(X).log_likelihood(X), model.predict(X)[0]

    figures = {}
    for name, fit in (("ours", ours), ("peer", fit_dynamax if lags else fit_hmmlearn)):
        start = time.perf_counter()
        figures[f"{name}_log_likelihood"], path = fit(X, size, 5, seed)
        figures[f"{name}_seconds"] = time.perf_counter() - start
        figures[f"{name}_accuracy"] = crl.metrics.match_regimes(labels, path).accuracy
    return figures


def length(seed: int, steps: int) -> dict:
    """Smoothing one sequence. The memory is the peak of what NumPy, which runs the recursions, allocates."""
    X = crl.datasets.make_switching(steps // 1000, 1000, 5, random_state=seed).X.reshape(-1, 5)
    model, start = crl.SwitchingDynamics(3, dynamics="linear", progress=False, random_state=seed), time.perf_counter()
    model.fit(X)
    fitted = time.perf_counter()
    model.predict_proba(X)
    figures = {"fit_seconds": fitted - start, "smooth_seconds": time.perf_counter() - fitted}
    tracemalloc.start()
    model.predict_proba(X)
    figures["smooth_mb"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return figures


def speed(seed: int) -> dict:
    X = simulate(seed, 5, 1000)[0].X
    return cost(lambda: crl.SwitchingDynamics(3, progress=False, random_state=seed).fit(X), X.reshape(-1, 5), 5)


OBSERVED = [*grid(dynamics=["cosine"], dim=[2, 5, 10]), *grid(dynamics=["softplus", "polynomial"], dim=[5])]
SECTIONS = {
    "speed": Section(speed, num_seeds=1),
    "length": Section(length, grid(steps=[10_000, 100_000, 1_000_000]), num_seeds=1),
    "peers": Section(peers, grid(peer=["dynamax", "hmmlearn"], data=["mocap6", "simulated"]), num_seeds=1),
    "observed": Section(observed, [*OBSERVED, {**OBSERVED[1], "missing": 0.1}]),
    "auto": Section(auto, grid(dim=[2, 5, 10])),
    "latent": Section(latent, [{"emission": "vector"}, {"emission": "video"}]),
    "fedfunds": Section(fedfunds),
    "salsa": Section(salsa),
}

if __name__ == "__main__":
    main("switching", SECTIONS)
