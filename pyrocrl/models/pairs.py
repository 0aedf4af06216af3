"""Penalties on pairs of rows. Factors have shape ``(rows, 2, latent_dim)``."""

import torch
from torch import Tensor, nn

from pyrocrl.docstrings import documented
from pyrocrl.geometry.invariance import decorrelate
from pyrocrl.geometry.linear import each_particle
from pyrocrl.models.penalties import Penalty


@documented(Penalty)
class AgreementPenalty(Penalty):
    """The mean squared difference within a pair of the first ``shared_dim`` factors, once whitened.

    Parameters
    ----------
    shared_dim
        How many factors, the first ones, the two views share.

    Examples
    --------
    >>> z = torch.randn(100, 1, 3).repeat(1, 2, 1)
    >>> z[:, 1, 2] += torch.randn(100)
    >>> bool(crl.models.AgreementPenalty(10.0, shared_dim=2)(z) < 1e-6)
    True
    """

    needs_env = False

    def __init__(self, weight: float, shared_dim: int) -> None:
        super().__init__(weight)
        self.shared_dim = shared_dim

    def forward(self, z: Tensor, env: Tensor | None = None) -> Tensor:
        def disagreement(rows: Tensor) -> Tensor:
            white = decorrelate(rows[:, : self.shared_dim])
            return (white[::2] - white[1::2]).square().mean()

        return each_particle(disagreement, z.flatten(-3, -2))


@documented(Penalty)
class OneChangePenalty(Penalty):
    """The change within a pair beyond its largest coordinate, in units of each coordinate's typical change.

    The coordinates are ``z @ to_noise``: the factors themselves, or their noises if they cause each other.

    Parameters
    ----------
    latent_dim, shared_dim
        The number of factors, and how many of them, the first ones, are shared and so left out.

    Attributes
    ----------
    to_noise
        Shape ``(latent_dim, latent_dim)``, at first the identity.

    Examples
    --------
    >>> z = torch.randn(100, 3)
    >>> pairs = torch.stack([z, z + torch.eye(3)[torch.arange(100) % 3]], 1)
    >>> float(crl.models.OneChangePenalty(10.0, latent_dim=3, shared_dim=0)(pairs))
    0.0
    """

    needs_env = False

    def __init__(self, weight: float, latent_dim: int, shared_dim: int) -> None:
        super().__init__(weight)
        self.shared_dim = shared_dim
        self.to_noise = nn.Buffer(torch.eye(latent_dim))

    def reframe(self, weight: Tensor) -> None:
        self.to_noise.copy_(weight.inverse() @ self.to_noise)

    def forward(self, z: Tensor, env: Tensor | None = None) -> Tensor:
        change = ((z[..., 1, :] - z[..., 0, :]) @ self.to_noise)[..., self.shared_dim :].square()
        change = change / change.mean(-2, keepdim=True).clamp_min(1e-12)
        return (change.sum(-1) - change.amax(-1)).mean(-1) / change.shape[-1]
