"""Keep a digit's shape and drop its colour, knowing only which of 16 domains each image came from."""

import argparse

from sklearn.linear_model import LogisticRegression, RidgeCV

import pyrocrl as crl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
arguments = parser.parse_args()

# scikit-learn's 1,797 digits, each in four colours. No digit is on both sides of the split.
train, test = crl.datasets.make_coloured_digits(copies=4, random_state=0).split(1200)
model = crl.MultiDomain(20, stable_dim=16, decoder="conv", max_steps=arguments.steps, random_state=0)
model.fit(train.X, train.env)

seen, unseen = (model.transform(part.X)[:, :16] for part in (train, test))
accuracy = LogisticRegression(max_iter=1000).fit(seen, train.digit).score(unseen, test.digit)
colour = RidgeCV().fit(seen, train.Z).score(unseen, test.Z)
print(f"From the stable block of held-out images: digit accuracy {accuracy:.3f}, colour R² {colour:.3f}")
crl.plots.reconstructions(model, test.X[::4]).figure.savefig("coloured_digits.png")
print("Saved coloured_digits.png")
