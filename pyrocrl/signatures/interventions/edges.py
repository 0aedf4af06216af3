"""The probability of each edge, among acyclic graphs, from a normal posterior of the weights of all ordered pairs."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import NEGLIGIBLE_WEIGHT
from pyrocrl.inference.frame import Potential
from pyrocrl.inference.laplace import laplace
from pyrocrl.signatures.interventions.evidence import WEIGHT_SCALE, Experiments

# The updates of a pair that the sampler makes, and its least number of sweeps.
_UPDATES, _MIN_SWEEPS = 3000, 30


def probable_edges(program: Experiments) -> Tensor:
    """The probability of each edge, by the Laplace approximation to the program with all allowed weights free."""
    allowed = ~program.identity.bool() & ~program.said.forbidden
    if not allowed.any():
        return allowed.double()
    program = replace(program.strict(), free=allowed)
    normal = laplace(Potential(program, program.starts()[0]))
    mean, root = (part[allowed.numel() :].numpy() for part in normal)
    masks = (mask.numpy() for mask in (allowed, program.said.required, program.parents))
    return torch.from_numpy(edge_probabilities(mean, root @ root.T, *masks))


def edge_probabilities(
    mean: np.ndarray, covariance: np.ndarray, allowed: np.ndarray, required: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Gibbs sampling from the graph ``start``, with the weights integrated out.

    ``mean`` and ``covariance`` are those of the ``allowed`` weights under their normal prior, which is the slab here.
    The share of pairs that are linked is uniform beforehand, and a link points either way.
    """
    dim, rng = len(allowed), np.random.default_rng(0)
    precision = np.linalg.inv(covariance + NEGLIGIBLE_WEIGHT**2 * np.eye(len(mean)))
    natural, place = precision @ mean, np.cumsum(allowed).reshape(dim, dim) - 1
    graph, total = start & allowed | required, np.zeros((dim, dim))
    pairs = [pair for pair in combinations(range(dim), 2) if not (required[pair] or required[pair[::-1]])]
    num_sweeps = max(_MIN_SWEEPS, _UPDATES // max(1, len(pairs)))
    for _ in range(num_sweeps):
        for i, j in pairs:
            graph[i, j] = graph[j, i] = False
            options = [(a, b) for a, b in ((i, j), (j, i)) if allowed[a, b] and not _reaches(graph, b, a)]
            if not options:
                continue
            present, new = place[graph], np.array([place[edge] for edge in options])
            across = precision[np.ix_(present, new)]
            slope = np.linalg.solve(precision[np.ix_(present, present)], across)
            # No likelihood can leave a weight less certain than its prior does.
            left = np.maximum(precision[new, new] - (across * slope).sum(0), WEIGHT_SCALE**-2)
            evidence = (natural[new] - natural[present] @ slope) ** 2 / left - np.log(left * WEIGHT_SCALE**2)
            odds = np.append(evidence / 2 + np.log((len(present) + 1) / (dim * (dim - 1) - 2 * len(present))), 0)
            chances = np.exp(odds - np.logaddexp.reduce(odds))
            for edge, chance in zip(options, chances, strict=False):
                total[edge] += chance
            if (chosen := np.searchsorted(chances.cumsum(), rng.random())) < len(options):
                graph[options[chosen]] = True
    return np.where(required, 1.0, total / num_sweeps)


def _reaches(graph: np.ndarray, source: int, target: int) -> bool:
    reached = graph[source]
    while not reached[target] and ((further := reached | graph[reached].any(0)) != reached).any():
        reached = further
    return bool(reached[target])
