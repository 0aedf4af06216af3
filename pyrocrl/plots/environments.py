"""Pictures of experiments and domains."""

from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import as_matrix, listing
from pyrocrl.io.labels import sorted_labels
from pyrocrl.plots.canvas import PLAIN, Axes, axes, clustered, heatmap, names_of, panels


def environment_shifts(Z: Any, env: Any, *, control: Any = None, targets: Any = None, ax: Axes | None = None) -> Axes:
    """A heat map, environments by factors, of each mean's distance from the ``control``'s, or else from the pooled one.

    Distances are in that reference's standard deviations. Pass an estimator's ``targets_`` to outline what was hit.
    Over twelve labels are clustered, and the largest fifth of them lie beyond the colour scale.
    """
    table, codes, labels = _labelled(Z, env)
    if control is not None and control not in labels:
        raise ValueError(f"control={control!r} is not among the labels in env: {listing(labels)}.")
    reference = table if control is None else table[codes == labels.index(control)]
    shifts = (table.groupby(codes).mean() - reference.mean()) / reference.std()
    shifts = shifts.set_axis([str(label) for label in labels])
    many, largest = len(labels) > 12, shifts.abs().max(axis=1)
    if many:  # one huge effect would leave every other cell white
        order = clustered(shifts.to_numpy())
        shifts, labels = shifts.iloc[order], [labels[row] for row in order]
    ax = axes(ax, (0.7 * table.shape[1] + 3 + many, (0.22 if many else 0.4) * len(labels) + 1.5))
    limit = max(1.0, largest.quantile(0.8 if many else 1))
    bar = {"label": "shift of the mean, in sd", "extend": "both" if many else "neither"}
    heatmap(shifts, ax, vmin=-limit, vmax=limit, cmap="vlag", annot=shifts.size <= 144, fmt="z.1f", cbar_kws=bar)
    for row, label in enumerate(labels):
        for name in (targets or {}).get(label, []):
            if name not in table:
                raise ValueError(f"targets names {name!r}. Pass Z as a DataFrame with the factors' names as columns.")
            left = table.columns.get_loc(name)
            ax.fill(left + np.array([0, 1, 1, 0]), row + np.array([0, 0, 1, 1]), fill=False, linewidth=2, clip_on=False)
    ax.set(xlabel="factor", ylabel="environment")
    return ax


def domain_ranges(Z: Any, env: Any, *, stable_dim: int = 0, ax: Axes | None = None) -> Axes:
    """A panel for each factor, with each domain's range, middle half and median. In a stable factor they line up.

    The range leaves out 0.5% at each end. The first ``stable_dim`` factors are blue.
    """
    table, codes, labels = _labelled(Z, env)
    dim, places = table.shape[1], np.arange(len(labels))
    ax, grid = panels(ax, (1.5 * dim + 1.5, 0.22 * len(labels) + 1.5), dim, dim, (0, 0, 0.92, 1))
    for index, name in enumerate(table):
        low, lower, median, upper, high = (
            table[name].groupby(codes).quantile([0.005, 0.25, 0.5, 0.75, 0.995]).unstack().T.to_numpy()
        )
        panel, colour = grid[index], "C0" if index < stable_dim else "C1"
        panel.hlines(places, low, high, colour, linewidth=1)
        panel.hlines(places, lower, upper, colour, linewidth=5)
        panel.plot(median, places, "k|")
        panel.set_yticks(places, [str(label) if index == 0 else "" for label in labels], **PLAIN)
        panel.set_xlabel(name + (" (stable)" if index < stable_dim else ""), **PLAIN)
        panel.set_ylim(len(labels) - 0.5, -0.5)
    return ax


def _labelled(Z: Any, env: Any) -> tuple[pd.DataFrame, np.ndarray, list[Any]]:
    table = pd.DataFrame(as_matrix(Z, "Z"), columns=names_of(Z, "z"))
    codes, labels = sorted_labels(env, len(table))
    return table, codes.numpy(), labels
