"""What all pictures share."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def canvas(ax: "Axes | None", size: tuple[float, float]) -> tuple[Any, "Axes"]:
    import matplotlib.pyplot as plt
    import seaborn as sns

    return sns, plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def names_of(Z: Any, prefix: str) -> list[str]:
    if isinstance(Z, pd.DataFrame):
        return [str(name) for name in Z.columns]
    return [f"{prefix}{index}" for index in range(np.shape(Z)[1] if np.ndim(Z) > 1 else 1)]
