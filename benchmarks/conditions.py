"""Simulated studies with one ordinary flaw each, for the verdict to be scored on. trust.py runs them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from harness import SENSORS, TUNNEL_FACTORS, data_file
from real import RIG_FACTORS, read_ears

import pyrocrl as crl
from pyrocrl import datasets, signatures
from pyrocrl.datasets import make_miscalibrated, make_rough

TEST_ROWS = 1000


class Study(NamedTuple):
    """An estimator, and data whose last ``num_test`` rows it is not shown. ``side`` has what else `fit` takes."""

    model: Any
    data: Any
    side: dict[str, Any] = {}
    correlation: str = "pearson"
    num_test: int = TEST_ROWS

    @property
    def training(self) -> dict[str, Any]:
        known = {name: getattr(self.data, name, None) for name in ("X", "env", "dose", "X_other")} | self.side
        return {name: values[: -self.num_test] for name, values in known.items() if values is not None}


def shape(seed: int, **changes: Any) -> dict[str, Any]:
    return {"degree": 1 + seed % 2, "num_columns": 60, "noise": 0.05, "random_state": seed, **changes}


def given(seed: int, dim: int) -> int | str:
    """The size is given in two seeds of four, and automatic in the others."""
    return dim if seed % 4 >= 2 else "auto"


def box(seed: int, rows: int = 3000, d: int = 4, **setting: Any) -> Study:
    data = datasets.make_factors(rows + TEST_ROWS, d, **shape(seed, **setting))
    return Study(crl.IndependentSupport(given(seed, d)), data)


def experiments(seed: int, rows: int = 3000, d: int = 4, **setting: Any) -> Study:
    count = 1 + len(setting.get("targets", range(d)))
    data = datasets.make_interventions((rows + TEST_ROWS) // count, d, **shape(seed, **{"kind": "perfect", **setting}))
    return Study(crl.Interventional(given(seed, d)), data)


def modulated(seed: int, rows: int = 3000, num_domains: int = 10) -> Study:
    data = datasets.make_modulated(rows + TEST_ROWS, 4, num_domains=num_domains, **shape(seed))
    return Study(crl.AuxiliaryICA(given(seed, 4)), data)


def unlabelled(seed: int, signature: Any, make: Callable[..., Any], rows: int = 3000, **setting: Any) -> Study:
    data = make(rows + TEST_ROWS, 4, **shape(seed, **setting))
    return Study(crl.CausalRepresentation([signature()], given(seed, 4)), data)


def pairs(seed: int) -> Study:
    data = datasets.make_pairs(2000 + TEST_ROWS, 4, law="correlated", **shape(seed))
    return Study(crl.PairedViews(given(seed, 4)), data)


def domains(seed: int) -> Study:
    data = datasets.make_domains(3000 + TEST_ROWS, 3, stable_dim=1, num_domains=8, law="scale_matched", **shape(seed))
    return Study(crl.MultiDomain(given(seed, 3)), data)


def rough(study: Study, seed: int, **troubles: Any) -> Study:
    """The same factors among nuisance, the last with 0.3% of the variance. The rows are shuffled, for drift's sake."""
    data = make_rough(study.data, num_columns=60, random_state=seed, **troubles)
    order = np.random.default_rng(seed).permutation(len(data.X))
    arrays = {name: values[order] for name, values in vars(data).items() if isinstance(values, np.ndarray)}
    return study._replace(data=replace(data, **arrays))


def plain(study: Study, seed: int, **troubles: Any) -> Study:
    """The same factors, equally strong and with no nuisance."""
    dim = study.data.Z.shape[1]
    return rough(study, seed, shares=[1 / dim] * dim, nuisance_dim=0, nuisance=0, **troubles)


def miscalibrated(study: Study, seed: int, **setting: Any) -> Study:
    return study._replace(data=make_miscalibrated(study.data, random_state=seed, **setting))


def plates(study: Study, seed: int) -> Study:
    plate = np.random.default_rng(seed).integers(6, size=len(study.data.X))
    return miscalibrated(study, seed, gain=0.1, domain=plate)._replace(side={"domain": plate})


def measured(study: Study, seed: int, count: int = 40, error: float = 0.1) -> Study:
    Z, rng = study.data.Z, np.random.default_rng(seed)
    table = pd.DataFrame(Z + error * Z.std(0) * rng.normal(size=Z.shape)).add_prefix("m")
    return study._replace(side={"measured": table.where(pd.Series(range(len(Z))) < count)})


def counts(study: Study, seed: int) -> Study:
    return Study(study.model.set_params(likelihood="negative_binomial"), study.data.as_counts(random_state=seed))


def sized(study: Study, **options: Any) -> Study:
    return study._replace(model=study.model.set_params(**options))


def only_measured(seed: int) -> Study:
    study = measured(rough(box(seed, d=3, law="gaussian"), seed), seed)
    return study._replace(model=crl.CausalRepresentation([signatures.Measured()]))


Condition = Callable[[int], Study]

# The verdict's rules were chosen on these, with seeds from 100 up.
ROUGH: dict[str, Condition] = {
    "support, 200 rows": lambda s: box(s, 200, 3),
    "support, 500 rows": lambda s: box(s, 500),
    "support, 10,000 rows": lambda s: box(s, 10_000, 6),
    "support, 30 factors": lambda s: box(s, 3000, 30, law="uniform", degree=1, num_columns=120),
    "support, noise 0.5": lambda s: box(s, noise=0.5),
    "support, a factor too few": lambda s: sized(box(s), latent_dim=3),
    "support, a factor too many": lambda s: sized(box(s), latent_dim=5),
    "support, a degree too low": lambda s: sized(box(s, degree=2), latent_dim=4, degree=1),
    "support, normal factors": lambda s: box(s, law="gaussian"),
    "support, triangles": lambda s: box(s, law="triangle"),
    "support, among nuisance": lambda s: rough(box(s, d=3), s),
    "support, correlated noise": lambda s: plain(box(s), s, noise=0.2, noise_correlation=0.8),
    "support, saturating sensors": lambda s: plain(box(s), s, saturation=0.7),
    "support, drift": lambda s: rough(box(s, d=3, law="uniform"), s, drift=0.1),
    "support, levels among nuisance": lambda s: rough(box(s, d=3, law="discrete"), s),
    "hard, 200 rows": lambda s: experiments(s, 200, 3, kind="hard"),
    "perfect, 500 rows": lambda s: experiments(s, 500),
    "perfect, among nuisance": lambda s: rough(experiments(s, d=3), s),
    "perfect, saturating sensors": lambda s: plain(experiments(s), s, saturation=0.7),
    "perfect, a factor spared": lambda s: experiments(s, targets=[[0], [1], [3]]),
    "shifts": lambda s: experiments(s, kind="shift"),
    "shifts with measured rows": lambda s: measured(experiments(s, kind="shift"), s),
    "soft": lambda s: experiments(s, kind="soft"),
    "escapers": lambda s: experiments(s, efficacy=0.6),
    "doses": lambda s: experiments(s, doses=[0.3, 1, 3, 10]),
    "off-target shifts": lambda s: experiments(s, off_target=0.5),
    "an offset for each label": lambda s: miscalibrated(experiments(s), s, gain=0),
    "plates": lambda s: plates(experiments(s), s),
    "a screen": lambda s: experiments(s, targets=[[k // 2 % 4] * (k % 2) for k in range(200)], control_rows=1000),
    "counts": lambda s: counts(experiments(s, kind="hard", degree=1, num_columns=150), s),
    "modulated, 3 labels": lambda s: modulated(s, num_domains=3),
    "modulated, sensors differ": lambda s: miscalibrated(modulated(s), s),
    "domains": domains,
    "pairs": pairs,
    "clusters, 1,000 rows": lambda s: unlabelled(s, signatures.Mixture, datasets.make_mixture, 1000),
    "non-normal, among nuisance": lambda s: rough(unlabelled(s, signatures.NonGaussian, datasets.make_non_gaussian), s),
    "measured, among nuisance": only_measured,
}


def altered(study: Study, seed: int, change: Callable[[np.ndarray, np.random.Generator], np.ndarray]) -> Study:
    """``change`` is given the standardised columns."""
    X = study.data.X
    return study._replace(data=replace(study.data, X=change((X - X.mean(0)) / X.std(0), np.random.default_rng(seed))))


def mislabelled(study: Study, seed: int, share: float) -> Study:
    env, rng = study.data.env, np.random.default_rng(seed)
    return study._replace(side={"env": np.where(rng.random(len(env)) < share, rng.permutation(env), env)})


def glitches(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return X + 5 * rng.normal(size=X.shape) * (rng.random(X.shape) < 0.003)


def row_gains(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (X + 2) * rng.lognormal(0, 0.1, (len(X), 1))


def repeats(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each sensor keeps a fifth of its last reading."""
    return X + 0.2 * np.roll(X, 1, 0)


# These were written once the rules were fixed.
UNSEEN: dict[str, Condition] = {
    "support, readings rounded to half a deviation": lambda s: altered(box(s), s, lambda X, _: np.round(2 * X)),
    "support, glitches in single cells": lambda s: altered(box(s), s, glitches),
    "support, a gain for each row": lambda s: altered(box(s), s, row_gains),
    "support, a detection limit": lambda s: altered(box(s), s, lambda X, _: X.clip(-0.8)),
    "support, six columns": lambda s: box(s, d=3, num_columns=6),
    "perfect, a tenth of the labels wrong": lambda s: mislabelled(experiments(s), s, 0.1),
    "hard, sensors that remember": lambda s: altered(experiments(s, kind="hard"), s, repeats),
    "hard, two targets at once": lambda s: experiments(s, kind="hard", targets=[[0, 1], [1, 2], [2, 3], [3]]),
    "modulated, noise that grows with the reading": lambda s: altered(
        modulated(s), s, lambda X, rng: X * (1 + 0.2 * rng.normal(size=X.shape))
    ),
    "non-normal, skewed sensors": lambda s: altered(
        unlabelled(s, signatures.NonGaussian, datasets.make_non_gaussian), s, lambda X, _: np.expm1(X.clip(-6, 6) / 5)
    ),
}


def real(name: str, seed: int) -> Study:
    """Measurements with a truth, under default sizes. Faces and ears have fewer rows to spare for the test."""
    rng, kind = np.random.default_rng(seed), "pearson"
    if name == "tunnel":
        table = pd.read_csv(data_file("light_tunnel.csv")).query("env == 'reference'").sample(frac=1, random_state=seed)
        X, Z, count = table[SENSORS].to_numpy(), table[TUNNEL_FACTORS].to_numpy(), 2000
    elif name.startswith("hydraulic"):
        table = pd.read_csv(data_file("hydraulic.csv"))
        table = table[table["experiment"].notna() | (table["split"] == "test") | (name == "hydraulic")]
        table = table.iloc[np.argsort(table["split"] == "test", kind="stable")]
        X, Z, count = table.iloc[:, 7:].to_numpy(), table[RIG_FACTORS].to_numpy(), (table["split"] == "test").sum()
        if name != "hydraulic":
            side = {"env": table["experiment"].to_numpy()}
            return Study(crl.Interventional(control="control"), datasets.Simulation(X, Z, None), side, kind, count)
    elif name == "faces":
        data = np.load(data_file("faces.npz"))
        X, Z, count, kind = data["images"], data["Z"], 138, "spearman"
    else:
        X, true, listeners = read_ears()
        own = rng.permutation(np.flatnonzero(listeners == seed % 7))
        X, Z, count, kind = X[own], true.to_numpy()[own], 250, "spearman"
    return Study(
        crl.IndependentSupport(3 if name == "faces" else "auto"), datasets.Simulation(X, Z, None), {}, kind, count
    )


REAL: dict[str, Condition] = {
    name: partial(real, name) for name in ("tunnel", "hydraulic", "hydraulic, experiments", "faces", "ears")
}
