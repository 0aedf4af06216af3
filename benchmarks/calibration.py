"""Real sensors and spectra: intervals of readings, transfer between domains, stable blocks, and fractions."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from harness import Section, data_file, grid, main
from real import fitted, lda, ridge, scaled
from scorecard_tables import TABLES, read_out, table
from sklearn.decomposition import NMF, PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score

import pyrocrl as crl


def load(name: str) -> tuple[np.ndarray, pd.DataFrame, np.ndarray, np.ndarray]:
    """The rows, their true factors, their domains, and a mask of the test rows."""
    data = np.load(data_file(f"{name}.npz"))
    return data["X"].astype(float), pd.DataFrame(data["Z"], columns=data["z_names"]), data["env"], data["split"] == 1


def readings(seed: int, name: str) -> dict:
    study = table(name, "measured", seed)
    X, true, known = study.data.X[-study.num_test :], study.data.Z[-study.num_test :], study.training["measured"]
    found, seen = fitted(study.model, seed, **study.training)[0].readings(X), known.notna().all(axis=1)
    low, high = (found[known.columns + end].to_numpy() for end in ("_low", "_high"))
    peer = ridge().fit(study.training["X"][seen], known[seen]).predict(X)
    ours, theirs = (pd.DataFrame(np.asarray(each)).corrwith(pd.DataFrame(true)) for each in (found[[*known]], peer))
    return {"ours": ours.mean(), "ridge": theirs.mean(), "coverage": ((low < true) & (true < high)).mean()}


def transfer(seed: int, name: str, source: int) -> dict:
    """Up to 50 rows are measured in one domain. The score is R² on the test rows of the others."""
    X, true, env, test = load(name)
    true, own = true.drop(columns="temperature", errors="ignore"), env == np.unique(env)[source]
    known = true[own & ~test].sample(min(50, (own & ~test).sum()), random_state=seed).reindex(true.index)
    model = fitted(crl.MultiDomain(), seed, X[~test], env[~test], measured=known[~test].reset_index(drop=True))[0]
    seen, others = known.notna().all(axis=1), test & ~own
    read = model.readings(X[others]).set_axis(true.index[others])
    found = {"ours": read[[*true]], "ridge": ridge().fit(X[seen], known[seen]).predict(X[others])}
    covered = np.mean([true[each][others].between(read[f"{each}_low"], read[f"{each}_high"]) for each in true])
    return {method: r2_score(true[others], values) for method, values in found.items()} | {"coverage": covered}


def stable(seed: int, name: str) -> dict:
    """A linear read-out of the true factors and of the domain, from the stable block and from PCA of its size."""
    X, true, env, test = load(name)
    model = fitted(crl.MultiDomain(), seed, X[~test], env[~test])[0]
    size, true = max(1, model.stable_dim_), true.drop(columns="temperature", errors="ignore")
    codes = [model.transform(X)[:, :size], scaled(PCA(size, random_state=0)).fit(X[~test]).transform(X)]
    guesses = [scaled(LogisticRegression()).fit(z[~test][::2], env[~test][::2]) for z in codes]
    told = [guess.score(z[~test][1::2], env[~test][1::2]) for guess, z in zip(guesses, codes, strict=True)]
    names = ["ours", "pca", "domain_from_ours", "domain_from_pca"]
    return dict(zip(names, [*read_out(codes, true.to_numpy(), test), *told], strict=True)) | {"size": size}


def means(seed: int, method: str) -> dict:
    """A factorial of three two-level factors, whose eight labels only shift means, among correlated nuisance."""
    rng = np.random.default_rng(seed)
    env, test = rng.integers(8, size=3000), np.arange(3000) >= 2000
    Z = 2.0 * (env[:, None] >> np.arange(3) & 1) + rng.normal(size=(3000, 3))
    X = Z @ rng.normal(size=(3, 60)) + 3 * rng.normal(size=(3000, 15)) @ rng.normal(size=(15, 60))
    X += rng.normal(size=X.shape)
    model = crl.Interventional(control=0) if method == "interventions" else crl.AuxiliaryICA()
    ours = fitted(model, seed, X[~test], env[~test])[0].transform(X)
    codes = [ours, lda(min(7, ours.shape[1])).fit(X[~test], env[~test]).transform(X)]
    return dict(zip(["ours", "lda"], read_out(codes, Z, test), strict=True)) | {"size": ours.shape[1]}


def fractions(seed: int) -> dict:
    """Three fractions under a Dirichlet prior, with an offset for each temperature."""
    X, true, env, test = load("nir_temperature")
    true = true.drop(columns="temperature")
    decoder = crl.models.PolynomialDecoder(3, X.shape[1], degree=1)

    def mixture(x: torch.Tensor, env: torch.Tensor) -> None:
        noise = pyro.param("noise", torch.ones(x.shape[1]), constraint=dist.constraints.positive)
        offset = pyro.param("offset", torch.zeros(5, x.shape[1]))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Dirichlet(torch.ones(3)))
            pyro.sample("x", dist.Normal(decoder(z) + offset[env], noise).to_event(1), obs=x)

    model = fitted(crl.CausalRepresentation([], model=mixture), seed, X[~test], env[~test])[0]
    peer = NMF(3, max_iter=2000, random_state=seed).fit((positive := X - min(0, X.min()))[~test])
    found = {"ours": model.transform(X[test], env[test]), "nmf": peer.transform(positive[test])}
    return {method: crl.metrics.mcc(true[test], values) for method, values in found.items()}


DOMAINS = {"corn": 3, "nir_temperature": 5}
SECTIONS = {
    "readings": Section(readings, grid(name=TABLES), 3),
    "transfer": Section(
        transfer, [{"name": name, "source": k} for name, count in DOMAINS.items() for k in range(count)], 1
    ),
    "stable": Section(stable, grid(name=["corn", "nir_temperature", "gas_drift", "yaleb"]), 1),
    "means": Section(means, grid(method=["interventions", "auxiliary"]), 3),
    "fractions": Section(fractions, num_seeds=3),
}

if __name__ == "__main__":
    main("calibration", SECTIONS)
