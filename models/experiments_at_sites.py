"""Combine signatures: a drug pins one factor and the sites disturb another, which together singles out the third."""

import numpy as np

import pyrocrl as crl
from pyrocrl.signatures import Domains, Interventions

rng = np.random.default_rng(0)
drug, site = rng.choice(["ctrl", "drug"], 5000), rng.integers(6, size=5000)
health, noise, stain = rng.normal(size=(3, 5000))
growth = np.where(drug == "drug", 1.5, 0.7 * health + noise)
stain = stain * rng.uniform(0.5, 2, 6)[site] + rng.normal(0, 1.5, 6)[site]
X = np.column_stack([growth, health, stain]) @ rng.normal(size=(3, 20)) + rng.normal(0, 0.1, (5000, 20))

train, test = slice(4000), slice(4000, None)
for title, signatures, labels in [
    ("experiments", [Interventions()], {"env": drug[train]}),
    ("sites", [Domains()], {"domain": site[train]}),
    ("both", [Interventions(), Domains()], {"env": drug[train], "domain": site[train]}),
]:
    model = crl.CausalRepresentation(signatures, 3, random_state=0).fit(X[train], **labels)
    report, matching = (
        model.diagnose(X[train], **labels),
        crl.metrics.match_factors(health[test, None], model.transform(X[test])),
    )
    verdict = report.factors["verdict"].iloc[matching.estimated[0]]
    print(f"{title}: health is {verdict}, at correlation {abs(matching.correlations[0]):.3f}")
print(report)
