"""The scorecard's rows for tables and images.

The score is the mean correlation of the true factors with their matches on test rows, with 0 for a factor that has no
match. For a block it is the affine R². A claim is false if its factor correlates under 0.85 with every true one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from conditions import REAL, ROUGH, UNSEEN, Study, box, experiments, measured, modulated, unlabelled
from harness import SENSORS, TUNNEL_FACTORS, Case, Result, data_file, fast_ica
from real import fitted, lda, read_ears, ridge, scaled, some_rows
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl
from pyrocrl import datasets, signatures

MIN_CORRELATION = 0.85
TABLES = ["air", "corn", "emulsions", "gas_drift", "nir_temperature", "sarcos", "yaleb"]


def recovery(make: Callable[[int], Study], draw: int, seed: int) -> Result:
    """The baseline is ridge where rows are measured, and else the best of PCA, FastICA and LDA at the true size."""
    study = make(draw)
    count, given, kind = study.num_test, study.training, study.correlation
    X, true = study.data.X, study.data.Z
    model, cost = fitted(study.model, seed, **given)
    Z, flat = model.transform(X[-count:]), X.reshape(len(X), -1).astype(float)
    flat, dim = np.where(np.isnan(flat), np.nanmean(flat, 0), flat), true.shape[1]

    def score(values: np.ndarray) -> float:
        if isinstance(study.model, crl.MultiDomain):
            return crl.metrics.affine_r2(true[-count:, :1], values[:, : max(model.stable_dim_, 1)])
        return np.abs(crl.metrics.match_factors(true[-count:], values, kind).correlations).sum() / dim

    if "measured" in given:
        seen = given["measured"].notna().all(axis=1).to_numpy()
        peers = [ridge().fit(flat[:-count][seen], given["measured"][seen]).predict]
    else:
        size = min(dim, flat.shape[1])
        peers = [peer.fit(flat[:-count]).transform for peer in (scaled(PCA(size, random_state=0)), fast_ica(size, 0))]
        if "env" in given:
            peers.append(lda(min(size, len(set(given["env"])) - 1)).fit(flat[:-count], given["env"]).transform)
    ceiling = ridge() if kind == "pearson" else ExtraTreesRegressor(30, max_features=0.1, random_state=0)
    claimed = (model.diagnose(**given).factors["verdict"] == "identified").to_numpy()
    good = np.abs(crl.metrics.match_factors(true[-count:], Z, kind).matrix).max(0) >= MIN_CORRELATION
    return Result(
        score(Z),
        max(score(peer(flat[-count:])) for peer in peers),
        score(ceiling.fit(flat[:-count], true[:-count]).predict(flat[-count:])),
        (claimed & ~good).sum(),
        (claimed & good).sum(),
        cost["cpu_seconds"],
        Z,
        score(scaled(PCA(Z.shape[1], random_state=0)).fit(flat[:-count]).transform(flat[-count:])),
    )


def table(name: str, given: str, draw: int) -> Study:
    """One of the tables that come with a split. 30 rows are measured, or 50 if there are over 200."""
    data = np.load(data_file(f"{name}.npz"))
    order, count = np.argsort(data["split"], kind="stable"), int(data["split"].sum())
    rows = datasets.Simulation(data["X"][order].astype(float), data["Z"][order].astype(float), None)
    if given == "no labels":
        return Study(crl.IndependentSupport(), rows, {}, "pearson", count)
    true = pd.DataFrame(rows.Z, columns=data["z_names"])
    known = some_rows(true[:-count], 50 if len(true) - count > 200 else 30, draw).reindex(true.index)
    return Study(crl.IndependentSupport(), rows, {"measured": known}, "pearson", count)


def measured_rig(draw: int) -> Study:
    study = REAL["hydraulic"](draw)
    true = pd.DataFrame(study.data.Z).add_prefix("f")
    return study._replace(side={"measured": some_rows(true[: -study.num_test], 50, draw).reindex(true.index)})


def tunnel_experiments(name: str, control: str, draw: int) -> Study:
    """A thousand of the control's rows are the test."""
    rows = pd.read_csv(data_file(f"{name}.csv")).sample(frac=1, random_state=draw)
    test = rows.query("env == @control")[:1000]
    rows = pd.concat([rows.drop(test.index), test])
    data = datasets.Simulation(rows[SENSORS].to_numpy(), rows[TUNNEL_FACTORS].to_numpy(), None)
    return Study(crl.Interventional(control=control), data, {"env": rows["env"].to_numpy()})


def retrieval(codes: np.ndarray, control: np.ndarray, keys: pd.DataFrame) -> float:
    """The share of treatments whose nearest, by cosine and among other compounds, is of the same ``moa``."""
    profiles = pd.DataFrame(codes - codes[control].mean(0))[~control]
    profiles = profiles.groupby([keys[column][~control].to_numpy() for column in keys]).median()
    compound, mechanism = (profiles.index.get_level_values(level).to_numpy() for level in (0, -1))
    nearest = np.where(compound[:, None] == compound, -2, cosine_similarity(profiles)).argmax(1)
    return (mechanism[nearest] == mechanism)[pd.Series(compound).groupby(mechanism).transform("nunique") > 1].mean()


def profiles(name: str, draw: int, seed: int) -> Result:
    """No fit sees the mechanisms. The baseline is all columns, and the ceiling LDA on the mechanisms."""
    if name == "bbbc021":
        rows = pd.read_csv(data_file("bbbc021.csv"))
        X, keys = rows.iloc[:, 5:].to_numpy(), rows[["compound", "dose", "moa"]]
    else:
        rows = pd.read_csv(data_file("lincs.csv.gz"))
        X = rows.loc[:, ~rows.columns.str.startswith("Metadata")].to_numpy()
        keys = rows[["Metadata_broad_sample", "Metadata_moa"]].fillna("none")
    env, mechanism = keys.iloc[:, 0].to_numpy(), keys.iloc[:, -1]
    model, cost = fitted(crl.Interventional(control="DMSO"), seed, X, env)
    Z = model.transform(X)
    codes = [Z, StandardScaler().fit_transform(X), lda(10).fit_transform(X, mechanism)]
    return Result(*(retrieval(each, env == "DMSO", keys) for each in codes), np.nan, np.nan, cost["cpu_seconds"], Z)


def read_out(codes: list[np.ndarray], target: np.ndarray, test: np.ndarray) -> list[float]:
    """The mean correlation on test rows of a linear read-out of ``target`` from each of the ``codes``."""
    found = [ridge().fit(code[~test], target[~test]).predict(code[test]) for code in codes]
    return [pd.DataFrame(each).corrwith(pd.DataFrame(target[test])).mean() for each in found]


def knock_outs(draw: int, seed: int) -> Result:
    """How well the factors of unseen cells tell the knock-outs with clear effects, beside PCA of the same size."""
    import anndata

    cells = anndata.read_h5ad(data_file("papalexi.h5ad"))
    test = np.random.default_rng(draw).random(len(cells)) < 0.2
    model = crl.Interventional(control="non-targeting", likelihood="negative_binomial")
    model, cost = fitted(model, seed, cells[~test].copy(), "target")
    counts, Z = cells.X.toarray(), model.transform(cells)
    logs = np.log1p(1e3 * counts / counts.sum(1, keepdims=True))
    pathways = [["IFNGR1", "IFNGR2", "JAK2", "STAT1"], ["IRF1"], ["SMAD4"]]
    target = np.stack([cells.obs["target"].isin(genes) for genes in pathways], 1).astype(float)
    codes = [Z, scaled(PCA(Z.shape[1], random_state=0)).fit(logs[~test]).transform(logs), logs]
    return Result(*read_out(codes, target, test), np.nan, np.nan, cost["cpu_seconds"], Z[test])


def listeners(draw: int, seed: int) -> Result:
    """The direction of a sound for two unseen listeners, from the stable block and from PCA of its size."""
    X, true, listener = read_ears()
    test = np.isin(listener, np.random.default_rng(draw).permutation(7)[:2])
    model, cost = fitted(crl.MultiDomain(), seed, X[~test], listener[~test])
    size = max(1, model.stable_dim_)
    codes = [model.transform(X)[:, :size], scaled(PCA(size)).fit(X[~test]).transform(X), X]
    return Result(*read_out(codes, true.to_numpy(), test), np.nan, np.nan, cost["cpu_seconds"], codes[0][test])


def digits(draw: int, seed: int) -> Result:
    """The digit, from the factors of unlabelled pixels and from PCA of their size."""
    data, test = np.load(data_file("mnist5k.npz")), np.random.default_rng(draw).random(5000) < 0.2
    X = data["images"].reshape(5000, 14, 2, 14, 2).mean((2, 4)).reshape(5000, -1)
    model, cost = fitted(crl.IndependentSupport(), seed, X[~test])
    codes = [model.transform(X), PCA(model.latent_dim_, random_state=0).fit(X[~test]).transform(X), X]
    return Result(
        *read_out(codes, np.eye(10)[data["digit"]], test), np.nan, np.nan, cost["cpu_seconds"], codes[0][test]
    )


def drug_pairs(draw: int, seed: int) -> Result:
    """The share of the pairs' squared responses that is predicted from the single drugs. The baseline adds them."""
    rows = pd.read_csv(data_file("korkut.csv"))
    X, drugs = rows.iloc[:, 3:].to_numpy(), rows["drug"]
    single = ~drugs.str.contains("+", regex=False).to_numpy()
    model = crl.Interventional(separator="+", relative=True)
    model, cost = fitted(model, seed, X[single], drugs[single], dose=rows["rel_dose"][single])
    ours = model.response(drugs[~single], rows["rel_dose"][~single]).to_numpy()
    low = single & (rows["rel_dose"] == 1).to_numpy()
    lower = pd.DataFrame(X[low], drugs[low])
    added = np.stack([lower.loc[pair.split("+")].sum() for pair in drugs[~single]])
    shares = [1 - np.square(each - X[~single]).sum() / np.square(X[~single]).sum() for each in (ours, added)]
    return Result(*shares, np.nan, np.nan, np.nan, cost["cpu_seconds"], None)


CLEAN: dict[str, Callable[[int], Study]] = {
    "support": box,
    "support, degree 2": lambda s: box(s, degree=2),
    "hard": lambda s: experiments(s, kind="hard"),
    "hard, degree 2": lambda s: experiments(s, kind="hard", degree=2),
    "perfect": experiments,
    "perfect, degree 2": lambda s: experiments(s, degree=2),
    "perfect, non-linear": lambda s: experiments(s, law="nonlinear"),
    "perfect, 8 factors": lambda s: experiments(s, 9000, 8, degree=1),
    "modulated": modulated,
    "clusters": lambda s: unlabelled(s, signatures.Mixture, datasets.make_mixture),
    "non-normal": lambda s: unlabelled(s, signatures.NonGaussian, datasets.make_non_gaussian),
    "support with measured rows": lambda s: measured(box(s), s),
}
REAL_STUDIES: dict[str, Callable[[int], Study]] = {
    **REAL,
    "hydraulic, measured": measured_rig,
    "tunnel, experiments": partial(tunnel_experiments, "light_tunnel", "reference"),
    "simulated tunnel": partial(tunnel_experiments, "light_tunnel_simulated", "obs"),
    **{f"{name}, {given}": partial(table, name, given) for name in TABLES for given in ("no labels", "measured")},
}
OTHERS: dict[str, Any] = {
    "bbbc021": partial(profiles, "bbbc021"),
    "lincs": partial(profiles, "lincs"),
    "papalexi": knock_outs,
    "korkut": drug_pairs,
    "listeners": listeners,
    "mnist5k": digits,
}
QUICK = {
    *("support", "hard", "perfect, degree 2", "modulated", "clusters", "non-normal", "domains", "pairs", "shifts"),
    *("support, drift", "perfect, among nuisance", "tunnel", "hydraulic", "hydraulic, experiments"),
    *("corn, measured", "nir_temperature, no labels", "sarcos, no labels"),
}
CASES = {
    name: Case(partial(recovery, make), name in REAL_STUDIES and name != "simulated tunnel", name in QUICK)
    for name, make in (REAL_STUDIES | CLEAN | ROUGH | UNSEEN).items()
} | {name: Case(measure, True) for name, measure in OTHERS.items()}
