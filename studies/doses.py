# %% [markdown]
# # A dose that was not run
#
# One Cell Painting plate holds DMSO and 58 compounds, most at six doses, with one well for each. We leave out the dose
# near 3.3 and predict it.
#
# The data are from the Broad Institute's LINCS project: Way et al., Cell Systems 2022.

# %%
import matplotlib.pyplot as plt
import numpy as np

import pyrocrl as crl

plate = crl.datasets.fetch("lincs")
X, compound, dose = plate.X, plate.rows["compound"], plate.rows["dose"]
test = dose.between(3, 4) & (dose.groupby(compound).transform("nunique") == 6)

model = crl.Interventional(control="DMSO", random_state=0).fit(X[~test], compound[~test], dose=dose[~test])
print(model.diagnose(X[~test], compound[~test], dose=dose[~test]).headline)

# %% [markdown]
# The simple guess is the mean of the doses on either side.

# %%
changes = X - X[compound == "DMSO"].mean()
sides = dose.between(1, 2) | dose.between(9, 11)
predictions = {
    "pyrocrl": model.response(compound[test], dose[test]).to_numpy(),
    "adjacent doses": changes[sides].groupby(compound).mean().loc[compound[test]].to_numpy(),
    "no change": 0,
}
for name, predicted in predictions.items():
    print(f"{name}: RMSE {np.sqrt(np.square(predicted - changes[test].to_numpy()).mean()):.3f}")

# %% [markdown]
# ## Which compounds act alike?
#
# These are the 15 with the largest responses, named by the mechanisms that the data's authors gave them. The fit never
# saw those.

# %%
mechanism = plate.rows.groupby("compound")["mechanism"].first().fillna("unknown")
top = model.hits_.index[:15]
names = {label: f"{mechanism[label][:34]} ({rank})" for rank, label in enumerate(top, 1)}
crl.plots.similarity(model.similarity_.loc[top, top].rename(index=names, columns=names))
plt.show()

# %% [markdown]
# ## Conclusion
#
# The model beats the mean of the adjacent doses, but only by about 3%: one well for each dose leaves mostly noise. The
# two ATPase inhibitors pair up, and so do the two that act on the proteasome. The five compounds in the large block
# share no mechanism, so check their place on the plate before you read biology into them. No factor is claimed.
