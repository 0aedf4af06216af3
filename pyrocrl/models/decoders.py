"""Decoders: modules from ``(..., latent_dim)`` to the likelihood's location, ``(..., num_columns)``."""

import math

import torch
from torch import Tensor, nn

from pyrocrl.geometry.polynomial import monomials, num_monomials


def perceptron(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    """Two smooth hidden layers whose output starts at zero, so that adding it to a solved linear map spoils nothing."""
    output = nn.Linear(hidden_dim, output_dim)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(
        nn.Linear(input_dim, hidden_dim), nn.SiLU(), nn.Linear(hidden_dim, hidden_dim), nn.SiLU(), output
    )


class PolynomialDecoder(nn.Module):
    """A polynomial over distinct monomials.

    If the true mixing is an injective polynomial of this degree, reconstruction alone identifies the factors up to an
    affine map (Ahuja, Mahajan, Wang and Bengio, ICML 2023).

    Parameters
    ----------
    latent_dim, num_columns
        It maps ``(..., latent_dim)`` to ``(..., num_columns)``.
    degree
        The highest total degree of a monomial, at least 1.

    Attributes
    ----------
    coefficients
        Shape ``(monomials, num_columns)``, in the order of `pyrocrl.geometry.monomials`.

    Examples
    --------
    >>> crl.models.PolynomialDecoder(3, 10, degree=2)(torch.randn(5, 3)).shape
    torch.Size([5, 10])
    """

    def __init__(self, latent_dim: int, num_columns: int, degree: int = 2) -> None:
        super().__init__()
        if degree < 1:
            raise ValueError(f"degree must be at least 1, got {degree!r}.")
        self.degree = degree
        coefficients = torch.zeros(num_monomials(latent_dim, degree), num_columns)
        coefficients[1 : latent_dim + 1].normal_(std=0.3 / latent_dim**0.5)
        self.coefficients = nn.Parameter(coefficients)

    def forward(self, z: Tensor) -> Tensor:
        return monomials(z, self.degree) @ self.coefficients


class NuisanceDecoder(PolynomialDecoder):
    """A polynomial of the first ``latent_dim`` codes, plus a linear map of any ``nuisance_dim`` more that follow."""

    def __init__(self, latent_dim: int, num_columns: int, degree: int, nuisance_dim: int) -> None:
        super().__init__(latent_dim, num_columns, degree)
        self.latent_dim, self.nuisance_dim = latent_dim, nuisance_dim
        self.loadings = nn.Parameter(torch.zeros(nuisance_dim, num_columns))

    def forward(self, z: Tensor) -> Tensor:
        output = super().forward(z[..., : self.latent_dim])
        return output if z.shape[-1] == self.latent_dim else output + z[..., self.latent_dim :] @ self.loadings


class MLPDecoder(nn.Module):
    """A linear map plus a neural network, for mixing that is smooth but not polynomial.

    Parameters
    ----------
    latent_dim, num_columns
        It maps ``(..., latent_dim)`` to ``(..., num_columns)``.
    hidden_dim
        The width of the two hidden layers.

    Attributes
    ----------
    linear, network
        The two terms. The network's output starts at zero.

    Examples
    --------
    >>> crl.models.MLPDecoder(3, 10)(torch.randn(5, 3)).shape
    torch.Size([5, 10])
    """

    def __init__(self, latent_dim: int, num_columns: int, hidden_dim: int = 128) -> None:
        super().__init__()
        self.linear = nn.Linear(latent_dim, num_columns)
        self.network = perceptron(latent_dim, hidden_dim, num_columns)

    def forward(self, z: Tensor) -> Tensor:
        return self.linear(z) + self.network(z)


class ConvDecoder(nn.Module):
    """A perceptron onto a coarse grid, then convolutions up to images of ``(height, width[, channels])``, flattened.

    Parameters
    ----------
    latent_dim, image_shape
        It maps ``(..., latent_dim)`` to ``(..., prod(image_shape))``, with channels last.
    num_maps
        The number of feature maps.

    Attributes
    ----------
    grid, coarse
        The coarse grid's ``(height, width, num_maps)``, and the perceptron onto it.
    fine
        The convolution that doubles the grid's height and width.
    patch, patches
        The side in pixels of the square that each fine cell paints, and the layer that paints it.
    background
        The flat image that is added to every output. An untrained decoder returns it alone.

    Examples
    --------
    >>> crl.models.ConvDecoder(3, (16, 16, 3))(torch.randn(5, 3)).shape
    torch.Size([5, 768])
    """

    def __init__(self, latent_dim: int, image_shape: tuple[int, ...], num_maps: int = 32) -> None:
        super().__init__()
        self.image_shape, self.patch = image_shape, patch_size(*image_shape[:2])
        self.grid = (-(-image_shape[0] // (2 * self.patch)), -(-image_shape[1] // (2 * self.patch)), num_maps)
        self.coarse = nn.Sequential(
            nn.Linear(latent_dim, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, math.prod(self.grid))
        )
        self.fine = nn.Sequential(
            nn.SiLU(), nn.Conv2d(num_maps, 4 * num_maps, 3, padding=1), nn.PixelShuffle(2), nn.SiLU()
        )
        self.patches = nn.Conv2d(num_maps, self.patch**2 * math.prod(image_shape[2:]), 1)
        self.background = nn.Parameter(torch.zeros(math.prod(image_shape)))
        for layer in (*list(self.coarse)[::2], self.fine[1]):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        for parameter in self.patches.parameters():
            nn.init.zeros_(parameter)

    @torch.no_grad()
    def start_from(self, background: Tensor) -> None:
        self.background.copy_(background)

    def forward(self, z: Tensor) -> Tensor:
        maps = self.fine(self.coarse(z).reshape(-1, *self.grid).permute(0, 3, 1, 2))
        patches = self.patches(maps).permute(0, 2, 3, 1).unflatten(3, (self.patch, self.patch, -1))
        images = patches.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, : self.image_shape[0], : self.image_shape[1]]
        return images.reshape(*z.shape[:-1], -1) + self.background


def patch_size(height: int, width: int) -> int:
    """The side of the patches that cut an image into at most 16 by 16, so that every size costs about the same."""
    return -(-max(height, width) // 16)
