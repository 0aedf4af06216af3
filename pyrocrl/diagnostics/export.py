"""ArviZ's container, for both its 0.23 and its 1.x interface."""

import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray

from pyrocrl._version import __version__
from pyrocrl.inference.laplace import METHODS
from pyrocrl.io.options import check_choice, check_count
from pyrocrl.io.stored import check_memory

DEFAULT_DRAWS = 200
PRIOR_DRAWS = 20
_NUTS_CHAINS, _NUTS_DRAWS = 4, 750
_MIN_DRAWS = 10
# The bytes that one variable may take, unless the user asks for more draws.
_BUDGET = 100e6
_MAX_WORK = 4e8

# A variable is its values and the names of their dimensions.
Variable = tuple[Sequence[str], np.ndarray]
# Each group has its variables and its coordinates.
Groups = dict[str, tuple[dict[str, Variable], dict[str, np.ndarray]]]


class Sampling(NamedTuple):
    """``num_draws`` are kept of each chain. The guide draws each row's latents ``num_scored`` times."""

    method: str
    num_chains: int
    num_draws: int
    num_scored: int

    @property
    def total(self) -> int:
        return self.num_chains * self.num_draws

    def spread_out(self, count: int) -> np.ndarray:
        """The positions of about ``count`` draws, as many from the start of each chain."""
        return np.arange(self.total).reshape(self.num_chains, -1)[:, : max(1, count // self.num_chains)].ravel()


def sampling(method: str, num_draws: int | None, num_rows: int, width: int, work: int) -> Sampling:
    """How many draws of ``width`` numbers for each row to keep. Scoring one takes as long as ``work`` cells."""
    check_choice("method", method, METHODS)
    usual = int(np.clip(min(_BUDGET / (4 * width), _MAX_WORK / work) / num_rows, _MIN_DRAWS, DEFAULT_DRAWS))
    nuts = method == "nuts"
    chains = _NUTS_CHAINS if nuts else 2  # R-hat needs several, even of independent draws
    if num_draws is None:
        num_draws = int(np.clip(_BUDGET / (4 * width * num_rows), _MIN_DRAWS, _NUTS_DRAWS)) if nuts else usual // chains
    check_count("num_draws", num_draws)
    what = f"to_arviz with {chains * num_draws:,} draws of {num_rows:,} rows"
    size = 8 * chains * num_draws * num_rows * (width + 1) + 2 * _BUDGET
    check_memory(size, what, "Lower num_draws, or pass fewer rows.")
    return Sampling(method, chains, num_draws, min(usual, chains * num_draws) if nuts else chains * num_draws)


def predictive_plan(num_draws: int, num_rows: int, num_columns: int) -> tuple[int, np.ndarray]:
    """The draws and the rows for which whole observations are kept. Draws are cut first, and then rows are thinned."""
    num_draws = min(num_draws, max(_MIN_DRAWS, int(_BUDGET / (4 * num_rows * num_columns))))
    count = int(np.clip(_BUDGET / (4 * num_draws * num_columns), 1, num_rows))
    return num_draws, np.linspace(0, num_rows - 1, count).round().astype(int)


def storable(labels: Sequence[Hashable] | pd.Index) -> np.ndarray:
    """Labels as netCDF can hold them: numbers and plain dates as they are, and anything else as text."""
    values = np.asarray(labels if isinstance(labels, pd.Index) else pd.Index(labels, tupleize_cols=False))
    return values if values.dtype.kind in "iufM" else np.array([str(label) for label in values], dtype=object)


def cell_axes(
    image_shape: tuple[int, ...] | None, columns: Sequence[Hashable]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The dimensions of one observation, and their coordinates."""
    if image_shape:
        return ["height", "width", "channel"][: len(image_shape)], {}
    return ["column"], {"column": storable(columns)}


def container(groups: Groups, num_chains: int = 1) -> Any:
    """Build the installed ArviZ's own container from each group's variables and coordinates.

    The posterior's chains lie end to end along ``"draw"``. The version decides the container: 0.23
    takes the other's arguments without complaint, and builds something wrong.
    """
    datasets: dict[str, Any] = {}
    for name, (variables, coordinates) in groups.items():
        chains = 1 if name.startswith("prior") else num_chains
        variables = {
            key: (["chain", *dims], values.reshape(chains, -1, *values.shape[1:]))
            if dims[0] == "draw"
            else (dims, values)
            for key, (dims, values) in variables.items()
        }
        dataset = xarray.Dataset(
            variables, attrs={"inference_library": "pyrocrl", "inference_library_version": __version__}
        )
        datasets[name] = dataset.assign_coords(
            {dim: coordinates.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
        )
    if int(version("arviz").split(".")[0]) >= 1:
        return xarray.DataTree.from_dict(datasets)
    return import_arviz().InferenceData(**datasets)


def import_arviz() -> ModuleType:
    """Import ArviZ quietly, even while other processes do.

    On its first import of a day, ArviZ 0.23 writes a stamp file by renaming a scratch file whose name all processes
    share. One that loses the race gets ``FileNotFoundError``, and finds the winner's stamp when it tries again.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        for _ in range(3):
            with suppress(FileNotFoundError):
                return import_module("arviz")
        return import_module("arviz")


def without_rows(draws: Any) -> Any:
    """An ``xarray.DataTree`` of the parameters' draws alone: no variable or coordinate that is about single rows."""
    groups = {name: draws[name].to_dataset() for name in ("posterior", "sample_stats") if name in draws}
    return xarray.DataTree.from_dict({name: each.drop_dims("row", errors="ignore") for name, each in groups.items()})
