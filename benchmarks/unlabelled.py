"""Mixture and NonGaussian: recovery, the normal null and broken assumptions."""

import time
from typing import Any

import numpy as np
from harness import Section, fast_ica, grid, main
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl
from pyrocrl.datasets import make_factors, make_mixture, make_non_gaussian

SIGNATURES = {"mixture": crl.signatures.Mixture, "non_gaussian": crl.signatures.NonGaussian}
SOUND = {"mixture": make_mixture, "non_gaussian": make_non_gaussian}
BROKEN: dict[str, tuple[Any, dict[str, Any]]] = {
    "mixture: shared": (make_mixture, {"covariance": "shared"}),
    "mixture: rotated": (make_mixture, {"covariance": "rotated"}),
    "mixture: three rotated": (make_mixture, {"covariance": "rotated", "num_components": 3, "separation": 1}),
    "mixture: uniform": (make_factors, {"law": "uniform"}),
    "mixture: triangle": (make_factors, {"law": "triangle"}),
    "mixture: student_t": (make_non_gaussian, {"law": "student_t"}),
    "non_gaussian: two normal": (make_non_gaussian, {"law": ["laplace", "uniform", "normal", "normal"]}),
    "non_gaussian: multivariate t": (make_non_gaussian, {"law": "normal", "dependence": "scale"}),
    "non_gaussian: laplace pairs": (make_non_gaussian, {"law": "laplace", "dependence": "pairs"}),
    "non_gaussian: student_t pairs": (make_non_gaussian, {"law": "student_t", "dependence": "pairs"}),
    "non_gaussian: correlated": (make_factors, {"law": "correlated"}),
    "non_gaussian: ball": (make_factors, {"law": "ball"}),
}


def examine(seed: int, method: str, data: crl.datasets.Simulation, **sizes: int) -> dict:
    """Fit and diagnose all but 1,000 rows, and score on those. A false claim correlates below 0.9 with every factor."""
    (train, test), d, start = data.split(1000), data.Z.shape[1], time.perf_counter()
    model = crl.CausalRepresentation([SIGNATURES[method]()], progress=False, random_state=seed, **sizes).fit(train.X)
    seconds, z = time.perf_counter() - start, model.transform(test.X)
    claimed = (model.diagnose(train.X).factors["verdict"] == "identified").to_numpy()
    best = np.abs(np.corrcoef(test.Z.T, z.T)[:d, d:]).max(0)
    baselines = {"pca": make_pipeline(StandardScaler(), PCA(d)), "fastica": fast_ica(d, seed)}
    return {
        "mcc": crl.metrics.mcc(test.Z, z),
        **{name: crl.metrics.mcc(test.Z, each.fit(train.X).transform(test.X)) for name, each in baselines.items()},
        "identified": claimed.sum(),
        "false_claims": (claimed & (best < 0.9)).sum(),
        "latent_dim": model.latent_dim_,
        "components": getattr(model, "num_components_", np.nan),
        "seconds": seconds,
    }


def recovery(seed: int, method: str, d: int, degree: int) -> dict:
    """Every option is at its default, so the sizes are chosen too."""
    return examine(seed, method, SOUND[method](6000, d, degree=degree, num_columns=100, noise=0.05, random_state=seed))


def null(seed: int, method: str, rows: int, d: int) -> dict:
    data = make_non_gaussian(rows + 1000, d, law="normal", degree=1, num_columns=100, noise=0.05, random_state=seed)
    return examine(seed, method, data, latent_dim=d, degree=1)


def broken(seed: int, case: str) -> dict:
    make, options = BROKEN[case]
    data = make(4000, 4, num_columns=40, noise=0.05, random_state=seed, **options)
    return examine(seed, case.partition(":")[0], data, latent_dim=4, degree=2)


SHAPES = [(2000, 2), (300, 12), (1000, 30)]
SECTIONS = {
    "recovery": Section(recovery, grid(method=list(SIGNATURES), d=[4, 8], degree=[1, 2]), num_seeds=3),
    "null": Section(null, [{"method": m, "rows": n, "d": d} for m in SIGNATURES for n, d in SHAPES], num_seeds=3),
    "broken": Section(broken, grid(case=list(BROKEN)), num_seeds=3),
}

if __name__ == "__main__":
    main("unlabelled", SECTIONS)
