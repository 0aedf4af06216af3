"""Encoders: modules from standardised rows to codes."""

import torch
from torch import Tensor, nn

from pyrocrl.geometry.linear import random_rotation
from pyrocrl.inference.backbones import Backbone
from pyrocrl.models.decoders import perceptron


class Flow(nn.Module):
    """Linear maps alternating with a soft bend in each coordinate.

    It starts as the identity and is invertible throughout. A free-form network can fold the space, and stalls there.
    """

    def __init__(self, dim: int, num_layers: int = 8) -> None:
        super().__init__()
        turns = torch.stack([torch.eye(dim), *(random_rotation(dim) for _ in range(num_layers)), torch.eye(dim)])
        self.weights = nn.Parameter(turns[:-1].mT @ turns[1:])
        self.log_slopes = nn.Parameter(torch.zeros(num_layers, 2, dim))
        self.knees = nn.Parameter(0.3 * torch.randn(num_layers, dim))
        self.log_sharpness = nn.Parameter(torch.ones(num_layers, dim))
        self.bias = nn.Buffer(torch.zeros(dim))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mapped rows, and the log of how much the map expands volume at each."""
        log_volume = self.weights.slogdet().logabsdet.sum()
        layers = zip(self.weights, self.log_slopes.exp(), self.knees, self.log_sharpness.exp(), strict=False)
        for weight, (left, right), knee, sharpness in layers:
            offset = x @ weight - knee
            x = knee + left * offset + (right - left) * nn.functional.softplus(sharpness * offset) / sharpness
            log_volume = log_volume + (left + (right - left) * (sharpness * offset).sigmoid()).log().sum(-1)
        return x @ self.weights[-1] + self.bias, log_volume

    @torch.no_grad()
    def standardize(self, x: Tensor) -> None:
        """Give the image of rows ``x`` mean 0 and standard deviation 1."""
        image = self(x)[0].flatten(0, -2)
        self.weights[-1] /= image.std(0)
        self.bias.copy_((self.bias - image.mean(0)) / image.std(0))


class Encoder(nn.Module):
    """A linear map plus a neural correction, from standardised rows to codes.

    Parameters
    ----------
    num_columns, latent_dim
        It maps ``(..., num_columns)`` to ``(..., latent_dim)``.
    hidden_dim
        The width of the correction's two hidden layers.
    backbone
        A module such as `ConvBackbone`, whose wide code both terms read instead of the columns.
    flow
        An invertible `Flow` that bends the result.

    Attributes
    ----------
    linear, correction
        The two terms. The correction's output starts at zero.

    Examples
    --------
    >>> crl.inference.Encoder(10, 2)(torch.randn(5, 10)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        num_columns: int,
        latent_dim: int,
        hidden_dim: int = 128,
        *,
        backbone: Backbone | None = None,
        flow: Flow | None = None,
    ) -> None:
        super().__init__()
        width = num_columns if backbone is None else backbone.width
        self.linear = nn.Linear(width, latent_dim)
        self.correction = perceptron(width, hidden_dim, latent_dim)
        self.backbone, self.flow = backbone, flow

    def forward(self, x: Tensor) -> Tensor:
        if self.backbone is not None:
            x = self.backbone(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        code = self.linear(x) + self.correction(x)
        return code if self.flow is None else self.flow(code)[0]

    def rates(self, rate: float) -> list[tuple[list[nn.Parameter], float]]:
        """Groups of parameters with their learning rates. The flow is left out: it has a training of its own."""
        groups = [([*self.linear.parameters(), *self.correction.parameters()], rate)]
        return (
            groups if self.backbone is None else [*groups, ([*self.backbone.parameters()], rate * self.backbone.pace)]
        )

    @torch.no_grad()
    def compose(self, weight: Tensor, bias: Tensor | float = 0.0) -> None:
        """Replace the code ahead of the flow by ``code @ weight + bias``."""
        for layer in (self.linear, self.correction[-1]):
            for parameter in layer.parameters():
                parameter.copy_(weight.T.to(parameter) @ parameter)
        self.linear.bias.add_(bias)
