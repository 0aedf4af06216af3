"""Coverage, NUTS beside the default, and ArviZ's choice of size. docs/benchmarks.md has the figures."""

import time
from typing import Any

import arviz as az
import networkx as nx
import numpy as np
from harness import Section, grid, main
from scipy.optimize import linear_sum_assignment

import pyrocrl as crl
from pyrocrl.datasets import make_factors, make_interventions, make_switching
from pyrocrl.inference.importance import reliable_k

BINS = [0, 0.1, 0.3, 0.7, 0.9, 1.01]


def covered(draws: np.ndarray, truth: np.ndarray) -> np.ndarray:
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return (low <= truth) & (truth <= high)


def aligned(true: np.ndarray, Z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order, scale and shift that put the true factors in the units of ``Z``. Nothing is rotated."""
    matching = crl.metrics.match_factors(true, Z)
    order = np.asarray(matching.true)[np.argsort(matching.estimated)]
    scale = np.sign(matching.matrix[order, np.arange(len(order))]) * Z.std(0) / true[:, order].std(0)
    return order, scale, Z.mean(0) - scale * true[:, order].mean(0)


def z_coverage(draws: np.ndarray, true: np.ndarray) -> float:
    order, scale, shift = aligned(true, draws.mean(0))
    return covered(draws, true[:, order] * scale + shift).mean()


def shape(seed: int) -> dict[str, Any]:
    return {"degree": 1 + seed % 2, "num_columns": 30, "noise": 0.05, "random_state": seed}


def options(seed: int) -> dict[str, Any]:
    return {"degree": 1 + seed % 2, "progress": False, "random_state": seed}


def support(seed: int, rows: int) -> dict:
    train, test = make_factors(rows + 200, 3, law=["uniform", "correlated"][seed // 2 % 2], **shape(seed)).split(200)
    model = crl.IndependentSupport(3, **options(seed)).fit(train.X)
    return {"z": z_coverage(model.to_arviz(test.X)["posterior"]["z"].to_numpy()[0], test.Z)}


def experiments(seed: int, rows: int, d: int = 5) -> dict:
    """Hard interventions in half of the studies, and perfect ones in the others.

    The outcome is the sum of the factors plus noise. The ``bin`` figures are for the calibration of probabilities.
    """
    kind = ["hard", "perfect"][seed // 2 % 2]
    train, test = make_interventions((rows + 200) // (d + 1), d, kind=kind, **shape(seed)).split(200)
    model = crl.Interventional(d, **options(seed)).fit(train.X, train.env)
    posterior, control = model.to_arviz(test.X, test.env)["posterior"], train.env == "ctrl"
    order, scale, _ = aligned(train.Z[control], model.transform(train.X[control]))
    weights = train.scm.mechanisms.weight.numpy()[np.ix_(order, order)]
    inside, others = (
        covered(posterior["edge_weight"][0].to_numpy(), weights * scale / scale[:, None]),
        ~np.eye(d, dtype=bool),
    )
    means = [train.rerun(30_000, env, random_state=0).mean(0) for env in ((), *posterior["experiment"].to_numpy())]
    outcome = train.Z.sum(1) + np.random.default_rng(seed).normal(size=len(train.Z))
    totals, names = np.linalg.inv(np.eye(d) - weights).sum(1) / scale, model.get_feature_names_out()
    effects = [model.effect(train.X[control], outcome[control], name) for name in names]
    figures = {
        "z": z_coverage(posterior["z"].to_numpy()[0], test.Z),
        "weights": inside[(posterior["edge_weight"][0].std("draw").to_numpy() > 0) | (weights != 0)].mean(),
        "shifts": covered(posterior["shift"][0], (np.array(means[1:]) - means[0])[:, order] * scale).mean(),
        "effects": np.mean([each.low <= total <= each.high for each, total in zip(effects, totals, strict=True)]),
    }
    chance, is_edge = model.edges_["probability"].to_numpy(), weights[others] != 0
    fitted = nx.to_numpy_array(model.graph_, list(names), weight=None)[others]
    figures |= {"brier": np.square(chance - is_edge).mean(), "brier_of_graph": np.square(fitted - is_edge).mean()}
    for name, values in {"pairs": np.ones_like(chance), "said": chance, "edges": is_edge}.items():
        totals = np.histogram(chance, BINS, weights=values.astype(float))[0]
        figures |= {f"bin_{low}_{name}": total for low, total in zip(BINS, totals, strict=False)}
    return figures


def chain(seed: int, rows: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Linear regimes under a random chain. Returns the steps, their regimes, and its matrix."""
    rng = np.random.default_rng(seed)
    leave = rng.dirichlet(np.full(count, 3.0), count) * (1 - np.eye(count))
    matrix = leave / leave.sum(1, keepdims=True) * rng.uniform(0.04, 0.15, (count, 1))
    matrix += np.diag(1 - matrix.sum(1))
    slopes, levels = 0.25 * rng.normal(size=(count, 3, 3)), rng.normal(size=(count, 3))
    regimes, X = np.zeros(rows, int), np.zeros((rows, 3))
    for t in range(1, rows):
        regimes[t] = k = rng.choice(count, p=matrix[regimes[t - 1]])
        X[t] = X[t - 1] @ slopes[k] + levels[k] + 0.7 * rng.normal(size=3)
    return X, regimes, matrix


def transitions(seed: int, rows: int) -> dict:
    X, regimes, matrix = chain(seed, rows, count := 2 + seed % 2)
    model = crl.SwitchingDynamics(count, dynamics="linear", progress=False, random_state=seed).fit([X])
    order = linear_sum_assignment(model.predict_proba([X])[0].T @ np.eye(count)[regimes], maximize=True)[1]
    posterior, true = model.to_arviz([X[:20]])["posterior"], matrix[np.ix_(order, order)]
    return {
        "transitions": covered(posterior["transition"][0], true).mean(),
        "durations": covered(posterior["duration"][0], 1 / (1 - true.diagonal())).mean(),
    }


def nuts(seed: int, kind: str) -> dict:
    """Five factors and 5,000 rows. Run it by itself."""
    data = make_interventions(834, 5, kind=kind, noise=0.05, random_state=seed)
    model = crl.Interventional(progress=False, random_state=seed).fit(data.X, data.env)
    start = time.perf_counter()
    exact = model.to_arviz(data.X, data.env, method="nuts")
    seconds, names = time.perf_counter() - start, ["frame", "edge_weight", "shift"]
    quick = model.to_arviz(data.X[:20], data.env[:20], num_draws=2000)["posterior"]

    def flat(tables: Any) -> np.ndarray:
        return np.concatenate([tables[name].to_numpy().ravel() for name in names])

    spreads = [
        flat({name: each[name].std(("chain", "draw")) for name in names}) for each in (quick, exact["posterior"])
    ]
    ratio = (spreads[0] / spreads[1])[varies := spreads[1] > 0]
    return {
        "seconds": seconds,
        "r_hat": flat(az.rhat(exact, var_names=names))[varies].max(),
        "effective_draws": flat(az.ess(exact, var_names=names))[varies].min(),
        "divergences": exact["sample_stats"]["diverging"].sum(),
        **{
            f"spread_{name}": each
            for name, each in zip(("least", "median", "most"), np.quantile(ratio, [0, 0.5, 1]), strict=True)
        },
    }


def compare(seed: int, counted: str) -> dict:
    """On the training rows. The baseline ranks by the same likelihood without the allowance for overfitting."""
    if counted == "factors":
        X, true = make_factors(2000, 4, **shape(seed)).X, 4
        models = {size: crl.IndependentSupport(size, nuisance_dim=0, **options(seed)) for size in (3, 4, 5, 6)}
    else:
        X, true = make_switching(10, 200, 2, random_state=seed).X, 3
        models = {size: crl.SwitchingDynamics(size, progress=False, random_state=seed) for size in (2, 3, 4)}
    draws = {str(size): model.fit(X).to_arviz(X) for size, model in models.items()}
    plain = {size: model.score(X) for size, model in models.items()}
    table, shapes = az.compare(draws), az.loo(draws[str(true)], pointwise=True).pareto_k
    return {
        "right": table.index[0] == str(true),
        "in_sample_right": max(plain, key=plain.__getitem__) == true,
        "good_k": (shapes <= reliable_k(draws[str(true)]["posterior"].sizes["draw"])).mean(),
        "lead": abs(table["elpd_diff"].iloc[1]),
    }


SECTIONS = {
    "experiments": Section(experiments, grid(rows=[200, 2000]), 100),
    "support": Section(support, grid(rows=[200, 2000]), 100),
    "transitions": Section(transitions, grid(rows=[200, 2000]), 100),
    "nuts": Section(nuts, grid(kind=["hard", "perfect"]), 2),
    "compare": Section(compare, grid(counted=["factors", "regimes"]), 10),
}

if __name__ == "__main__":
    main("posteriors", SECTIONS)
