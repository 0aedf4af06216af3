"""Go on training a fitted estimator's programs with stock pyro.infer.SVI, and see its verdict change.

The fit below takes no SVI step, and starts from factors that are turned at random. The IOSS factor turns them back.
"""

import argparse

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO

import pyrocrl as crl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
steps = parser.parse_args().steps

train, test = crl.datasets.make_factors(6000, 2, num_columns=20, noise=0.05, random_state=0).split(1000)
fitted = crl.IndependentSupport(2, init="affine", max_steps=0, random_state=0).fit(train.X)


def show(moment: str) -> None:
    accuracy = crl.metrics.mcc(test.Z, fitted.transform(test.X))
    print(f"{moment}: held-out MCC {accuracy:.3f}, level {fitted.diagnose(test.X).level!r}")


show("before")
pyro.set_rng_seed(0)
x = fitted.prepare(train.X)["x"]
optimizer = pyro.optim.ClippedAdam(lambda name: {"lr": 0.03 if "frame" in name else 1e-4, "lrd": 0.05 ** (1 / steps)})
# Plain modules are invisible to SVI until they are registered.
svi = SVI(*crl.inference.register("support", fitted.model_, fitted.guide_), optimizer, Trace_ELBO())
for _ in range(steps):
    svi.step(x[torch.randint(len(x), (512,))])
show("after")
