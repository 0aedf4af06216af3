"""A Pyro model of your own: heavy-tailed factors, a linear decoder, and a yes/no outcome with latent weights.

Its prior calls the factors independent, and they are not. The signature finds them all the same.
"""

import argparse

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyrocrl as crl


class OutcomeModel(nn.Module):
    def __init__(self, latent_dim: int, num_columns: int) -> None:
        super().__init__()
        self.decoder = nn.Linear(latent_dim, num_columns)
        self.log_scale = nn.Parameter(torch.zeros(num_columns))

    def forward(self, x: Tensor, env: Tensor | None = None, y: Tensor | None = None) -> None:
        zeros = x.new_zeros(self.decoder.in_features)
        weight = pyro.sample("weight", dist.Normal(zeros, 2.0).to_event(1))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.StudentT(4.0, zeros, 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), self.log_scale.exp()).to_event(1), obs=x)
            pyro.sample("y", dist.Bernoulli(logits=(z * weight).sum(-1)), obs=y)


def simulate(num_rows: int, seed: int) -> tuple[crl.datasets.Simulation, np.ndarray]:
    """Four factors, correlated in pairs, of which two move the outcome."""
    data = crl.datasets.make_factors(num_rows, 4, degree=1, num_columns=30, noise=0.05, random_state=seed)
    return data, np.random.default_rng(seed).binomial(1, 1 / (1 + np.exp(-data.Z @ [0.5, 0, -0.3, 0])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    data, y = simulate(parser.parse_args().rows + 1000, seed=0)
    (train, test), given = data.split(1000), {"y": y[:-1000]}

    torch.manual_seed(0)
    own = crl.CausalRepresentation([crl.signatures.Support()], 4, model=OutcomeModel(4, 30), random_state=0)
    own.fit(train.X, data=given).save("outcome.pt")
    print(own.diagnose(train.X, data=given))
    print(az.summary(own.to_arviz(train.X, data=given), var_names=["weight"], kind="stats"))

    loaded = crl.load("outcome.pt", model=OutcomeModel(4, 30))
    print(f"held-out MCC {crl.metrics.mcc(test.Z, loaded.transform(test.X)):.3f}")
