"""Models ranked by their likelihood on held-out rows."""

from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd

from pyrocrl.inference.importance import reliable_k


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
