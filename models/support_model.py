"""Write your own Pyro model from pyrocrl's decoder and IOSS factor.

This one has Laplace noise, which no built-in estimator offers. inference/stock_svi.py trains it.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrocrl.geometry import ioss_penalty
from pyrocrl.inference import AmortizedGuide, Encoder
from pyrocrl.models import Frame, MixturePrior, PolynomialDecoder, penalty_factor


class SupportModel(nn.Module):
    def __init__(self, latent_dim: int, num_columns: int) -> None:
        super().__init__()
        self.frame = Frame(latent_dim)  # shared with the guide, so that the penalty alone can turn the factors
        self.prior = MixturePrior(latent_dim, frame=self.frame)
        self.decoder = PolynomialDecoder(latent_dim, num_columns, degree=2)
        self.log_scale = nn.Parameter(torch.zeros(num_columns))

    def forward(self, x: Tensor) -> None:
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", self.prior())
            loc = self.decoder(self.frame.inverse(z))
            pyro.sample("x", dist.Laplace(loc, self.log_scale.exp()).to_event(1), obs=x)
        penalty_factor("ioss", ioss_penalty(z), weight=100.0, num_rows=len(x))


def make_pair(latent_dim: int, num_columns: int) -> tuple[SupportModel, AmortizedGuide]:
    model = SupportModel(latent_dim, num_columns)
    return model, AmortizedGuide(Encoder(num_columns, latent_dim), model.frame)


if __name__ == "__main__":
    model, _ = make_pair(latent_dim=2, num_columns=10)
    trace = pyro.poutine.trace(model).get_trace(torch.randn(100, 10))
    trace.compute_log_prob()
    print(trace.format_shapes())
