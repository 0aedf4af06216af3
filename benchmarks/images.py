"""Images and MLP mixing.

Under a neural decoder SVI holds the encoder of every fit with labels, and of unrolled images, so ``max_steps`` changes
the decoder and not the factors. Sections that score only factors skip it; "decoder" and "curved" measure its effect.
"""

from collections.abc import Sequence
from typing import Any

import networkx as nx
import numpy as np
import torch
from experiments import Trial
from harness import Section, cost, data_file, fast_ica, grid, main
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import PCA, FastICA
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from vae import fit_vae

import pyrocrl as crl

QUIET: dict[str, Any] = {"decoder": "conv", "progress": False}


def labels(env: np.ndarray, shuffled: bool) -> np.ndarray:
    return np.random.default_rng(0).permutation(env) if shuffled else env


def balls(seed: int, m: int, told: bool, shuffled: bool = False, **setting: Any) -> dict:
    train, test = crl.datasets.make_balls(24_000, num_values=m, random_state=seed, **setting).split(4000)
    said = {"targets": train.targets, "values": train.values} if told else {}
    model = crl.Interventional(4, **said, **QUIET, max_steps=0, random_state=seed)
    model.fit(train.X, labels(train.env, shuffled))
    X, Z = test.X[test.env == "ctrl"], test.Z[test.env == "ctrl"]
    figures = {"mcc": crl.metrics.mcc(Z, model.transform(X))}
    if setting.get("hard"):  # a linear read-out that is shown the true factors
        probe = RidgeCV(np.logspace(2, 8, 7)).fit(pooled(train.X), train.Z)
        figures["linear_readout"] = crl.metrics.mcc(Z, probe.predict(pooled(X)))
    return figures


def pooled(X: np.ndarray) -> np.ndarray:
    return X.reshape(len(X), 16, 4, 16, 4, 3).mean((2, 4), dtype=np.float32).reshape(len(X), -1)


def decoder(seed: int) -> dict:
    """A whole default fit, with its cost. ``moved`` compares counterfactual images with the simulator's."""
    train, test = crl.datasets.make_balls(21_000, random_state=seed).split(1000)
    model = crl.Interventional(4, targets=train.targets, values=train.values, **QUIET, random_state=seed)
    figures = cost(lambda: model.fit(train.X, train.env), pooled(train.X), 4)
    Z, truth = model.transform(test.X), test.mixing(np.where([1, 0, 0, 0], 0.3, test.Z)).astype(np.float32)

    def explained(true: np.ndarray, estimate: np.ndarray) -> float:
        return 1 - np.square(true - estimate).mean() / true.var(0).mean()

    figures["reconstructed"] = explained(test.X, model.inverse_transform(Z))
    figures["moved"] = explained(truth, model.counterfactual(test.X, {"x1": 0.3}))
    without = model.set_params(max_steps=0).fit(train.X, train.env).transform(test.X)
    return {**figures, "mcc": crl.metrics.mcc(test.Z, Z), "change_by_svi": np.abs(Z - without).max()}


def ball_domains(seed: int, shuffled: bool = False, **setting: Any) -> dict:
    train, test = crl.datasets.make_ball_domains(24_000, random_state=seed, **setting).split(4000)
    model = crl.MultiDomain(4, 2, **QUIET, max_steps=0, random_state=seed).fit(train.X, labels(train.env, shuffled))
    return crl.metrics.block_r2(test.Z, model.transform(test.X), 2)._asdict()


def digits(seed: int, num_domains: int, shuffled: bool = False) -> dict:
    """4,000 digits train and 1,000 others test, each in four colours. Probes are fitted on the training images."""
    mnist = np.load(data_file("mnist5k.npz"))
    data = crl.datasets.make_coloured_digits(
        mnist["images"], mnist["digit"], num_domains=num_domains, copies=4, random_state=seed
    )
    train, test = data.split(4000)
    model = crl.MultiDomain(32, 28, **QUIET, max_steps=0, random_state=seed).fit(train.X, labels(train.env, shuffled))
    seen, unseen = (model.transform(part.X)[:, :28] for part in (train, test))
    trees = [HistGradientBoostingRegressor(random_state=0).fit(seen, colour).predict(unseen) for colour in train.Z.T]
    return {
        "accuracy": LogisticRegression(max_iter=1000).fit(seen, train.digit).score(unseen, test.digit),
        "colour": RidgeCV().fit(seen, train.Z).score(unseen, test.Z),
        "colour_trees": r2_score(test.Z, np.transpose(trees)),
    }


def linear_baselines(train: np.ndarray, test: np.ndarray, Z: np.ndarray, seed: int, method: str) -> dict:
    """PCA and FastICA of the pixels, or of a table's standardised columns."""
    scaled, dim = train.ndim == 2, Z.shape[1]
    train, test = (X.reshape(len(X), -1).astype(np.float32) for X in (train, test))
    peers = {"pca": PCA(dim, random_state=seed), "fastica": FastICA(dim, random_state=seed)}
    return {
        name: crl.metrics.mcc(
            Z, make_pipeline(StandardScaler(with_std=scaled), peer).fit(train).transform(test), method
        )
        for name, peer in peers.items()
    }


def sensors(seed: int, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Three factors, two of them correlated, behind sensors that saturate or that each answer to one place."""
    rng = np.random.default_rng(seed)
    data = crl.datasets.make_factors(5000, 3, degree=1, num_columns=30, random_state=seed)
    if kind == "saturating":
        X = np.tanh(1.5 * scale(data.X) + 0.7 * rng.standard_normal(30))
    else:
        X = np.exp(-np.square(scale(data.Z)[:, None] - rng.uniform(-2, 2, (60, 3))).sum(2) / 1.2)
    return X + 0.03 * rng.standard_normal(X.shape), data.Z


def curved(seed: int, case: str, decoder: str = "auto") -> dict:
    """Rank correlations on the last fifth of the rows, with no labels. ``start`` is without SVI."""
    if case == "squares":
        data = crl.datasets.make_squares(5000, random_state=seed)
    elif case == "relu":
        data = crl.datasets.make_factors(5000, 3, law="uniform", mixing="mlp", noise=0.05, random_state=seed)
    X, Z = (data.X, data.Z) if case in ("squares", "relu") else sensors(seed, case)
    figures = linear_baselines(X[:4000], X[4000:], Z[4000:], seed, "spearman")
    for name, options in {"start": {"max_steps": 0}, "spearman": {}}.items():
        model = crl.IndependentSupport(3, decoder=decoder, progress=False, random_state=seed, **options).fit(X[:4000])
        figures[name] = crl.metrics.mcc(Z[4000:], model.transform(X[4000:]), "spearman")
    return figures


def sprites(seed: int, num_rows: int = 22_000, betas: Sequence[int] = (1, 4), **setting: Any) -> dict:
    """The baselines have our networks, batch size and likelihood, and as many steps as our fit took."""
    train, test = crl.datasets.make_sprites(num_rows, random_state=seed, **setting).split(2000)
    model = crl.IndependentSupport(5, likelihood="bernoulli", **QUIET, random_state=seed).fit(train.X)
    Z, x = model.transform(test.X), torch.tensor(test.X).flatten(1) / 255
    results = {"ioss": (Z, model.inverse_transform(Z).reshape(len(Z), -1) / 255)}
    for name, beta in zip(("vae", "beta_vae"), betas, strict=False):
        results[name] = fit_vae(train.X, 5, beta, int(model.history_["step"].max()), seed)(x)
    figures = linear_baselines(train.X, test.X, test.Z, seed, "pearson")
    for name, (Z, restored) in results.items():
        figures |= {f"{name}_mcc": crl.metrics.mcc(test.Z, Z), f"{name}_r2": crl.metrics.affine_r2(test.Z, Z)}
        figures[f"{name}_error"] = np.square(restored - x.numpy()).sum(1).mean()
    return figures


def mlp(seed: int, kind: str, law: str, shuffled: bool = False) -> dict:
    """No targets or values are given. Hard interventions hold each factor at -1.5, 0 and 1.5."""
    plan = {"targets": [[j // 3] for j in range(15)], "value": [-1.5, 0, 1.5] * 5} if kind == "hard" else {}
    data = crl.datasets.make_interventions(
        1200 if plan else 4800, 5, law=law, kind=kind, control_rows=6000, mixing="mlp", random_state=seed, **plan
    )
    train, test = data.split(len(data.X) // 6)
    model = crl.Interventional(5, decoder="mlp", progress=False, random_state=seed)
    X, Z = test.X[test.env == "ctrl"], test.Z[test.env == "ctrl"]
    estimate = model.fit(train.X, labels(train.env, shuffled)).transform(X)
    return {
        "mcc": crl.metrics.mcc(Z, estimate),
        "spearman": crl.metrics.mcc(Z, estimate, "spearman"),
        "fastica": crl.metrics.mcc(Z, fast_ica(5, seed).fit(train.X).transform(X)),
    }


def soft(seed: int, d: int, shuffled: bool = False, **options: Any) -> dict:
    """One soft intervention on each linear normal factor. Each R² is the worst factor's."""
    design = {"law": "linear", "kind": "soft", "control_rows": 6000, "mixing": "mlp"}
    data = crl.datasets.make_interventions(4800, d, random_state=seed, **design)
    data.env[:] = labels(data.env, shuffled)
    trial = Trial(data, seed, **{"latent_dim": d, "decoder": "mlp", "max_steps": 0, **options})
    control, names = trial.test.env == "ctrl", list(data.graph)
    peer = fast_ica(d, seed).fit(data.X).transform(trial.test.X[control])
    kin = [[names.index(each) for each in {name, *nx.ancestors(data.graph, name)}] for name in names]
    scores = np.array([[crl.metrics.affine_r2(each, trial.true[:, columns]) for each in peer.T] for columns in kin])
    matched = scores[linear_sum_assignment(scores, maximize=True)]
    return {"ancestral_r2": trial.ancestral_r2(), "fastica_r2": matched.min(), **trial.recovery()}


LAWS, HARD, SHUFFLED = ["uniform", "linear", "nonlinear"], {"m": 5, "hard": True}, {"shuffled": True}
MLP = [{"kind": "hard", "law": "uniform"}, {"kind": "hard", "law": "linear"}, {"kind": "perfect", "law": "linear"}]
SECTIONS = {
    "decoder": Section(decoder, num_seeds=1),
    "balls": Section(
        balls, [*grid(told=[True, False], law=LAWS, m=[1, 3, 5, 9]), {"m": 5, "told": False, **SHUFFLED}], 3
    ),
    "hard": Section(balls, [{**HARD, "told": True}, {**HARD, "told": True, **SHUFFLED}], 3),
    "ball_domains": Section(ball_domains, [*grid(num_domains=[16, 2], law=["independent", "dynamic"]), SHUFFLED], 3),
    "digits": Section(digits, [*grid(num_domains=[16, 2]), {"num_domains": 16, **SHUFFLED}], 3),
    "sprites": Section(sprites, num_seeds=3),
    "corners": Section(sprites, [{"num_rows": 12_000, "betas": [1], "independent": 0.5, "size": 32}], 3),
    "curved": Section(
        curved, [*grid(case=["squares", "tuned"]), *grid(case=["saturating", "relu"], decoder=["mlp"])], 3
    ),
    "mlp": Section(mlp, [*MLP, {**MLP[2], **SHUFFLED}], 3),
    "soft": Section(soft, [*grid(d=[4, 8]), {"d": 4, "kind": "soft"}, {"d": 4, **SHUFFLED}], 3),
}

if __name__ == "__main__":
    main("images", SECTIONS)
