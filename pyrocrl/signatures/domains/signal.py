"""Ties between blocks whose moments are alike in all domains: by their shape, and by the signal that they hold."""

from functools import partial

import torch
from torch import Tensor

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.diagnostics.tolerances import MAX_ROUGH_VARIATION, ROUGH_SLACK, SIGNAL_RATIO
from pyrocrl.geometry.linear import affine_regression, inverse_root, random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.io.labels import MANY_LABELS
from pyrocrl.io.rows import Rows

# The multiples of the least variation beyond which directions are shut out, in the order in which they are tried.
_CUTS = (torch.inf, 10.0, 5.0, 2.5)


def signal_form(codes: Tensor, x: Tensor) -> Tensor:
    """The Gram matrix of the codes' loadings on the columns ``x``."""
    loadings = affine_regression(codes.double(), x.nan_to_num().double())[0]
    return loadings @ loadings.T


def by_signal(axes: Tensor, signal: Tensor) -> Tensor:
    """Rotate orthonormal ``axes`` so that the first explain most."""
    return axes @ torch.linalg.eigh(axes.T @ signal @ axes).eigenvectors.flip(1)


def faintest(block: Tensor, signal: Tensor) -> float:
    return float(torch.linalg.eigvalsh(block.T @ signal @ block)[0])


def own_variation(block: Tensor, means: Tensor, covariances: Tensor, shares: Tensor) -> Tensor:
    """How much a white block's own mean and covariance differ between domains."""
    change = block.T @ covariances @ block - torch.eye(block.shape[1])
    return shares @ ((means @ block).square().sum(1) + change.square().sum((1, 2)) / 2)


def roughly_stable(
    means: Tensor, covariances: Tensor, shares: Tensor, joint: Tensor, signal: Tensor, stablest: Tensor
) -> Tensor | None:
    """Where no block is invariant, one that has far more signal than the ``stablest`` and varies not much more.

    Real domains differ a little in everything but the noise, so the directions that vary least are the emptiest.
    """
    size, (values, axes) = stablest.shape[1], torch.linalg.eigh(joint)
    allowed = min(MAX_ROUGH_VARIATION, ROUGH_SLACK * float(values[size - 1]))
    for cut in _CUTS:
        # A steep penalty takes a varying direction out whole, where a gentle one would leave a share of it in.
        root = inverse_root(axes * (1 + (values / (cut * values[size - 1])).pow(6)).clamp_max(1e8) @ axes.T)
        block = torch.linalg.qr(root @ torch.linalg.eigh(root @ signal @ root).eigenvectors[:, -size:]).Q
        if own_variation(block, means, covariances, shares) <= allowed * size:
            gain = (block.T @ signal @ block).trace() / (stablest.T @ signal @ stablest).trace()
            return block if gain >= SIGNAL_RATIO else None
    return None


_FREQUENCIES = torch.tensor([1.0, 1.8, 2.8])
_NUM_STARTS = 3


def differing_shapes(white: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate white rows so that the differences between domains gather on few axes.

    Returns the rotation, least different axis first, and each axis's contrast over the most that chance would give.
    """
    rows = torch.randperm(len(white))[:SOLVER_ROWS]
    if env.max() >= MANY_LABELS:  # a row or two of each would show nothing
        rows = Rows(x=white, env=env).some(SOLVER_ROWS)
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
