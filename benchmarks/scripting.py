"""Plain Pyro programs with default options, on fresh seeds. The baseline is FastICA at the true size."""

from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from harness import Section, fast_ica, main
from real import fitted
from torch import Tensor, nn

import pyrocrl as crl
from pyrocrl.metrics import affine_r2, mcc

ROWS, COLUMNS, NOISE = 3000, 20, 0.05
TRAIN, TEST = slice(2000), slice(2000, None)


def begin(seed: int) -> np.random.Generator:
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    return np.random.default_rng(seed)


def observe(mean: Tensor, x: Tensor) -> None:
    scale = pyro.param("scale", torch.ones(COLUMNS), constraint=dist.constraints.positive)
    pyro.sample("x", dist.Normal(mean, scale).to_event(1), obs=x)


def beside_ica(Z: np.ndarray, found: Any, X: np.ndarray) -> dict:
    peer = fast_ica(Z.shape[1], 0).fit(X[TRAIN]).transform(X[TEST])
    return {"ours": mcc(Z[TEST], found), "fastica": mcc(Z[TEST], peer)}


def stock_svi(model: Any, *arrays: np.ndarray) -> np.ndarray:
    """The test rows' factors, after a warm start and 300 steps."""
    given = [torch.tensor(each).float() if each.dtype.kind == "f" else torch.tensor(each) for each in arrays]
    guide, train = crl.inference.AutoEncoder(model), [each[TRAIN] for each in given]
    crl.inference.warm_start(model, guide, *train)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
    for _ in range(300):
        svi.step(*train)
    return guide.mean(*(each[TEST] for each in given)).numpy()


def support(seed: int) -> dict:
    begin(seed)
    data = crl.datasets.make_factors(ROWS, 4, degree=2, num_columns=COLUMNS, noise=NOISE, random_state=seed)
    decoder = crl.models.PolynomialDecoder(4, COLUMNS, degree=2)

    def model(x: Tensor) -> None:
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x), subsample_size=500) as rows:
            z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
            crl.models.ioss_factor("ioss", z)
            observe(decoder(z), x[rows])

    return beside_ica(data.Z, stock_svi(model, data.X), data.X)


def invariance(seed: int) -> dict:
    """The score is the R² of the stable block."""
    begin(seed)
    data = crl.datasets.make_domains(ROWS, 4, num_domains=8, num_columns=COLUMNS, noise=NOISE, random_state=seed)
    decoder, order = crl.models.PolynomialDecoder(4, COLUMNS, degree=2), np.random.default_rng(seed).permutation(ROWS)

    def model(x: Tensor, env: Tensor) -> None:
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
            crl.models.invariance_factor("stable", z[:, :2], env)
            observe(decoder(z), x)

    return {"ours": affine_r2(data.Z[order][TEST, :2], stock_svi(model, data.X[order], data.env[order])[:, :2])}


def fractions(seed: int) -> dict:
    rng, decoder = begin(seed), nn.Linear(3, COLUMNS)
    Z = rng.dirichlet([1, 1, 1], ROWS)
    X = Z @ rng.normal(size=(3, COLUMNS)) + NOISE * rng.normal(size=(ROWS, COLUMNS))

    def model(x: Tensor) -> None:
        with pyro.plate("rows", len(x)):
            observe(decoder(pyro.sample("z", dist.Dirichlet(torch.ones(3)))), x)

    return beside_ica(Z, fitted(crl.CausalRepresentation([], model=model), seed, X[TRAIN])[0].transform(X[TEST]), X)


def scm(seed: int) -> dict:
    """The error is that of the shift under ``do``, as a share of the real experiment's."""
    rng, decoder = begin(seed), nn.Linear(2, COLUMNS)
    cause, weights = rng.normal(size=ROWS), rng.normal(size=(2, COLUMNS))
    Z = np.column_stack([cause, 2 * np.tanh(1.5 * cause) + 0.5 * rng.normal(size=ROWS)])
    X = Z @ weights + NOISE * rng.normal(size=(ROWS, COLUMNS))

    def model(x: Tensor) -> None:
        gain, slope = pyro.param("gain", torch.tensor(1.0)), pyro.param("slope", torch.tensor(1.0))
        with pyro.plate("rows", len(x)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            b = pyro.sample("b", dist.Normal(gain * torch.tanh(slope * a), 0.5))
            observe(decoder(torch.stack([a, b], -1)), x)

    own = fitted(crl.CausalRepresentation([], model=model, factors=["a", "b"]), seed, X[TRAIN])[0]
    found, shift = own.transform(X[TEST]), np.array([1, 2 * np.tanh(1.5)]) @ weights
    drawn = own.sample(10_000, do={"a": np.sign(found[:, 0] @ cause[TEST])}, random_state=0).mean(0)
    return beside_ica(Z, found, X) | {"error": np.linalg.norm(drawn - shift) / np.linalg.norm(shift)}


def hierarchy(seed: int) -> dict:
    rng, decoder = begin(seed), nn.Linear(3, COLUMNS)
    Z, site = rng.uniform(-1, 1, (ROWS, 3)), rng.integers(8, size=ROWS)
    X = Z @ rng.normal(size=(3, COLUMNS)) + rng.normal(size=(8, COLUMNS))[site]
    X = X / X.std(0) + NOISE * rng.normal(size=X.shape)

    def model(x: Tensor, env: Tensor) -> None:
        noise, spread = pyro.sample("noise", dist.HalfNormal(1.0)), pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("sites", 8):
            offset = pyro.sample("offset", dist.Normal(torch.zeros(COLUMNS), spread).to_event(1))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(decoder(z) + offset[env], noise).to_event(1), obs=x)

    own = fitted(crl.CausalRepresentation([crl.signatures.Support()], model=model), seed, X[TRAIN], site[TRAIN])[0]
    noise = float(own.to_arviz(X[:50], site[:50])["posterior"]["noise"].mean())
    return beside_ica(Z, own.transform(X[TEST], site[TEST]), X) | {"noise_ratio": noise / NOISE}


def switching(seed: int) -> dict:
    """The score is the accuracy, beside that of normal noise."""
    rng, X = begin(seed), np.zeros((ROWS, 2))
    regimes = np.cumsum(rng.random(ROWS) < 0.02) % 2
    for t in range(1, ROWS):
        X[t] = (0.9, -0.6)[regimes[t]] * X[t - 1] + rng.standard_t(3, 2)

    def step(x: Tensor, past: Tensor) -> None:
        slope = pyro.param("slope", torch.tensor([-0.1, 0.1]))
        scale = pyro.param("scale", torch.ones(2), constraint=dist.constraints.positive)
        with pyro.plate("steps", len(x)):
            k = pyro.sample("regime", dist.Categorical(torch.ones(2)))
            pyro.sample("x", dist.StudentT(3.0, slope[k, None] * past[:, 0], scale).to_event(1), obs=x)

    models = {"ours": crl.SwitchingDynamics(model=step), "normal": crl.SwitchingDynamics(2, 1, "linear")}
    paths = {name: fitted(model, seed, X[TRAIN])[0].predict(X[TEST])[0] for name, model in models.items()}
    return {name: crl.metrics.match_regimes(regimes[TEST], path).accuracy for name, path in paths.items()}


SECTIONS = {
    each.__name__: Section(each, num_seeds=3) for each in (support, invariance, fractions, scm, hierarchy, switching)
}

if __name__ == "__main__":
    main("scripting", SECTIONS)
