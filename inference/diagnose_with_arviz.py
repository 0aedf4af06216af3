"""Judge a fit without the true factors: the verdict, ArviZ's summary, and a comparison on held-out rows."""

import argparse

import arviz as az

import pyrocrl as crl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=5000)
rows = parser.parse_args().rows

train, test = crl.datasets.make_factors(rows + 200, 2, num_columns=20, noise=0.05, random_state=0).split(200)
model = crl.CausalRepresentation([crl.signatures.Support()], random_state=0).fit(train.X)
print(model.size_evidence_, model.diagnose(train.X), sep="\n\n")

data = model.to_arviz(test.X[:3])
data.to_netcdf("posterior.nc")
# The draws are independent, so R-hat and the effective sample size would say nothing.
print(az.summary(data, var_names=["z"], kind="stats"))

straight = crl.IndependentSupport(2, degree=1, max_steps=0, random_state=0).fit(train.X)
print(crl.diagnostics.compare({"chosen degree": model, "degree 1": straight}, test.X))
