"""Comparisons between fits: their likelihood on held-out rows, and whether they found the same factors."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MIN_AGREEMENT
from pyrocrl.inference.importance import reliable_k
from pyrocrl.io.arrays import as_matrix
from pyrocrl.metrics import match_factors


def compare(
    models: Mapping[Hashable, Any], X: Any, env: Any = None, *, num_draws: int = 200, data: Any = None
) -> pd.DataFrame:
    """Rank fitted estimators, the best first, by the importance-sampled ``log_likelihood`` of a row of ``X``.

    ``X`` must be rows that none of them was fitted on. ``difference`` is from the best and ``error`` is its standard
    error. ``unreliable`` is the share of rows whose Pareto k is too high for ``num_draws``, and whose estimate is
    too low.

    ``data`` goes to the estimators that hold a model of your own. An outcome counts if every model observes it.
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError("models must be a dict from names to fitted estimators, with at least one entry.")
    labels = () if env is None else (env,)
    tables = {}
    for name, model in models.items():
        arrays = {} if getattr(model, "model", None) is None else {"data": data}
        tables[name] = model.pointwise(X, *labels, num_draws=num_draws, **arrays)
    if len({len(table) for table in tables.values()}) > 1:
        raise ValueError("The models score different numbers of rows. Compare models of one kind.")
    common = sorted(set.intersection(*(set(table) for table in tables.values())) - {"pareto_k"})
    scores = pd.concat(
        [table[common].sum(axis=1).reset_index(drop=True) for table in tables.values()], axis=1, ignore_index=True
    )
    gaps = scores.sub(scores[scores.mean().argmax()], axis=0)
    unreliable = [(table["pareto_k"] > reliable_k(num_draws)).mean() for table in tables.values()]
    columns = {
        "log_likelihood": scores.mean(),
        "difference": gaps.mean(),
        "error": gaps.sem(),
        "unreliable": unreliable,
    }
    result = pd.DataFrame(columns).set_axis(pd.Index(list(models), name="model", tupleize_cols=False))
    return result.sort_values("log_likelihood", ascending=False)


def agreement(Z: Any, others: Mapping[Any, Any]) -> pd.DataFrame:
    """Align other fits' factors of the same rows with ``Z``, and tabulate how well each fit found each factor.

    ``correlation`` is with the matching factor, whatever its order and sign. ``r2`` is from the best affine map.
    """
    values, rows = as_matrix(Z, "Z"), []
    names = list(Z.columns) if isinstance(Z, pd.DataFrame) else [f"z{j}" for j in range(values.shape[1])]
    for key, other in others.items():
        matching, correlations = match_factors(values, other), np.zeros(len(names))
        correlations[matching.true] = np.abs(matching.correlations)
        inputs = as_matrix(other, "others")
        explained = r2_score(values, LinearRegression().fit(inputs, values).predict(inputs), multioutput="raw_values")
        rows += [(key, *row) for row in zip(names, correlations, explained, strict=True)]
    return pd.DataFrame(rows, columns=["fit", "factor", "correlation", "r2"])


def restarts_agree(table: pd.DataFrame, single: Mapping[int, str], tolerance: float) -> list[Check]:
    """Check the factors that are claimed singly. A restart that lost by more than ``tolerance`` is no witness."""
    worst = table[table["extra_loss"] <= tolerance].groupby("factor")["correlation"].min()
    advice = "The data allow more than one answer. Add rows or labels."
    return [
        Check("Restarts agree", name, worst[name], MIN_AGREEMENT, False, f"Restarts disagree on {name}.", advice, [j])
        for j, name in single.items()
        if name in worst
    ]
