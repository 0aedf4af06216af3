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

_FREQUENCIES = torch.tensor([1.0, 1.8, 2.8])
_MAX_ROWS = 10_000
_NUM_STARTS = 3


def differing_shapes(white: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate white rows so that the differences between domains gather on few axes.

    Returns the rotation, least different axis first, and each axis's contrast over the most that chance would give.
    """
    rows = torch.randperm(len(white))[:_MAX_ROWS]
    white, env = (white[rows] - white.mean(0)).T.contiguous(), env[rows]
    dim = len(white)

    def contrasts(labels: Tensor, raw: Tensor) -> Tensor:
        phases = _FREQUENCIES[:, None, None] * (orthonormal(raw).T @ white)
        members = torch.nn.functional.one_hot(labels).float()
        members = (members - members.mean(0)) / members.sum(0).clamp_min(1).sqrt()
        return ((phases.cos() @ members).square() + (phases.sin() @ members).square()).sum((0, 2))

    def loss(labels: Tensor, raw: Tensor) -> Tensor:
        return -contrasts(labels, raw).sum().log()

    starts = [torch.eye(dim), *(random_rotation(dim) for _ in range(_NUM_STARTS - 1))]
    found = min((minimize(partial(loss, env), start, 60, 0.01) for start in starts), key=lambda trial: trial[1])[0]
    # The search itself inflates a contrast, so chance is what it finds under shuffled labels.
    shuffled = env[torch.randperm(len(env))]
    null_bound = contrasts(shuffled, minimize(partial(loss, shuffled), starts[0], 60, 0.01)[0]).max()
    contrast = contrasts(env, found) / (1.5 * null_bound + 10 + 1e-3 * len(env))
    return orthonormal(found)[:, contrast.argsort()], contrast.sort().values
