"""The parts of a switching model, and the way from a user's sequences to the states that follow its regimes."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.dynamics.em import Priors
from pyrocrl.dynamics.fitting import Plan
from pyrocrl.dynamics.gaps import GapFiller
from pyrocrl.dynamics.steps import Steps
from pyrocrl.estimators.estimator import Estimator
from pyrocrl.estimators.step_coder import StepCoder
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.guides import EmptyGuide, SequenceGuide
from pyrocrl.io.sequences import SequenceData, read_sequences
from pyrocrl.io.stored import Observations, read
from pyrocrl.models.switching import LatentSwitchingModel, MarkovSwitching, SwitchingModel


class Loaded(NamedTuple):
    """Standardised steps, NaN where missing. ``observed`` masks their cells or, for frames, has one column."""

    x: Observations
    observed: Tensor
    lengths: Tensor
    names: list[Hashable]

    def first(self, count: int, lags: int) -> "Loaded":
        """About the first ``count`` steps, in sequences that are longer than ``lags``."""
        lengths = torch.minimum(self.lengths, count - self.lengths.cumsum(0) + self.lengths)
        lengths = lengths[lengths > lags]
        total = int(lengths.sum())
        return Loaded(self.x[:total], self.observed[:total], lengths, self.names[: len(lengths)])


class SequenceEstimator(Estimator):
    """Holds the programs of `pyrocrl.SwitchingDynamics`, which documents the options."""

    latent_dim: int | None
    num_regimes_: int
    num_regimes_evidence_: pd.DataFrame
    _sequence: Hashable | None
    _saved = (*Estimator._saved, "num_regimes_", "num_regimes_evidence_", "_sequence")

    @property
    def _plan(self) -> Plan:
        options = self._fitted_options
        return Plan(
            dim=options["latent_dim"] or self.n_features_in_,
            priors=Priors(
                None if options["shrinkage"] == "auto" else options["shrinkage"], options["expected_duration"]
            ),
            batch_size=options["batch_size"] or 1024,
            **{name: options[name] for name in ("lags", "dynamics", "degree", "covariance", "num_restarts")},
            **{name: options[name] for name in ("max_steps", "device", "progress", "n_jobs")},
        )

    @property
    def _prior(self) -> MarkovSwitching:
        self._check_fitted()
        return self.model_.prior

    def _build(self) -> None:
        self._make_parts()
        if self.latent_dim:
            self._coder._build()
        self._assemble(self._plan.untrained(self.num_regimes_))

    def _make_parts(self) -> None:
        self._fillers: Any = nn.ModuleDict({"states": GapFiller(self._plan.dim)})
        if self.latent_dim:
            self._coder = StepCoder(self._fitted_options, self._scaling, self.n_features_in_)
            if not self._scaling.image_shape:
                self._fillers["columns"] = GapFiller(self.n_features_in_)

    def _assemble(self, prior: MarkovSwitching) -> None:
        self.model_: Any = SwitchingModel(prior)
        self.guide_: Any = EmptyGuide()
        if self.latent_dim:
            steps = self._coder.model_
            self.model_ = LatentSwitchingModel(prior, steps.frame, steps.decoder, steps.likelihood)
            self.guide_ = SequenceGuide(self._coder.guide_)

    def _weights(self) -> nn.Module:
        return nn.ModuleDict({"model": self.model_, "guide": self.guide_, "fillers": self._fillers})

    def _load(self, sequences: Any, sequence: Hashable | None) -> Loaded:
        lags = self._prior.transitions.lags
        if sequence is None and isinstance(sequences, pd.DataFrame) and self._sequence in sequences.columns:
            sequence = self._sequence
        shape = self._scaling.image_shape or (self.n_features_in_,)
        return self._standardize(
            read_sequences(sequences, sequence, lags, getattr(self, "feature_names_in_", None), shape)
        )

    def _standardize(self, data: SequenceData) -> Loaded:
        present, lengths = torch.from_numpy(data.present), torch.tensor(data.lengths)
        if self._scaling.image_shape:  # a missing frame points at a neighbour, which is masked
            x = self._scaling.observations(data.values, "sequences")[(present.cumsum(0) - 1).clamp_min(0)]
            return Loaded(x, present[:, None], lengths, data.names)
        missing, cells = np.isnan(data.values), torch.full((len(present), self.n_features_in_), torch.nan).float()
        if len(data.values):
            known = read(self._scaling.observations(np.where(missing, self._scaling.centre, data.values), "sequences"))
            cells[present] = known.masked_fill(torch.from_numpy(missing), torch.nan)
        return Loaded(cells, ~cells.isnan(), lengths, data.names)

    def _encoder_input(self, data: Loaded) -> Observations:
        return data.x if self._scaling.image_shape else self._fillers["columns"](data.x, data.lengths).values

    def _raw_states(self, data: Loaded) -> Tensor:
        """The data or, for a latent state, each step's own estimate of it. NaN marks what is missing."""
        if not self.latent_dim:
            return read(data.x)
        return self._coder._encode(Rows(x=self._encoder_input(data))).masked_fill(
            ~data.observed.any(1, keepdim=True), torch.nan
        )

    def _codes(self, data: Loaded) -> Steps:
        """`_raw_states` with the gaps filled."""
        return self._fillers["states"](self._raw_states(data), data.lengths)

    @torch.no_grad()
    def _states(self, data: Loaded, look_ahead: bool = True) -> Steps:
        """`_codes`, improved by the sequence guide, which looks ahead."""
        steps = self._codes(data)
        if not (self.latent_dim and look_ahead):
            return steps
        return replace(steps, values=self.model_.frame(torch.cat([law.mean for law in self._code_dists(data, steps)])))

    def _code_dists(self, data: Loaded, steps: Steps | None = None) -> list[Any]:
        """The sequence guide's posterior over the codes of each sequence."""
        codes = self._in_code_units(self._codes(data) if steps is None else steps)
        parts = zip(*(part.split(data.lengths.tolist()) for part in codes), strict=True)
        return [self.guide_.code_dist(*part) for part in parts]

    @torch.no_grad()
    def _in_code_units(self, steps: Steps) -> tuple[Tensor, Tensor]:
        frame = self.model_.frame
        return frame.inverse(steps.values), steps.doubt @ frame.weight.inverse().square()

    def _windows(self, data: Loaded, steps: Steps, index: Tensor) -> Rows:
        """The steps in ``index``, ``(windows, steps)``, as the model and guide take them."""
        if not self.latent_dim:
            return steps.rows(index)
        code, doubt = (part.unflatten(0, index.shape) for part in self._in_code_units(steps.select(index)))
        x = data.x[index]
        return Rows(
            x=x.nan_to_num() if isinstance(x, Tensor) else x, observed=data.observed[index], doubt=doubt, code=code
        )
