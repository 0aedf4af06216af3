"""Paint discs and sprites, many images at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyrocrl.io.stored import chunk_rows


def _render(paint: Callable[..., Tensor], size: int, *parts: np.ndarray) -> np.ndarray:
    """Call ``paint`` on each chunk of the arrays, and gather its images, with values in [0, 1], as uint8."""
    count = chunk_rows(3 * size**2)
    chunks = zip(*(torch.tensor(np.array(part, np.float32)).split(count) for part in parts), strict=True)
    return np.concatenate([paint(*chunk).mul_(255).round_().byte().numpy() for chunk in chunks])


def draw_balls(
    Z: np.ndarray, size: int, colours: np.ndarray, radii: np.ndarray | None = None, texture: np.ndarray | None = None
) -> np.ndarray:
    """Two discs at ``Z = (x1, y1, x2, y2)``, in shares of the width and on whole pixels. The second hides the first.

    ``colours`` is ``([rows,] 2, 3)`` and ``radii`` is ``(rows, 2)``. ``texture``, ``(rows, 3, cells, cells)``, is
    stretched over the background, which is otherwise white.
    """
    pixels = torch.arange(size, dtype=torch.float32)

    def paint(centres: Tensor, colours: Tensor, radii: Tensor, texture: Tensor) -> Tensor:
        images = torch.nn.functional.interpolate(texture, size, mode="bilinear")
        for (x, y), colour, radius in zip(centres.permute(1, 2, 0), colours.unbind(1), radii.T, strict=True):
            across, down = (pixels - x[:, None]).square(), (size - 1 - pixels - y[:, None]).square()
            cover = (radius[:, None, None] + 0.5 - (across[:, None] + down[..., None]).sqrt()).clamp(0, 1)
            images = images.lerp(colour[..., None, None], cover[:, None])
        return images.permute(0, 2, 3, 1).contiguous()

    return _render(
        paint,
        size,
        np.floor(size * Z).reshape(-1, 2, 2),
        np.broadcast_to(colours, (len(Z), 2, 3)),
        np.full((len(Z), 2), max(1, int(0.08 * size))) if radii is None else size * radii,
        np.ones((len(Z), 3, 1, 1)) if texture is None else texture,
    )


def draw_sprites(Z: np.ndarray, size: int) -> np.ndarray:
    """White shapes on black. The columns of ``Z``, each from 0 to 1, are shape, scale, orientation, x and y.

    The shape runs from a diamond through an ellipse to a rectangle, and the orientation over 80 degrees.
    """
    pixels = (torch.arange(size, dtype=torch.float32) + 0.5) / size

    def paint(factors: Tensor) -> Tensor:
        shape, scale, turn, x, y = factors.T[..., None, None]
        across, up, angle = pixels - (0.22 + 0.56 * x), 1 - pixels[:, None] - (0.22 + 0.56 * y), np.deg2rad(80) * turn
        along, beside = across * angle.cos() + up * angle.sin(), 1.5 * (up * angle.cos() - across * angle.sin())
        power = 4**shape
        distance = (along.abs().pow(power) + beside.abs().pow(power)).pow(1 / power)
        return (size * (0.1 * (1 + scale) - distance) + 0.5).clamp(0, 1)

    return _render(paint, size, Z)


def draw_disc(Z: np.ndarray) -> np.ndarray:
    """A yellow disc of radius 4 on grey, in 32 × 32 frames that span 7 units from (-3, -4). ``Z`` is ``(..., 2)``."""
    pixels = torch.arange(33, dtype=torch.float32)

    def paint(centres: Tensor) -> Tensor:
        x, y = centres.T[..., None, None]
        disc = ((pixels - x).square() + (pixels[:, None] - y).square() <= 16).float()
        blurred = torch.nn.functional.avg_pool2d(disc, 2, 1)[..., None]
        return (torch.tensor([81, 88, 93]) + blurred * torch.tensor([173, 146, 0])) / 255

    return _render(paint, 32, np.floor((Z.reshape(-1, 2) + [3, 4]) * 32 / 7)).reshape(*Z.shape[:-1], 32, 32, 3)


def draw_squares(Z: np.ndarray, size: int) -> np.ndarray:
    """White, upright squares on black. The columns of ``Z``, each from 0 to 1, are x, y and size."""
    pixels = (torch.arange(size, dtype=torch.float32) + 0.5) / size

    def paint(factors: Tensor) -> Tensor:
        x, y, scale = factors.T[..., None]
        across, up = (
            (size * (0.1 * (1 + scale) - (along - (0.22 + 0.56 * place)).abs()) + 0.5).clamp(0, 1)
            for along, place in ((pixels, x), (1 - pixels, y))
        )
        return up[..., None] * across[:, None]

    return _render(paint, size, Z)
