"""An SCM of your own, with a site for each variable. Its prior identifies the factors, and `do` runs it."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyrocrl as crl

rng, decoder = np.random.default_rng(0), torch.nn.Linear(2, 12)
heat, weights = rng.normal(size=1500), rng.normal(size=(2, 12))
Z = np.column_stack([heat, 2 * np.tanh(2 * heat) + rng.normal(0, 0.5, 1500)])
X = Z @ weights + rng.normal(0, 0.05, (1500, 12))


def scm(x: torch.Tensor) -> None:
    strength = pyro.sample("strength", dist.LogNormal(0.0, 1.0))
    noise = pyro.param("noise", torch.ones(12), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(x)):
        heat = pyro.sample("heat", dist.Normal(0.0, 1.0))
        growth = pyro.sample("growth", dist.Normal(strength * torch.tanh(2 * heat), 0.5))
        pyro.sample("x", dist.Normal(decoder(torch.stack([heat, growth], -1)), noise).to_event(1), obs=x)


model = crl.CausalRepresentation([], model=scm, factors=["heat", "growth"], random_state=0).fit(X[:1000])
print(f"held-out MCC {crl.metrics.mcc(Z[1000:], model.transform(X[1000:])):.3f}")
heated = model.transform(model.sample(2000, do={"heat": 1.0}, random_state=0))
print(f"growth under do(heat=1) {heated[:, 1].mean():.2f}; the truth is {2 * np.tanh(2):.2f}")
