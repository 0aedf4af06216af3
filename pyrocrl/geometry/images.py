"""Grids and smooth summaries of images, which are ``(rows, channels, height, width)`` here."""

import torch
from torch import Tensor

_CELLS = 16


def patch_size(height: int, width: int) -> int:
    """The side of the patches that cut an image into at most 16 by 16, so that every size costs about the same."""
    return -(-max(height, width) // _CELLS)


def low_frequencies(maps: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each channel's lowest ``count`` by ``count`` cosine coefficients, and the squared frequency of each.

    The constant counts as frequency 1, like the slowest waves. Shapes are ``(rows, features)`` and ``(features,)``.
    """
    channels, height, width = maps.shape[1:]
    down, across = (torch.arange(min(count, size), device=maps.device) for size in (height, width))

    def waves(size: int, frequencies: Tensor) -> Tensor:
        return (torch.pi * (torch.arange(size, device=maps.device)[:, None] + 0.5) * frequencies / size).cos() / size

    coefficients = torch.einsum("nchw,ha,wb->ncab", maps, waves(height, down), waves(width, across))
    return coefficients.flatten(1), (down[:, None] ** 2 + across**2).clamp_min(1).flatten().repeat(channels)
