"""Users' own models, and signatures in combination."""

import runpy
import time
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from harness import Section, fast_ica, grid, main
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value

import pyrocrl as crl
from pyrocrl.signatures import Domains, Interventions, Support

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "models" / "outcome_model.py"))


def own(seed: int) -> dict:
    """NUTS samples the weights and every row's factors, with the decoder as fitted."""
    data, y = SCRIPT["simulate"](3000, seed)
    (train, test), given = data.split(1000), {"y": y[:2000]}
    pyro.set_rng_seed(seed)
    model = crl.CausalRepresentation(
        [Support()], model=SCRIPT["OutcomeModel"](4, 30), progress=False, random_state=seed
    )
    start = time.perf_counter()
    model.fit(train.X, data=given)
    seconds = time.perf_counter() - start
    posterior = model.to_arviz(train.X[:2], num_draws=1000)["posterior"]["weight"].to_numpy()[0]
    values = {"z": torch.tensor(model.transform(train.X)).float(), "weight": torch.tensor(posterior.mean(0))}
    kernel = NUTS(model.model_.without_penalties(), init_strategy=init_to_value(values=values), max_tree_depth=5)
    sampler = MCMC(kernel, 300, 150, disable_progbar=True)
    sampler.run(**model.prepare(train.X, data=given))
    ratios = posterior.std(0) / sampler.get_samples()["weight"].std(0).numpy()
    return {
        "mcc": crl.metrics.mcc(test.Z, model.transform(test.X)),
        "fastica": crl.metrics.mcc(test.Z, fast_ica(4, seed).fit(train.X).transform(test.X)),
        "confirmed": model.diagnose(train.X, data=given).level == "factors",
        "least_ratio": ratios.min(),
        "largest_ratio": ratios.max(),
        "seconds": seconds,
    }


class Mean(torch.nn.Module):
    def __init__(self, is_guide: bool) -> None:
        super().__init__()
        self.is_guide, self.loc, self.log_scale = is_guide, *map(torch.nn.Parameter, torch.tensor([0.0, -2.3]))

    def forward(self, x: torch.Tensor) -> None:
        mean = pyro.sample(
            "mean", dist.Normal(self.loc, self.log_scale.exp()) if self.is_guide else dist.Normal(0.0, 10.0)
        )
        with pyro.plate("rows", len(x)):
            if not self.is_guide:
                pyro.sample("x", dist.Normal(mean, 1.0), obs=x)


def mean(seed: int) -> dict:
    """A normal mean from 10,000 rows at batch 100, whose exact standard deviation is 0.01."""
    torch.manual_seed(seed)
    rows, guide = crl.inference.Rows(x=2 + torch.randn(11_000)), Mean(is_guide=True)
    objective, schedule = (
        crl.inference.PenalizedELBO(Mean(is_guide=False), guide),
        crl.inference.Schedule(batch_size=100),
    )
    crl.inference.train(objective, [(list(guide.parameters()), 0.02)], rows[:10_000], rows[10_000:], schedule)
    return {"ratio": guide.log_scale.exp().item() / 0.01}


def together(seed: int, design: str) -> dict:
    """Factor 1 causes factor 0, and six sites disturb one factor. The figures are for factor 1."""
    rng = np.random.default_rng(seed)
    env, site, Z = rng.choice(["ctrl", "drug"], 6000), rng.integers(6, size=6000), rng.normal(size=(6000, 3))
    cause, effect = (0, 1) if design == "caused by the target" else (1, 0)
    Z[np.ix_(env == "drug", [cause])] = 1.5 if design != "spared" else Z[env == "drug"][:, [cause]]
    Z[:, effect] += 0.7 * Z[:, cause]
    unstable = 0 if design == "pinned together" else 2
    Z[:, unstable] = Z[:, unstable] * rng.uniform(0.5, 2, 6)[site] + rng.normal(0, 1.5, 6)[site]
    Z[env == "drug", 0] = 1.5
    X = crl.datasets.simulation.observe(Z, 60, 2, 0.05, rng).X
    figures, labels = {}, {"env": env[:5000], "domain": site[:5000]}
    for name, signatures in {
        "both": [Interventions(), Domains()],
        "env": [Interventions()],
        "domain": [Domains()],
    }.items():
        given = labels if name == "both" else {name: labels[name]}
        model = crl.CausalRepresentation(signatures, progress=False, random_state=seed).fit(X[:5000], **given)
        matching = crl.metrics.match_factors(Z[5000:, [1]], model.transform(X[5000:]))
        verdict = model.diagnose(X[:5000], **given).factors["verdict"].iloc[matching.estimated[0]]
        figures |= {name: abs(matching.correlations[0]), f"{name}_identified": verdict == "identified"}
    ica = fast_ica(3, seed).fit(X[:5000]).transform(X[5000:])
    return {**figures, "fastica": crl.metrics.mcc(Z[5000:, [1]], ica)}


SECTIONS = {
    "own": Section(own, num_seeds=3),
    "mean": Section(mean),
    "together": Section(together, grid(design=["spared", "pinned together", "caused by the target"]), num_seeds=3),
}

if __name__ == "__main__":
    main("composition", SECTIONS)
