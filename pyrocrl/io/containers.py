"""Other libraries' tables and vectors, as the pandas and NumPy ones that the checks know."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
import xarray as xr
from PIL import Image

from pyrocrl.io.frames import pixels_of

_KNOWN = (np.ndarray, pd.DataFrame, pd.Series, pd.Index, torch.Tensor, str, int, float, type(None))


def familiar(value: Any) -> Any:
    """Convert polars, Arrow, xarray and Pillow objects, also in a list or dict. Anything else is returned as it is."""
    if isinstance(value, _KNOWN):
        return value
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        items = [each.item() if isinstance(each, torch.Tensor) and not each.ndim else familiar(each) for each in value]
        return items if any(new is not old for new, old in zip(items, value, strict=True)) else value
    if isinstance(value, xr.DataArray | xr.Dataset):
        return value.to_pandas() if len(value.dims) in (1, 2) else value.to_numpy()
    if isinstance(value, Mapping):
        converted = {key: familiar(each) for key, each in value.items()}
        return converted if any(converted[key] is not each for key, each in value.items()) else value
    if isinstance(value, Image.Image):
        return pixels_of(value) if value.mode in ("P", "PA") else np.asarray(value)
    if type(value).__module__.startswith("pyarrow"):
        return value.to_pandas()
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    wrapped = wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped
    return wrapped.to_pandas() if isinstance(wrapped, nw.DataFrame | nw.Series) else value
