# %% [markdown]
# # A screen with doses and a combination
#
# Cells were treated with one of five drugs, each at four doses, and sequenced. Which programmes of genes do the drugs
# hit, which programme drives which, and what would two drugs do together?
#
# The screen is simulated, so that the predicted combination can be run afterwards. `examples/papalexi.py` takes the
# same steps on a real CRISPR screen, which has no doses.

# %%
import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import sparse

import pyrocrl as crl

ROWS = 1500
DRUGS = {"ctrl": "DMSO", "env0": "A", "env1": "B", "env2": "C", "env3": "D", "env4": "E"}

design = {"kind": "perfect", "targets": [[0], [1], [2], [3], []], "doses": [0.1, 0.3, 1, 3], "shift": 1.5}
lab = crl.datasets.make_interventions(ROWS, 4, degree=1, num_columns=400, random_state=1, **design)
lab = lab.as_counts(random_state=1)
wells = pd.DataFrame({"drug": pd.Series(lab.env).map(DRUGS), "uM": lab.dose}).rename(index="cell{}".format)
genes = pd.DataFrame(index=[f"gene{j}" for j in range(400)])
anndata.AnnData(sparse.csr_matrix(lab.X), wells, genes).write_h5ad("screen.h5ad")

# %% [markdown]
# ## Fit, and read the verdict
#
# Pass raw counts, and name the control and the columns of `obs`. Nobody says what a drug hits, or how many programmes
# there are.

# %%
cells = anndata.read_h5ad("screen.h5ad")
model = crl.Interventional(control="DMSO", likelihood="negative_binomial", random_state=0)
model.fit(cells, env="drug", dose="uM")
print(model.diagnose(cells))

# %% [markdown]
# ## When the verdict is poor
#
# A programme is identified by a drug that changes its equation and no other's. D's is left in doubt: it follows its
# causes so closely that the cells do not pin its direction down. The report offers three remedies. We take the
# cheapest, and measure that programme in 200 cells, as a reporter would.

# %%
reporter = np.full(len(cells), np.nan)
reporter[:: len(cells) // 200] = lab.Z[:: len(cells) // 200, 3]
model.fit(cells, env="drug", dose="uM", measured={"reporter": reporter})
print(model.diagnose(cells, measured={"reporter": reporter}).factors[["verdict", "strength"]].round(1))

# %% [markdown]
# | Other things that it may say | Do this |
# |---|---|
# | No experiment singles a factor out | Add a perturbation, or `measured=` values. More cells will not help |
# | Identified up to its ancestors | Add [an experiment that cuts its causes](../interventions.md#kinds) |
# | A factor is spare, or mostly noise | Lower `latent_dim` |
#
# ## What each drug does
#
# The table has each drug's `kind` of intervention, its `targets`, and the dose that gives half its effect. Drug E was
# simulated to do nothing, and each other drug to hit one programme. So a second target is false here: a slight error in
# a programme's direction looks like a faint effect off target. `model.shifts_` has each one's size.

# %%
print(model.experiments_[["kind", "targets", "half_dose"]].round(2))
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
crl.plots.dose_response(model, cells, "drug", "uM", ax=left)
crl.plots.graph(model, ax=right)
plt.show()

# %% [markdown]
# Points are the cells' means, and curves the model's. In the graph, red edges raise their effect and blue ones lower
# it, and a doubtful edge is dashed. `model.top_columns(cells)` lists each programme's genes.
#
# ## Predict a combination
#
# No cell got two drugs. The usual guess adds their effects. That is wrong when one drug cuts the path through which the
# other acts, which the graph knows. For the two most closely linked programmes, we compare both predictions of each
# gene's log fold change with a new experiment.


# %%
def fold_change(counts):
    def logs(rows):
        return np.log(np.asarray(rows.mean(0)).ravel() / rows.mean())

    return logs(counts) - logs(cells[cells.obs["drug"] == "DMSO"].X)


linked = np.abs(np.corrcoef(lab.Z[lab.env == "ctrl"].T) - np.eye(4))
first, second = (f"env{j}" for j in np.unravel_index(linked.argmax(), linked.shape))
pair = [DRUGS[first], DRUGS[second]]
observed = fold_change(lab.mixing(lab.rerun(5000, [first, second], dose=3, random_state=0)))
predictions = {
    "pyrocrl": fold_change(np.asarray(model.sample(5000, env=pair, dose=3, random_state=0))),
    "adding effects": sum(fold_change(cells[(cells.obs["drug"] == drug) & (cells.obs["uM"] == 3)].X) for drug in pair),
}
figure, panels = plt.subplots(1, 2, figsize=(8, 3.8), sharey=True, layout="constrained")
for ax, (name, predicted) in zip(panels, predictions.items(), strict=True):
    print(f"{name}: error {np.std(predicted - observed) / np.std(observed):.2f} of the true change")
    ax.scatter(observed, predicted, s=6)
    ax.axline((0, 0), slope=1, color="grey", linewidth=1)
    ax.set(title=name, xlabel=f"observed under {' + '.join(pair)}")
panels[0].set_ylabel("predicted log fold change")
plt.show()

# %% [markdown]
# ## Conclusion
#
# Four drugs each have a programme of their own, and E has none. The graph predicts a combination much better than
# adding effects does.
