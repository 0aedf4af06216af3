"""What an estimator of experiments says of conditions and columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.metaestimators import available_if

from pyrocrl.estimators.estimator import entry_point
from pyrocrl.fitting.representation import Representation
from pyrocrl.responses import tables
from pyrocrl.responses.annotate import annotate
from pyrocrl.responses.tables import Interval


def has_experiments(estimator: Any) -> bool:
    return estimator._is_causal() or estimator._is_relative()  # noqa: SLF001


class ScreenQueries:
    """Methods of `CausalRepresentation`."""

    _fitted: Representation
    _fitted_options: dict[str, Any]

    def _is_relative(self) -> bool:
        options: Mapping[str, Any] = vars(self).get("_fitted_options", vars(self))
        return bool(options.get("relative"))

    @available_if(has_experiments)
    @entry_point
    def response(self, env: Any = None, dose: Any = None, level: float | None = None) -> pd.DataFrame | Interval:
        """Under `Interventions`, tabulate the expected change of each column from the control's mean, in its units.

        Parameters
        ----------
        env
            A label, or a list of them with a row for each. A combination, which need never have been seen, is a tuple
            of labels or a text that ``separator`` divides. By default, every condition that `fit` saw.
        dose
            One value for all, or one for each: a number or, for a combination, part -> number. By default, the full
            effect.
        level
            With a level such as 0.9, the result is three tables: ``mean``, ``low`` and ``high``. Where the rows had no
            replicates, the interval is for a repeat measurement.
        """
        return tables.response(self._fitted.predictor(), env, dose, level)

    @available_if(has_experiments)
    @entry_point
    def interactions(self, level: float | None = None) -> pd.DataFrame | Interval:
        """Under `Interventions`, tabulate how far each combination that `fit` saw departs from adding its parts.

        Counts are compared as the log of one more than their mean. ``level`` is as in `response`.
        """
        return tables.interactions(self._fitted.predictor(), level)

    @entry_point
    def annotate(self, adata: Any, key: str = "pyrocrl", **side: Any) -> None:
        """Write the results into an AnnData, in place. ``side`` is as in `transform`.

        ``obsm["X_pyrocrl"]`` gets the factors, ``varm["pyrocrl_loadings"]`` their loadings, and ``uns["pyrocrl"]`` the
        tables. Under `Interventions`, ``varm["pyrocrl_response"]`` has each condition's effect on each column.
        """
        annotate(self, adata, np.asarray(self.transform(adata, **side)) if hasattr(adata, "obsm") else None, key)  # type: ignore[attr-defined]
