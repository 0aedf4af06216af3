"""The form of a signature's evidence: a small Pyro program of the codes, whose mode is the frame."""

from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import normalize

from pyrocrl.geometry.linear import random_rotation

# The random starts of a program that offers none of its own.
NUM_STARTS = 4


class Evidence:
    """A Pyro program with the site ``"frame"``, and what helps to find its mode. A plain function will also do.

    Attributes
    ----------
    temperatures
        Values for the program's one argument, from the softest to the one that states the model.

    Examples
    --------
    >>> class Sparse(crl.models.Evidence):
    ...     temperatures = (1.0, 0.1)
    ...
    ...     def __call__(self, temperature):
    ...         frame = crl.models.sample_frame(2)
    ...         pyro.factor("sparse", -((codes @ frame).square() + temperature).sqrt().sum())
    """

    temperatures: tuple[float, ...] = (1.0,)

    def __call__(self, temperature: float) -> None:
        raise NotImplementedError

    def starts(self) -> list[dict[str, Tensor]]:
        """Values of the sites to start from. Any site that a start leaves out is drawn from its prior."""
        return [{}] * NUM_STARTS

    def step_sizes(self) -> dict[str, Tensor]:
        """For sites whose entries are known to very different precisions, roughly their standard errors."""
        return {}

    def best_move(self, sites: Mapping[str, Tensor]) -> "Evidence | None":
        """The program with its discrete choices improved, given the ``sites``, or ``None`` if they stand."""
        return None


class _Directions(dist.TorchDistribution):
    """A flat prior on directions. Its draws are orthogonal, which makes them well-conditioned starts."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.independent(constraints.real, 2)

    def __init__(self, dim: int, count: int, dtype: torch.dtype) -> None:
        self.dtype = dtype
        super().__init__(event_shape=torch.Size((dim, count)), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return random_rotation(self.event_shape[0])[:, : self.event_shape[1]].to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return 0 * value.sum()


def sample_frame(dim: int, count: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The site ``"frame"``: unit columns under a flat prior. On white codes they give factors of unit variance.

    Parameters
    ----------
    dim
        The width of the codes.
    count
        The number of directions, by default ``dim``.
    dtype
        That of the codes.

    Examples
    --------
    >>> crl.models.sample_frame(3, 2).shape
    torch.Size([3, 2])
    """
    return normalize(pyro.sample("frame", _Directions(dim, count or dim, dtype)), dim=0)
