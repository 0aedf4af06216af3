"""What rows that lie close together agree on."""

import torch
from torch import Tensor

_MAX_ROWS = 4000


def neighbour_covariance(white: Tensor, num_rounds: int = 1) -> Tensor:
    """The covariance of white rows about their three nearest neighbours, which is small where those agree.

    Each further round finds neighbours by the directions in which they agreed before.
    """
    white, metric = white[:: 1 + len(white) // _MAX_ROWS], torch.eye(white.shape[1])
    for _ in range(num_rounds):
        points = white @ metric
        nearest = torch.cdist(points, points).topk(min(4, len(white)), largest=False).indices[:, 1:]
        gaps = (white[:, None] - white[nearest]).flatten(0, 1)
        covariance = gaps.T @ gaps / (2 * len(gaps))
        variances, axes = torch.linalg.eigh(covariance)
        metric = axes * (1 / variances.clamp_min(1e-6) - 1).clamp_min(0).sqrt()
    return covariance
