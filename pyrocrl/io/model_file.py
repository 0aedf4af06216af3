"""The model file: a torch archive of a format number, tensors, and JSON metadata whose decoding runs no code."""

import base64
import datetime
import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl._version import __version__
from pyrocrl.io.atomic import replacing

FORMAT = 5
# Types that text describes fully. A subclass stands before its base.
_TEXT_TYPES: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "timestamp": (pd.Timestamp, pd.Timestamp.isoformat, pd.Timestamp),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda value: pd.Timedelta(value).isoformat(), pd.Timedelta),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "set": set}
_MAX_SPELT_OUT = 100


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
    torch.save(content, buffer := io.BytesIO())  # torch would hide a full disk behind an error of its own
    with replacing(path) as file:
        file.write(buffer.getbuffer())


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


def encode(value: Any) -> Any:
    """Return JSON-ready data in which anything but a scalar or a list is ``{type name: content}``."""
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "fi" and value.size > _MAX_SPELT_OUT:
        return {"packed": [value.dtype.str, list(value.shape), base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.str, encode(value.tolist())]}
    if isinstance(value, torch.Tensor):
        return {"tensor": encode(value.detach().cpu().numpy())}
    if isinstance(value, pd.DataFrame):
        return {"frame": encode(value.to_dict("tight"))}
    if isinstance(value, pd.Interval):
        return {"interval": encode([value.left, value.right, value.closed])}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: [encode(item) for item in value]}
    for tag, (kind, write, _) in _TEXT_TYPES.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    raise ValueError(
        f"A model file cannot hold {value!r}, of type {type(value).__name__}, because loading it would run code. "
        "Use text, numbers, dates or tuples of them for labels and options, or pickle the estimator."
    )


def decode(data: Any) -> Any:
    """The inverse of `encode`."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    content = decode(content)
    if tag == "dict":
        return dict(content)
    if tag == "array":
        return np.array(content[1], dtype=content[0])
    if tag == "packed":
        return np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1]).copy()
    if tag == "tensor":
        return torch.from_numpy(content)
    if tag == "frame":
        return pd.DataFrame.from_dict(content, "tight")
    if tag == "interval":
        return pd.Interval(*content)
    return _COLLECTIONS[tag](content) if tag in _COLLECTIONS else _TEXT_TYPES[tag][2](content)
