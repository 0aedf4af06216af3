"""Grids of images from an estimator that was fitted on images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyrocrl.io.arrays import listing
from pyrocrl.io.matrices import as_images
from pyrocrl.io.options import check_count
from pyrocrl.plots.canvas import PLAIN, Axes, axes


def reconstructions(model: Any, X: Any, *, num_images: int = 8, ax: Axes | None = None) -> Axes:
    """The first images of ``X``, above what the decoder makes of their factors."""
    check_count("num_images", num_images)
    images = _images(model, X)[:num_images]
    grid = np.stack([images, model.inverse_transform(model.transform(images))])
    return _mosaic(model, grid, ["data", "model"], [], ax)


def traversals(
    model: Any, X: Any, *, factors: Sequence[str] | None = None, num_steps: int = 7, ax: Axes | None = None
) -> Axes:
    """A row for each factor, which runs from its 5% to its 95% point in ``X``.

    The other factors stay at their values in the first image, even those that it causes.
    """
    check_count("num_steps", num_steps, minimum=2)
    Z, names = np.asarray(model.transform(_images(model, X))), list(model.get_feature_names_out())
    shown = names if factors is None else [factors] if isinstance(factors, str) else list(factors)
    if unknown := [name for name in shown if name not in names]:
        raise ValueError(f"factors names the unknown {listing(unknown)}. The factors are {listing(names, 20)}.")
    if len(Z) < 2:
        raise ValueError("traversals takes each factor's range from X, which has one image. Pass a few hundred.")
    rows = []
    for j in map(names.index, shown):
        path = np.tile(Z[0], (num_steps, 1))
        path[:, j] = np.linspace(np.quantile(Z[:, j], 0.05), np.quantile(Z[:, j], 0.95), num_steps)
        rows.append(model.inverse_transform(path))
    return _mosaic(model, np.stack(rows), shown, ["low", *[""] * (num_steps - 2), "high"], ax)


def counterfactuals(
    model: Any, X: Any, factor: str, values: Sequence[float], *, num_images: int = 4, ax: Axes | None = None
) -> Axes:
    """A strip for each of the first images: as it is, then had ``factor`` been held at each of the ``values``."""
    check_count("num_images", num_images)
    if not hasattr(model, "counterfactual"):
        raise ValueError(f"{type(model).__name__} has no causal graph. Use Interventional, or plots.traversals.")
    images = _images(model, X)[:num_images]
    grid = np.stack([images, *(model.counterfactual(images, {factor: value}) for value in values)], 1)
    return _mosaic(model, grid, [], ["observed", *(f"{factor} = {value:.3g}" for value in values)], ax)


def _images(model: Any, X: Any) -> np.ndarray:
    model.get_feature_names_out()  # refuses an unfitted model
    if model.spec_.scaling.image_shape is None:
        raise ValueError("This picture needs an estimator that was fitted on images, with decoder='conv'.")
    return as_images(X, "X", model.spec_.scaling.image_shape)


def _mosaic(model: Any, grid: np.ndarray, rows: Sequence[str], columns: Sequence[str], ax: Axes | None) -> Axes:
    """Tile ``(rows, columns, height, width[, channels])`` images. Channels that are not colours are averaged."""
    grid = ((grid - model.spec_.scaling.centre[0]) / (model.spec_.scaling.spread[0] or 1)).clip(0, 1)
    grid = grid.reshape(*grid.shape[:4], -1)
    grid = grid[..., :3] if grid.shape[-1] in (3, 4) else grid.mean(-1, keepdims=True).repeat(3, -1)
    gap = max(1, grid.shape[3] // 32)
    grid = np.pad(grid, [(0, 0), (0, 0), (gap, gap), (gap, gap), (0, 0)], constant_values=0.6)
    down, across, height, width, _ = grid.shape
    ax = axes(ax, (across + 0.8, down * height / width + 0.5))
    ax.imshow(grid.swapaxes(1, 2).reshape(down * height, across * width, 3), extent=(0, across, down, 0))
    ax.set_aspect(height / width)
    ax.set_yticks(np.arange(len(rows)) + 0.5, rows, **PLAIN)
    ax.set_xticks(np.arange(len(columns)) + 0.5, columns, **PLAIN)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    return ax
