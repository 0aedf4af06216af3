"""Penalties on pairs of rows. Factors have shape ``(rows, 2, latent_dim)``."""

import torch
from torch import Tensor

from pyrocrl.geometry.invariance import decorrelate
from pyrocrl.geometry.linear import each_particle
from pyrocrl.models.penalties import Penalty


class AgreementPenalty(Penalty):
    """The mean squared difference within a pair of the first ``shared_dim`` factors, once whitened."""

    needs_env = False

    def __init__(self, weight: float, shared_dim: int) -> None:
        super().__init__(weight)
        self.shared_dim = shared_dim

    def forward(self, z: Tensor, env: Tensor | None = None) -> Tensor:
        def disagreement(rows: Tensor) -> Tensor:
            white = decorrelate(rows[:, : self.shared_dim])
            return (white[::2] - white[1::2]).square().mean()

        return each_particle(disagreement, z.flatten(-3, -2))


class OneChangePenalty(Penalty):
    """The change within a pair beyond its largest coordinate, in units of each coordinate's typical change.

    The coordinates are ``z @ to_noise``: the factors themselves, or their noises if they cause each other.
    """

    needs_env = False

    def __init__(self, weight: float, latent_dim: int, shared_dim: int) -> None:
        super().__init__(weight)
        self.shared_dim = shared_dim
        self.to_noise: Tensor
        self.register_buffer("to_noise", torch.eye(latent_dim))

    def reframe(self, weight: Tensor) -> None:
        self.to_noise.copy_(weight.inverse() @ self.to_noise)

    def forward(self, z: Tensor, env: Tensor | None = None) -> Tensor:
        change = ((z[..., 1, :] - z[..., 0, :]) @ self.to_noise)[..., self.shared_dim :].square()
        change = change / change.mean(-2, keepdim=True).clamp_min(1e-12)
        return (change.sum(-1) - change.amax(-1)).mean(-1) / change.shape[-1]
