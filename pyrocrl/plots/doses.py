"""The picture of dose curves."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import listing
from pyrocrl.io.side import binned_doses
from pyrocrl.plots.canvas import Axes, axes, legend

_MAX_CURVES = 10


def dose_response(
    model: Any,
    X: Any = None,
    env: Any = None,
    dose: Any = None,
    *,
    labels: Sequence[Hashable] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how far each experiment moves the mean of its main target, dotted beyond the doses that were tried.

    ``model`` is a fitted estimator, or its ``experiments_``. With rows ``X``, and their ``env`` and ``dose`` as in
    ``fit``, points show their means with two standard errors. ``labels`` picks the curves: by default the ten largest.
    """
    table = getattr(model, "experiments_", model)
    if not isinstance(table, pd.DataFrame) or "reached" not in table or table["reached"].isna().all():
        raise ValueError(
            "There is no dose curve. Fit Interventional with dose=, to an experiment at two doses or more."
        )
    table = table[table["reached"].notna()]
    if labels is None:
        labels = table.index[table["move"].abs().rank(ascending=False, method="first") <= _MAX_CURVES].tolist()
    if unknown := [label for label in labels if label not in table.index]:
        raise ValueError(f"{listing(unknown)} have no dose curve. Choose labels from {listing(list(table.index), 20)}.")
    ax, seen = axes(ax, (7, 4)), None if X is None else _observed(model, X, env, dose)
    lines = {}
    for label in labels:
        curve = table.iloc[table.index.get_loc(label)]
        doses = np.geomspace(curve["lowest_dose"] / 3, curve["highest_dose"] * 3, 200)
        odds = (1 / curve["reached"] - 1) * (curve["highest_dose"] / doses) ** curve["hill_slope"]
        moves = curve["efficacy"] * curve["move"] / (1 + odds)
        tried = (doses >= curve["lowest_dose"]) & (doses <= curve["highest_dose"])
        (line,) = ax.plot(doses[tried], moves[tried], label=(name := f"{label} on {curve['main_target']}"))
        lines[line] = name
        ax.plot(doses, moves, ":", color=line.get_color())
        if seen is not None and (rows := seen[1][:, 0] == model.spec_.labels["env"].index(label)).any():
            points = _means(seen[0][curve["main_target"]][rows], seen[1][rows, 1])
            ax.errorbar(points["dose"], points["mean"], 2 * points["sem"], fmt="o", color=line.get_color(), ms=4)
    ax.axhline(0, color="#999999", linewidth=0.8)
    ax.set(xscale="log", xlabel="dose", ylabel="move of the target's mean")
    ax.xaxis.set_major_formatter("{x:g}")  # the report draws text as it is, so powers of ten would show their source
    ax.tick_params(which="minor", labelbottom=False)
    legend(ax, [*lines], [*lines.values()])
    return ax


def _observed(model: Any, X: Any, env: Any, dose: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """The factors less their usual mean, and each row's label code and dose."""
    if isinstance(model, pd.DataFrame) or not {"env", "dose"} <= set(given := model.prepare(X, env, dose=dose)):
        raise ValueError("To show rows, pass the fitted estimator, and the env and dose of each row.")
    moves = np.asarray(model.transform(X)) - model.scm_.loc.numpy()
    return pd.DataFrame(moves, columns=model.get_feature_names_out()), np.stack([given["env"], given["dose"]], 1)


def _means(moves: pd.Series, dose: np.ndarray) -> pd.DataFrame:
    treated = moves[dose > 0].groupby(binned_doses(pd.Series(dose[dose > 0])).to_numpy())
    return treated.agg(["mean", "sem"]).reset_index(names="dose")
