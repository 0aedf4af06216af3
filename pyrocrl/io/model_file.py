"""The model file: a torch archive of a format number, JSON metadata and tensors."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrocrl._version import __version__
from pyrocrl.io.atomic import replacing
from pyrocrl.io.codec import decode, encode

FORMAT = 3


class ModelFileError(ValueError):
    """A file is not a model that this version can open."""


def write_model(path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a model file. Whatever happens, ``path`` ends up with the whole new file or whatever it held before."""
    content = {
        "format": FORMAT,
        "pyrocrl": __version__,
        "metadata": json.dumps(encode(metadata)),
        "tensors": {name: tensor.cpu() for name, tensor in tensors.items()},
    }
    with replacing(path) as file:
        torch.save(content, file)


def read_model(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a model file's metadata, its ``"format"`` among them, and its tensors."""
    with Path(path).expanduser().open("rb") as file:
        try:
            # torch does not verify the archive's checksums, and would load a flipped bit as a weight.
            if zipfile.ZipFile(file).testzip() is not None:
                raise zipfile.BadZipFile("checksum mismatch")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
            if content["format"] <= FORMAT:
                return {**decode(json.loads(content["metadata"])), "format": content["format"]}, content["tensors"]
        except Exception as error:
            raise damaged(path) from error
    raise ModelFileError(
        f"{path} has format {content['format']}, from a newer pyrocrl; this one ({__version__}) reads formats up to "
        f"{FORMAT}. Upgrade pyrocrl to open it."
    )


def damaged(path: str | os.PathLike[str]) -> ModelFileError:
    return ModelFileError(
        f"{path} is damaged, or is not a pyrocrl model file. Restore it from a copy, or fit and save the model again."
    )
