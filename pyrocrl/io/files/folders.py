"""A folder's files, and images with one subfolder for each environment or sequence."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pyrocrl.io.files.records import Request, Table, decoding
from pyrocrl.io.frames import read_frames
from pyrocrl.io.stored import check_memory

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def files_in(folder: Path) -> list[Path]:
    """Those that are not hidden, in the order of their names, with 2 before 10."""
    found = (path for top in folder.iterdir() for path in (top.rglob("*") if top.is_dir() else [top]))
    hidden = re.compile(r"(^|/)(\.|__MACOSX|~\$)")
    shown = [path for path in found if path.is_file() and not hidden.search(path.relative_to(folder).as_posix())]
    return sorted(shown, key=lambda path: [re.sub(r"\d+", lambda n: n[0].zfill(30), p.casefold()) for p in path.parts])


def read_images(folder: Path, files: Sequence[Path], request: Request) -> Table:
    """Each frame is a row. Its label is the name of its subfolder or, among several stacks, of its file."""
    names, stacks = [file.relative_to(folder) for file in files], list[np.ndarray]()
    if (loose := [name for name in names if len(name.parts) == 1]) and len(loose) < len(names):
        raise ValueError(f"{loose[0]} lies beside the subfolders, so it has no label. Move it into one, or elsewhere.")
    for name, file in zip(names, files, strict=True):
        with decoding(f"an image, in {name}"):
            stacks.append(read_frames(file))
        if len(stacks) == 1:
            remedy = "Make them smaller, or save them as one npy array, which is read from disk as needed."
            check_memory(2 * len(files) * stacks[0].nbytes, f"Holding {len(files):,} such images", remedy)
        first, this = (f"{s.shape[2]} by {s.shape[1]} pixels of {8 * s.itemsize} bits" for s in (stacks[0], stacks[-1]))
        if this != first:
            raise ValueError(f"{name} has {this}, but {names[0]} has {first}. Convert them to one size.")
    sizes, channels = [len(stack) for stack in stacks], max(stack.shape[3] for stack in stacks)
    with decoding("a set of images with the same channels"):
        X = np.concatenate([np.broadcast_to(stack, (*stack.shape[:3], channels)) for stack in stacks])
    columns = {request.id or "file": np.repeat([name.as_posix() for name in names], sizes).astype(object)}
    if max(sizes) > 1:
        columns["frame"] = np.concatenate([np.arange(size) for size in sizes])
    if not loose or min(*sizes, len(sizes)) > 1:
        labels = [name.stem if loose else name.parts[0] for name in names]
        columns[request.env or request.sequence or "env"] = np.repeat(labels, sizes).astype(object)
    elif (label := request.env or request.sequence) and not request.samples:
        raise ValueError(f"There are no subfolders to give {label!r}. Put each label's images in a folder of its name.")
    X = X[..., 0] if channels == 1 else X
    return Table(list(columns), list(columns.values()), np.arange(1, len(X) + 1), "image", matrix=X)
