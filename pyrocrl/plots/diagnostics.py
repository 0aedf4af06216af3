"""Pictures of what ``diagnose`` measures. Each takes a table from a report."""

import math
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.plots.canvas import PLAIN, Axes, axes, intervals, panels


def top_columns(table: pd.DataFrame, *, top: int = 8, ax: Axes | None = None) -> Axes:
    """Signed loadings of the columns that each factor moves most, from ``top_columns`` or a report's ``columns``.

    Red columns rise with the factor and blue ones fall. A hollow one responds mostly in a curve.
    """
    if not isinstance(table, pd.DataFrame) or not {"factor", "column", "effect", "slope"} <= set(table):
        raise ValueError("top_columns needs the table that an estimator's top_columns(X) returns.")
    groups = [(factor, group.head(top)) for factor, group in table.groupby("factor", sort=False)]
    across, size = min(3, len(groups)), max(len(group) for _, group in groups) + 2
    down = math.ceil(len(groups) / across)
    ax, grid = panels(ax, (3.4 * across, (0.2 * size + 0.6) * down), len(groups), across, (0.33, 0.22, 0.63, 0.66))
    ends = ["low", "high"] if "low" in table else ["slope", "slope"]
    longest = 1.1 * max(float(table[ends].abs().max(axis=None)), 1e-9)
    for panel, (factor, group) in zip(grid, groups, strict=True):
        names = [name if len(name) <= 16 else f"{name[:5]}…{name[-10:]}" for name in map(str, group["column"])]
        intervals(
            panel, names, group["slope"], group[ends[0]], group[ends[1]], group["slope"].abs() > group["effect"] / 2
        )
        panel.set_title(str(factor), fontsize=10, fontweight="bold", **PLAIN)
        panel.set_xlabel("column's sd per factor's sd", fontsize=8)
        panel.set_xlim(-longest, longest)
        panel.tick_params(labelsize=8)
    return ax


def pareto_k(k: Any, *, limit: float = 0.7, ax: Axes | None = None) -> Axes:
    """A histogram of the rows' Pareto k, with a line at ``limit``. Values beyond -1 and 2 are drawn at those ends."""
    ax = axes(ax, (6, 2.6))
    ax.hist(np.clip(np.asarray(k, float), -1, 2), 60, range=(-1, 2), histtype="stepfilled")
    ax.axvline(limit, color="#b3261e")
    ax.set(xlabel="Pareto k", ylabel="rows")
    return ax


def predictive_checks(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Scatter a report's ``predictive`` table: the error of each mean against that of each spread. Flagged is red."""
    ax = axes(ax, (6, 3.4))
    for flagged, group in table.groupby("flagged"):
        ax.plot(group["shift"], group["spread"], ".", color="#b3261e" if flagged else "C0", alpha=0.5, markersize=4)
    ax.update_datalim([(-0.3, 0.7), (0.3, 1.3)])  # small errors should look small
    ax.axhline(1, color="black", linewidth=0.6)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.set(xlabel="simulated minus real mean, in standard deviations", ylabel="simulated over real spread")
    return ax
