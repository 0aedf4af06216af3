# %% [markdown]
# # Predicting drug pairs
#
# Melanoma cells were treated with twelve drugs, alone and in all 66 pairs. Each condition has one row of log ratios to
# untreated cells. Can pairs be predicted better than by adding the drugs' effects?
#
# The data are from Korkut et al., eLife 2015. The drugs are named by their targets, which are model-labelled.

# %%
import matplotlib.pyplot as plt
import numpy as np

import pyrocrl as crl

screen = crl.datasets.fetch("korkut")
X, drug, dose = screen.X, screen.rows["drug"], screen.rows["dose"]
paired = drug.str.contains("+", regex=False)
test = paired & (np.random.default_rng(0).random(len(X)) < 0.5)

model = crl.Interventional(relative=True, separator="+", random_state=0).fit(X[~test], drug[~test], dose=dose[~test])
print(model.response_evidence_.round(3).T)

# %% [markdown]
# That table needs no test set: each condition was left out in turn. Now the pairs that the fit never saw.

# %%
singles = X[~paired & (dose == 1)].set_axis(drug[~paired & (dose == 1)])
mean, low, high = (each.to_numpy() for each in model.response(drug[test], dose[test], level=0.9))
predictions = {"pyrocrl": mean, "adding": np.stack([singles.loc[pair.split("+")].sum() for pair in drug[test]])}
observed = X[test].to_numpy()

figure, panels = plt.subplots(1, 2, figsize=(8, 3.8), sharex=True, sharey=True, layout="constrained")
for ax, (name, predicted) in zip(panels, predictions.items(), strict=True):
    print(f"{name}: RMSE {np.sqrt(np.square(predicted - observed).mean()):.3f}")
    ax.scatter(observed, predicted, s=4, alpha=0.5)
    ax.axline((0, 0), slope=1, color="grey", linewidth=1)
    ax.set(title=name, xlabel="observed log ratio")
panels[0].set_ylabel("predicted")
print(f"90% intervals cover {((low < observed) & (observed < high)).mean():.0%}")
plt.show()

# %% [markdown]
# ## Which pairs interact?

# %%
print(model.interactions().pow(2).mean(axis=1).pow(0.5).nlargest(5).round(2))
print(model.diagnose(X[~test], drug[~test], dose=dose[~test]).headline)

# %% [markdown]
# ## Conclusion
#
# With half of the pairs seen, the others are predicted with about 70% of the error of adding, and the fit's own table
# said so beforehand. The pairs that depart most from adding hit one pathway twice. The verdict claims no factor: one
# row for each condition supports prediction, and no causal graph.
