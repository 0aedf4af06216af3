"""The pixels of an image file or of a Pillow image, at their full depth and the right way up."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageSequence


class AmbiguousStackError(ValueError):
    """A stack has several axes that could count its images."""


def read_frames(path: Path) -> np.ndarray:
    """Return ``(frames, height, width, channels)``. Pillow cuts colours to 8 bits, so it gets no deeper ones."""
    if path.suffix.lower() in (".tif", ".tiff"):
        with tifffile.TiffFile(path) as file:
            full = [each for each in file.series if not each.keyframe.is_reduced] or file.series
            page = max((each.keyframe for each in full), key=lambda each: each.imagewidth * each.imagelength)
            if (
                page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
                and page.bitspersample > 1
            ):
                full = [each for each in full if 2 * each.keyframe.imagewidth > page.imagewidth]  # no thumbnails
                stack = np.concatenate([_channels_last(each.asarray(), each.axes) for each in full])
                clear = bool(page.extrasamples) and page.extrasamples[-1] != 0 and page.photometric == 2
                return _upright(_on_white(stack) if clear else stack, page.tags.valueof(ExifTags.Base.Orientation, 1))
    with path.open("rb") as source, Image.open(source) as image:  # given a name, Pillow scrambles a turned TIFF
        if image.format == "PNG" and ";16" in str(image.tile[0][3]) and not image.mode.startswith("I"):
            import imagecodecs

            stack = imagecodecs.png_decode(path.read_bytes())[None]
            stack = _on_white(stack) if stack.shape[3] in (2, 4) else stack
        else:
            frames = [image] if image.format == "MPO" else ImageSequence.Iterator(image)
            stack = np.stack([np.atleast_3d(pixels_of(frame)) for frame in frames])
        return _upright(stack, image.getexif().get(ExifTags.Base.Orientation, 1))


def pixels_of(image: Image.Image) -> np.ndarray:
    """Grey or RGB, whatever the palette, with anything transparent laid on white."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if "A" in image.mode or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert(mode))


def _channels_last(array: np.ndarray, axes: str) -> np.ndarray:
    if len(counts := {a: n for a, n in zip(axes, array.shape, strict=True) if a not in "YXCS" and n > 1}) > 1:
        raise AmbiguousStackError(
            f"The stack has the axes {counts}, where T is time and Z is depth, and only one can count the images. "
            "Save one plane or a projection of each stack, as ImageJ's Z Project does."
        )
    channels = [axes.index(axis) for axis in "CS" if axis in axes]
    height, width = (array.shape[axes.index(axis)] for axis in "YX")
    size = int(np.prod([array.shape[axis] for axis in channels]))
    return np.moveaxis(array, channels, range(-len(channels), 0)).reshape(-1, height, width, size)


def _on_white(stack: np.ndarray) -> np.ndarray:
    white = np.iinfo(stack.dtype).max if stack.dtype.kind in "iu" else 1.0
    colours = white + (stack[..., :-1] - float(white)) * (stack[..., -1:] / white)
    return (colours if stack.dtype.kind == "f" else colours.round()).astype(stack.dtype)


def _upright(stack: np.ndarray, orientation: int) -> np.ndarray:
    stack = stack.swapaxes(1, 2) if orientation in (5, 6, 7, 8) else stack
    return stack[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
