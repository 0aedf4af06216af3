"""From raw rows and experiment labels to a hidden factor's causal effect on a measured outcome."""

import numpy as np

import pyrocrl as crl

data = crl.datasets.make_interventions(2000, 4, kind="perfect", num_columns=50, noise=0.05, random_state=3)
model = crl.Interventional(4, control="ctrl", random_state=0).fit(data.X, data.env)
for label, hit in model.targets_.items():
    print(f"{label}: {model.kinds_[label]} intervention on {hit}")
for cause, effect, probability in model.graph_.edges(data="probability"):
    print(f"{cause} -> {effect} with probability {probability:.2f}")

# The simulated outcome rises by 1 for each standard deviation of one factor, and also with that factor's parent.
X, Z = data.X[data.env == "ctrl"], data.Z[data.env == "ctrl"]
Z = (Z - Z.mean(0)) / Z.std(0)
parent, child = (int(name[1:]) for name in next(iter(data.graph.edges)))
outcome = (
    Z[:, child] + np.sign(Z[:, child] @ Z[:, parent]) * Z[:, parent] + np.random.default_rng(0).normal(size=len(Z))
)

# A factor is known by the experiment that hits it. Its sign is a convention.
(factor,) = model.targets_[f"env{child}"]
values = model.transform(X)[:, list(model.get_feature_names_out()).index(factor)]
result = model.effect(X, outcome, factor)
print(f"plain regression {np.polyfit(values, outcome, 1)[0]:.2f}")
print(f"adjusted effect {result.estimate:.2f}, 90% interval {result.low:.2f} to {result.high:.2f}")
print(f"adjusted for {', '.join(result.adjusted_for)}; the true effect has size 1")
