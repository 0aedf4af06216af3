"""Interventional: recovery, graphs and queries."""

from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from harness import SENSORS, TUNNEL_FACTORS, Section, cost, data_file, fast_ica, grid, main
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import pyrocrl as crl


def fit(data: crl.datasets.Experiments, seed: int, degree: int = 2) -> tuple[Any, Any, crl.metrics.Matching]:
    """Fit to five sixths of the rows, with no targets or values. Factors are matched on the held-out control rows."""
    train, test = data.split(len(data.X) // 6)
    model = crl.Interventional(data.Z.shape[1], degree=degree, progress=False, random_state=seed)
    model.fit(train.X, train.env)
    control = test.env == "ctrl"
    return model, test, crl.metrics.match_factors(test.Z[control], model.transform(test.X[control]))


def recovery(seed: int, d: int, kind: str, degree: int = 2, rows: int = 2000, control: int = 2000, **law: Any) -> dict:
    sizes = {"rows_each": rows * 6 // 5, "control_rows": control * 6 // 5}
    data = crl.datasets.make_interventions(latent_dim=d, kind=kind, degree=degree, random_state=seed, **sizes, **law)
    model, _, matching = fit(data, seed, degree)
    names = model.get_feature_names_out()[matching.estimated]
    right = [model.targets_[f"env{j}"] == [names[j]] and model.kinds_[f"env{j}"] == kind for j in range(d)]
    return {
        "mcc": np.abs(matching.correlations).mean(),
        "targets": np.mean(right),
        "shd": crl.metrics.shd(data.graph, model.graph_, matching),
        "f1": crl.metrics.edge_f1(data.graph, model.graph_, matching),
    }


def hard(seed: int, d: int, **setting: Any) -> dict:
    return recovery(seed, d, "hard", rows=10_000 // d, control=10_000, **setting)


def imperfect(seed: int, d: int) -> dict:
    """A block's leak is the most that the other block's true factors add, in R², to what its own explain."""
    model, test, _ = fit(crl.datasets.make_imperfect_intervention(6000, d, random_state=seed), seed)
    true, estimate = test.Z[test.env == "ctrl"], model.transform(test.X[test.env == "ctrl"])
    hit, heads = np.isin(model.get_feature_names_out(), model.targets_["env0"]), np.arange(d) >= d // 2

    def leak(columns: np.ndarray, own: np.ndarray) -> float:
        gains = [crl.metrics.affine_r2(z, true) - crl.metrics.affine_r2(z, true[:, own]) for z in estimate.T[columns]]
        return max(gains, default=1.0)

    right = model.kinds_["env0"] == "imperfect" and hit.sum() == heads.sum()
    return {"into_target": leak(hit, heads), "into_partners": leak(~hit, ~heads), "kind_and_size": right}


def queries(seed: int, **setting: Any) -> dict:
    """Hold the two factors with most descendants 1 sd above and below their means; no experiment did either."""
    data = crl.datasets.make_interventions(2400, 6, random_state=seed, **setting)
    model, test, matching = fit(data, seed)
    X, Z = test.X[test.env == "ctrl"], test.Z[test.env == "ctrl"]
    chosen = np.argsort([-len(nx.descendants(data.graph, name)) for name in data.graph], kind="stable")[:2]
    values, ours = Z.mean(0) + Z.std(0) * np.where(np.arange(6) == chosen[0], 1, -1), {}
    for j in chosen:  # the same values in our units
        k = matching.estimated[j]
        ours[f"z{k}"] = np.polyval(np.polyfit(Z[:, j], model.transform(X)[:, k], 1), values[j])
    held = torch.arange(6) == chosen[0]
    truth = data.mixing(data.scm.counterfactual(torch.tensor(Z).float(), held, torch.tensor(values).float()).numpy())
    estimate = model.counterfactual(X, do=dict([next(iter(ours.items()))]))
    torch.manual_seed(seed)
    double = data.mixing(data.scm(20_000, {f"z{j}": values[j] for j in chosen}).numpy())
    drawn = model.sample(20_000, do=ours, random_state=seed)
    before, after, sampled = ((part.mean(0) / X.std(0), part.std(0) / X.std(0)) for part in (X, double, drawn))
    return {
        "counterfactual": r2_score(truth, estimate),
        "no_change": r2_score(truth, X),
        "double_mean": r2_score(after[0] - before[0], sampled[0] - before[0]),
        "double_sd": r2_score(after[1], sampled[1]),
    }


def effect(seed: int, kind: str) -> dict:
    """The outcome rises by 1 with a factor, and with its parent by as much as makes plain regression give 1.5."""
    data = crl.datasets.make_interventions(2400, 5, kind=kind, degree=1, num_columns=30, noise=0.05, random_state=seed)
    model, test, matching = fit(data, seed, degree=1)
    torch.manual_seed(seed)
    rng, Z = np.random.default_rng(seed), data.scm(2000).numpy().astype(float)
    X = data.mixing(Z) + 0.05 * data.X.std(0) * rng.standard_normal((2000, 30))
    covariance = np.cov(Z.T)
    edges = [(int(a[1:]), int(b[1:])) for a, b in data.graph.edges]
    parent, j = max(edges, key=lambda edge: abs(np.corrcoef(Z.T)[edge]))
    outcome = Z[:, j] + 0.5 * covariance[j, j] / covariance[parent, j] * Z[:, parent] + rng.standard_normal(2000)
    k = matching.estimated[j]
    unit = LinearRegression().fit(model.transform(test.X), test.Z[:, j]).coef_[k]
    result = model.effect(X, outcome, f"z{k}")
    error, plain = abs(result.estimate / unit - 1), np.polyfit(Z[:, j], outcome, 1)[0] - 1
    return {"error": error, "covers": result.low < unit < result.high, "plain_error": plain}


def tunnel(seed: int, simulated: bool) -> dict:
    name, control = ("light_tunnel_simulated", "obs") if simulated else ("light_tunnel", "reference")
    table = pd.read_csv(data_file(f"{name}.csv"))
    train = table.sample(frac=0.8, random_state=seed)
    test = table.drop(train.index).query("env == @control")
    model = crl.Interventional(5, control, progress=False, random_state=seed).fit(train[SENSORS], train["env"])
    matching = crl.metrics.match_factors(test[TUNNEL_FACTORS], model.transform(test[SENSORS]))
    names = dict(zip(TUNNEL_FACTORS, model.get_feature_names_out()[matching.estimated], strict=True))
    graph = nx.empty_graph(TUNNEL_FACTORS, nx.DiGraph)
    if simulated:
        graph.add_edges_from(pd.read_csv(data_file(f"{name}_edges.csv"))[["source", "target"]].to_numpy())
    found = pd.Series(
        {
            label: hit == [names[label.removesuffix("_mid").removesuffix("_strong")]]
            for label, hit in model.targets_.items()
        }
    )
    return {
        "mcc": np.abs(matching.correlations).mean(),
        "fastica": crl.metrics.mcc(
            test[TUNNEL_FACTORS], fast_ica(5, seed).fit(train[SENSORS]).transform(test[SENSORS])
        ),
        "shd": crl.metrics.shd(graph, model.graph_, matching),
        **{f"{colour}_found": found.filter(like=colour).mean() for colour in TUNNEL_FACTORS[:3]},
    }


def speed(seed: int, **setting: Any) -> dict:
    data = crl.datasets.make_interventions(2000, 8, control_rows=10_000, random_state=seed, **setting)
    model = crl.Interventional(8, progress=False, random_state=seed)
    return cost(lambda: model.fit(data.X, data.env), data.X, 8)


LAWS = ["uniform", "correlated", "gaussian_mixture", "scm_sparse", "scm_dense"]
SETTINGS = grid(law=["linear", "nonlinear"], kind=["hard", "perfect"])
SECTIONS = {
    "speed": Section(speed, [SETTINGS[0], SETTINGS[1], SETTINGS[3]], num_seeds=3),
    "hard": Section(hard, grid(d=[6, 10], degree=[2, 3], law=LAWS)),
    "perfect": Section(recovery, grid(kind=["perfect"], law=["linear", "nonlinear"], d=[5, 10], degree=[1, 2])),
    "graph": Section(recovery, grid(kind=["hard"], law=["linear", "nonlinear"], d=[10])),
    "independent": Section(recovery, grid(kind=["hard", "perfect"], law=["uniform"], d=[6]), num_seeds=10),
    "unshifted": Section(recovery, grid(kind=["perfect"], law=["linear", "nonlinear"], d=[5], shift=[0])),
    "imperfect": Section(imperfect, grid(d=[4, 6])),
    "queries": Section(queries, SETTINGS),
    "effect": Section(effect, grid(kind=["hard", "perfect"]), num_seeds=20),
    "tunnel": Section(tunnel, grid(simulated=[False, True])),
}

if __name__ == "__main__":
    main("interventions", SECTIONS)
