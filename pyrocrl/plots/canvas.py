"""What all pictures share."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_detached = ContextVar("detached", default=False)


@contextmanager
def detached() -> Iterator[None]:
    """Inside the block new figures are unknown to pyplot, so no window opens and no notebook shows them."""
    token = _detached.set(True)
    try:
        yield
    finally:
        _detached.reset(token)


def axes(ax: "Axes | None", size: tuple[float, float]) -> "Axes":
    if ax is not None:
        return ax
    if _detached.get():
        from matplotlib.figure import Figure

        return Figure(size, layout="constrained").subplots()
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def canvas(ax: "Axes | None", size: tuple[float, float]) -> tuple[Any, "Axes"]:
    """As `axes`, with seaborn, which takes a while to import."""
    import seaborn as sns

    return sns, axes(ax, size)


def names_of(Z: Any, prefix: str) -> list[str]:
    if isinstance(Z, pd.DataFrame):
        return [str(name) for name in Z.columns]
    return [f"{prefix}{index}" for index in range(np.shape(Z)[1] if np.ndim(Z) > 1 else 1)]
