"""Of the blocks that are about equally stable, the one that explains most of the rows. Noise is invariant too."""

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MAX_ROUGH_VARIATION, ROUGH_SLACK, SIGNAL_RATIO
from pyrocrl.geometry.linear import affine_regression, inverse_root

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
