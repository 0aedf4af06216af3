"""Real screens and simulated pairs with default options: predicted responses, programmes, and labels that do nothing.

Each figure stands beside its baseline. docs/benchmarks.md has the figures.
"""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from harness import Section, data_file, grid, main
from real import fitted
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl

LINCS_DOSES = [0.04, 0.12, 0.37, 1.11, 3.33, 10.0]
CLEAR_KNOCK_OUTS = ["IFNGR1", "IFNGR2", "JAK2", "STAT1", "IRF1", "SMAD4"]
INTERFERON_GENES = ("STAT1", "JAK2", "IRF", "GBP", "PSMB8", "PSMB9", "PSME", "TAP", "WARS", "UBE2L6", "CD74", "HLA-")
COUNTS = {"control": "non-targeting", "likelihood": "negative_binomial"}


def rmse(first: Any, second: Any) -> float:
    return float(np.sqrt(np.mean(np.square(np.asarray(first) - np.asarray(second)))))


def coverage(interval: Any, true: np.ndarray) -> float:
    return float(((interval.low.to_numpy() < true) & (true < interval.high.to_numpy())).mean())


def spread_ratio(model: crl.Interventional, label: str, control: np.ndarray) -> float:
    """The simulated controls' standard deviation over the real one, in the median column."""
    return float(np.median(np.asarray(model.sample(4000, env=label, random_state=0)).std(0) / control.std(0, ddof=1)))


def read_profiles(name: str) -> tuple[np.ndarray, pd.DataFrame]:
    """The wells' features, and their ``compound``, ``dose`` and mechanism ``moa``."""
    if name == "bbbc021":
        rows = pd.read_csv(data_file("bbbc021.csv"))
        return rows.iloc[:, 5:].to_numpy(), rows[["compound", "dose", "moa"]]
    rows = pd.read_csv(data_file("lincs.csv.gz"))
    keys = rows[["Metadata_broad_sample", "Metadata_mmoles_per_liter", "Metadata_moa"]]
    features = rows.loc[:, ~rows.columns.str.startswith("Metadata")].to_numpy()
    return features, keys.set_axis(["compound", "dose", "moa"], axis=1)


def read_cells() -> Any:
    import anndata

    return anndata.read_h5ad(data_file("papalexi.h5ad"))


def drug_pairs(seed: int, share_seen: float) -> dict:
    rows = pd.read_csv(data_file("korkut.csv"))
    X, drugs, doses = rows.iloc[:, 3:].to_numpy(), rows["drug"], rows["rel_dose"]
    single = ~drugs.str.contains("+", regex=False).to_numpy()
    pairs, seen = np.random.default_rng(seed).permutation(np.flatnonzero(~single)), single.copy()
    seen[pairs[: round(share_seen * len(pairs))]] = True
    model, cost = fitted(crl.Interventional(separator="+", relative=True), seed, X[seen], drugs[seen], dose=doses[seen])
    ours, low = model.response(drugs[~seen], doses[~seen], level=0.9), single & (doses == 1).to_numpy()
    alone = pd.DataFrame(X[low], drugs[low])
    error, adding = rmse(ours.mean, X[~seen]), rmse([alone.loc[p.split("+")].sum() for p in drugs[~seen]], X[~seen])
    return {"ours": error, "adding": adding, "ratio": error / adding, "coverage": coverage(ours, X[~seen]), **cost}


def left_out_dose(seed: int, dose: float) -> dict:
    """Every compound's well at this dose is left out. The baseline is the mean of the doses next below and above."""
    X, keys = read_profiles("lincs")
    test, control = np.isclose(keys["dose"], dose, rtol=0.04), (keys["compound"] == "DMSO").to_numpy()
    seen, changes = keys[~test], X - X[control].mean(0)
    model, cost = fitted(crl.Interventional(control="DMSO"), seed, X[~test], seen["compound"], dose=seen["dose"])
    adjacent = []
    for compound, amount, _ in keys[test].itertuples(index=False):
        tried = seen["dose"][seen["compound"] == compound].sort_values()
        adjacent.append(changes[[*tried.index[tried < amount][-1:], *tried.index[tried > amount][:1]]].mean(0))
    table = model.experiments_
    outside = (table["half_dose"] < table["lowest_dose"]) | (table["half_dose"] > table["highest_dose"])
    return {
        "ours": rmse(model.response(keys["compound"][test], keys["dose"][test]), changes[test]),
        "adjacent": rmse(adjacent, changes[test]),
        "no_change": rmse(0, changes[test]),
        "spread_ratio": spread_ratio(model, "DMSO", X[control]),
        "half_doses_outside": outside.sum(),
        **cost,
    }


def simulated_pairs(seed: int, kind: str, degree: int) -> dict:
    """Every pair of four labels. Two interact if adding their true effects misses by over a tenth of the change."""
    data = crl.datasets.make_interventions(
        1000, 4, kind=kind, degree=degree, num_columns=40, noise=0.1, random_state=seed
    )
    model, cost = fitted(crl.Interventional(), seed, data.X, data.env)
    pairs, means = list(combinations(data.kinds, 2)), pd.DataFrame(data.X).groupby(data.env).mean()

    def true_change(*parts: str) -> np.ndarray:
        treated, control = (data.mixing(data.rerun(100_000, own, random_state=0)).mean(0) for own in (list(parts), ()))
        return treated - control

    true, alone = np.array([true_change(*pair) for pair in pairs]), {each: true_change(each) for each in data.kinds}
    missed = np.array([alone[first] + alone[second] for first, second in pairs]) - true
    interacts = np.linalg.norm(missed, axis=1) > 0.1 * np.linalg.norm(true, axis=1)
    added = np.array([means.loc[list(pair)].sum() - 2 * means.loc["ctrl"] for pair in pairs])
    ours = model.response(pairs, level=0.9)
    ratios = {
        name: rmse(ours.mean[kept], true[kept]) / rmse(added[kept], true[kept]) if kept.any() else np.nan
        for name, kept in {"ratio_if_interacting": interacts, "ratio_if_not": ~interacts}.items()
    }
    return {**ratios, "coverage": coverage(ours, true), **cost}


def mean_precision(codes: np.ndarray, keys: pd.DataFrame) -> float:
    """Rank the other compounds' mean profiles by cosine. The mean average precision for those of the same mechanism."""
    control = (keys["compound"] == "DMSO").to_numpy()
    compound, mechanism = keys["compound"][~control], keys["moa"].fillna(keys["compound"])[~control]
    profiles = pd.DataFrame(codes - codes[control].mean(0))[~control].groupby([compound, mechanism]).mean()
    mechanism, others = profiles.index.get_level_values("moa").to_numpy(), ~np.eye(len(profiles), dtype=bool)
    rows = zip(mechanism == mechanism[:, None], others, cosine_similarity(profiles), strict=True)
    return np.mean([average_precision_score(same[rest], near[rest]) for same, rest, near in rows if same[rest].any()])


def retrieval(seed: int, name: str) -> dict:
    """No fit sees the mechanisms."""
    X, keys = read_profiles(name)
    model, cost = fitted(crl.Interventional(control="DMSO"), seed, X, keys["compound"])
    codes = {"ours": model.transform(X), "columns": X, "scaled_columns": StandardScaler().fit_transform(X)}
    figures = {name: mean_precision(code, keys) for name, code in codes.items()}
    return {**figures, "latent_dim": model.latent_dim_, **cost}


def programmes(seed: int) -> dict:
    """All cells, and 95% of them shuffled under another seed."""
    cells = read_cells()
    some = np.random.default_rng(seed).permutation(len(cells))[: round(0.95 * len(cells))]
    model, cost = fitted(crl.Interventional(**COUNTS), seed, cells, "target")
    again, _ = fitted(crl.Interventional(**COUNTS), seed + 1, cells[some].copy(), "target")
    found = crl.metrics.match_factors(model.transform(cells), again.transform(cells))
    correlations = np.pad(np.abs(found.correlations), (0, model.latent_dim_ - len(found.correlations)))
    names = dict(zip(again.loadings_.index[found.estimated], model.loadings_.index[found.true], strict=True))
    edges = {(names.get(cause), names.get(effect)) for cause, effect in again.graph_.edges}
    leading = [model.loadings_.loc[factor].abs().nlargest(5).index for factor in model.loadings_.index]
    control = cells[cells.obs["target"] == COUNTS["control"]].X.toarray()
    return {
        "latent_dim": model.latent_dim_,
        "median_return": np.median(correlations),
        "edges": len(model.graph_.edges),
        "edges_that_differ": len(edges ^ set(model.graph_.edges)),
        "interferon_in_top_5": max(sum(gene.startswith(INTERFERON_GENES) for gene in genes) for genes in leading),
        "distinct_leaders": len({genes[0] for genes in leading}) / len(leading),
        "clear_with_target": sum(bool(model.targets_[label]) for label in CLEAR_KNOCK_OUTS),
        "spread_ratio": spread_ratio(model, COUNTS["control"], control),
        **cost,
    }


def random_labels(seed: int, name: str) -> dict:
    """Half of the real controls, or the 18 that a fit needs, stay the control. The others get labels at random."""
    if name == "papalexi":
        cells = read_cells()
        X, options, num_labels = cells[cells.obs["target"] == COUNTS["control"]].X.toarray(), COUNTS, 10
    else:
        X, keys = read_profiles(name)
        X, options, num_labels = X[keys["compound"] == "DMSO"], {"control": "DMSO"}, 10 if name == "bbbc021" else 2
    places = np.random.default_rng(seed).permutation(len(X))
    env = np.where(
        places < max(18, len(X) // 2), options["control"], np.char.add("label", (places % num_labels).astype(str))
    )
    model, cost = fitted(crl.Interventional(**options), seed, X, env)
    hit = [bool(model.targets_[f"label{k}"]) for k in range(num_labels)]
    return {"labels_with_target": np.mean(hit), "has_edge": len(model.graph_.edges) > 0, **cost}


SECTIONS = {
    "korkut": Section(drug_pairs, grid(share_seen=[0, 0.5]), 3),
    "lincs": Section(left_out_dose, grid(dose=LINCS_DOSES), 1),
    "pairs": Section(simulated_pairs, grid(kind=["shift", "perfect", "hard"], degree=[1, 2]), 2),
    "retrieval": Section(retrieval, grid(name=["lincs", "bbbc021"]), 1),
    "programmes": Section(programmes, num_seeds=1),
    "random_labels": Section(random_labels, grid(name=["papalexi", "bbbc021", "lincs"]), 20),
}

if __name__ == "__main__":
    main("responses", SECTIONS)
