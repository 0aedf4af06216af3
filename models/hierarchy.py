"""Bounded factors, seen at five sites that each add an offset of their own."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyrocrl as crl

rng, decoder = np.random.default_rng(0), torch.nn.Linear(2, 12)
Z, site = rng.uniform(-1, 1, (1000, 2)), np.arange(1000) % 5
X = Z @ rng.normal(size=(2, 12)) + rng.normal(size=(5, 12))[site]
X = X / X.std(0) + rng.normal(0, 0.05, X.shape)


def hierarchy(x: torch.Tensor, env: torch.Tensor) -> None:
    noise = pyro.sample("noise", dist.LogNormal(-2.0, 2.0))
    with pyro.plate("sites", 5):
        offset = pyro.sample("offset", dist.Normal(torch.zeros(12), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        crl.models.ioss_factor("bounded", z)
        pyro.sample("x", dist.Normal(decoder(z) + offset[env], noise).to_event(1), obs=x)


model = crl.CausalRepresentation([], model=hierarchy, random_state=0).fit(X[:700], site[:700])
print(f"held-out MCC {crl.metrics.mcc(Z[700:], model.transform(X[700:], site[700:])):.3f}")
print(az.summary(model.to_arviz(X[700:], site[700:], num_draws=30), var_names=["noise"], kind="stats"))
