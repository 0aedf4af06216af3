"""Pictures of the causal graph, and forest plots of its weights and of the experiments' shifts."""

from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from pyrocrl.io.options import check_count
from pyrocrl.plots.canvas import FALLS, PLAIN, RISES, Axes, axes, fitted_table, intervals

# Edges are dashed below this probability.
_SURE = 0.9
# Beyond this many edges their widths alone show their weights.
_MAX_LABELLED = 30
_RADIUS = 0.2


def graph(model: Any, *, edges: pd.DataFrame | None = None, ax: Axes | None = None) -> Axes:
    """Draw a fitted estimator's graph, or any acyclic one, in causal order from left to right.

    Red edges raise their effect and blue ones lower it. Widths and numbers are weights, and an edge in doubt is dashed,
    with its probability in brackets. These come from ``edges``, by default the estimator's ``edges_``.
    Factors that are not identified singly are grey.
    """
    drawn = getattr(model, "graph_", model)
    if not isinstance(drawn, nx.DiGraph) or not nx.is_directed_acyclic_graph(drawn):
        raise ValueError("graph needs a fitted Interventional or an acyclic networkx.DiGraph.")
    drawn = _with_posterior(drawn, getattr(model, "edges_", None) if edges is None else edges)
    place = {node: x for x, node in enumerate(nx.topological_sort(drawn))}
    longest = max((place[b] - place[a] for a, b in drawn.edges), default=1)
    height, inch = 0.45 + 0.2 * longest * (longest > 1), min(1.3, 14 / len(place))
    ax = axes(ax, (inch * len(place) + 0.3, 2 * inch * height + 0.3))
    for node, x in place.items():
        colour = "#cfe3f3" if drawn.nodes[node].get("identified", True) else "#dddddd"
        angles = np.linspace(0, 2 * np.pi, 60)
        ax.fill(x + _RADIUS * np.cos(angles), _RADIUS * np.sin(angles), facecolor=colour, edgecolor="#555555", zorder=3)
        ax.text(x, 0, str(node), ha="center", va="center", fontsize=9, zorder=4, **PLAIN)
    largest = max((abs(weight) for *_, weight in drawn.edges(data="weight", default=0)), default=0) or 1
    for a, b, edge in drawn.edges(data=True):
        _arrow(ax, place[a], place[b], edge, largest, len(drawn.edges) <= _MAX_LABELLED)
    ax.set(xlim=(-0.5, len(place) - 0.5), ylim=(-height, height), aspect="equal")
    ax.set_axis_off()
    return ax


def edges(model: Any, *, top: int = 30, ax: Axes | None = None) -> Axes:
    """A forest plot of the ``top`` most probable rows of ``edges_``. Those less likely than not are hollow."""
    check_count("top", top)
    table = fitted_table(model, "edges_", ["cause", "effect", "probability", "weight", "low", "high"])
    table = table[table["low"] < table["high"]].round({"probability": 2})
    table = table.assign(size=table["weight"].abs()).nlargest(top, ["probability", "size"])
    names = [f"{row.cause} → {row.effect}  ({row.probability:.2f})" for row in table.itertuples()]
    ax = axes(ax, (6, 0.25 * len(table) + 1))
    intervals(ax, names, table["weight"], table["low"], table["high"], table["probability"] >= 0.5)
    ax.set(xlabel="slope, with its 90% interval", ylabel="edge (probability)")
    return ax


def shifts(model: Any, *, top: int = 30, ax: Axes | None = None) -> Axes:
    """A forest plot of the ``top`` rows of ``shifts_``: targets first, and then, hollow, the largest other shifts."""
    check_count("top", top)
    table = fitted_table(model, "shifts_", ["experiment", "factor", "target", "shift", "low", "high"])
    table = table.assign(size=np.maximum(table["low"], -table["high"]))
    table = table[table["target"] | (table["size"] > 0)].nlargest(top, ["target", "size"]).sort_index()
    names = [f"{row.experiment} on {row.factor}" for row in table.itertuples()]
    ax = axes(ax, (6, 0.25 * len(table) + 1))
    intervals(ax, names, table["shift"], table["low"], table["high"], table["target"])
    ax.set(xlabel="shift of the mean from the control's, with its 90% interval")
    return ax


def _with_posterior(fitted: nx.DiGraph, table: pd.DataFrame | None) -> nx.DiGraph:
    """The fitted edges and no others, with the table's probabilities and weights."""
    drawn = nx.DiGraph(fitted)
    for row in () if table is None else table.itertuples():
        if fitted.has_edge(row.cause, row.effect):
            drawn.add_edge(row.cause, row.effect, probability=row.probability, weight=row.weight)
    return drawn


def _arrow(ax: Axes, start: int, end: int, edge: dict[str, Any], largest: float, labelled: bool) -> None:
    """Neighbours are joined straight. Longer edges are arcs, above and below by turns, that meet a factor apart."""
    weight, chance, span = edge.get("weight"), edge.get("probability", 1.0), end - start
    side, angle = (-1) ** span * (span > 1), np.pi / 2 * (1 - 1 / (0.3 + 0.7 * span))
    dx, dy = _RADIUS * np.cos(angle), side * _RADIUS * np.sin(angle)
    colour, bend = "#555555" if not weight else RISES if weight > 0 else FALLS, 0.4 * side
    style = {
        "arrowstyle": "-|>",
        "connectionstyle": f"arc3,rad={-bend}",
        "color": colour,
        "linewidth": 0.8 + 2 * abs(weight or 0) / largest,
        "linestyle": "-" if chance >= _SURE else (0, (3, 2)),
        "shrinkA": 0,
        "shrinkB": 1,
    }
    ax.annotate("", (end - dx, dy), (start + dx, dy), arrowprops=style)
    text = ([] if weight is None else [f"{weight:+.2g}".replace("-", "−")]) + [f"({chance:.2f})"] * (chance < _SURE)
    if labelled and text:
        x, y = (start + end) / 2, dy + bend * (span - 2 * dx) / 2
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        y, where = (y, {"va": "center", "bbox": box}) if side else (0.05, dict[str, Any](va="bottom"))
        ax.text(x, y, (" " if side else "\n").join(text), ha="center", fontsize=8, color=colour, zorder=5, **where)
