"""The frame in which a cloud of points fills a box."""

from functools import partial

import torch
from torch import Tensor

from pyrocrl.geometry.linear import covariance, inverse_root, random_rotation
from pyrocrl.inference.optimize import minimize

_MAX_ROWS = 10_000


def smallest_box(codes: Tensor, num_starts: int = 4) -> Tensor:
    """Return the matrix ``weight`` for which ``codes @ weight`` has the bounding box of least relative volume.

    If the codes are an affine image of factors with independent support, that box is the support itself.
    """
    whitener = inverse_root(covariance(codes))
    white = ((codes - codes.mean(0)) @ whitener)[torch.randperm(len(codes))[:_MAX_ROWS]].T.contiguous()
    dim = len(white)

    def sharpen(directions: Tensor, rows: Tensor, levels: tuple[float, ...]) -> tuple[Tensor, float]:
        for sharpness in levels:
            directions, volume = minimize(partial(_log_volume, rows, sharpness), directions, 60, tolerance=1e-3)
            directions = directions / directions.norm(dim=1, keepdim=True)
        return directions, volume

    # A soft range has few local minima but favours the dense parts; a sharp one finds the true faces.
    trials = [sharpen(random_rotation(dim), white[:, :3000], (2, 5, 15)) for _ in range(num_starts)]
    directions, _ = sharpen(min(trials, key=lambda trial: trial[1])[0], white, (15, 50))
    return whitener @ directions.T


def _log_volume(white: Tensor, sharpness: float, directions: Tensor) -> Tensor:
    unit = directions / directions.norm(dim=1, keepdim=True)
    projected = (sharpness * unit) @ white
    return (_soft_maximum(projected) + _soft_maximum(-projected)).log().sum() - torch.linalg.slogdet(unit).logabsdet


def _soft_maximum(values: Tensor) -> Tensor:
    """Log-sum-exp over the last axis, with negligible terms clipped: subnormal floats are very slow."""
    peak = values.detach().amax(-1, keepdim=True)
    return (values - peak).clamp_min(-30).exp().sum(-1).log() + peak.squeeze(-1)
