# %% [markdown]
# # A Pyro model of your own
#
# Three instruments scanned the same 80 specimens of corn. We write down what we believe: a few factors make the
# spectrum, each instrument adds an offset, and moisture depends on the factors. How far can that model be trusted?
#
# The data are Cargill's, published by Eigenvector Research.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

import pyrocrl as crl

STEPS = 3000

corn = crl.datasets.fetch("corn")
X, instrument, specimen = corn.X.iloc[:, ::10], corn.rows["instrument"], corn.rows["specimen"]
moisture = (corn.rows["moisture"] - 10).to_numpy()
train = specimen.isin(np.random.default_rng(0).permutation(specimen.unique())[:60]).to_numpy()
decoder = crl.models.PolynomialDecoder(5, X.shape[1], degree=1)


def spectra(x, env, moisture=None):
    noise = pyro.sample("noise", dist.LogNormal(-3.0, 2.0))
    scatter = pyro.sample("scatter", dist.HalfNormal(1.0))
    weight = pyro.sample("weight", dist.Normal(torch.zeros(6), 1.0).to_event(1))
    with pyro.plate("instruments", 3):
        offset = pyro.sample("offset", dist.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(5), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(decoder(z) + offset[env], noise).to_event(1), obs=x)
        pyro.sample("moisture", dist.Normal(weight[0] + z @ weight[1:], scatter), obs=moisture)


given = {"data": {"moisture": moisture[train]}, "groups": specimen[train]}
model = crl.CausalRepresentation([], model=spectra, max_steps=STEPS, random_state=0)
model.fit(X[train], instrument[train], **given)
print(model.diagnose(X[train], instrument[train], **given).factors[["verdict", "strength"]].round(1))

# %% [markdown]
# ## The posterior, in ArviZ

# %%
draws = model.to_arviz(X[train], instrument[train], **given)
print(az.summary(draws, var_names=["weight", "scatter", "noise"], kind="stats"))

# %% [markdown]
# ## New specimens
#
# The baseline is regression on as many principal components.

# %%
weight = draws["posterior"]["weight"].mean(["chain", "draw"]).to_numpy()
components = PCA(5, random_state=0).fit(X[train]).transform(X)
predictions = {
    "our model": weight[0] + model.transform(X[~train], instrument[~train]) @ weight[1:],
    "principal components": LinearRegression().fit(components[train], moisture[train]).predict(components[~train]),
}
figure, panels = plt.subplots(1, 2, figsize=(8, 3.6), sharex=True, sharey=True, layout="constrained")
for ax, (name, predicted) in zip(panels, predictions.items(), strict=True):
    print(f"{name}: RMSE {np.sqrt(np.square(predicted - moisture[~train]).mean()):.3f}")
    ax.scatter(10 + moisture[~train], 10 + predicted, s=12, c=instrument[~train].factorize()[0], cmap="Dark2")
    ax.axline((10, 10), slope=1, color="grey", linewidth=1)
    ax.set(title=name, xlabel="moisture, %")
panels[0].set_ylabel("predicted; a colour for each instrument")
plt.show()

# %% [markdown]
# ## Conclusion
#
# The model predicts moisture a little worse than principal components. The verdict is right to confirm no factor: a
# normal prior looks the same in every rotation, so the narrow intervals of `weight` hold only in this fit's frame. To
# name a factor, [measure it](calibration.md), or give the model [a prior that tells frames apart](../pyro.md).
