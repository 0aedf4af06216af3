"""Pictures for spectra and other measurements: loadings, variance explained, and readings of measured rows."""

import math
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.plots.canvas import NEITHER, PLAIN, Axes, axes, fitted_table, legend, panels


def wavelengths(columns: pd.Index) -> np.ndarray | None:
    """The numbers that name 20 or more columns, such as ``1100`` or ``nm1100``, if they only rise or only fall."""
    numbers = pd.to_numeric(columns.astype(str).str.extract(r"^\D*(\d+\.?\d*)\D*$")[0])
    ordered = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    counted = numbers.iloc[0] <= 1 and (numbers.diff()[1:] == 1).all()
    return numbers.to_numpy() if len(numbers) >= 20 and ordered and numbers.is_unique and not counted else None


def spectra(model: Any, *, top: int = 6, ax: Axes | None = None) -> Axes:
    """Draw the first ``top`` rows of an estimator's ``loadings_``, or of that table, as spectra."""
    table = fitted_table(model, "loadings_")
    ax, places = axes(ax, (7.5, 3.4)), wavelengths(table.columns)
    lines = ax.plot(np.arange(table.shape[1]) if places is None else places, table[:top].T.to_numpy(), linewidth=1.2)
    legend(ax, lines, [str(name) for name in table.index[:top]])
    ax.axhline(0, color="black", linewidth=0.6)
    ax.set(xlabel="column", ylabel="correlation with the factor")
    return ax


def explained_variance(model: Any, *, ax: Axes | None = None) -> Axes:
    """A bar for each entry of an estimator's ``explained_variance_ratio_``, or of a Series of such shares."""
    shares = (
        model if isinstance(model, pd.Series) else pd.Series(model.explained_variance_ratio_, model.loadings_.index)
    )
    ax = axes(ax, (max(3.5, 0.35 * len(shares) + 1.5), 2.8))
    ax.bar(range(len(shares)), 100 * shares)
    ax.set_xticks(range(len(shares)), map(str, shares.index), rotation=45, ha="right", fontsize=8, **PLAIN)
    ax.set(ylabel="% of the variance", title=f"{shares.sum():.0%} in all")
    return ax


def calibration(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each ``quantity``'s ``measured`` values against the ``reading`` and ``ridge``'s, from a report's ``readings``."""
    groups = list(table.groupby("quantity", sort=False))
    across = min(4, len(groups))
    size = (3 * across + 0.3, 3 * math.ceil(len(groups) / across))
    ax, grid = panels(ax, size, len(groups), across, (0.2, 0.16, 0.76, 0.72))
    for index, (panel, (name, rows)) in enumerate(zip(grid, groups, strict=True)):
        for column, marker, colour in (("ridge", "x", NEITHER), ("reading", "o", "C0")):
            label = f"{column}, r = {rows[column].corr(rows['measured']):.2f}"
            panel.scatter(rows["measured"], rows[column], 12, linewidths=0.7, label=label, marker=marker, color=colour)
        panel.axline((rows["measured"].mean(),) * 2, slope=1, color="black", linewidth=0.6)
        panel.set_title(str(name), fontsize=10, **PLAIN)
        panel.set(xlabel="measured", ylabel="read without it" * (index % across == 0))
        panel.legend(fontsize=7, handletextpad=0.1)
        panel.tick_params(labelsize=8)
    return ax
