"""Backbones: modules from standardised, flat rows to the wide code that an encoder narrows."""

import math

import torch
from torch import Tensor, nn

from pyrocrl.models.decoders import patch_size

_PIXEL_FREQUENCIES = 6
_MAP_FREQUENCIES = 8
# The size of a `KernelBackbone`. Model files depend on it.
NUM_ANCHORS = 1000
NUM_FEATURES = 48


def as_planes(x: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    """Flat rows as ``(rows, channels, height, width)``, the layout of torch's layers."""
    return x.reshape(-1, *image_shape[:2], math.prod(image_shape[2:])).permute(0, 3, 1, 2)


class Backbone(nn.Module):
    """A wide code of ``width`` numbers. Those that mean something before any training come first, and are `ready`."""

    width: int
    # The share of the encoder's learning rate at which the backbone trains.
    pace = 1.0

    def ready(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The untrained part of the code, and for each of its columns a roughness of at least 1."""
        raise NotImplementedError

    def start_from(self, x: Tensor) -> None:
        """Set any normalisation from a sample of rows."""


class ConvBackbone(Backbone):
    """Low spatial frequencies of the pixels, and of learned convolutional maps.

    Higher frequencies are scaled down, so smooth weight maps are learned first. That is the only assumption about
    images: what is learned at one place then carries over to its surroundings.

    Parameters
    ----------
    image_shape
        ``(height, width[, channels])``. Rows are flat, ``(rows, prod(image_shape))``, with channels last.
    num_maps
        The number of learned maps.

    Attributes
    ----------
    width
        The code is ``(rows, width)``.
    maps, patch
        The convolutions, and the stride of the first in pixels.
    centre, spread
        Each channel's mean and the pixels' standard deviation, which `start_from` sets.
    pace
        The share of the encoder's learning rate at which it trains.

    Examples
    --------
    >>> backbone = crl.inference.ConvBackbone((16, 16, 3))
    >>> crl.inference.Encoder(768, 2, backbone=backbone)(torch.rand(5, 768)).shape
    torch.Size([5, 2])
    """

    def __init__(self, image_shape: tuple[int, ...], num_maps: int = 32) -> None:
        super().__init__()
        self.image_shape, self.patch = image_shape, patch_size(*image_shape[:2])
        self.maps = nn.Sequential(
            nn.Conv2d(math.prod(image_shape[2:]), 24, 2 * self.patch + 1, self.patch, self.patch),
            nn.SiLU(),
            nn.Conv2d(24, 48, 3, 2, 1),
            nn.SiLU(),
            nn.Conv2d(48, num_maps, 3, 1, 1),
            nn.SiLU(),
        )
        for layer in list(self.maps)[::2]:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        self.centre = nn.Buffer(torch.zeros(math.prod(image_shape[2:]), 1, 1))
        self.spread = nn.Buffer(torch.ones(()))
        self.width = self(torch.zeros(1, math.prod(image_shape))).shape[1]

    def forward(self, x: Tensor) -> Tensor:
        images = self._normalized(x)
        pixels, pixel_roughness = _low_frequencies(images, _PIXEL_FREQUENCIES)
        maps, roughness = _low_frequencies(self.maps(images), _MAP_FREQUENCIES)
        return torch.cat([pixels / pixel_roughness**0.5, 4 * maps / roughness**1.5], 1)

    def ready(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pixels, roughness = _low_frequencies(self._normalized(x), _PIXEL_FREQUENCIES)
        return pixels / roughness**0.5, roughness

    def start_from(self, x: Tensor) -> None:
        images = as_planes(x, self.image_shape)
        self.centre.copy_(images.mean((0, 2, 3))[:, None, None])
        self.spread.copy_((images - self.centre).std().clamp_min(1e-6))

    def _normalized(self, x: Tensor) -> Tensor:
        return (as_planes(x, self.image_shape) - self.centre) / self.spread


class OwnBackbone(Backbone):
    """A user's module. It is given images as ``(rows, channels, height, width)``, and its output is flattened.

    A module with nothing to train stays in evaluation mode, so that its batch statistics are frozen as well.
    """

    pace = 0.1  # it may be pretrained

    def __init__(self, module: nn.Module, num_columns: int, image_shape: tuple[int, ...] | None) -> None:
        super().__init__()
        self.module, self.image_shape = module.eval(), image_shape
        with torch.no_grad():
            self.width = self._raw(torch.zeros(2, num_columns)).shape[1]
        self.centre = nn.Buffer(torch.zeros(self.width))
        self.spread = nn.Buffer(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return (self._raw(x) - self.centre) / self.spread

    def ready(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self(x), torch.ones(self.width)

    @torch.no_grad()
    def start_from(self, x: Tensor) -> None:
        code = torch.cat([self._raw(chunk) for chunk in x.split(64)])
        self.centre.copy_(code.mean(0))
        self.spread.copy_((code - self.centre).std().clamp_min(1e-12))

    def train(self, mode: bool = True) -> "OwnBackbone":
        return super().train(mode and any(parameter.requires_grad for parameter in self.parameters()))

    def _raw(self, x: Tensor) -> Tensor:
        return self.module(x if self.image_shape is None else as_planes(x, self.image_shape)).flatten(1)


def similarity(points: Tensor, anchors: Tensor) -> Tensor:
    """The inverse multiquadric kernel. Its long tail gives a row beyond the anchors the code of those nearest."""
    squared = points.square().sum(-1, keepdim=True) + anchors.square().sum(-1) - 2 * points @ anchors.T
    return (1 + squared.clamp_min(0)).rsqrt()


class KernelBackbone(Backbone):
    """Kernel regression from a projection of the rows onto codes that are known at some anchors.

    It has nothing to train. Unused anchors and features are zeros, so that its shape follows from the sizes alone.
    """

    def __init__(self, num_columns: int, latent_dim: int) -> None:
        super().__init__()
        self.width = latent_dim
        self.projection = nn.Buffer(torch.zeros(num_columns, NUM_FEATURES))
        self.centre = nn.Buffer(torch.zeros(NUM_FEATURES))
        self.anchors = nn.Buffer(torch.zeros(NUM_ANCHORS, NUM_FEATURES))
        self.weights = nn.Buffer(torch.zeros(NUM_ANCHORS, latent_dim))

    def forward(self, x: Tensor) -> Tensor:
        # The weights are large and nearly cancel.
        points = (x @ self.projection - self.centre).double()
        return (similarity(points, self.anchors.double()) @ self.weights.double()).to(x)

    def hold(self, projection: Tensor, centre: Tensor, anchors: Tensor, weights: Tensor) -> None:
        """Become ``similarity(x @ projection - centre, anchors) @ weights``."""
        for buffer, value in zip(self.buffers(), (projection, centre, anchors, weights), strict=True):
            buffer.zero_()[tuple(map(slice, value.shape))] = value


def _low_frequencies(maps: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each channel's lowest ``count`` by ``count`` cosine coefficients, and the squared frequency of each.

    The constant counts as frequency 1, like the slowest waves. Shapes are ``(rows, features)`` and ``(features,)``.
    """
    channels, height, width = maps.shape[1:]
    down, across = (torch.arange(min(count, size), device=maps.device) for size in (height, width))

    def waves(size: int, frequencies: Tensor) -> Tensor:
        return (torch.pi * (torch.arange(size, device=maps.device)[:, None] + 0.5) * frequencies / size).cos() / size

    coefficients = torch.einsum("nchw,ha,wb->ncab", maps, waves(height, down), waves(width, across))
    return coefficients.flatten(1), (down[:, None] ** 2 + across**2).clamp_min(1).flatten().repeat(channels)
