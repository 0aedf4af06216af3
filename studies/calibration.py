# %% [markdown]
# # Moving a calibration between instruments
#
# Eighty specimens of corn were scanned on three near-infrared instruments. We give the laboratory values of fifty, on
# one instrument only. Can the two other instruments read the remaining thirty?
#
# The data are Cargill's, published by Eigenvector Research.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl

corn = crl.datasets.fetch("corn")
X, instrument, specimen = corn.X, corn.rows["instrument"], corn.rows["specimen"]
values = corn.rows[["moisture", "oil", "protein", "starch"]]
train = specimen.isin(np.random.default_rng(0).permutation(specimen.unique())[:50])
known, test = train & (instrument == "m5"), ~train & (instrument != "m5")

model = crl.MultiDomain(random_state=0)
model.fit(X[train], instrument[train], measured=values.where(known)[train], groups=specimen[train])
print(model.measured_.round(2))

# %% [markdown]
# These figures are cross-validated on the measured instrument. The warning states what the transfer rests on: that the
# instruments saw similar corn. Here they saw the very same.
#
# ## New specimens on the other instruments
#
# The baselines are ridge regression, as it is and after centring each instrument's spectra, which is the usual remedy.

# %%
readings = model.readings(X[test])
centred = X - X[train].groupby(instrument).mean().loc[instrument].to_numpy()
ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-6, 3, 19)))
predictions = {
    "pyrocrl": readings[values.columns],
    "ridge": ridge.fit(X[known], values[known]).predict(X[test]),
    "centred ridge": ridge.fit(centred[known], values[known]).predict(centred[test]),
}
scores = {name: r2_score(values[test], each, multioutput="raw_values") for name, each in predictions.items()}
print(pd.DataFrame(scores, values.columns).round(2))
print(f"Mean R² {scores['pyrocrl'].mean():.2f}")

figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
for ax, name in zip(panels, values, strict=True):
    true, low, high = values[name][test].to_numpy(), readings[f"{name}_low"], readings[f"{name}_high"]
    ax.errorbar(true, readings[name], (high - low) / 2, fmt="o", markersize=3, elinewidth=0.5)
    ax.axline((true.mean(),) * 2, slope=1, color="grey", linewidth=1)
    ax.set(title=f"{name}: {((low < true) & (true < high)).mean():.0%} covered", xlabel="laboratory value")
panels[0].set_ylabel("reading, with 90% interval")
plt.show()

# %% [markdown]
# ## Conclusion
#
# The other instruments read all four values, where plain ridge regression fails. Centring each instrument by hand is
# as good on three of them and better on oil. What the model adds is intervals that allow for the transfer, and a
# statement of what it assumed. Five measured specimens on each instrument would test that assumption.
