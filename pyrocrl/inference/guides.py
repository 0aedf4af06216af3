"""The amortised guide, which is the encoder."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrocrl.inference.encoders import Encoder
from pyrocrl.models.decoders import perceptron
from pyrocrl.models.frame import Frame
from pyrocrl.models.priors import triangular


class AmortizedGuide(nn.Module):
    """A normal posterior for each row, at site ``"z"``.

    The covariance is full, because posteriors are correlated in the identified frame. It is a shared matrix times a
    correction that depends on where the row's code lies, as the decoder's slope does.
    """

    def __init__(self, encoder: Encoder, frame: Frame) -> None:
        super().__init__()
        latent_dim = len(frame.bias)
        self.encoder, self.frame = encoder, frame
        self.spread = perceptron(latent_dim, 32, latent_dim**2)
        self.shared_spread: Tensor
        self.register_buffer("shared_spread", 0.3 * torch.eye(latent_dim))

    def forward(self, x: Tensor, env: Tensor | None = None, code: Tensor | None = None) -> Tensor:
        """Draw factors. ``code`` spares the work of an encoder that is not being trained."""
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", self.z_dist(x, code).to_event(x.dim() - 2))

    def z_dist(self, x: Tensor, code: Tensor | None = None) -> dist.TransformedDistribution:
        code = self.encoder(x) if code is None else code
        # The squashing keeps the covariance finite for rows far from any seen in training.
        raw = 6 * torch.tanh(self.spread(code.detach()) / 6).unflatten(-1, self.shared_spread.shape)
        return self.frame.push(dist.MultivariateNormal(code, scale_tril=self.shared_spread @ triangular(raw)))

    def mean(self, x: Tensor) -> Tensor:
        """The posterior mean of each row's factors."""
        return self.frame(self.encoder(x))
