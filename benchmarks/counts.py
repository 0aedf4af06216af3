"""Counts, missing cells and a real CRISPR screen."""

import time

import numpy as np
from harness import Section, data_file, grid, main, peak_gb

import pyrocrl as crl

PATHWAY = ["IFNGR1", "IFNGR2", "JAK2", "STAT1"]


def counts(seed: int, degree: int, mean_count: float) -> dict:
    """The baseline is the normal likelihood on log counts, after scaling each row to the median total."""
    data = crl.datasets.make_interventions(2000, 6, degree=degree, num_columns=300, random_state=seed)
    train, test = data.as_counts(mean_count, random_state=seed).split(3000)
    total, control, figures = np.median(train.X.sum(1)), test.env == "ctrl", {}
    for name, prepare in {
        "negative_binomial": lambda X: X,
        "normal": lambda X: np.log1p(total * X / X.sum(1, keepdims=True)),
    }.items():
        model = crl.Interventional(6, likelihood=name, progress=False, random_state=seed).fit(
            prepare(train.X), train.env
        )
        figures[name] = crl.metrics.mcc(test.Z[control], model.transform(prepare(test.X[control])))
    return figures


def missing(seed: int, share: float, noise: float) -> dict:
    """Cells are missing from the held-out rows too."""
    data = crl.datasets.make_factors(13_000, 6, noise=noise, random_state=seed)
    data.X[np.random.default_rng(seed).random(data.X.shape) < share] = np.nan
    train, test = data.split(3000)
    model = crl.IndependentSupport(6, progress=False, random_state=seed).fit(train.X)
    return {"mcc": crl.metrics.mcc(test.Z, model.transform(test.X))}


def papalexi(seed: int) -> dict:
    import anndata

    cells, start = anndata.read_h5ad(data_file("papalexi.h5ad")), time.perf_counter()
    options = {"likelihood": "negative_binomial", "covariates": "replicate", "progress": False, "random_state": seed}
    model = crl.Interventional(control="non-targeting", **options).fit(cells, "target")
    report, targets = model.diagnose(cells), model.targets_
    shared = set.intersection(*(set(targets[gene]) for gene in PATHWAY))
    visible = report.checks.query("assumption == 'The experiment is visible'")["passed"]
    interferon = model.experiments_.loc[PATHWAY, "targets"].explode().mode()[0]
    own = report.checks.query("subject.str.split().str[-1] == @interferon", engine="python").set_index("assumption")[
        "value"
    ]
    return {
        **{f"efficacy_{gene}": model.efficacy_[gene] for gene in PATHWAY},
        "interferon_identified": report.factors.loc[interferon, "verdict"] == "identified",
        "interferon_fidelity": 1 - own.get("The factor outweighs noise and lack of fit", np.nan),
        "interferon_kept": own.get("A wider code keeps the factor", np.nan),
        "pathway_shares_a_factor": len(shared) > 0,
        "smad4_has_another": bool(targets["SMAD4"]) and not shared & set(targets["SMAD4"]),
        "invisible": (~visible).sum(),
        "latent_dim": model.latent_dim_,
        "seconds": time.perf_counter() - start,
        "peak_gb": peak_gb(),
    }


SECTIONS = {
    "counts": Section(counts, grid(degree=[1, 2], mean_count=[3]), num_seeds=3),
    "missing": Section(missing, grid(share=[0.2], noise=[0, 0.05]), num_seeds=3),
    "papalexi": Section(papalexi, num_seeds=2),
}

if __name__ == "__main__":
    main("counts", SECTIONS)
