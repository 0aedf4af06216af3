"""Train the model of models/support_model.py with stock pyro.infer.SVI, from random weights."""

import argparse
import runpy
from pathlib import Path

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from sklearn.preprocessing import scale

import pyrocrl as crl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
steps = parser.parse_args().steps

pyro.set_rng_seed(0)
data = crl.datasets.make_factors(6000, 2, num_columns=20, noise=0.05, random_state=0)
x = torch.tensor(scale(data.X), dtype=torch.float32)
make_pair = runpy.run_path(str(Path(__file__).parents[1] / "models" / "support_model.py"))["make_pair"]
model, guide = make_pair(latent_dim=2, num_columns=20)

# Plain modules are invisible to SVI until they are registered.
optimizer = pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.05 ** (1 / steps)})
svi = SVI(*crl.inference.register("support", model, guide), optimizer, Trace_ELBO())
for step in range(steps):
    loss = svi.step(x[torch.randint(5000, (512,))]) / 512
    if step % 250 == 0:
        print(f"step {step:4d}  loss per row {loss:.2f}")
print(f"held-out MCC {crl.metrics.mcc(data.Z[5000:], guide.mean(x[5000:])):.3f}")
