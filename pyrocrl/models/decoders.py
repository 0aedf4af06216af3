"""Decoders: modules from ``(..., latent_dim)`` to the likelihood's location, ``(..., num_columns)``."""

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

    Attributes
    ----------
    coefficients
        Shape ``(monomials, num_columns)``, in the order of `pyrocrl.geometry.monomials`.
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


class MLPDecoder(nn.Module):
    """A linear map plus a neural network, for mixing that is smooth but not polynomial."""

    def __init__(self, latent_dim: int, num_columns: int, hidden_dim: int = 128) -> None:
        super().__init__()
        self.linear = nn.Linear(latent_dim, num_columns)
        self.network = perceptron(latent_dim, hidden_dim, num_columns)

    def forward(self, z: Tensor) -> Tensor:
        return self.linear(z) + self.network(z)
