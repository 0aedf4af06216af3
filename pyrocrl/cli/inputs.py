"""Hand a file's content to an estimator, and lay its answers out by the file's rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.files import Data
from pyrocrl.io.files.bookkeeping import TIMES, words_of


class RowInput:
    """Rows, with their labels if they have any."""

    def __init__(self, data: Data) -> None:
        self.data = data

    def call(self, method: Callable[..., Any]) -> Any:
        data = self.data
        measured = None if data.measured is None else data.measured.to_dict("list")
        given = {"measured": measured, "domain": data.domain, "dose": data.dose}
        labels = [] if data.env is None else [data.env]
        return method(data.X, *labels, **{name: value for name, value in given.items() if value is not None})

    def fit(self, model: Any) -> None:
        self.call(model.fit)

    def factors(self, model: Any) -> pd.DataFrame:
        values = np.asarray(model.transform(self.data.X, domain=self.data.domain))
        return _with_labels(self.data.rows, pd.DataFrame(values, columns=model.get_feature_names_out()))


class SequenceInput:
    """Steps in time order. A ``sequence`` column groups them, or else the first axis of a stacked array does.

    ``side`` names the columns of their ``domain``, ``time`` and ``labels``.
    """

    def __init__(self, data: Data, sequence: str | None, stacked: bool, side: Mapping[str, str]) -> None:
        X, self._rows, self._keywords, self._side = data.X, data.rows, {}, side
        if side and not isinstance(X, pd.DataFrame):
            raise ValueError(
                f"--{next(iter(side))} needs a table with named columns. Save the steps as CSV or Parquet."
            )
        for role, name in side.items():
            cells = data.rows.get(name, pd.Series("", data.rows.index))
            numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
            X = X.assign(**{name: (numbers if role == "time" and numbers.notna().any() else cells).to_numpy()})
        if not isinstance(X, pd.DataFrame | np.ndarray):
            raise ValueError("Sequences are not read from h5ad or sparse matrices. Save them as CSV, Parquet or npz.")
        self._sequences: Any = [X]
        self._order = np.arange(len(X))
        if stacked:
            index = np.indices(X.shape[:2]).reshape(2, -1)
            places = pd.DataFrame({"sequence": index[0], "step": index[1]})
            self._rows = _with_labels(data.rows.iloc[index[0]].reset_index(drop=True), places)
            self._sequences, self._order = list(X), np.arange(len(places))
        elif sequence is not None:
            codes, names = pd.factorize(data.rows[sequence])
            self._order = np.argsort(codes, kind="stable")
            if isinstance(X, pd.DataFrame):
                self._sequences = X.assign(**{sequence: data.rows[sequence].to_numpy()})
                self._keywords = {"sequence": sequence}
            else:
                self._sequences = {name: X[codes == code] for code, name in enumerate(names)}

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


def skipping_clock(data: Data, sequence: str | None) -> str | None:
    """A column left out as a frame number or time, which ticks evenly within each sequence but for some gaps."""
    for name, reason in data.left_out.items():
        if name in data.rows and TIMES.intersection(words_of(name)) and not reason.startswith("given to"):
            times = pd.to_numeric(data.rows[name].str.replace(",", "."), errors="coerce")
            steps = (times if sequence is None else times.groupby(data.rows[sequence])).diff().dropna()
            if times.notna().all() and len(steps) and steps.min() > 0:
                ticks = steps / steps.median()
                if ticks.max() > 1.5 and ((ticks - 1).abs() < 0.1).mean() > 0.7:
                    return name
    return None


def _with_labels(labels: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Put the input's columns before the results, renaming any whose name a result needs."""
    names = list(labels.columns)
    for position, name in enumerate(labels.columns):
        while name in results.columns and (names[position] in results.columns or names.count(names[position]) > 1):
            names[position] = f"input_{names[position]}"
    return pd.concat([labels.set_axis(names, axis=1), results], axis=1)
