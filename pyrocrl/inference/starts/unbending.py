"""Straighten codes that are a smooth, invertible but not affine image of the factors."""

import torch
from torch import Tensor, nn

from pyrocrl.geometry.linear import random_rotation
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.training import Schedule, train


class _Flow(nn.Module):
    """Linear maps alternating with a soft bend in each coordinate, scored under a labelled prior.

    It starts as the identity and is invertible throughout. A free-form network can fold the space, and stalls there.
    """

    def __init__(self, prior: nn.Module, dim: int, num_layers: int = 8) -> None:
        super().__init__()
        turns = torch.stack([torch.eye(dim), *(random_rotation(dim) for _ in range(num_layers)), torch.eye(dim)])
        self.prior = prior
        self.weights = nn.Parameter(turns[:-1].mT @ turns[1:])
        self.log_slopes = nn.Parameter(torch.zeros(num_layers, 2, dim))
        self.knees = nn.Parameter(0.3 * torch.randn(num_layers, dim))
        self.log_sharpness = nn.Parameter(torch.ones(num_layers, dim))

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors, and the log of how much the map expands volume at each row."""
        log_volume = self.weights.slogdet().logabsdet.sum()
        layers = zip(self.weights, self.log_slopes.exp(), self.knees, self.log_sharpness.exp(), strict=False)
        for weight, (left, right), knee, sharpness in layers:
            offset = x @ weight - knee
            x = knee + left * offset + (right - left) * nn.functional.softplus(sharpness * offset) / sharpness
            log_volume = log_volume + (left + (right - left) * (sharpness * offset).sigmoid()).log().sum(1)
        return x @ self.weights[-1], log_volume

    def forward(self, x: Tensor, env: Tensor) -> dict[str, Tensor]:
        z, log_volume = self.factors(x)
        return {"loss": -(self.prior(env).log_prob(z) + log_volume).mean()}


def unbend(codes: Tensor, env: Tensor, prior: nn.Module, fitting: Tensor) -> Tensor:
    """Map ``codes`` to the factors of greatest likelihood under ``prior``, which is trained along with the map.

    SVI has the same optimum, but would need encoder and decoder to bend together to get there.
    """
    flow, rows = _Flow(prior, codes.shape[1]), Rows(x=codes, env=env)[fitting]
    held = rows.hold_out()
    schedule = Schedule(max_steps=4000, check_every=100, patience=3, tolerance=0.005)
    train(flow, [(list(flow.parameters()), 2e-2)], rows[~held], rows[held], schedule).raise_if_interrupted()
    with torch.no_grad():
        return flow.factors(codes)[0]
