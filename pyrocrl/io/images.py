"""The check on images, which keep the user's type and memory."""

from typing import Any

import numpy as np

from pyrocrl.io.arrays import as_array
from pyrocrl.io.matrices import LazyMatrix, is_on_disk

_MAX_CHANNELS = 8
_CHUNK_IMAGES = 256


def holds_images(X: Any) -> bool:
    """Whether ``X`` is an array, or a list of arrays, with more than one axis to a row."""
    if isinstance(X, list | tuple):
        return len(X) > 0 and as_array(X[0], "X").ndim > 1
    return getattr(X, "ndim", 0) > 2


def as_images(X: Any, name: str = "X", shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return finite images, ``(rows, height, width[, channels])``. ``shape`` is that of one training image."""
    if isinstance(X, list | tuple):
        X = _stack(X, name)
    images: Any = LazyMatrix(X) if is_on_disk(X) and shape in (None, X.shape[1:]) else as_array(X, name)
    if (
        shape is not None
        and images.ndim > 2
        and images.shape[1:] != shape
        and _plain(images.shape[1:]) == _plain(shape)
    ):
        images = images.reshape(len(images), *shape)
    if images.shape == shape:
        raise ValueError(f"{name} is a single image, of shape {shape}. Pass {name}[None].")
    if images.ndim not in (3, 4):
        raise ValueError(f"{name} must hold images, (rows, height, width[, channels]), got shape {images.shape}.")
    if images.shape[1:] != shape and images.ndim == 4 and images.shape[1] <= _MAX_CHANNELS:
        first, *_, last = images.shape[1:]
        if first < last and last > 4:
            raise ValueError(
                f"{name} has shape {images.shape}, which looks like channels first. Images must be (rows, height, "
                f"width, channels): pass numpy.moveaxis({name}, 1, -1)."
            )
    if shape is not None and images.shape[1:] != shape:
        raise ValueError(
            f"{name} has images of size {images.shape[1:]}, but the training images had size {shape}. Resize them."
        )
    if 0 in images.shape:
        raise ValueError(f"{name} is empty: it has shape {images.shape}. Pass at least one image.")
    if images.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, got {images.dtype}. Pass uint8 or float images.")
    for start in range(0, len(images), _CHUNK_IMAGES) if images.dtype.kind == "f" else ():
        if not (finite := np.isfinite(images[start : start + _CHUNK_IMAGES])).all():
            row, *pixel = np.argwhere(~finite)[0].tolist()
            raise ValueError(
                f"{name} has NaN or an infinite value in image {start + row}, at pixel {tuple(pixel)}. Drop that "
                "image or fill the pixel in."
            )
    return images


def _plain(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:2] if shape[2:] == (1,) else shape


def _stack(images: Any, name: str) -> np.ndarray:
    arrays = [as_array(image, name) for image in images]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{name} has images of mixed sizes: image 0 is {arrays[0].shape} and image {index} is {array.shape}. "
                "Resize or crop them to one size."
            )
    return np.array(arrays)
