"""Sequences that switch between regimes, after Balsells-Rodas, Wang and Li (ICML 2024)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pyrocrl.datasets.drawing import draw_disc
from pyrocrl.datasets.simulation import Simulation
from pyrocrl.docstrings import documented
from pyrocrl.geometry.chains import smooth
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.io.arrays import as_tensor
from pyrocrl.io.options import check_choice, check_counts, check_number

_NOISE = 0.05**0.5
_STAY = 0.9


@dataclass(frozen=True)
class TrueDynamics:
    """The simulator's parameters. ``graphs[k, i, j]`` says whether variable i drives variable j in regime k."""

    kind: str
    weights: tuple[Tensor, ...]
    graphs: np.ndarray
    transition_matrix: Tensor

    def mean(self, z: Tensor) -> Tensor:
        """The expected next state, ``(rows, regimes, dim)``."""
        if self.kind == "polynomial":  # a cubic would run away from far enough out
            return torch.einsum("np,kpj->nkj", monomials(z.clamp(-3, 3), 3), self.weights[0])
        inner, bias, outer = self.weights
        activation = torch.cos if self.kind == "cosine" else nn.functional.softplus
        return (activation(torch.einsum("ni,kijh->nkjh", z, inner) + bias) * outer).sum(-1)

    def predict(self, Z: np.ndarray) -> np.ndarray:
        """The most probable regime of each step, given the true states and parameters: a ceiling for any fit."""
        z, size = as_tensor(Z, float), len(self.graphs)
        evidence = torch.zeros(*z.shape[:2], size).double()
        for row, states in zip(evidence, z, strict=True):
            row[1:] = -(states[1:, None] - self.mean(states[:-1])).square().sum(2) / (2 * _NOISE**2)
        lengths, uniform = torch.full(z.shape[:1], z.shape[1]), torch.ones(size) / size
        smoothed = smooth(evidence.flatten(0, 1), lengths, self.transition_matrix, uniform).smoothed
        return smoothed.argmax(1).reshape(z.shape[:2]).numpy()


@documented(Simulation)
@dataclass(frozen=True)
class Sequences(Simulation):
    """A simulation of sequences that switch between regimes. `split` divides whole sequences.

    Parameters
    ----------
    X, Z
        The observations, ``(sequences, steps, ...)``, and the true states, ``(sequences, steps, dim)``.
    regimes
        Each step's true regime, ``(sequences, steps)``.
    dynamics
        The simulator's `TrueDynamics`: its ``graphs``, its ``transition_matrix``, and a ``predict`` that knows them.

    Examples
    --------
    >>> data = crl.datasets.make_switching(4, 30, emission="vector", num_columns=6, random_state=0)
    >>> data.X.shape, data.Z.shape, data.regimes.shape
    ((4, 30, 6), (4, 30, 2), (4, 30))
    """

    regimes: np.ndarray
    dynamics: TrueDynamics


def make_switching(
    num_sequences: int = 100,
    num_steps: int = 200,
    dim: int = 2,
    *,
    num_regimes: int = 3,
    dynamics: str = "cosine",
    sparsity: float = 0.0,
    emission: str | None = None,
    num_columns: int = 20,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Sequences:
    """Simulate states whose regime stays with probability 0.9, and otherwise moves to the next in a cycle.

    Parameters
    ----------
    dynamics
        ``"cosine"`` or ``"softplus"``, a network of 8 units for each variable, or a cubic ``"polynomial"``.
    sparsity
        The chance that an edge between two different variables is absent from a regime of networks.
    emission
        ``None`` observes the state. ``"vector"`` maps it to ``num_columns`` by a leaky-ReLU network, with ``noise``
        times each column's standard deviation. ``"video"`` draws a disc at a state of 2 dimensions, in 32 × 32 frames.
    """
    check_counts(num_sequences=num_sequences, num_steps=num_steps, dim=dim)
    check_counts(num_regimes=num_regimes, num_columns=num_columns)
    check_choice("dynamics", dynamics, ("cosine", "softplus", "polynomial"))
    check_number("noise", noise)
    if emission is not None:
        check_choice("emission, unless it is None,", emission, ("vector", "video"))
    if emission == "video" and dim != 2:
        raise ValueError(f"emission='video' draws a state of dim=2, got dim={dim}.")
    if not 0 <= sparsity <= (dynamics != "polynomial"):
        raise ValueError(f"sparsity must lie between 0 and 1, and be 0 for polynomial dynamics, got {sparsity!r}.")
    rng = np.random.default_rng(random_state)
    truth = _random_dynamics(dynamics, num_regimes, dim, sparsity, rng)
    moves = np.column_stack(
        [rng.integers(num_regimes, size=num_sequences), rng.random((num_sequences, num_steps - 1)) > _STAY]
    )
    regimes, Z = moves.cumsum(1) % num_regimes, rng.standard_normal((num_sequences, num_steps, dim))
    Z[:, 0] = rng.normal(0, 0.7, (num_regimes, dim))[regimes[:, 0]] + 0.1 * Z[:, 0]
    for step in range(1, num_steps):
        means = truth.mean(as_tensor(Z[:, step - 1], float)).numpy()
        Z[:, step] = means[np.arange(num_sequences), regimes[:, step]] + _NOISE * Z[:, step]
    mixing = np.array if emission is None else draw_disc if emission == "video" else _Emission(dim, num_columns, rng)
    X = mixing(Z)
    if noise and emission == "vector":
        X += noise * X.std((0, 1)) * rng.standard_normal(X.shape)
    return Sequences(X, Z, mixing, regimes, truth)


def _random_dynamics(kind: str, size: int, dim: int, sparsity: float, rng: np.random.Generator) -> TrueDynamics:
    graphs = (rng.random((size, dim, dim)) >= sparsity) | np.eye(dim, dtype=bool)
    if kind == "polynomial":
        weights = [rng.uniform(-0.025, 0.025, (size, num_monomials(dim, 3), dim))]
        weights[0][:, 0] *= 20
    else:
        spread = 0.5 if kind == "cosine" else 0.25
        weights = [
            rng.normal(0, spread, (size, dim, dim, 8)) * graphs[..., None],
            *rng.normal(0, spread, (2, size, dim, 8)),
        ]
    matrix = _STAY * torch.eye(size).double() + (1 - _STAY) * torch.eye(size).double().roll(1, 1)
    return TrueDynamics(kind, tuple(map(torch.from_numpy, weights)), graphs, matrix)


class _Emission:
    def __init__(self, dim: int, num_columns: int, rng: np.random.Generator) -> None:
        width = max(8, 2 * dim)
        self.inner, self.bias = rng.normal(0, 0.5, (dim, width)), rng.normal(0, 0.5, width)
        self.outer = rng.normal(0, 0.5, (width, num_columns))

    def __call__(self, Z: np.ndarray) -> np.ndarray:
        hidden = Z @ self.inner + self.bias
        return np.maximum(hidden, 0.2 * hidden) @ self.outer
