"""Batches beside experiments, effects on binary and count outcomes, and thousands of labels."""

import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import Section, data_file, fast_ica, grid, main
from real import same_mechanism
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import pyrocrl as crl
from pyrocrl.datasets import make_domains, make_interventions, make_miscalibrated, make_modulated


def mcc(true: np.ndarray, Z: np.ndarray) -> float:
    """A true factor without a match counts as 0."""
    return np.abs(crl.metrics.match_factors(true, Z).correlations).sum() / true.shape[1]


def recovery(seed: int, data: Any, domain: np.ndarray | None = None, **options: Any) -> dict:
    """Hold out a sixth of the rows, and transform them without their labels. The baseline centres each batch."""
    test, dim = np.arange(len(data.X)) % 6 == 0, data.Z.shape[1]
    seen, new = ({} if domain is None else {"domain": domain[rows]} for rows in (~test, test))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = crl.Interventional(progress=False, random_state=seed, **options).fit(
            data.X[~test], data.env[~test], **seen
        )
    Z, control = model.transform(data.X[test], **new), data.env[test] == "ctrl"
    claimed = model.diagnose(data.X[test], data.env[test], **new).factors["verdict"].to_numpy() == "identified"
    best = np.abs(crl.metrics.match_factors(data.Z[test], Z).matrix).max(0)
    X = pd.DataFrame(np.log1p(data.X) if "likelihood" in options else data.X)
    centred = (X - X.groupby(data.env if domain is None else domain).transform("mean")).to_numpy()
    return {
        "mcc": mcc(data.Z[test], Z),
        "in_control": mcc(data.Z[test][control], Z[control]),
        "right_size": model.latent_dim_ == dim,
        "claims": claimed.sum(),
        "false_claims": (claimed & (best < 0.9)).sum(),
        "calibrated": hasattr(model, "offsets_"),
        "says_confounded": any("confounded" in str(each.message) for each in caught),
        "centred_fastica": mcc(data.Z[test], fast_ica(dim, seed).fit(centred[~test]).transform(centred[test])),
    }


def labels(seed: int, kind: str, d: int, degree: int, offset: float = 0.3) -> dict:
    """Each label is a batch of its own, and the fit is not told."""
    data = make_interventions(2400, d, kind=kind, degree=degree, noise=0.05, random_state=seed)
    return recovery(seed, make_miscalibrated(data, gain=0, offset=offset, random_state=seed))


def plates(seed: int, design: str) -> dict:
    """Eight plates. Unless they are crossed with the labels, each holds controls and one experiment."""
    data = make_interventions(1200, 4, kind="perfect", degree=1, num_columns=60, noise=0.05, random_state=seed)
    rng, code = np.random.default_rng(seed), np.unique(data.env, return_inverse=True)[1]
    plate = rng.integers(8, size=len(code))
    if not design.endswith("crossed"):
        plate = np.where(code == 0, plate, 2 * (code - 1) + plate % 2)
    if design.startswith("counts"):
        X = data.as_counts(20, random_state=seed).X.astype(int)
        X = rng.binomial(X, expit(rng.normal(size=(8, 60)))[plate])
        return recovery(seed, replace(data, X=X), plate, likelihood="negative_binomial")
    return recovery(
        seed, make_miscalibrated(data, gain=0.2 * (design == "gains"), domain=plate, random_state=seed), plate
    )


def cells(seed: int, domain: str | None) -> dict:
    table = pd.read_csv(data_file("bbbc021.csv"))
    X, side = table.iloc[:, 5:], {} if domain is None else {"domain": table[domain]}
    Z = crl.Interventional(control="DMSO", progress=False, random_state=seed).fit_transform(
        X, table["compound"], **side
    )
    return {"ours": same_mechanism(table, Z), "columns": same_mechanism(table, ((X - X.mean()) / X.std()).to_numpy())}


def effects(seed: int) -> dict:
    """The outcome follows a factor and, confounding it, its closest parent. The contrast is its mean ± 1 sd."""
    data = make_interventions(2000, 4, kind="perfect", degree=1, num_columns=30, noise=0.05, random_state=seed)
    model = crl.Interventional(progress=False, random_state=seed).fit(data.X, data.env)
    torch.manual_seed(seed)
    rng, Z = np.random.default_rng(seed), data.scm(3000).double().numpy()
    X, correlation = data.mixing(Z) + 0.05 * data.X.std(0) * rng.standard_normal((3000, 30)), np.corrcoef(Z.T)
    parent, j = max(((int(a[1:]), int(b[1:])) for a, b in data.graph.edges), key=lambda edge: abs(correlation[edge]))
    ours, ends = model.transform(X), Z[:, j].mean() + Z[:, j].std() * np.array([-1, 1])
    k = np.abs(crl.metrics.match_factors(Z, ours).matrix)[j].argmax()
    contrast, figures = np.polyval(np.polyfit(Z[:, j], ours[:, k], 1), ends), {}

    def score(values: np.ndarray) -> np.ndarray:
        standard = (values - Z.mean(0)) / Z.std(0)
        return 0.7 * standard[:, j] + np.sign(correlation[parent, j]) * standard[:, parent]

    held = [score(data.scm(200_000, {f"z{j}": float(end)}).numpy()) for end in ends]
    binary, rate = rng.random(3000) < expit(score(Z)), np.exp(score(Z) / 2)
    cases = {
        "binary": (binary, "bernoulli", expit),
        "gaps": (np.where(rng.random(3000) < expit(score(Z)), binary, np.nan), "bernoulli", expit),
        "counts": (rng.negative_binomial(2, 2 / (2 + rate)), "poisson", lambda eta: np.exp(eta / 2)),
    }
    for name, (y, family, mean) in cases.items():
        truth, seen = mean(held[1]).mean() - mean(held[0]).mean(), ~np.isnan(y)
        result = model.effect(X, y, model.get_feature_names_out()[k], family=family, contrast=contrast)
        peer = (LogisticRegression() if family == "bernoulli" else PoissonRegressor(alpha=0)).fit(
            Z[seen][:, [j]], y[seen]
        )
        plain = peer.predict_proba(ends[:, None])[:, 1] if family == "bernoulli" else peer.predict(ends[:, None])
        figures |= {f"{name}_truth": truth, f"{name}_error": abs(result.estimate - truth)}
        figures |= {f"{name}_covers": result.low < truth < result.high, f"{name}_plain": abs(np.diff(plain)[0] - truth)}
    return figures


def many_labels(seed: int, estimator: str) -> dict:
    """CPU seconds of a default fit to 420 and to 4,200 labels of 25 rows. A screen has a tenth more as controls."""
    figures, shape = {}, {"degree": 1, "num_columns": 30, "noise": 0.05, "random_state": seed}
    for count in (420, 4200):
        data: Any
        if estimator == "Interventional":
            targets = [[k % 4] for k in range(count)]
            data = make_interventions(25, 4, kind="perfect", targets=targets, control_rows=count * 5 // 2, **shape)
        else:
            make = make_domains if estimator == "MultiDomain" else make_modulated
            data = make(25 * count, 4, num_domains=count, **shape)
        (train, test), start = data.split(len(data.X) // 25), time.process_time()
        model = getattr(crl, estimator)(progress=False, random_state=seed).fit(train.X, train.env)
        figures[f"seconds_{count}"] = time.process_time() - start
        for name, fitted in (("ours", model), ("fastica", fast_ica(4, seed).fit(train.X))):
            Z = fitted.transform(test.X)
            stable = estimator == "MultiDomain"
            figures[f"{name}_{count}"] = crl.metrics.block_r2(test.Z, Z, 2).stable if stable else mcc(test.Z, Z)
    return {**figures, "ratio": figures["seconds_4200"] / figures["seconds_420"]}


SECTIONS = {
    "labels": Section(labels, grid(kind=["hard", "perfect"], d=[4, 8], degree=[1, 2]), 2),
    "null": Section(labels, grid(kind=["perfect"], d=[4], degree=[1, 2], offset=[0.0]), 2),
    "plates": Section(plates, grid(design=["crossed", "nested", "gains", "counts, crossed", "counts, nested"]), 2),
    "cells": Section(cells, grid(domain=[None, "plate", "week"]), 1),
    "effects": Section(effects, num_seeds=10),
    "many_labels": Section(many_labels, grid(estimator=["Interventional", "MultiDomain", "AuxiliaryICA"]), 1),
}

if __name__ == "__main__":
    main("batches", SECTIONS)
