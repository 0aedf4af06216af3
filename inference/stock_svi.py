"""Train the model of models/support_model.py with stock pyro.infer.SVI, from random weights.

A random start often ends in a poor optimum, which its loss gives away. So the best of several is kept.
"""

import argparse
import runpy
from pathlib import Path

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from sklearn.preprocessing import scale

import pyrocrl as crl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=800)
parser.add_argument("--starts", type=int, default=5)
arguments = parser.parse_args()

pyro.set_rng_seed(0)
data = crl.datasets.make_factors(6000, 2, num_columns=20, noise=0.05, random_state=0)
x = torch.tensor(scale(data.X), dtype=torch.float32)
make_pair = runpy.run_path(str(Path(__file__).parents[1] / "models" / "support_model.py"))["make_pair"]


def train(name: str) -> tuple[float, crl.inference.AmortizedGuide]:
    model, guide = make_pair(latent_dim=2, num_columns=20)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.05 ** (1 / arguments.steps)})
    # Plain modules are invisible to SVI until they are registered, each pair under a name of its own.
    svi = SVI(*crl.inference.register(name, model, guide), optimizer, Trace_ELBO())
    for _ in range(arguments.steps):
        svi.step(x[torch.randint(5000, (512,))])
    loss = svi.evaluate_loss(x[:5000]) / 5000
    print(f"{name}  loss per row {loss:.2f}")
    return loss, guide


_, best = min((train(f"start_{start}") for start in range(arguments.starts)), key=lambda result: result[0])
print(f"held-out MCC {crl.metrics.mcc(data.Z[5000:], best.mean(x[5000:])):.3f}")
