"""Directions in which domains differ in shape, though not in mean or covariance.

A small leak of such a direction barely changes the law of a stable one. So we look for where domains differ most,
which is sharply defined, and leave the rest.
"""

from functools import partial

import torch
from torch import Tensor

from pyrocrl.geometry.linear import random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.io.labels import MANY_LABELS
from pyrocrl.io.rows import Rows

_FREQUENCIES = torch.tensor([1.0, 1.8, 2.8])
_MAX_ROWS = 10_000
_NUM_STARTS = 3


def differing_shapes(white: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate white rows so that the differences between domains gather on few axes.

    Returns the rotation, least different axis first, and each axis's contrast over the most that chance would give.
    """
    rows = torch.randperm(len(white))[:_MAX_ROWS]
    if env.max() >= MANY_LABELS:  # a row or two of each would show nothing
        rows = Rows(x=white, env=env).some(_MAX_ROWS)
    white, env = (white[rows] - white.mean(0)).T.contiguous(), env[rows].unique(return_inverse=True)[1]
    dim, counts = len(white), env.bincount()

    def contrasts(labels: Tensor, raw: Tensor) -> Tensor:
        phases = _FREQUENCIES[:, None, None] * (orthonormal(raw).T @ white)
        waves = torch.cat([phases.cos(), phases.sin()]).flatten(0, 1)
        sums = waves.new_zeros(len(waves), len(counts)).index_add(1, labels, waves - waves.mean(1, keepdim=True))
        return (sums.square() / counts).reshape(-1, dim, len(counts)).sum((0, 2))

    def loss(labels: Tensor, raw: Tensor) -> Tensor:
        return -contrasts(labels, raw).sum().log()

    starts = [torch.eye(dim), *(random_rotation(dim) for _ in range(_NUM_STARTS - 1))]
    found = min((minimize(partial(loss, env), start, 60, 0.01) for start in starts), key=lambda trial: trial[1])[0]
    # The search itself inflates a contrast, so chance is what it finds under shuffled labels.
    shuffled = env[torch.randperm(len(env))]
    null_bound = contrasts(shuffled, minimize(partial(loss, shuffled), starts[0], 60, 0.01)[0]).max()
    contrast = contrasts(env, found) / (1.5 * null_bound + 10 + 1e-3 * len(env))
    return orthonormal(found)[:, contrast.argsort()], contrast.sort().values
