"""A folder of images, with one subfolder for each environment or sequence."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pyrocrl.io.arrays import listing
from pyrocrl.io.files.columns import beside
from pyrocrl.io.files.records import Data, Request, Table, decoding
from pyrocrl.io.memory import check_memory

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def read_folder(folder: Path, request: Request) -> Data:
    """Read the images in the order of their names, with 2 before 10. A subfolder's name is its images' label."""
    files, notes = _list_images(folder)
    nested = [file for file in files if len(file.parts) > 1]
    if nested and len(nested) < len(files):
        loose = next(file for file in files if len(file.parts) == 1)
        raise ValueError(f"{loose} lies beside the subfolders, so it has no label. Move it into one, or elsewhere.")
    label = request.env or request.sequence
    if label and not nested:
        raise ValueError(f"There are no subfolders to give {label!r}. Put each label's images in a folder of its name.")
    names, columns = [request.id or "file"], [np.array([file.as_posix() for file in files], dtype=object)]
    if nested:
        request = replace(request, env=label or "env")
        names.append(label or "env")
        columns.append(np.array([file.parts[0] for file in files], dtype=object))
    table = Table(names, columns, np.arange(1, len(files) + 1), "image", notes=notes)
    return replace(beside(_stack(folder, files), table, request), left_out={})


def _list_images(folder: Path) -> tuple[list[Path], list[str]]:
    tops = list(folder.iterdir())
    found = [path.relative_to(folder) for top in tops for path in (top.rglob("*") if top.is_dir() else [top])]
    shown = [path for path in found if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    files = sorted((path for path in shown if not (folder / path).is_dir()), key=_natural)
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images:
        raise ValueError("The folder holds no images (png, jpg, tif, bmp, gif or webp). For a table, name its file.")
    others = [file.as_posix() for file in files if file.suffix.lower() not in SUFFIXES]
    return images, [f"Skipped what is not an image: {listing(others, 4)}."] if others else []


def _natural(path: Path) -> tuple[list[list[str | int]], Path]:
    pieces = [re.split(r"(\d+)", part.casefold()) for part in path.parts]
    return [[int(piece) if i % 2 else piece for i, piece in enumerate(part)] for part in pieces], path


def _stack(folder: Path, files: list[Path]) -> np.ndarray:
    first = _pixels(folder, files[0])
    remedy = "Make the images smaller, or save them as one npy array, which is read from disk as needed."
    what = f"Holding {len(files):,} images of {first.shape[1]} by {first.shape[0]} pixels"
    check_memory(len(files) * first.nbytes, what, remedy)
    images = np.empty((len(files), *first.shape), first.dtype)
    for index, file in enumerate(files):
        pixels = _pixels(folder, file)
        if pixels.shape[:2] != first.shape[:2] or pixels.dtype != first.dtype:
            kinds = [f"{p.shape[1]} by {p.shape[0]} pixels of {8 * p.itemsize} bits" for p in (pixels, first)]
            raise ValueError(f"{file} has {kinds[0]}, but {files[0]} has {kinds[1]}. Convert them to one size.")
        if pixels.ndim > images.ndim - 1:  # the first in colour, after grey ones
            check_memory(3 * images.nbytes, what, remedy)
            images = np.repeat(images[..., None], 3, axis=-1)
        images[index] = pixels if pixels.ndim == images.ndim - 1 else pixels[..., None]
    return images


def _pixels(folder: Path, file: Path) -> np.ndarray:
    """An image the right way up, grey or RGB, with anything transparent laid on white."""
    with decoding(f"an image, in {file}"), Image.open(folder / file) as opened:
        frames, image = getattr(opened, "n_frames", 1) if opened.format != "MPO" else 1, ImageOps.exif_transpose(opened)
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.mode.startswith(("I", "F")):
            pixels = np.asarray(image)
        elif "A" in image.mode or "transparency" in image.info:
            white = Image.new("RGBA", image.size, "white")
            pixels = np.asarray(Image.alpha_composite(white, image.convert("RGBA")).convert(mode))
        else:
            pixels = np.asarray(image.convert(mode))
    if frames > 1:
        raise ValueError(f"{file} holds {frames} frames. Save each as an image of its own.")
    return pixels
