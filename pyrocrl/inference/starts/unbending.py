"""Straighten codes that are a smooth, invertible but not affine image of the factors."""

import torch
from torch import Tensor, nn

from pyrocrl.inference.batches import Rows
from pyrocrl.inference.training import Schedule, train
from pyrocrl.models.decoders import perceptron


class _Flow(nn.Module):
    """A free-form network on the codes, scored by the change-of-variables formula under a labelled prior."""

    def __init__(self, prior: nn.Module, dim: int, hidden_dim: int = 64) -> None:
        super().__init__()
        self.prior, self.network = prior, perceptron(dim, hidden_dim, dim)
        self.linear = nn.Parameter(torch.eye(dim))

    def factors(self, codes: Tensor) -> Tensor:
        return codes @ self.linear + self.network(codes)

    def forward(self, x: Tensor, env: Tensor) -> dict[str, Tensor]:
        # Tangents go through the layers beside the values, which is cheaper than one backward pass for each factor.
        values, tangents = x, torch.eye(x.shape[1])
        for layer in self.network:
            if isinstance(layer, nn.Linear):
                tangents = tangents @ layer.weight.T
            else:
                gate = values.sigmoid()
                tangents = tangents * (gate * (1 + values * (1 - gate)))[:, None]
            values = layer(values)
        log_volume = (tangents + self.linear).slogdet().logabsdet
        return {"loss": -(self.prior(env).log_prob(x @ self.linear + values) + log_volume).mean()}


def unbend(codes: Tensor, env: Tensor, prior: nn.Module, fitting: Tensor) -> Tensor:
    """Map ``codes`` to the factors of greatest likelihood under ``prior``, which is trained along with the map.

    SVI has the same optimum, but would need encoder and decoder to bend together to get there.
    """
    flow, rows = _Flow(prior, codes.shape[1]), Rows(x=codes, env=env)[fitting]
    held = rows.hold_out()
    schedule = Schedule(max_steps=4000, check_every=100, patience=3, tolerance=0.005)
    train(flow, [(list(flow.parameters()), 1e-2)], rows[~held], rows[held], schedule).raise_if_interrupted()
    with torch.no_grad():
        return flow.factors(codes)
