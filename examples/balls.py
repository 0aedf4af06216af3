"""Find two balls' coordinates from images and experiment labels alone, then move the balls with the decoder."""

import argparse

import matplotlib.pyplot as plt

import pyrocrl as crl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=int, default=10_000)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--steps", type=int, default=3000)
arguments = parser.parse_args()

train, test = crl.datasets.make_balls(arguments.images + 1000, size=arguments.size, random_state=0).split(1000)
model = crl.Interventional(4, decoder="conv", max_steps=arguments.steps, random_state=0).fit(train.X, train.env)
X, Z = test.X[test.env == "ctrl"], test.Z[test.env == "ctrl"]
print(f"MCC {crl.metrics.mcc(Z, model.transform(X)):.3f} on held-out images")
for label, hit in model.targets_.items():
    print(f"  {label} hit {', '.join(hit) or 'nothing visible'}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11.5, 4.8), width_ratios=[7, 4], layout="constrained")
crl.plots.traversals(model, X, ax=left).set_title("Traversals")
crl.plots.counterfactuals(model, X, "z0", [-1.3, 0, 1.3], ax=right).set_title("Counterfactuals")
figure.savefig("balls.png")
print("Saved balls.png")
