"""The part of an encoder that reads measured quantities."""

import torch
from torch import Tensor, nn

from pyrocrl.inference.backbones import Backbone

# The size of a `Readout`. Model files depend on it.
NUM_KERNELS, NUM_WAVES = 8, 256


def tamed(x: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    """Each column, nearly as it is within three standard deviations of its mean, and logarithmic beyond."""
    return 3 * spread * ((x - mean) / (3 * spread)).asinh()


class Readout(Backbone):
    """Appends, to each row, a smooth function of its ``dim`` principal components for each of ``count`` quantities.

    The function is a line plus random Fourier features (Rahimi and Recht, 2007) of several kernels, so that it holds
    no training row. ``bandwidths`` scale the components for each quantity and kernel.
    """

    def __init__(self, num_columns: int, dim: int, count: int) -> None:
        super().__init__()
        self.width = num_columns + count
        self.mean: Tensor = nn.Buffer(torch.zeros(num_columns))
        self.spread: Tensor = nn.Buffer(torch.ones(num_columns))
        self.centre: Tensor = nn.Buffer(torch.zeros(num_columns))
        self.projection = nn.Buffer(torch.zeros(num_columns, dim))
        self.waves = nn.Buffer(torch.randn(NUM_KERNELS, dim, NUM_WAVES))
        self.bandwidths = nn.Buffer(torch.zeros(count, NUM_KERNELS, dim))
        self.amplitudes = nn.Buffer(torch.zeros(count, NUM_KERNELS, 2 * NUM_WAVES))
        self.slopes = nn.Buffer(torch.zeros(dim, count))
        self.levels = nn.Buffer(torch.zeros(count))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, torch.cat([self.read(part) for part in self.components(x).split(512)])], 1)

    def components(self, x: Tensor) -> Tensor:
        return (tamed(x, self.mean, self.spread) - self.centre) @ self.projection

    def read(self, components: Tensor) -> Tensor:
        each = zip(self.bandwidths, self.amplitudes, strict=True)
        curves = [(self.features(components, widths) @ sizes[..., None]).sum(0) for widths, sizes in each]
        return components @ self.slopes + self.levels + torch.cat(curves, 1)

    def features(self, components: Tensor, bandwidths: Tensor) -> Tensor:
        """``(kernels, rows, features)``, whose products approximate Gaussian kernels."""
        phases = components @ (bandwidths[..., None] * self.waves)
        return torch.cat([phases.cos(), phases.sin()], -1) / NUM_WAVES**0.5
