"""The frame in which a cloud of points fills a box."""

from functools import partial

import torch
from torch import Tensor

from pyrocrl.geometry.linear import group_moments, inverse_root, random_rotation
from pyrocrl.geometry.optimize import minimize

_MAX_ROWS = 10_000


def smallest_box(codes: Tensor, num_starts: int = 4, groups: Tensor | None = None) -> Tensor:
    """Return the matrix ``weight`` for which ``codes @ weight`` has the bounding box of least relative volume.

    If the codes are an affine image of factors with independent support, that box is the support itself. With
    ``groups``, each group of rows has a box of its own, in one shared frame.
    """
    groups = torch.zeros(len(codes), dtype=torch.long) if groups is None else groups
    counts, means, covariances = group_moments(codes, groups)
    whitener, size = inverse_root(covariances.mean(0)), min(int(counts.max()), max(100, _MAX_ROWS // len(counts)))
    # A small group repeats its rows, which leaves its box as it is.
    parts = [
        (codes[groups == code] - mean)[torch.randperm(n)][torch.arange(size) % n]
        for code, (n, mean) in enumerate(zip(counts.tolist(), means, strict=True))
    ]
    white = (torch.stack(parts) @ whitener).mT.contiguous()

    def sharpen(directions: Tensor, rows: Tensor, levels: tuple[float, ...]) -> tuple[Tensor, float]:
        for sharpness in levels:
            directions, volume = minimize(partial(_log_volume, rows, sharpness), directions, 60, tolerance=1e-3)
            directions = directions / directions.norm(dim=1, keepdim=True)
        return directions, volume

    # A soft range has few local minima but favours the dense parts; a sharp one finds the true faces.
    some = white[..., : max(200, 3000 // len(counts))]
    trials = [sharpen(random_rotation(codes.shape[1]), some, (2, 5, 15)) for _ in range(num_starts)]
    directions, _ = sharpen(min(trials, key=lambda trial: trial[1])[0], white, (15, 50))
    return whitener @ directions.T


def _log_volume(white: Tensor, sharpness: float, directions: Tensor) -> Tensor:
    unit = directions / directions.norm(dim=1, keepdim=True)
    projected = (sharpness * unit) @ white
    return (_soft_maximum(projected) + _soft_maximum(-projected)).log().mean(0).sum() - unit.slogdet().logabsdet


def _soft_maximum(values: Tensor) -> Tensor:
    """Log-sum-exp over the last axis, with negligible terms clipped: subnormal floats are very slow."""
    peak = values.detach().amax(-1, keepdim=True)
    return (values - peak).clamp_min(-30).exp().sum(-1).log() + peak.squeeze(-1)
