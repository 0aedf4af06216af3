"""The two halves of a structural equation: a function of the parents, and noise."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints
from torch.distributions.transforms import AffineTransform, CumulativeDistributionTransform

from pyrocrl.io.options import check_choice


class Mechanisms(nn.Module):
    """Every factor's mean given its parents, at once: linear, plus a small network for each if ``hidden_dim`` > 0.

    ``adjacency[i, j]`` says that factor i is a parent of j; ``weight[i, j]`` is that edge's linear coefficient.
    """

    def __init__(self, adjacency: Tensor, hidden_dim: int = 0) -> None:
        super().__init__()
        dim = len(adjacency)
        self.adjacency: Tensor
        self.register_buffer("adjacency", adjacency.bool().clone())
        self.weight = nn.Parameter(torch.zeros(dim, dim))
        self.bias = nn.Parameter(torch.zeros(dim))
        self.hidden_weight = nn.Parameter(0.7 * torch.randn(dim, dim, hidden_dim))
        self.hidden_bias = nn.Parameter(torch.randn(dim, hidden_dim))
        self.output_weight = nn.Parameter(torch.zeros(dim, hidden_dim))

    def forward(self, z: Tensor) -> Tensor:
        mean = z @ (self.weight * self.adjacency) + self.bias
        if self.hidden_bias.numel() == 0:
            return mean
        hidden = (z @ (self.hidden_weight * self.adjacency[..., None]).flatten(1)).unflatten(-1, self.hidden_bias.shape)
        return mean + (nn.functional.gelu(hidden + self.hidden_bias) * self.output_weight).sum(-1)


class Noise(nn.Module):
    """Additive noise for each factor, written as a monotone map of a standard normal.

    ``family`` is ``"normal"``, ``"uniform"`` or ``"laplace"``, each with standard deviation ``exp(log_scale)``, or
    ``"flexible"``, which learns its skew and tails (the sinh-arcsinh family). ``correlation`` is that of the underlying
    normals; anything but the identity stands for hidden common causes.
    """

    def __init__(self, latent_dim: int, family: str = "normal") -> None:
        super().__init__()
        check_choice("noise", family, ("normal", "uniform", "laplace", "flexible"))
        self.family = family
        self.log_scale = nn.Parameter(torch.zeros(latent_dim))
        self.shape = nn.Parameter(torch.zeros(2, latent_dim), requires_grad=family == "flexible")
        self.correlation: Tensor
        self.register_buffer("correlation", torch.eye(latent_dim))

    def transforms(self, factor: int | slice = slice(None)) -> list[Transform]:
        """The maps that take standard normals to the noise of one factor, or of all."""
        steps: list[Transform] = []
        if self.family == "flexible":
            skew, tail = self.shape[:, factor].tanh()
            steps = [_SinhArcsinh(skew, 2**tail)]
        elif self.family != "normal":
            law = dist.Uniform(-(3**0.5), 3**0.5) if self.family == "uniform" else dist.Laplace(0.0, 0.5**0.5)
            steps = [CumulativeDistributionTransform(dist.Normal(0.0, 1.0)), CumulativeDistributionTransform(law).inv]
        return [*steps, AffineTransform(0.0, self.log_scale[factor].exp())]


class _SinhArcsinh(Transform):
    domain = codomain = constraints.real
    bijective = True

    def __init__(self, skew: Tensor, tail: Tensor) -> None:
        super().__init__()
        self.skew, self.tail = skew, tail

    def _call(self, x: Tensor) -> Tensor:
        return ((x.asinh() + self.skew) * self.tail).sinh() / self.tail - (self.skew * self.tail).sinh() / self.tail

    def _inverse(self, y: Tensor) -> Tensor:
        return ((y * self.tail + (self.skew * self.tail).sinh()).asinh() / self.tail - self.skew).sinh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return ((x.asinh() + self.skew) * self.tail).cosh().log() - x.square().log1p() / 2
