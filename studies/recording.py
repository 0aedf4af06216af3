# %% [markdown]
# # A recording
#
# Five sensors logged an office once a minute. Can its states be found without labels, and carried to another week?
#
# The data are real: Candanedo and Feldheim, Energy and Buildings 2016, UCI data set 357.
# `python studies/fetch.py occupancy.csv` gets them. Their makers also noted when the office was occupied, which we use
# only to check.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl

ROWS = 10_000
SENSORS = ["Temperature", "Humidity", "Light", "CO2", "HumidityRatio"]

table = pd.read_csv(Path(os.getenv("PYROCRL_DATA", "data"), "occupancy.csv"))
train, test = (table[table["sequence"] == week][:ROWS] for week in (1, 2))

# %% [markdown]
# ## Fit, and read the verdict
#
# [`SwitchingDynamics`](../switching.md) cuts a recording into regimes. We ask for two. Naming the time column lets it
# find any minutes that are missing.

# %%
model = crl.SwitchingDynamics(2, random_state=0).fit(train[["time", *SENSORS]], time="time")
print(model.diagnose(train[["time", *SENSORS]]))

# %% [markdown]
# A regime is identified if it is used, differs from the others, and lasts. Regimes have numbers and no names, so look
# at what the sensors read in each.

# %%
week = test[["time", *SENSORS]]
(regimes,) = model.predict(week)
print(test[SENSORS].groupby(regimes).mean().round(3))
print(model.segments(week)[["start_time", "end_time", "regime"]].head(6))

# %% [markdown]
# ## Check on the next week

# %%
labels = test["occupied"].map({0: "empty", 1: "occupied"})
crl.plots.regime_probabilities(model.predict_proba(week)[0], X=test[SENSORS], labels=labels)
plt.show()

# %% [markdown]
# From the top: the sensors, the makers' labels, and the probability of each regime. Short absences are passed over.
#
# ## When the verdict is poor
#
# The textbook model, in which each step follows from the last, is `lags=1`. Here its regimes are useless.

# %%
plain = crl.SwitchingDynamics(2, lags=1, dynamics="linear", random_state=0).fit(train[["time", *SENSORS]], time="time")
clusters = make_pipeline(StandardScaler(), KMeans(2, random_state=0)).fit(train[SENSORS])
paths = {"default": regimes, "lags=1": plain.predict(week)[0], "k-means": clusters.predict(test[SENSORS])}
for name, path in paths.items():
    accuracy = crl.metrics.match_regimes(labels, path).accuracy
    print(f"{name}: accuracy {accuracy:.2f}, with {(path[1:] != path[:-1]).sum()} switches")
print(plain.diagnose(train[["time", *SENSORS]]))

# %% [markdown]
# It has learned whether a reading changed in the last minute, and the verdict does not confirm it. When regimes
# flicker, leave `lags` to be chosen, or give `expected_duration`. When they last but are not the states that you care
# about, [label a few stretches](../recordings.md).
#
# ## Conclusion
#
# The two regimes are the empty and the occupied office, and they hold in a week that the fit never saw.
