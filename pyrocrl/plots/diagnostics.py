"""Pictures of what ``diagnose`` measures. Each takes a table from a report."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyrocrl.plots.canvas import axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def top_columns(table: pd.DataFrame, *, top: int = 8, ax: "Axes | None" = None) -> "Axes":
    """Bars for the columns that each factor moves most, from an estimator's ``top_columns`` or a report's ``columns``.

    Red columns rise with the factor and blue ones fall. Grey ones respond mostly in a curve.
    """
    if not isinstance(table, pd.DataFrame) or not {"factor", "column", "effect", "slope"} <= set(table):
        raise ValueError("top_columns needs the table that an estimator's top_columns(X) returns.")
    groups = [(factor, group.head(top)) for factor, group in table.groupby("factor", sort=False)]
    across, size = min(3, len(groups)), max(len(group) for _, group in groups) + 2
    down = math.ceil(len(groups) / across)
    ax = axes(ax, (3.4 * across, 0.22 * size * down + 0.2))
    longest = max(float(table["effect"].max()), 1e-9)
    for index, (factor, group) in enumerate(groups):
        left, first = 2.3 * (index % across), float(size * (index // across))
        places, straight = first + 1 + np.arange(len(group)), group["slope"].abs() > group["effect"] / 2
        colours = np.where(straight, np.where(group["slope"] > 0, "#c9524b", "#4479b8"), "#9aa3ad")
        ax.barh(places, group["effect"] / longest, 0.75, left, color=colours)
        ax.text(left, first, str(factor), va="center", fontweight="bold", parse_math=False)
        for place, column, effect in zip(places, group["column"], group["effect"], strict=True):
            name = str(column) if len(str(column)) <= 16 else f"{str(column)[:15]}…"
            ax.text(left - 0.04, place, name, ha="right", va="center", fontsize=8, parse_math=False)
            ax.text(left + effect / longest + 0.03, place, f"{effect:.2f}", va="center", fontsize=8)
    ax.set(xlim=(-1, 2.3 * across - 1), ylim=(size * down - 1, -1))
    ax.set_axis_off()
    return ax


def pareto_k(k: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A histogram of the rows' Pareto k, with a line at 0.7. Values beyond -1 and 2 are drawn at those ends."""
    ax = axes(ax, (6, 2.6))
    ax.hist(np.clip(np.asarray(k, float), -1, 2), 60, range=(-1, 2), histtype="stepfilled")
    ax.axvline(0.7, color="#b3261e")
    ax.set(xlabel="Pareto k", ylabel="rows")
    return ax


def predictive_checks(table: pd.DataFrame, *, ax: "Axes | None" = None) -> "Axes":
    """Scatter a report's ``predictive`` table: the error of each mean against that of each spread. Flagged is red."""
    ax = axes(ax, (6, 3.4))
    for flagged, group in table.groupby("flagged"):
        ax.plot(group["shift"], group["spread"], ".", color="#b3261e" if flagged else "C0", alpha=0.5, markersize=4)
    ax.update_datalim([(-0.3, 0.7), (0.3, 1.3)])  # small errors should look small
    ax.axhline(1, color="black", linewidth=0.6)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.set(xlabel="simulated minus real mean, in standard deviations", ylabel="simulated over real spread")
    return ax
