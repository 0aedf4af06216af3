"""Pictures of regimes."""

from collections.abc import Hashable, Sequence
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from pyrocrl.io.arrays import as_matrix, listing
from pyrocrl.io.labels import read_labels
from pyrocrl.plots.canvas import PLAIN, Axes, axes, heatmap, names_of, panels

_MAX_LINES = 6


def regime_probabilities(
    probabilities: Any,
    *,
    X: Any = None,
    labels: Any = None,
    columns: Sequence[Hashable] | str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Stack one sequence's regime probabilities over time.

    Above them go columns of the sequence ``X``, standardised, and any known ``labels`` of its steps. ``columns`` lists
    names or positions, or is ``"all"``. By default they are the six that tell the regimes apart best.
    """
    import seaborn as sns

    if isinstance(probabilities, list) and np.ndim(probabilities[0]) == 2:
        raise ValueError("probabilities is a list of sequences. Pass one of them, such as predict_proba(X)[0].")
    table = as_matrix(probabilities, "probabilities")
    shown = pd.DataFrame() if X is None else _shown_columns(X, table, columns)
    heights = {
        "data": max(3.0, 0.4 * shown.shape[1]) * (X is not None),
        "labels": 1.2 * (labels is not None),
        "regimes": 2.0,
    }
    heights = {name: height for name, height in heights.items() if height}
    ax = axes(ax, (10, 0.6 * sum(heights.values()) + 0.8))
    ax.set_axis_off()
    strips, top, steps = {}, 1.0, np.arange(len(table))
    for name, height in heights.items():
        share = height / sum(heights.values())
        strips[name], top = ax.inset_axes((0, top - share, 1, share - 0.03)), top - share
        strips[name].set(xlim=(0, len(table) - 1), yticks=[])
        strips[name].tick_params(labelbottom=name == "regimes")
    if X is not None:
        offsets = -4.0 * np.arange(shown.shape[1])
        strips["data"].plot(((shown - shown.mean()) / shown.std()).to_numpy() + offsets, color="0.25", linewidth=0.8)
        strips["data"].set_yticks(offsets, shown.columns, fontsize=8, **PLAIN)
    if labels is not None:
        codes, names = read_labels(labels, len(table))
        for run in np.split(steps, np.flatnonzero(codes.diff()) + 1):
            strips["labels"].axvline(run[0], color="0.6", linewidth=0.8)
            if len(run) > len(table) / 25:
                name = str(names[codes[run[0]]])
                strips["labels"].text(
                    run.mean(), 0.5, name, ha="center", va="center", fontsize=7, clip_on=True, **PLAIN
                )
    colours, panel = sns.color_palette("deep" if table.shape[1] <= 10 else "tab20", table.shape[1]), strips["regimes"]
    panel.stackplot(steps, table.T, colors=colours, labels=map(str, range(table.shape[1])), linewidth=0, step="mid")
    panel.set(xlabel="step", ylabel="probability", ylim=(0, 1), yticks=[0, 1])
    panel.legend(
        title="regime", loc="lower left", bbox_to_anchor=(1, -0.1), ncols=-(-table.shape[1] // 4), frameon=False
    )
    return ax


def _shown_columns(X: Any, probabilities: np.ndarray, columns: Sequence[Hashable] | str | None) -> pd.DataFrame:
    values = pd.DataFrame(as_matrix(X, "X", vector_is_column=True, allow_missing=True), columns=names_of(X, "x"))
    if len(values) != len(probabilities):
        raise ValueError(f"X has {len(values)} steps and probabilities {len(probabilities)}. Pass the same sequence.")
    if columns is None:
        return values.iloc[:, np.sort(np.argsort(-_separation(values, probabilities), kind="stable")[:_MAX_LINES])]
    if isinstance(columns, str) and columns == "all":
        return values
    places = {**dict(enumerate(range(values.shape[1]))), **{name: place for place, name in enumerate(values)}}
    wanted = [columns] if isinstance(columns, str) else list(columns)
    if unknown := [name for name in wanted if name not in places]:
        raise ValueError(f"columns {listing(unknown)} are not in X. Choose from {listing(list(values))}, or 'all'.")
    return values.iloc[:, [places[name] for name in wanted]]


def _separation(values: pd.DataFrame, probabilities: np.ndarray) -> np.ndarray:
    """For each column, the information in nats that its readings and their changes have of the regime, as if normal."""
    information, use = np.zeros(values.shape[1]), probabilities.sum(0)[:, None] + 1e-12
    for series in (values, values.diff()):
        white = ((series - series.mean()) / series.std()).fillna(0).to_numpy()
        variances = probabilities.T @ white**2 / use - (probabilities.T @ white / use) ** 2
        information += (np.log(white.var(0) + 1e-3) - (use * np.log(variances + 1e-3)).sum(0) / use.sum()) / 2
    return information


def regime_graphs(model: Any, *, ax: Axes | None = None) -> Axes:
    """A heat map for each regime of a fitted `pyrocrl.SwitchingDynamics`: the strength of each cause on each effect."""
    graphs = model.graphs_
    tables = [nx.to_pandas_adjacency(graph, weight="strength") for graph in graphs]
    across, size = min(4, len(graphs)), min(5, 1.8 + 0.25 * len(tables[0]))
    down, largest = -(-len(graphs) // across), max(table.max().max() for table in tables)
    ax, grid = panels(ax, (size * across + 0.5, size * down + 0.6), len(tables), across, (0, 0, 0.78, 0.78))
    for index, (panel, table) in enumerate(zip(grid, tables, strict=True)):
        row, column = divmod(index, across)
        style = {"annot": len(table) <= 8, "fmt": ".1f", "cbar": False, "cmap": "Blues", "linewidths": 0.5}
        heatmap(table, panel, mask=table.to_numpy() == 0, vmin=0, vmax=largest or 1, **style)
        panel.set(title=f"regime {index}", xlabel="effect" * (row == down - 1), ylabel="cause" * (column == 0))
        panel.spines[:].set_visible(True)
    ax.set_title(graphs[0].graph.get("caveat", "").replace(". ", ".\n"), fontsize=9)
    return ax
