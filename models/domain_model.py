"""Write a multi-domain Pyro model by hand, and let an invariance factor pick out what all sites share."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyrocrl as crl
from pyrocrl.geometry import decorrelate, mmd
from pyrocrl.inference import AmortizedGuide, Encoder, PenalizedELBO, Rows, Schedule, train
from pyrocrl.models import Frame, MixturePrior, NormalLikelihood, PolynomialDecoder, penalty_factor


class SiteModel(nn.Module):
    """Three factors, of which the first has the same law at every site."""

    def __init__(self, num_columns: int) -> None:
        super().__init__()
        self.frame = Frame(3)
        self.prior = MixturePrior(3, frame=self.frame)
        self.decoder = PolynomialDecoder(3, num_columns, degree=1)
        self.noise = NormalLikelihood(num_columns)

    def forward(self, x: Tensor, env: Tensor) -> None:
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", self.prior())
            pyro.sample("x", dist.Normal(self.decoder(self.frame.inverse(z)), self.noise.scale).to_event(1), obs=x)
        # Whitening first means that the factor cannot be satisfied by shrinking the block.
        penalty_factor("invariance", mmd(decorrelate(z[:, :1]), env), weight=50.0, num_rows=len(x))


pyro.set_rng_seed(0)
data = crl.datasets.make_domains(
    5000, 3, stable_dim=1, num_domains=6, law="scale_matched", degree=1, num_columns=10, noise=0.1, random_state=0
)
rows = Rows(x=torch.tensor((data.X - data.X.mean(0)) / data.X.std(0)).float(), env=torch.tensor(data.env))
model = SiteModel(10)
guide = AmortizedGuide(Encoder(10, 3), model.frame)
objective = PenalizedELBO(model, guide)
train(objective, [(list(objective.parameters()), 0.01)], rows[:3500], rows[3500:4000], Schedule(800, 256, patience=8))
scores = crl.metrics.block_r2(data.Z[4000:], guide.mean(rows.x[4000:]), stable_dim=1)
print(f"R² of the stable factor {scores.stable:.3f}, of the others {scores.unstable:.3f}")
