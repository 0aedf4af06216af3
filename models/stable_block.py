"""One factor statement finds the block that is the same at every site, under stock SVI."""

import pyro
import pyro.distributions as dist
import torch

import pyrocrl as crl

pyro.set_rng_seed(0)
train, test = crl.datasets.make_domains(4000, 4, num_domains=8, degree=1, num_columns=12, random_state=0).split(1000)
decoder = torch.nn.Linear(4, 12)


def model(x: torch.Tensor, site: torch.Tensor) -> None:
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        crl.models.invariance_factor("stable", z[:, :2], site)
        pyro.sample("x", dist.Normal(decoder(z), 0.1).to_event(1), obs=x)


x, site = torch.tensor(train.X).float(), torch.tensor(train.env)
guide = crl.inference.AutoEncoder(model)
crl.inference.warm_start(model, guide, x, site)
svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
for _ in range(30):
    svi.step(x, site)
stable = crl.from_pyro(model, guide, x, site).transform(test.X)[:, :2]
print(f"held-out R² of the stable block {crl.metrics.affine_r2(test.Z[:, :2], stable):.3f}")
