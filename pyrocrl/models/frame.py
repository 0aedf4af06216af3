"""The affine map between the networks' code and the factors."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints


class Frame(nn.Module):
    """``z = code @ weight + bias``, shared by a model and its guide.

    Reconstruction fixes a code only up to an affine map. To choose among those maps a plain VAE has to turn encoder
    and decoder together, which gradient descent barely manages. Here both networks work on the code, so turning the
    frame costs no reconstruction and a penalty or a prior can do it alone.

    Parameters
    ----------
    latent_dim
        The width of the code and of the factors.

    Attributes
    ----------
    weight, bias
        Shapes ``(latent_dim, latent_dim)`` and ``(latent_dim,)``. They start as the identity map.

    Examples
    --------
    >>> frame = crl.models.Frame(2)
    >>> frame.compose(2 * torch.eye(2), 1.0)
    >>> frame(torch.tensor([0.0, 1.0])).tolist()
    [1.0, 3.0]
    """

    def __init__(self, latent_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(latent_dim))
        self.bias = nn.Parameter(torch.zeros(latent_dim))
        self._last_draw: tuple[Tensor, Tensor] | None = None

    def forward(self, code: Tensor) -> Tensor:
        return code @ self.weight + self.bias

    def remembered(self, code: Tensor) -> Tensor:
        """The factors of a drawn code, which `inverse` will hand back."""
        z = self(code)
        self._last_draw = (code, z) if z.requires_grad else None
        return z

    def inverse(self, z: Tensor) -> Tensor:
        """Return the code behind factors ``z``."""
        # Handing back the very code that a guide drew makes the likelihood's gradient on the frame exactly zero.
        # Solving for it would leave rounding noise, which Adam inflates to full-sized steps.
        last = self._last_draw
        if last is not None and last[1] is z and z._version == 0:
            return last[0]
        return (z - self.bias) @ torch.linalg.inv_ex(self.weight).inverse

    def push(self, code_dist: Distribution) -> dist.TransformedDistribution:
        """Turn a distribution over codes into the distribution of the factors."""
        return dist.TransformedDistribution(code_dist, [_FrameTransform(self)])

    @torch.no_grad()
    def compose(self, weight: Tensor, bias: Tensor | float = 0.0) -> None:
        """Replace the factors ``z`` by ``z @ weight + bias``."""
        self.bias.copy_(self.bias @ weight.to(self.bias) + bias)
        self.weight.copy_(self.weight @ weight.to(self.weight))
        self._last_draw = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_draw": None}


class _FrameTransform(Transform):
    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self.frame = frame

    def _call(self, x: Tensor) -> Tensor:
        return self.frame.remembered(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.frame.inverse(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.linalg.slogdet(self.frame.weight).logabsdet.expand(x.shape[:-1])
