"""Pictures of a screen as a whole."""

from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import as_matrix
from pyrocrl.io.labels import read_labels
from pyrocrl.plots.canvas import NEITHER, RISES, Axes, axes, clustered, fitted_table, heatmap, legend


def embedding(Z: Any, env: Any, *, top: int = 9, ax: Axes | None = None) -> Axes:
    """Rows on the first two principal components of their factors. The ``top`` furthest labels are coloured."""
    values = as_matrix(Z, "Z")
    values = np.pad(values - values.mean(0), [(0, 0), (0, 1)])
    points, (codes, labels) = values @ np.linalg.svd(values, False)[2][:2].T, read_labels(env, len(values))
    centres = pd.DataFrame(points - np.median(points, 0)).groupby(codes.numpy()).mean()
    ax, chosen = axes(ax, (7.5, 4.5)), centres.pow(2).sum(axis=1).nlargest(min(top, len(labels) - 1)).index
    style: dict[str, Any] = {"markersize": 3 if len(points) > 1000 else 7, "alpha": 0.7, "markeredgewidth": 0}
    lines = ax.plot(*points[~np.isin(codes, chosen)].T, "o", color="#c8cdd2", **style)
    for place, code in enumerate(chosen):  # the eighth colour is grey
        lines += ax.plot(
            *points[codes.numpy() == code].T, "o", color=f"C{place + (place > 6)}", zorder=3 + top - place, **style
        )
    others = [str(label) for code, label in enumerate(labels) if code not in chosen]
    names = [others[0] if len(others) == 1 else "others", *(str(labels[code]) for code in chosen)]
    legend(ax, lines, names)
    ax.set(xlabel="first principal component of the factors", ylabel="second")
    return ax


def similarity(model: Any, *, ax: Axes | None = None) -> Axes:
    """A heat map of a fitted estimator's ``similarity_``, or of part of that table, with similar labels together."""
    table = fitted_table(model, "similarity_")
    order, size = clustered(table.to_numpy()), min(9.0, 0.2 * len(table) + 3.5)
    ax = axes(ax, (size + 1, size))
    heatmap(table.iloc[order, order], ax, vmin=-1, vmax=1, cmap="vlag", cbar_kws={"label": "cosine", "shrink": 0.5})
    ax.tick_params(labelsize=8)
    return ax


def response_errors(model: Any, *, ax: Axes | None = None) -> Axes:
    """Bars of a fitted estimator's ``response_evidence_``: the error of ``response`` beside that of its baselines."""
    table = fitted_table(model, "response_evidence_")
    if table.empty:
        raise ValueError("No condition could be left out and predicted. Fit to combinations, or to several doses.")
    errors = table.drop(columns=["conditions", "coverage"]).stack().dropna()
    ax, names = axes(ax, (6, 0.3 * len(errors) + 1)), [f"{kind}: {by.replace('_', ' ')}" for kind, by in errors.index]
    bars = ax.barh(names, errors, color=[RISES if by == "model" else NEITHER for _, by in errors.index])
    ax.bar_label(bars, fmt="%.3g", padding=2)
    ax.invert_yaxis()
    ax.set(xlabel="root mean squared error on left-out conditions")
    ax.spines[["top", "right"]].set_visible(False)
    return ax
