"""Other people's measurements with default options, and simulators that share their troubles.

Each figure stands beside its baselines and a ceiling, which is shown the truth.
"""

import time
from typing import Any

import numpy as np
import pandas as pd
from harness import SENSORS, TUNNEL_FACTORS, Section, data_file, fast_ica, grid, main
from sklearn.cross_decomposition import CCA
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl
from pyrocrl.datasets import make_factors, make_interventions, make_pairs, make_rough

RIG_FACTORS = ["cooler", "valve", "pump_leakage", "accumulator"]


def scaled(model: Any) -> Pipeline:
    return make_pipeline(StandardScaler(), model)


def ridge() -> Pipeline:
    return scaled(RidgeCV(np.logspace(-3, 4, 15), alpha_per_target=True))


def lda(dim: int) -> Pipeline:
    return scaled(LinearDiscriminantAnalysis(solver="eigen", shrinkage="auto", n_components=dim))


def fitted(model: Any, seed: int, *arguments: Any, **side: Any) -> tuple[Any, dict]:
    start = time.process_time()
    model.set_params(progress=False, random_state=seed).fit(*arguments, **side)
    return model, {"cpu_seconds": time.process_time() - start}


def matched(true: pd.DataFrame, Z: np.ndarray, method: str = "pearson") -> dict:
    """Each true factor's correlation with its match, 0 if it has none, and their mean."""
    found, each = crl.metrics.match_factors(true, Z, method), np.zeros(true.shape[1])
    each[found.true] = np.abs(found.correlations)
    return {"ours": each.mean(), **dict(zip(map(str, true.columns), each, strict=True))}


def recovery(
    seed: int,
    model: Any,
    X: Any,
    true: pd.DataFrame,
    test: np.ndarray,
    *,
    dim: int,
    method: str = "pearson",
    **side: Any,
) -> dict:
    """Score a fit and its baselines of ``dim`` components on the ``test`` rows. A false claim is below 0.8."""
    model, figures = fitted(model, seed, X[~test], **side)
    Z, flat = model.transform(X[test]), np.asarray(X, float).reshape(len(X), -1)
    claimed = (model.diagnose(X[~test], **side).factors["verdict"] == "identified").to_numpy()
    best = np.abs(crl.metrics.match_factors(true[test], Z, method).matrix).max(0)
    peers = {"pca": scaled(PCA(dim, random_state=seed)), "fastica": fast_ica(dim, seed)}
    others = {name: peer.fit(flat[~test]).transform(flat[test]) for name, peer in peers.items()}
    if "env" in side:
        others["lda"] = lda(min(dim, len(set(side["env"])) - 1)).fit(flat[~test], side["env"]).transform(flat[test])
    if "measured" in side:
        seen = side["measured"].notna().all(axis=1).to_numpy()
        others["ridge"] = ridge().fit(flat[~test][seen], side["measured"][seen]).predict(flat[test])
    ceiling = ridge() if method == "pearson" else ExtraTreesRegressor(max_features=0.3, random_state=seed)
    others["ceiling"] = ceiling.fit(flat[~test], true[~test]).predict(flat[test])
    return {
        **matched(true[test], Z, method),
        **{name: crl.metrics.mcc(true[test], values, method) for name, values in others.items()},
        "latent_dim": model.latent_dim_,
        "set_aside": len(model.outliers_) / (~test).sum(),
        "claims": claimed.sum(),
        "false_claims": (claimed & (best < 0.8)).sum(),
        "weakest_claim": best[claimed].min(initial=1),
        **figures,
    }


def some_rows(true: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    """The truth in ``count`` random rows, and NaN in the rest."""
    return true.sample(count, random_state=seed).reindex(true.index).reset_index(drop=True)


def last(count: int, length: int) -> np.ndarray:
    return np.arange(length) >= length - count


def hydraulic(seed: int, given: str) -> dict:
    table = pd.read_csv(data_file("hydraulic.csv"))
    X, true, test = table.iloc[:, 7:].to_numpy(), table[RIG_FACTORS], (table["split"] == "test").to_numpy()
    if given == "experiments":
        keep = test | table["experiment"].notna().to_numpy()
        env = pd.factorize(table["experiment"][keep & ~test].replace("control", ""), sort=True)[0]
        return recovery(seed, crl.Interventional(control=0), X[keep], true[keep], test[keep], dim=8, env=env)
    side = {"measured": some_rows(true[~test], 50, seed)} if given == "measured" else {}
    return recovery(seed, crl.IndependentSupport(), X, true, test, dim=8, **side)


def tunnel(seed: int, latent_dim: int | str) -> dict:
    table = pd.read_csv(data_file("light_tunnel.csv")).query("env == 'reference'").sample(frac=1, random_state=seed)
    X, test = table[SENSORS].to_numpy(), last(2000, len(table))
    return recovery(seed, crl.IndependentSupport(latent_dim), X, table[TUNNEL_FACTORS], test, dim=5)


def faces(seed: int) -> dict:
    data = np.load(data_file("faces.npz"))
    true, test = pd.DataFrame(data["Z"], columns=data["Z_names"]), last(138, 698)
    return recovery(seed, crl.IndependentSupport(3), data["images"], true, test, dim=3, method="spearman")


def read_ears() -> tuple[np.ndarray, pd.DataFrame, np.ndarray]:
    data = np.load(data_file("hrtf.npz"))
    listeners = np.unique(data["subject"], return_inverse=True)[1]
    return data["X"].astype(float), pd.DataFrame(data["Z"], columns=data["Z_names"]), listeners


def ears(seed: int) -> dict:
    """Each listener is fitted alone, with a random fifth of the directions held out."""
    (X, true, listeners), test = read_ears(), np.random.default_rng(seed).permutation(1250) < 250
    figures = [
        recovery(seed, crl.IndependentSupport(2), X[own], true[own], test, dim=2, method="spearman")
        for own in (listeners == each for each in range(7))
    ]
    return pd.DataFrame(figures).mean().to_dict()


def listeners(seed: int) -> dict:
    """A linear probe is fitted to five listeners' codes, and scored by R² on the two others."""
    X, true, listener = read_ears()
    test = np.isin(listener, np.random.default_rng(seed).permutation(7)[:2])
    model, figures = fitted(crl.MultiDomain(stable_dim=4), seed, X[~test], listener[~test])
    codes = {"ours": model.transform(X)[:, :4], "pca": scaled(PCA(4)).fit(X[~test]).transform(X), "ceiling": X}
    for name, code in codes.items():
        errors = ridge().fit(code[~test], true[~test]).predict(code[test]) - true[test]
        figures |= (1 - errors.pow(2).mean() / true[test].var()).add_prefix(f"{name}_").to_dict()
    return figures


def same_mechanism(table: pd.DataFrame, code: np.ndarray) -> float:
    """The share of treatments whose nearest, by cosine and among other compounds, is of the same mechanism."""
    treated = (table["compound"] != "DMSO").to_numpy()
    keys = [table[column][treated].to_numpy() for column in ("compound", "dose", "moa")]
    profiles = pd.DataFrame(code[treated] - code[~treated].mean(0)).groupby(keys).median()
    compound, mechanism = (profiles.index.get_level_values(level).to_numpy() for level in (0, 2))
    nearest = np.where(compound[:, None] == compound, -2, cosine_similarity(profiles)).argmax(1)
    return (mechanism[nearest] == mechanism).mean()


def cells(seed: int) -> dict:
    """No fit sees the mechanisms."""
    table = pd.read_csv(data_file("bbbc021.csv"))
    X = table.iloc[:, 5:].to_numpy()
    model, figures = fitted(crl.Interventional(control="DMSO"), seed, X, table["compound"])
    codes = {"ours": model.transform(X), "columns": StandardScaler().fit_transform(X)}
    codes |= {"pca": scaled(PCA(20)).fit_transform(X), "lda": lda(20).fit_transform(X, table["compound"])}
    figures |= {name: same_mechanism(table, code) for name, code in codes.items()}
    treated = (table["compound"] != "DMSO").to_numpy()
    mechanism = table[treated].groupby("compound")["moa"].first()
    hit = np.array([np.isin(model.get_feature_names_out(), model.targets_[each]) for each in mechanism.index])
    # The baseline gives each compound as many components as it has targets: those that it shifts most.
    shifts = pd.DataFrame(codes["pca"][:, : model.latent_dim_]).groupby(table["compound"]).mean()
    shifts = (shifts - shifts.loc["DMSO"]) / codes["pca"][~treated, : model.latent_dim_].std(0)
    largest = shifts.loc[mechanism.index].abs().rank(axis=1, ascending=False).to_numpy() <= hit.sum(1)[:, None]
    for name, sets in {"targets": hit, "pca_targets": largest}.items():
        figures |= {f"{name}_{key}": value for key, value in overlap(sets, mechanism.to_numpy(), seed).items()}
    return {**figures, "latent_dim": model.latent_dim_, "targets_each": hit.sum(1).mean()}


def overlap(sets: np.ndarray, groups: np.ndarray, seed: int) -> dict:
    """The mean Jaccard index of two ``sets`` of one group, the same with groups permuted, and that test's p-value."""
    pairs, rng = ~np.eye(len(sets), dtype=bool), np.random.default_rng(seed)
    jaccard = (sets[:, None] & sets).sum(2) / (sets[:, None] | sets).sum(2).clip(1)
    orders = [groups, *(rng.permutation(groups) for _ in range(9999))]
    means = np.array([jaccard[pairs & (order[:, None] == order)].mean() for order in orders])
    return {"shared": means[0], "chance": means[1:].mean(), "p": (means >= means[0]).mean()}


def faint(seed: int, evidence: str, rows: int = 5000, law: str = "uniform", **troubles: Any) -> dict:
    """The factor ``faint`` holds 0.3% of the variance, beside a dominant one and 20 directions of nuisance."""
    settings = {"degree": 1, "random_state": seed}
    if evidence == "support":
        clean, model = make_factors(rows + 1000, 3, law=law, **settings), crl.IndependentSupport()
    else:
        clean, model = make_interventions((rows + 1000) // 4, 3, kind=evidence, **settings), crl.Interventional()
    data = make_rough(clean, random_state=seed, **troubles)
    test = np.random.default_rng(seed).permutation(len(data.X)) < 1000
    side = {} if evidence == "support" else {"env": data.env[~test]}
    true = pd.DataFrame(data.Z, columns=["dominant", "middle", "faint"])
    return recovery(seed, model, data.X, true, test, dim=23, **side)


def levels(seed: int, each: int, shuffled: bool = False) -> dict:
    """``each`` experiments of 100 rows pin a factor, whose products with the dominant one hold 10% of the variance."""
    design = {"targets": [[j] for j in range(3) for _ in range(each)], "value": [4, -4][:each] * 3}
    clean = make_interventions(100, 3, law="uniform", degree=1, control_rows=1300, random_state=seed, **design)
    data, rng = make_rough(clean, noise=0.1, curvature=0.1, random_state=seed), np.random.default_rng(seed)
    test, true = np.arange(len(data.X)) < 1000, pd.DataFrame(data.Z, columns=["dominant", "middle", "faint"])
    env = rng.permutation(data.env[~test]) if shuffled else data.env[~test]
    return recovery(seed, crl.Interventional(), data.X, true, test, dim=26, env=env)


def null(seed: int, rows: int, nuisance_law: str) -> dict:
    """Normal factors among nuisance. Support has nothing to find, so every claim is false."""
    clean = make_factors(rows, 3, law="gaussian", degree=1, random_state=seed)
    X = make_rough(clean, nuisance_law=nuisance_law, random_state=seed).X
    report = fitted(crl.IndependentSupport(), seed, X)[0].diagnose(X)
    return {"claims": (report.factors["verdict"] == "identified").sum()}


def measured(seed: int, mixing: str, degree: int = 2, shuffled: bool = False) -> dict:
    """The root mean square error, over each factor's deviation, with 100 measured rows of 10,000."""
    data = make_factors(12_000, 4, law="gaussian", mixing=mixing, degree=degree, noise=0.05, random_state=seed)
    (train, test), rng = data.split(2000), np.random.default_rng(seed)
    known = some_rows(pd.DataFrame(rng.permutation(train.Z) if shuffled else train.Z).add_prefix("f"), 100, seed)
    model, figures = fitted(crl.CausalRepresentation([crl.signatures.Measured()]), seed, train.X, measured=known)
    seen, found = known.notna().all(axis=1), {"ours": model.readings(test.X)[known.columns].to_numpy()}
    found["ridge"] = ridge().fit(train.X[seen], known[seen]).predict(test.X)
    figures |= {name: np.sqrt(np.square((Z - test.Z) / test.Z.std(0)).mean()) for name, Z in found.items()}
    return {**figures, "claims": (model.diagnose(train.X).factors["verdict"] == "identified").sum()}


def views(seed: int, degree: int, noise: float) -> dict:
    """The affine R² of the shared block of 3, among 6 factors, from views of 120 and 60 columns."""
    data = make_pairs(6000, 6, shared_dim=3, degree=degree, num_columns=180, noise=noise, random_state=seed)
    X, other, shared = data.X[:, :120], data.X_other[:, 120:], data.Z[5000:, :3]
    model, figures = fitted(crl.PairedViews(shared_dim=3), seed, X[:5000], other[:5000])
    codes = {"ours": model.transform(X[5000:])[:, :3], "cca": CCA(3).fit(X[:5000], other[:5000]).transform(X[5000:])}
    return figures | {name: crl.metrics.affine_r2(shared, code) for name, code in codes.items()}


TROUBLES = [
    {"noise_correlation": 0.8},
    {"saturation": 0.5},
    {"drift": 0.1},
    {"nuisance_law": "student_t"},
    {"law": "discrete"},
    {"law": "correlated"},
    {"rows": 400},
]
SECTIONS = {
    "hydraulic": Section(hydraulic, grid(given=["nothing", "measured", "experiments"]), 3),
    "tunnel": Section(tunnel, grid(latent_dim=["auto", 5]), 3),
    "faces": Section(faces, num_seeds=3),
    "ears": Section(ears, num_seeds=3),
    "listeners": Section(listeners, num_seeds=3),
    "cells": Section(cells, num_seeds=3),
    "faint": Section(faint, grid(evidence=["support", "hard", "perfect"]), 3),
    "troubles": Section(faint, [{"evidence": "support", **each} for each in TROUBLES], 3),
    "levels": Section(levels, [*grid(each=[1, 2]), {"each": 2, "shuffled": True}], 3),
    "views": Section(views, grid(degree=[1, 2], noise=[0.05, 0.5]), 3),
    "null": Section(null, grid(rows=[400, 5000], nuisance_law=["normal", "student_t"]), 3),
    "measured": Section(
        measured, [*grid(mixing=["polynomial", "mlp"]), {"mixing": "polynomial", "degree": 1, "shuffled": True}], 3
    ),
}

if __name__ == "__main__":
    main("real", SECTIONS)
