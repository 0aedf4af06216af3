"""The frame in which a cloud of points fills a box."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.geometry.linear import covariance, group_moments, inverse_root, random_rotation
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

    # A soft range has few local minima but favours the dense parts; a sharp one finds the true faces.
    some = white[..., : max(200, 3000 // len(counts))]
    trials = [_sharpen(random_rotation(codes.shape[1]), some, (2, 5, 15)) for _ in range(num_starts)]
    directions, _ = _sharpen(min(trials, key=lambda trial: trial[1])[0], white, (15, 50))
    return whitener @ directions.T


def nearest_box(white: Tensor, start: Tensor, levels: tuple[float, ...] = (5, 15, 50)) -> Tensor:
    """The same for white rows, from the directions ``start``.

    A soft range comes first, because it lets go of faces that only other rows had held in place.
    """
    return _sharpen(normalize(start.T), white.T.contiguous()[None], levels)[0].T


def out_of_fold(z: Tensor, num_folds: int = 5) -> Tensor:
    """Give each row the factors of a box that was fitted without it, starting from the frame of ``z``.

    The result is standardised, and its columns keep their order and sign as far as the refitted boxes stay put.
    """
    centred = z - z.mean(0)
    whitener = inverse_root(covariance(centred))
    white, start = centred @ whitener, torch.linalg.inv(whitener)
    fold, result = torch.randperm(len(z)) % num_folds, torch.empty_like(z)
    for left_out in (fold == k for k in range(num_folds)):
        result[left_out] = white[left_out] @ nearest_box(white[~left_out], start, (5, 15))
    return result


def _sharpen(directions: Tensor, white: Tensor, levels: tuple[float, ...]) -> tuple[Tensor, float]:
    for sharpness in levels:
        directions, volume = minimize(partial(_log_volume, white, sharpness), directions, 60, tolerance=1e-3)
        directions = directions / directions.norm(dim=1, keepdim=True)
    return directions, volume


def _log_volume(white: Tensor, sharpness: float, directions: Tensor) -> Tensor:
    unit = directions / directions.norm(dim=1, keepdim=True)
    projected = (sharpness * unit) @ white
    return (_soft_maximum(projected) + _soft_maximum(-projected)).log().mean(0).sum() - unit.slogdet().logabsdet


def _soft_maximum(values: Tensor) -> Tensor:
    """Log-sum-exp over the last axis, with negligible terms clipped: subnormal floats are very slow."""
    peak = values.detach().amax(-1, keepdim=True)
    return (values - peak).clamp_min(-30).exp().sum(-1).log() + peak.squeeze(-1)
