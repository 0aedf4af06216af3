"""Pictures of factors, and of the fit that found them."""

from typing import Any

import numpy as np
import pandas as pd

from pyrocrl import metrics
from pyrocrl.io.arrays import as_matrix
from pyrocrl.plots.canvas import PLAIN, Axes, axes, fitted_table, heatmap, names_of, panels


def support_pairs(Z: Any, *, max_rows: int = 3000, ax: Axes | None = None) -> Axes:
    """Scatter every pair of factors, with histograms on the diagonal. Independent support shows as full rectangles."""
    values = as_matrix(Z, "Z")
    dim, names = values.shape[1], names_of(Z, "z")
    ax = axes(ax, (1.2 * dim + 1, 1.2 * dim + 1))
    ax.set_axis_off()
    shown = np.random.default_rng(0).permutation(len(values))[:max_rows]
    for row in range(dim):
        for column in range(row + 1):
            panel = ax.inset_axes((column / dim, 1 - (row + 1) / dim, 0.94 / dim, 0.94 / dim))
            if row == column:
                panel.hist(values[:, row], 30, histtype="stepfilled")
            else:
                panel.plot(values[shown, column], values[shown, row], ".", markersize=3, alpha=0.5, markeredgewidth=0)
            panel.set(xticks=[], yticks=[])
            panel.set_xlabel(names[column] if row == dim - 1 else "", **PLAIN)
            panel.set_ylabel(names[row] if column == 0 else "", **PLAIN)
    return ax


def recovery(Z_true: Any, Z_estimated: Any, *, method: str = "pearson", ax: Axes | None = None) -> Axes:
    """A heat map of absolute correlations, with matched factors on the diagonal."""
    matching = metrics.match_factors(Z_true, Z_estimated, method)
    table = pd.DataFrame(np.abs(matching.matrix), names_of(Z_true, "true "), names_of(Z_estimated, "z"))
    rows, columns = (
        [*matched, *np.setdiff1d(range(size), matched)]
        for matched, size in zip((matching.true, matching.estimated), table.shape, strict=True)
    )
    ax = axes(ax, (0.6 * table.shape[1] + 2.5, 0.55 * table.shape[0] + 1.5))
    heatmap(table.iloc[rows, columns], ax, vmin=0, vmax=1, cmap="Blues", annot=table.size <= 144, fmt=".2f")
    ax.set(xlabel="estimated factor", title=f"MCC {metrics.mcc(Z_true, Z_estimated, method):.3f}")
    return ax


def training_curves(history: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a fitted estimator's ``history_``: a panel each for the held-out ELBO and penalties, a line per restart."""
    import seaborn as sns

    history = fitted_table(history, "history_", ["elbo"])
    terms = [name for name in history if name not in ("restart", "step", "loss", "training_loss", "kept")]
    ax, grid = panels(ax, (6.5, 2 * len(terms) + 1), len(terms), 1, (0, 0, 1, 0.92))
    hue = "restart" if history["restart"].nunique() > 1 else None
    for panel, term in zip(grid, terms, strict=True):
        last = panel is grid[-1]
        sns.lineplot(history, x="step", y=term, hue=hue, palette=hue and "deep", legend=panel is grid[0], ax=panel)
        sns.scatterplot(history[history["kept"]], x="step", y=term, color="black", zorder=3, ax=panel)
        panel.tick_params(labelbottom=last)
        panel.set_ylabel(term, **PLAIN)
        panel.set(xlabel="step (the dot marks the weights kept)" if last else "")
    return ax
