# %% [markdown]
# # A Pyro model of your own
#
# Thirty sensors watch a machine whose three hidden conditions are correlated. Some machines fail. Which condition
# matters, and how many failures would be spared by holding it low?
#
# The question needs a model of our own, with an outcome. The data are simulated, so that the true answer is known:
# only the first condition causes failures, and another merely goes with it. ChiRho comes with `make install`.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from chirho.interventional.handlers import do
from scipy.special import expit

import pyrocrl as crl

ROWS = 6000

truth = crl.datasets.make_factors(ROWS, 3, degree=1, num_columns=30, noise=0.05, random_state=0)
conditions = (truth.Z - truth.Z.mean(0)) / truth.Z.std(0)
failed = np.random.default_rng(0).binomial(1, expit(conditions[:, 0] - 1))
pd.DataFrame(truth.X).add_prefix("sensor").assign(failed=failed).to_csv("machines.csv", index=False)

# %% [markdown]
# ## Write the model
#
# It is plain Pyro. [The contract](../pyro.md#the-contract) asks for a site `"z"` and a site `"x"` in a plate
# `"rows"`. Sites outside the plate are shared by all rows.


# %%
class Machine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = torch.nn.Linear(3, 30)
        self.log_scale = torch.nn.Parameter(torch.zeros(30))

    def forward(self, x, env=None, failed=None):
        weight = pyro.sample("weight", dist.Normal(torch.zeros(3), 2.0).to_event(1))
        base = pyro.sample("base", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), self.log_scale.exp()).to_event(1), obs=x)
            return pyro.sample("failed", dist.Bernoulli(logits=base + (z * weight).sum(-1)), obs=failed)


# %% [markdown]
# ## Fit, and read the verdict
#
# By itself this model identifies nothing: any rotation of a normal `z` fits as well. A signature picks the rotation.
# The conditions are bounded, so we use `Support`.

# %%
machines, outcome = pd.read_csv("machines.csv"), {"failed": "failed"}
torch.manual_seed(0)
model = crl.CausalRepresentation([crl.signatures.Support()], 3, model=Machine(), random_state=0)
model.fit(machines, data=outcome)
print(model.diagnose(machines, data=outcome))

# %% [markdown]
# ## The posterior, in ArviZ

# %%
draws = model.to_arviz(machines, data=outcome)
print(az.summary(draws, var_names=["weight", "base"], kind="stats"))
weights = draws["posterior"]["weight"].to_numpy()[0]
factors = model.transform(machines)
alone = [np.polyfit(column, machines["failed"], 1)[0] for column in factors.T]
print("Slope of failure on each factor alone:", np.round(alone, 2))

plt.figure(figsize=(5, 3), layout="constrained")
plt.violinplot(weights, range(3), showextrema=False)
plt.axhline(0, color="grey", linewidth=1)
plt.gca().set(xticks=range(3), xticklabels=model.get_feature_names_out(), ylabel="weight on the log-odds of failure")
plt.show()

# %% [markdown]
# Taken alone, two factors predict failure. In the model only one has a weight that is clearly not 0. Its sign is a
# convention: `model.top_columns(machines)` says which way is which.
#
# ## An intervention, in ChiRho
#
# `model.model_.module` is our module, trained. We run it with each posterior draw, holding that factor one standard
# deviation to its safe side, and leaving the others as they are in each machine.

# %%
cause = np.abs(weights.mean(0)).argmax()
held = torch.tensor(factors, dtype=torch.float32)
held[:, cause] = -np.sign(weights[:, cause].mean()).item()
x, rates = model.prepare(machines, data=outcome)["x"], []
for weight, base in zip(weights[:200], draws["posterior"]["base"].to_numpy()[0, :200], strict=True):
    with pyro.condition(data={"weight": torch.tensor(weight), "base": torch.tensor(base)}), do(actions={"z": held}):
        rates.append(model.model_.module(x).mean().item())
low, high = np.quantile(rates, [0.05, 0.95])
print(f"Failures now {machines['failed'].mean():.3f}")
print(
    f"Under the intervention {np.mean(rates):.3f}, 90% interval {low:.3f} to {high:.3f}; the truth is {expit(-2):.3f}"
)

# %% [markdown]
# ## When the verdict is poor
#
# ArviZ and ChiRho give narrow intervals whether or not the factors mean anything, so read the verdict before either.
#
# | The report says | Do this |
# |---|---|
# | A factor shows no edge, or a corner is empty | Try [another signature](../methods.md) than `Support` |
# | Your model leaves structure in its residuals | Give it a richer decoder. `model.degree_` says how curved |
# | The guide is far from the posterior | Give a `guide=` of your own, or run NUTS on `model.model_` |
#
# No verdict covers the last step's own assumptions: that the factors do not cause each other, and that nothing hidden
# causes both a factor and failure.
#
# ## Conclusion
#
# One of the three conditions drives failure, and holding it low would more than halve the failures.
