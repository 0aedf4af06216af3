"""Check the guide against NUTS on a few rows, with the model's parameters as fitted."""

import argparse

import pyro
import torch
from pyro.infer import MCMC, NUTS

import pyrocrl as crl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=5)
parser.add_argument("--draws", type=int, default=300)
arguments = parser.parse_args()

train, test = crl.datasets.make_factors(3000, 2, num_columns=20, noise=0.3, random_state=0).split(arguments.rows)
fitted = crl.IndependentSupport(2, random_state=0).fit(train.X)
print(fitted.diagnose(train.X))
guide = torch.from_numpy(fitted.to_arviz(test.X, num_draws=1000)["posterior"]["z"].to_numpy()[0])

# A penalty is no part of a row's posterior. The chain starts at the guide's mean, and is free to leave it.
pyro.set_rng_seed(0)
model = fitted.model_.without_penalties().requires_grad_(False)
start = pyro.infer.autoguide.init_to_value(values={"z": guide.mean(0)})
sampler = MCMC(NUTS(model, init_strategy=start, max_tree_depth=4), arguments.draws, disable_progbar=True)
sampler.run(**fitted.prepare(test.X))
exact = sampler.get_samples()["z"]

gaps, ratios = (guide.mean(0) - exact.mean(0)) / exact.std(0), guide.std(0) / exact.std(0)
print(f"largest gap between the means {gaps.abs().max():.2f} standard deviations")
print(f"mean ratio of the spreads {ratios.mean():.2f}")
print(fitted.pointwise(test.X))
