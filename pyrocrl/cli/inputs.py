"""Hand a file's content to an estimator, and lay its answers out by the file's rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.cli.clocks import find_clock
from pyrocrl.io.files import Data


class RowInput:
    """Rows, with their labels if they have any."""

    def __init__(self, data: Data) -> None:
        self.data = data

    def call(self, method: Callable[..., Any]) -> Any:
        data = self.data
        measured = None if data.measured is None else data.measured.to_dict("list")
        given = {"measured": measured, "domain": data.domain, "dose": data.dose, "groups": data.groups}
        labels = [] if data.env is None else [data.env]
        return method(data.X, *labels, **{name: value for name, value in given.items() if value is not None})

    def fit(self, model: Any) -> None:
        self.call(model.fit)

    def factors(self, model: Any) -> pd.DataFrame:
        values = np.asarray(model.transform(self.data.X, domain=self.data.domain))
        table = pd.DataFrame(values, columns=model.get_feature_names_out())
        if hasattr(model, "measured_") and hasattr(model, "loadings_"):
            readings = model.readings(self.data.X, domain=self.data.domain).reset_index(drop=True)
            table = table.join(readings.drop(columns=table.columns, errors="ignore"))
        return _with_labels(self.data.rows, table)


class SequenceInput:
    """Steps, put in time order. A ``sequence`` column groups them, or else the first axis of a stacked array does.

    ``columns`` names those of their ``domain``, ``time`` and ``labels``.
    """

    def __init__(
        self, data: Data, sequence: str | None, stacked: bool, columns: Mapping[str, Any], note: Callable[[str], None]
    ) -> None:
        X, self._rows, self._keywords = data.X, data.rows, {}
        self._side = {role: columns[role] for role in ("domain", "time", "labels") if columns.get(role)}
        if self._side and not isinstance(X, pd.DataFrame):
            raise ValueError(
                f"--{next(iter(self._side))} needs a table with named columns. Save the steps as CSV or Parquet."
            )
        if not isinstance(X, pd.DataFrame | np.ndarray):
            raise ValueError("Sequences are not read from h5ad or sparse matrices. Save them as CSV, Parquet or npz.")
        codes, names = pd.factorize(data.rows[sequence]) if sequence else (np.zeros(len(X), int), [])
        self._order, self._clock = np.argsort(codes, kind="stable"), None
        self._sequences: Any
        if stacked:
            index = np.indices(X.shape[:2]).reshape(2, -1)
            places = pd.DataFrame({"sequence": index[0], "step": index[1]})
            self._rows = _with_labels(data.rows.iloc[index[0]].reset_index(drop=True), places)
            self._sequences, self._order = list(X), np.arange(len(places))
        elif isinstance(X, pd.DataFrame):
            self._clock = clock = find_clock(data, self._side.pop("time", ()), codes, note)
            carried = data.rows.reindex(columns=[*filter(None, {*self._side.values(), sequence})], fill_value="")
            X = X.assign(**{name: cells.to_numpy() for name, cells in carried.items()})
            if clock is not None:
                self._order = clock.times.index.to_numpy()
            if clock is not None and clock.spaces_steps:
                X[clock.name], self._side["time"] = clock.times.sort_index().to_numpy(), clock.name
            X = X.iloc[self._order]
            self._sequences, self._keywords = (X, {"sequence": sequence}) if sequence else ([X], {})
        else:
            self._sequences = {name: X[codes == code] for code, name in enumerate(names)} or [X]

    def call(self, method: Callable[..., Any]) -> Any:
        return method(self._sequences, **self._keywords)

    def fit(self, model: Any) -> None:
        model.fit(self._sequences, **self._keywords, **self._side)

    def factors(self, model: Any) -> pd.DataFrame:
        states, regimes = (
            np.concatenate(self.call(f))[np.argsort(self._order)] for f in (model.transform, model.predict)
        )
        results = _with_labels(
            pd.DataFrame(states, columns=model.get_feature_names_out()), pd.DataFrame({"regime": regimes})
        )
        return _with_labels(self._rows, results)

    def segments(self, model: Any) -> pd.DataFrame:
        """With the times as the file writes them."""
        table = self.call(model.segments)
        if self._clock is None:
            return table
        text, ends = self._clock.text.to_numpy()[self._order], (sizes := table["end"] - table["start"]).cumsum()
        return table.assign(start_time=text[ends - sizes], end_time=text[ends - 1])


def _with_labels(labels: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Put the input's columns before the results, renaming any whose name a result needs."""
    names = list(labels.columns)
    for position, name in enumerate(labels.columns):
        while name in results.columns and (names[position] in results.columns or names.count(names[position]) > 1):
            names[position] = f"input_{names[position]}"
    return pd.concat([labels.set_axis(names, axis=1), results], axis=1)
