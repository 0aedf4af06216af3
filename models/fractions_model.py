"""Spectra of mixtures. A Dirichlet prior alone identifies the fractions."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyrocrl as crl

rng, spectra = np.random.default_rng(0), torch.nn.Linear(3, 40)
fractions = rng.dirichlet([1, 1, 1], 1000)
X = fractions @ rng.gamma(2, size=(3, 40)) + rng.normal(0, 0.05, (1000, 40))


def mixture(x: torch.Tensor) -> None:
    noise = pyro.param("noise", torch.ones(40), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Dirichlet(torch.ones(3)))
        pyro.sample("x", dist.Normal(spectra(z), noise).to_event(1), obs=x)


model = crl.CausalRepresentation([], model=mixture, random_state=0).fit(X[:700])
print(model.diagnose(X[:700]).headline)
print(f"held-out MCC {crl.metrics.mcc(fractions[700:], model.transform(X[700:])):.3f}")
