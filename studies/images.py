# %% [markdown]
# # Images under experiments
#
# Each image shows two balls. In an experiment, one coordinate of one ball was held still. We know only which experiment
# an image came from. Can the four coordinates be found?
#
# The images are simulated, after Ahuja, Mahajan, Wang and Bengio, ICML 2023, so the truth is known.

# %%
import matplotlib.pyplot as plt
from sklearn.decomposition import PCA

import pyrocrl as crl

STEPS = 600

train, test = crl.datasets.make_balls(4000, size=32, random_state=0).split(1000)
model = crl.Interventional(4, max_steps=STEPS, random_state=0).fit(train.X, train.env)
print(model.diagnose(train.X, train.env))

# %% [markdown]
# ## Check on new images

# %%
X, true = test.X[test.env == "ctrl"], test.Z[test.env == "ctrl"]
pca = PCA(4, random_state=0).fit(train.X.reshape(len(train.X), -1))
print(f"pyrocrl: MCC {crl.metrics.mcc(true, model.transform(X)):.3f}")
print(f"PCA: MCC {crl.metrics.mcc(true, pca.transform(X.reshape(len(X), -1))):.3f}")
crl.plots.traversals(model, X)
plt.show()

# %% [markdown]
# Each row moves one factor and holds the others.
#
# ## Conclusion
#
# Each factor moves one coordinate of one ball, and the verdict confirms all four without seeing the truth. The guide is
# too sure of itself, as its Pareto k says: use the factors, and not their intervals.
