# %% [markdown]
# # Gestures in muscle signals
#
# Eight sensors on a forearm were read at 200 Hz. Each of five takes alternates rest and one gesture. Can the six states
# be found without labels?
#
# The data are aljazfrancic's myo-readings-dataset. We use its cues only to check.

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans

import pyrocrl as crl

ROWS = 6000

emg = crl.datasets.fetch("emg")
step = emg.rows.groupby("take").cumcount()
signals, cue = emg.X.assign(take=emg.rows["take"]), emg.rows["gesture"]
train, test = step < ROWS, (step >= ROWS) & (step < 2 * ROWS)

model = crl.SwitchingDynamics(6, random_state=0).fit(signals[train], sequence="take")
print(model.diagnose(signals[train]).factors[["verdict", "strength"]].round(1))

# %% [markdown]
# ## The later part of each take
#
# The signals have a mean of zero, and their power carries the gesture. So the usual method clusters the log power in a
# moving window. Nobody told the model that.

# %%
power = np.log(emg.X.pow(2).groupby(emg.rows["take"]).transform(lambda x: x.rolling(50, 1, True).mean()) + 1e-3)
paths = {
    "pyrocrl": np.concatenate(model.predict(signals[test])),
    "k-means on log power": KMeans(6, n_init=5, random_state=0).fit(power[train]).predict(power[test]),
    "the cue": cue[test].factorize()[0],
}
for name, path in paths.items():
    accuracy = crl.metrics.match_regimes(cue[test], path).accuracy
    print(f"{name}: accuracy {accuracy:.2f}, with {np.count_nonzero(np.diff(path))} switches")

first = test & (emg.rows["take"] == emg.rows["take"][0])
crl.plots.regime_probabilities(model.predict_proba(signals[first])[0], X=emg.X[first], labels=cue[first])
plt.show()

# %% [markdown]
# From the top: the signals, the cue, and each regime's probability.
#
# ## Conclusion
#
# The model finds the gestures about as well as the method made for these signals, with far fewer false switches. It
# splits rest in two and so lacks a regime for one gesture. The verdict notices that two regimes are alike, and confirms
# none.
