"""What all pictures share."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
else:
    Axes = Any  # Matplotlib is imported on first use


RISES, FALLS, NEITHER = "#b8433b", "#3a6ea8", "#8b949e"

# For users' text, in which a dollar sign or a backslash means itself.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

_detached = ContextVar("detached", default=False)


@contextmanager
def detached() -> Iterator[None]:
    """Inside the block new figures are unknown to pyplot, so no window opens and no notebook shows them."""
    token = _detached.set(True)
    try:
        yield
    finally:
        _detached.reset(token)


def axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    if ax is not None:
        return ax
    if _detached.get():
        from matplotlib.figure import Figure

        return Figure(size, layout="constrained").subplots()
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def panels(
    ax: Axes | None, size: tuple[float, float], count: int, across: int, box: tuple[float, float, float, float]
) -> tuple[Axes, list[Axes]]:
    """Empty axes with ``count`` panels, in rows. ``box`` is a panel's left, bottom, width and height in its cell."""
    ax, down, (left, bottom, width, height) = axes(ax, size), math.ceil(count / across), box
    ax.set_axis_off()
    cells = (divmod(index, across) for index in range(count))
    corners = (((column + left) / across, 1 - (row + 1 - bottom) / down) for row, column in cells)
    return ax, [ax.inset_axes((*corner, width / across, height / down)) for corner in corners]


def legend(ax: Axes, lines: Sequence[Any], names: Sequence[str]) -> None:
    """To the right, as plain text. Given no handles, Matplotlib would drop the names that begin with an underscore."""
    for text in ax.legend(lines, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False).texts:
        text.set(**PLAIN)


def fitted_table(model: Any, name: str, columns: Collection[str] = ()) -> pd.DataFrame:
    """An estimator's attribute ``name``, or ``model`` itself if it is such a table."""
    table = model if isinstance(model, pd.DataFrame) else getattr(model, name, None)
    if table is None or not set(columns) <= set(table):
        raise ValueError(f"This picture needs a fitted estimator that has {name}, or that table, got {model!r:.60}.")
    return table


def heatmap(table: pd.DataFrame, ax: Axes, **style: Any) -> None:
    """Seaborn's, with the names as plain text. It draws them at once, and would take ``$`` for mathematics."""
    import seaborn as sns

    sns.heatmap(table.set_axis(range(len(table))).set_axis(range(table.shape[1]), axis=1), ax=ax, **style)
    for axis, names in ((ax.xaxis, table.columns), (ax.yaxis, table.index)):
        shown = [str(names[int(place)]) for place in axis.get_ticklocs()]
        upright = axis is ax.xaxis and len(shown) * max(map(len, shown)) * 0.09 > ax.bbox.width / ax.figure.dpi
        axis.set_ticks(axis.get_ticklocs(), shown, rotation=90 * upright, **PLAIN)


def clustered(values: np.ndarray) -> np.ndarray:
    """An order of the rows that brings those of like direction together."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    values = np.nan_to_num(values)
    values = values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-12)
    return (
        leaves_list(linkage(values, "average", optimal_ordering=len(values) < 200)) if len(values) > 1 else np.arange(1)
    )


def intervals(ax: Axes, names: Sequence[str], centres: Any, lows: Any, highs: Any, solid: Any) -> None:
    """A row for each name, coloured by its sign where its interval leaves out 0."""
    places = np.arange(len(names))
    colours = np.where(np.asarray(lows) > 0, RISES, np.where(np.asarray(highs) < 0, FALLS, NEITHER))
    ax.axvline(0, color="black", linewidth=0.6)
    ax.hlines(places, lows, highs, list(colours))
    ax.scatter(centres, places, 22, list(np.where(solid, colours, "white")), edgecolors=list(colours), zorder=3)
    ax.set_yticks(places, names, fontsize=8, **PLAIN)
    ax.set_ylim(max(1, len(names)) - 0.4, -0.6)
    ax.spines[["top", "right"]].set_visible(False)


def names_of(Z: Any, prefix: str) -> list[str]:
    if isinstance(Z, pd.DataFrame):
        return [str(name) for name in Z.columns]
    return [f"{prefix}{index}" for index in range(np.shape(Z)[1] if np.ndim(Z) > 1 else 1)]
