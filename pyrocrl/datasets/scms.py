"""Random structural causal models."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from pyrocrl.inference.isolation import isolated
from pyrocrl.io.options import as_seed
from pyrocrl.models.scm import Intervention, LatentSCM


def draw(
    scm: LatentSCM, num_rows: int, rng: np.random.Generator, interventions: Mapping[str, Intervention] | None = None
) -> np.ndarray:
    with isolated(as_seed(rng)):
        return scm(num_rows, interventions).double().numpy()


def _weights(dim: int, edges_per_node: float, smallest: float, rng: np.random.Generator) -> np.ndarray:
    edges = np.triu(rng.random((dim, dim)) < 2 * edges_per_node / max(dim - 1, 1), 1)
    order = rng.permutation(dim)
    return (edges * rng.uniform(smallest, 1, (dim, dim)) * rng.choice([-1, 1], (dim, dim)))[np.ix_(order, order)]


def _scm(weights: np.ndarray, scales: np.ndarray, mechanisms: str = "linear", noise: str = "normal") -> LatentSCM:
    with isolated():
        scm = LatentSCM([f"z{j}" for j in range(len(weights))], weights, mechanisms, noise).requires_grad_(False)
    scm.mechanisms.weight.copy_(torch.from_numpy(weights))
    scm.noise.log_scale.copy_(torch.from_numpy(np.log(scales)))
    return scm


def _published(edges_per_node: float, dim: int, rng: np.random.Generator) -> LatentSCM:
    """The linear SCM of Ahuja, Mahajan, Wang and Bengio (ICML 2023), with its noise parameters drawn once."""
    weights = _weights(dim, edges_per_node, 0.25, rng)
    has_parents = weights.any(0)
    scm = _scm(weights, np.where(has_parents, 0.4 * rng.random(dim), 1))
    scm.mechanisms.bias.copy_(torch.from_numpy(has_parents * rng.choice([-0.8, 0.8], dim)))
    return scm


def _linear(dim: int, rng: np.random.Generator) -> LatentSCM:
    return _scm(_weights(dim, 1.5, 0.25, rng), rng.uniform(0.5, 1, dim))


def _nonlinear(dim: int, rng: np.random.Generator) -> LatentSCM:
    """Each mechanism is half a linear one plus a random network of four units, in which the parents interact."""
    weights = _weights(dim, 1.5, 0.5, rng)
    scm = _scm(weights / 2, rng.uniform(0.5, 1, dim), "neural")
    parts, fan_in = scm.mechanisms, np.maximum(np.count_nonzero(weights, axis=0), 1)
    parts.hidden_weight[..., :4] = torch.from_numpy(1.5 * rng.standard_normal((dim, dim, 4)) / fan_in[:, None] ** 0.5)
    parts.hidden_bias[:, :4] = torch.from_numpy(rng.uniform(-1, 1, (dim, 4)))
    parts.output_weight[:, :4] = torch.from_numpy(rng.uniform(0.3, 0.6, (dim, 4)) * rng.choice([-1, 1], (dim, 4)))
    return scm


def two_block_scm(dim: int, rng: np.random.Generator) -> LatentSCM:
    """A chain with uniform noise, in which each factor is a tilted V of the one before."""
    weights = np.diag(rng.uniform(0.2, 0.5, dim - 1) * rng.choice([-1, 1], dim - 1), 1)
    scm = _scm(weights, np.array([1.0, *rng.uniform(0.4, 0.6, dim - 1)]), "neural", "uniform")
    scm.mechanisms.hidden_weight[..., :2] = torch.tensor([3.0, -3.0])
    scm.mechanisms.hidden_bias[:, :2] = 0
    scm.mechanisms.output_weight[:, :2] = 0.3
    scm.mechanisms.bias[1:] = -0.7
    return scm


SCMS: dict[str, Callable[[int, np.random.Generator], LatentSCM]] = {
    "scm_sparse": partial(_published, 0.5),
    "scm_dense": partial(_published, 1.0),
    "linear": _linear,
    "nonlinear": _nonlinear,
}
