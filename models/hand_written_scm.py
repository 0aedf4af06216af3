"""Write an SCM by hand as a Pyro program, run experiments on it with pyro.do, and recover it from mixed readings."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyrocrl as crl

decoder = crl.models.PolynomialDecoder(latent_dim=3, num_columns=30, degree=2).requires_grad_(False)


def greenhouse(num_rows: int) -> Tensor:
    with pyro.plate("rows", num_rows):
        light = pyro.sample("light", dist.Uniform(-2.0, 2.0))
        heat = pyro.sample("heat", dist.Laplace(0.8 * light, 0.5))
        growth = pyro.sample("growth", dist.Normal(2 * torch.tanh(heat), 0.5))
        # pyro.do hands over its value as it was given, without the plate's shape.
        z = torch.stack([factor.expand(num_rows) for factor in (light, heat, growth)], -1)
        return pyro.sample("x", dist.Normal(decoder(z), 0.1).to_event(1))


pyro.set_rng_seed(0)
decoder.coefficients.normal_()
programs = {"ctrl": greenhouse}
for name in ("light", "heat", "growth"):
    programs[f"fix {name}"] = pyro.do(greenhouse, data={name: torch.tensor(1.0)})
X, env = torch.cat([program(1500) for program in programs.values()]), np.repeat(list(programs), 1500)

# Naming the targets names the factors. Without `targets` they would be z0, z1 and z2.
targets = {label: label.removeprefix("fix ") for label in list(programs)[1:]}
model = crl.Interventional(3, targets=targets, random_state=0).fit(X, env)
print("edges:", sorted(model.graph_.edges))
print("mechanisms:", model.mechanisms_)
print(model.diagnose(X, env))
