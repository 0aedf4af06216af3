"""Whether separate fits found the same factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MIN_AGREEMENT
from pyrocrl.io.arrays import as_matrix
from pyrocrl.metrics import match_factors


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
