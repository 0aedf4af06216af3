"""From users' containers, units, names, labels and side columns to tensors."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pyrocrl.io.arrays import by_position
from pyrocrl.io.labels import code_labels, labels_in, parts_of, read_labels, sorted_labels, unseen_labels
from pyrocrl.io.matrices import (
    Matrix,
    annotations,
    as_images,
    as_rows,
    check_measured,
    check_pairing,
    feature_names,
    holds_images,
    row_names,
    widened,
    without_columns,
)
from pyrocrl.io.rows import Rows
from pyrocrl.io.scaling import Scaling
from pyrocrl.io.side import NO_DOSE, SideColumns, measured_table, named_columns, read_data, read_dose, standardized
from pyrocrl.io.stored import chunk_rows, paired
from pyrocrl.notices import warn


class Examined(NamedTuple):
    """Rows with their ``names``, and each one's position ``env`` among the ``labels``, which is 0 if there are none."""

    rows: Rows
    names: pd.Index
    env: Tensor
    labels: list[Hashable]

    def select(self, positions: Tensor) -> "Examined":
        return Examined(self.rows[positions], self.names[positions.numpy()], self.env[positions], self.labels)


@dataclass(frozen=True)
class DataSpec:
    """What fitting learned of the data's form, by which later rows are read alike.

    Attributes
    ----------
    title
        What messages call the estimator.
    labels
        The values of ``"env"`` and ``"domain"``, for those that the model reads. A row's code is its position there.
    measured
        The centre and spread of each measured factor.
    split
        If two views have different columns, the number of the first's. The second's follow them.
    aliases
        Labels in ``env`` that stand for another, as further controls do for the first.
    combines, separator
        Whether a new label in ``env`` may name several known ones, and what stands between them in a text.
    dosed
        Whether the model reads a dose.
    batches
        If batches of experiments have sensors, the argument that names them: ``"domain"``, or ``"env"`` if each label
        is a batch. Their codes are the rows' ``domain`` either way, and a new one gets the code after the last. Where
        rows cannot be calibrated it is ``"covariates"``, which then end in the batch.
    """

    title: str
    scaling: Scaling
    num_columns: int
    columns: list[str] | None = None
    side: SideColumns = field(default_factory=SideColumns)
    labels: dict[str, list[Hashable]] = field(default_factory=dict)
    measured: dict[str, tuple[float, float]] = field(default_factory=dict)
    split: int = 0
    aliases: dict[Hashable, Hashable] = field(default_factory=dict)
    combines: bool = False
    separator: str | None = None
    dosed: bool = False
    batches: str | None = None

    @classmethod
    def of(cls, title: str, values: Matrix, columns: list[str] | None, bounded: bool, counts: bool) -> "DataSpec":
        """Learn the units of checked ``values``, which are probabilities if ``bounded``."""
        return cls(title, Scaling.of(values, bounded, counts), math.prod(values.shape[1:]), columns)

    @classmethod
    def learn(cls, title: str, X: Any, side: SideColumns, bounded: bool, counts: bool) -> tuple["DataSpec", Rows]:
        """Check training rows. Return their form, and the rows standardised."""
        features = without_columns(X, side.names)
        if holds_images(X):
            values: Matrix = as_images(X)
        else:
            values = as_rows(features)
            check_measured(values, feature_names(features))
        spec = replace(cls.of(title, values, feature_names(features), bounded, counts), side=side)
        return spec, Rows(x=spec.scaling.observations(values), **side.read(X))

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        return self.scaling.image_shape

    @property
    def num_varying(self) -> int:
        """The number of columns that are not constant."""
        return self.num_columns if self.image_shape else int((self.scaling.spread > 0).sum())

    @property
    def sensor_label(self) -> str:
        """The label by which sensors differ, if they do."""
        return "domain" if self.batches else "env"

    @property
    def decoding_work(self) -> int:
        """The cost of decoding a row, in cells of a table. A pixel goes through convolutions."""
        return self.num_columns * (100 if self.image_shape else 1)

    @property
    def column_names(self) -> list[Any]:
        """The columns' names, or else their positions. A pixel is named by its place."""
        if self.image_shape:
            return [str(place) for place in np.ndindex(self.image_shape)]
        return list(self.columns or range(self.num_columns))

    def affordable_rows(self, count: int, copies: int) -> int:
        """``count``, or fewer if that many copies of each row would be slow to decode."""
        return max(20, min(count, 10 * chunk_rows(copies * self.decoding_work)))

    def rows(self, X: Any, env: Any = None, **side: Any) -> Rows:
        """Standardise rows, with whatever else is given for each. A label that the model does not read is dropped."""
        return self.attach(self._standardized(self._without_named(X, env, **side), "X"), X, env, **side)

    def attach(
        self,
        rows: Rows,
        X: Any,
        env: Any,
        *,
        domain: Any = None,
        X_other: Any = None,
        data: Any = None,
        measured: Any = None,
        dose: Any = None,
        groups: Any = None,
    ) -> Rows:
        """Add labels, groups, doses, the second view, measured factors and a user's arrays to the ``rows``."""
        if groups is not None:
            rows = rows.having(unit=read_labels(labels_in(X, groups, "groups"), len(rows), "groups")[0])
        if env is not None and "env" in self.labels:
            rows = rows.having(**self.conditions(labels_in(X, env), len(rows)))
        domain = env if self.batches == "env" and env is not None else domain
        if domain is None and self.batches and self.side.domain in getattr(annotations(X), "columns", ()):
            domain = self.side.domain
        if domain is not None and "domain" in self.labels:
            given, known = labels_in(X, domain, "domain"), self.labels["domain"]
            rows = rows.having(domain=code_labels(given, len(rows), known, "domain", strict=not self.batches))
        if self.batches == "covariates":
            rows = self._with_batch_covariates(rows)
        if dose is not None:
            rows = rows.having(dose=self.doses(X, dose, len(rows)))
        if X_other is not None:
            other = self._standardized(X_other, "X_other")
            check_pairing(len(rows), len(other))
            rows = rows.having(**{name: paired(rows.tensors[name], part) for name, part in other.tensors.items()})
        if measured is not None:
            rows = rows.having(measured=standardized(measured_table(X, measured, len(rows)), self.measured))
        return rows.having(
            **read_data(X, data, len(rows), ["env", "domain", "code", "measured", "unit", *rows.tensors])
        )

    def conditions(self, env: Any, num_rows: int) -> dict[str, Tensor]:
        """Each row's code ``env``. For an unseen combination that is its first part's, and ``parts`` has the others."""
        known = self.labels["env"]
        position = {label: code for code, label in enumerate(known)}
        position |= {alias: position[label] for alias, label in self.aliases.items()}
        codes, labels = read_labels(env, num_rows)
        named = [
            [label] if label in position or not self.combines else parts_of(label, self.separator) for label in labels
        ]
        if unknown := [label for label, parts in zip(labels, named, strict=True) if set(parts) - position.keys()]:
            raise unseen_labels(unknown, known, "env", self.combines)
        table = pad_sequence([torch.tensor([position[part] for part in parts]) for parts in named], batch_first=True)
        return {"env": table[codes, 0], **({"parts": table[codes, 1:]} if table.shape[1] > 1 else {})}

    def doses(self, X: Any, dose: Any, num_rows: int) -> Tensor:
        if not self.dosed:
            raise ValueError(NO_DOSE)
        return read_dose(X, dose, num_rows)

    def examine(self, X: Any, env: Any = None, **side: Any) -> Examined:
        """As `rows`, with names. Labels that the model does not read may be new, and only group the rows."""
        rows = self.rows(X, env, **side)
        names = row_names(X, len(rows))
        if env is None:
            return Examined(rows, names, torch.zeros(len(rows), dtype=torch.long), ["all"])
        if "env" in self.labels:
            return Examined(rows, names, rows.env, self.labels["env"])
        return Examined(rows, names, *sorted_labels(labels_in(X, env), len(rows)))

    def values(self, X: Any, env: Any = None) -> np.ndarray:
        """The features of a table, in the user's units and in the order of training."""
        return as_rows(self._features(self._without_named(X, env)), "X", self.columns)[:]

    def _with_batch_covariates(self, rows: Rows) -> Rows:
        unseen = len(self.labels["domain"])
        codes = rows.get("domain") if "domain" in rows.tensors else torch.full((len(rows),), unseen)
        if count := int((codes == unseen).sum()):
            warn(
                f"{count:,} rows name no batch that fit saw, so they are taken to be from an average one, and their "
                "batch may move their factors. Pass domain=, or fit again with the new batches included."
            )
        return rows.having(covariates=self.side.with_batches(rows.given.get("covariates"), codes), domain=None)

    def _without_named(self, X: Any, env: Any, data: Any = None, measured: Any = None, **side: Any) -> Any:
        given = [env, *map(side.get, ("domain", "dose", "groups")), *named_columns(measured)]
        given += data.values() if isinstance(data, Mapping) else ()
        return without_columns(X, [name for name in given if isinstance(name, str) and name not in self.side.names])

    def _features(self, X: Any) -> Any:
        features = without_columns(X, self.side.names)
        return features if self.columns else by_position(features)

    def _standardized(self, X: Any, name: str) -> Rows:
        if self.image_shape:
            return Rows(x=self.scaling.observations(as_images(X, name, self.image_shape), name))
        given = self.side.read(X)
        X = self._features(X)
        values = (
            widened(X, name, self.columns, self.num_columns, self.split)
            if self.split
            else as_rows(X, name, self.columns)
        )
        if values.shape[1] != self.num_columns:
            raise ValueError(
                f"{name} has {values.shape[1]} features, but {self.title} is expecting "
                f"{self.num_columns} features as input. Pass the columns it was fitted on."
            )
        return Rows(x=self.scaling.observations(values, name), **given)

    def get_state(self) -> dict[str, Any]:
        return {**vars(self), "scaling": vars(self.scaling), "side": vars(self.side)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "DataSpec":
        return cls(**{**state, "scaling": Scaling(**state["scaling"]), "side": SideColumns(**state["side"])})
