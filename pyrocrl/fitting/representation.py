"""A fitted representation: its parts, how it reads later rows, and its state in a model file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import pyro
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.effects import top_columns
from pyrocrl.fitting.uncertainty import Uncertainty, summarize
from pyrocrl.inference.fit import Fit, Record
from pyrocrl.inference.laplace import NO_SAMPLE
from pyrocrl.inference.own_fit import OwnFit
from pyrocrl.io.arrays import listing
from pyrocrl.io.matrices import annotations
from pyrocrl.io.options import check_value
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec, Examined
from pyrocrl.io.stored import read
from pyrocrl.mixing.selection import make_mixing
from pyrocrl.models.sensors import Sensors
from pyrocrl.responses import tables
from pyrocrl.responses.means import Means
from pyrocrl.responses.predictor import Predictor
from pyrocrl.signatures import Interventions, Signature
from pyrocrl.signatures.changes import Changes
from pyrocrl.signatures.combination import Combination
from pyrocrl.signatures.inputs import check_combination, with_measured
from pyrocrl.signatures.interventions.queries import warn_if_mixed

_SIZES = (
    "latent_dim",
    "degree",
    "evidence",
    "nuisance_dim",
    "width",
    "leeway",
    "unrolled",
    "num_found",
    "readout_dim",
    "transfers",
)


@dataclass(frozen=True)
class Representation:
    """The ``builtin`` fit, in which the ``signatures`` found the factors, and any model of the user's ``own``.

    Where the domains' sensors differ, ``builtin`` is of calibrated rows, and ``sensed`` of the rows as they were read.
    """

    signatures: Combination
    builtin: Fit
    own: OwnFit | None = None
    sensed: Fit | None = None

    def __post_init__(self) -> None:
        for fit in filter(None, (self.builtin, self.sensed)):
            fit.model.names = self.names

    @property
    def fit(self) -> Fit:
        """The one that answers the user."""
        return self.own or self.sensed or self.builtin

    @property
    def names(self) -> list[str]:
        return self.signatures.names

    @property
    def weights(self) -> nn.ModuleDict:
        weights = self.builtin.weights
        if self.own is not None:
            weights["own"] = self.own.weights
        if self.sensors is not None:
            weights["sensors"] = self.sensors
        return weights

    @property
    def sensors(self) -> Sensors | None:
        return None if self.sensed is None else self.sensed.model.sensors

    @property
    def summary(self) -> Any:
        """What the SCM says, or ``None`` if there is none."""
        owner = self.signatures.owner
        return owner.summary(self.builtin.model.prior) if isinstance(owner, Interventions) else None

    def uncertainty(self, needed: bool = False) -> Uncertainty | None:
        """The posterior of the built-in model's parameters, or ``None`` for a fit of an earlier release."""
        self._summarize_released_rows()
        if self.builtin.record.summary is None:
            if needed:
                raise ValueError(NO_SAMPLE)
            return None
        return vars(self).setdefault("_uncertainty", Uncertainty(self.signatures, self.builtin))

    def predictor(self) -> Predictor:
        """What predicts responses. It learns from the conditions' means on first use."""
        if (means := self.builtin.record.responses) is None:
            raise ValueError("This model keeps no responses: it is of images, or of an earlier release. Refit a table.")
        return vars(self).setdefault(
            "_predictor", Predictor(self.builtin, Means.from_state(means), self.summary is not None)
        )

    @cached_property
    def response_evidence(self) -> pd.DataFrame:
        return tables.evidence(self.predictor())

    @property
    def hits(self) -> pd.DataFrame:
        return tables.hits(self.predictor(), self.summary and self.summary.experiments_)

    @property
    def similarity(self) -> pd.DataFrame:
        return tables.similarity(self.predictor())

    def top_columns(self, rows: Rows, z: Tensor, top: int) -> pd.DataFrame:
        """The columns that the rows' factors ``z`` move most, with intervals where the frame has a posterior."""
        uncertainty = self.uncertainty() if self.own is None else None
        frames = None if uncertainty is None else uncertainty.frames()
        names = self.signatures.names, self.fit.spec.column_names
        if not self.fit.spec.scaling.counts:
            return top_columns(*self.fit.response(rows), z, *names, top, frames)
        # A decoder of counts swings most in the abundant columns, whatever the factor, so they go by correlation.
        x, unit = self.builtin.guide.preparation(read(rows.x), **rows.given), z.std(0).clamp_min(1e-12)
        x = (x - x.nanmean(0)).nan_to_num()
        slopes = ((z - z.mean(0)) / unit.square()).T @ x / max(1, len(x) - 1)
        frames = None if frames is None else (frames.mT * (unit / unit[:, None]).square()).inverse()
        return top_columns(lambda moved: moved @ slopes, x.std(0), z, *names, top, frames)

    def examine(
        self,
        X: Any,
        env: Any = None,
        *,
        domain: Any = None,
        X_other: Any = None,
        data: Any = None,
        measured: Any = None,
        dose: Any = None,
        groups: Any = None,
        whole: bool = False,
        argument: str = "dose",
    ) -> Examined:
        """Read rows as in fitting. Under ``whole``, what the signatures read must be given, or be a known column."""
        spec, members, side = self.fit.spec, self.signatures.members, self.fit.spec.side
        if env is None and "domain" not in spec.labels and any(each.label == "domain" for each in members):
            env, domain = domain, None
        if whole:
            env = side.env if env is None and "env" in spec.labels else env
            domain = side.domain if domain is None else domain
            if env is None and any(each.label for each in members):
                raise ValueError(f"{spec.title}'s assumptions are about the labels. Call diagnose(X, env).")
            check_combination(members, env if "env" in spec.labels else None, domain, X_other)
        elif X_other is not None:
            check_combination(members, None, None, X_other)
        if unknown := [name for name in data or {} if self.own is None or name not in self.own.data]:
            raise ValueError(f"data has {listing(unknown)}, which fit was not given. Leave it out.")
        if measured is not None and not spec.measured:
            raise ValueError(
                "measured was not given to fit, so no factor bears its names. Leave it out, or fit with it."
            )
        columns = annotations(X)
        if whole and measured is None and columns is not None:
            measured = [name for name in side.measured if name in columns] or None
        named = {key: name for key, name in side.data.items() if columns is not None and name in columns}
        if dose is None and env is not None and spec.dosed:
            if columns is None or side.dose not in columns:
                raise ValueError(
                    f"fit was given doses, so labels need theirs. Pass {argument}=, or NaN for the full effect."
                )
            dose = side.dose
        dose = None if isinstance(self.signatures.owner, Changes) else dose
        data = {**named, **(data or {})}
        groups = side.groups if groups is None and columns is not None and side.groups in columns else groups
        more = {"X_other": X_other, "measured": measured, "data": data, "dose": dose, "groups": groups}
        examined = spec.examine(X, env, domain=domain, **more)
        if whole and "parts" in examined.rows.tensors:
            raise ValueError("env has combinations that fit did not see. Leave those rows out; score takes them.")
        return examined

    def held_factors(self, do: Mapping[str, float] | None, argument: str = "do") -> dict[int, float]:
        """The positions of the factors that a causal query names, with their values."""
        names = self.signatures.names
        if do is not None and not isinstance(do, Mapping):
            raise ValueError(f"do must map factor names to values, as in {{'z0': 1.5}}, got {do!r}.")
        if unknown := [name for name in do or {} if name not in names]:
            raise ValueError(
                f"{argument} names the unknown factor {unknown[0]!r}. The factors are {listing(names, 20)}."
            )
        held = {names.index(name): check_value(f"do[{name!r}]", value) for name, value in (do or {}).items()}
        if (summary := self.summary) is not None:
            warn_if_mixed(summary, held)
        return held

    def draw(self, num_rows: int, held: Mapping[int, float]) -> Tensor:
        """Draw factors from the prior. A user's model has one site for them all, so holding one moves no other."""
        if self.own is None:
            return self.signatures.owner.draw(self.builtin.model.prior, num_rows, held)
        with pyro.validation_enabled(False):
            z = self.own.simulate(self.own.blank(num_rows))[0]
        z[:, list(held)] = torch.tensor(list(held.values()))
        return z

    def _summarize_released_rows(self) -> None:
        """A file of format 3 holds the factors of training rows. They give way to their summary on first use."""
        if (record := self.builtin.record).sample is not None:
            record.summary, record.sample = summarize(self.signatures, self.builtin, Rows(**record.sample)), None

    def get_state(self) -> dict[str, Any]:
        self._summarize_released_rows()
        mixing = self.signatures.mixing
        return {
            "spec": mixing.spec.get_state(),
            "size": {
                **{name: getattr(mixing, name) for name in _SIZES},
                "decoder": mixing.decoder if isinstance(mixing.decoder, str) else None,
            },
            "signatures": self.signatures.get_state(),
            "record": vars(self.builtin.record),
            "refines": self.builtin.guide.refines,
            "sensor_rank": self.sensors and self.sensors.loadings.shape[1],
            "own": self.own and {"arrays": self.own.data, "history": self.own.record.history},
        }

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], signatures: Sequence[Signature], options: Mapping[str, Any]
    ) -> "Representation":
        """With untrained weights."""
        mixing = make_mixing(DataSpec.from_state(state["spec"]), options, **state["size"])
        combination = Combination(with_measured(signatures, bool(mixing.spec.measured)), mixing, options)
        combination.set_state(state["signatures"])
        fit = combination.build()
        fit.record, fit.guide.refines = Record(**state["record"]), state["refines"]
        if rank := state.get("sensor_rank"):
            sensors = Sensors(len(fit.spec.labels[fit.spec.sensor_label]), fit.spec.num_columns, rank)
            return cls(combination, fit, sensed=fit.with_sensors(sensors))
        if not state["own"]:
            return cls(combination, fit)
        own = OwnFit(fit, options["model"], options["guide"], state["own"]["arrays"])
        own.record.history = state["own"]["history"]
        return cls(combination, fit, own)
