# %% [markdown]
# # A rig without labels
#
# Nine sensors watch an optical tunnel in which five settings vary: the brightness of a red, a green and a blue light,
# and the angles of two polarisers. Can the settings be recovered from the sensors alone?
#
# The data are real: `lt_interventions_standard_v1` of the Causal Chambers (Gamella, Peters and Bühlmann, 2025; CC BY
# 4.0). `python studies/fetch.py light_tunnel.csv` gets them. The file also records the settings, which lets us check
# the answer.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.decomposition import PCA, FastICA
from sklearn.preprocessing import scale

import pyrocrl as crl

ROWS = 8000
SENSORS = ["ir_1", "vis_1", "ir_2", "vis_2", "ir_3", "vis_3", "current", "angle_1", "angle_2"]
SETTINGS = ["red", "green", "blue", "pol_1", "pol_2"]

table = pd.read_csv(Path(os.getenv("PYROCRL_DATA", "data"), "light_tunnel.csv")).query("env == 'reference'")
train, test = table[:ROWS], table[-2000:]

# %% [markdown]
# ## Fit, and read the verdict
#
# Each setting has a range, and any combination can occur. That is what
# [`IndependentSupport`](../independent-support.md) assumes. It chooses the number of factors itself.

# %%
model = crl.IndependentSupport(random_state=0).set_output(transform="pandas").fit(train[SENSORS])
print(model.diagnose(test[SENSORS]))

# %% [markdown]
# Read the level first, then each factor's line. "Identified" promises a correlation of 0.9 or more with a true factor.
# The lines that begin "No test can see this" are for you to rule out, from what you know of the rig.
#
# The evidence is a shape: every pair of identified factors fills a rectangle, whose edges noise softens.

# %%
factors = model.transform(test[SENSORS])
crl.plots.support_pairs(factors)
plt.show()

# %% [markdown]
# A factor has no name, sign or unit yet. The sensors that it moves say what it is.

# %%
crl.plots.top_columns(model.top_columns(test[SENSORS]), top=4)
plt.show()

# %% [markdown]
# ## Check against the recorded settings

# %%
cells = scale(table[SENSORS])
found = {"pyrocrl": factors}
for baseline in (PCA(5), FastICA(5, random_state=0)):
    found[type(baseline).__name__] = baseline.fit(cells[:ROWS]).transform(cells[-2000:])
scores = {name: test[SETTINGS].apply(pd.DataFrame(Z, test.index).corrwith).abs().max() for name, Z in found.items()}
print(pd.DataFrame(scores).round(2))

figure, panels = plt.subplots(2, 5, figsize=(10, 4), sharex="col", layout="constrained")
for name, row in zip(("pyrocrl", "PCA"), panels, strict=True):
    Z = pd.DataFrame(found[name], test.index)
    for setting, ax in zip(SETTINGS, row, strict=True):
        links = Z.corrwith(test[setting])
        best = links.abs().idxmax()
        ax.scatter(test[setting], Z[best] * links[best], s=1, color="C0" if name == "pyrocrl" else "grey")
        ax.set(title=f"r = {abs(links[best]):.2f}", yticks=[], xlabel=setting if name == "PCA" else None)
    row[0].set_ylabel(name)
plt.show()

# %% [markdown]
# Each figure is the setting's best correlation with any factor. Four settings are found, and the verdict claimed four.
# FastICA does about as well, since these settings are independent, but it cannot say which of its five to trust.
#
# ## When the verdict is poor
#
# We know of five settings, so we ask for five.

# %%
five = crl.IndependentSupport(5, random_state=0).fit(train[SENSORS])
print(five.diagnose(test[SENSORS]).factors[["verdict", "strength"]].round(1))

# %% [markdown]
# A factor that is not identified may be any mixture, so do not interpret it. `report.factors` has its `reason` and
# `advice`. The cheapest further evidence is a few rows in which the settings were written down.

# %%
logged = train[SETTINGS][:100]
named = crl.IndependentSupport(5, random_state=0).fit(train[SENSORS], measured=logged)
print(named.measured_.round(2))

# %% [markdown]
# `correlation` is cross-validated. It shows that the sensors hardly see green: two spectral channels watch three
# colours. No option mends that, but another sensor would.
#
# ## Conclusion
#
# Both polarisers, red and blue can be read from the sensors without a single label. Green cannot.
