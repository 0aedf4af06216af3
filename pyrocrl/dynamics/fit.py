"""A switching model and its guide, and the way from a user's sequences to the states that follow its regimes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.dynamics.em import Priors
from pyrocrl.dynamics.fitting import STUDENT_DF, Plan
from pyrocrl.dynamics.gaps import GapFiller
from pyrocrl.dynamics.options import least_lags
from pyrocrl.dynamics.own import OwnTransitions, own_options
from pyrocrl.dynamics.steps import Steps
from pyrocrl.dynamics.subjects import Population
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.fit import Fit, Record
from pyrocrl.inference.guides import EmptyGuide, SequenceGuide
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.training import evaluate
from pyrocrl.io.recordings import Layout, Recordings
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import Observations, read
from pyrocrl.mixing.selection import make_mixing
from pyrocrl.models.switching import LatentSwitchingModel, MarkovSwitching, SwitchingModel, TemperedSwitching
from pyrocrl.models.transitions import Transitions
from pyrocrl.models.windows import WindowSwitching
from pyrocrl.signatures import Factors, Identification, Signature
from pyrocrl.signatures.canonical import canonical_blocks
from pyrocrl.signatures.combination import Combination

_FORM = ("lags", "degree", "hidden_dim", "covariance", "covariate_dim", "df", "resolution")


class Loaded(NamedTuple):
    """Standardised steps, NaN where missing. ``observed`` masks their cells or, for frames, has one column.

    ``known`` is what else `Steps` hold of each step.
    """

    x: Observations
    observed: Tensor
    lengths: Tensor
    known: dict[str, Any]
    source: Recordings

    @property
    def names(self) -> list[Hashable]:
        return self.source.steps.names[: len(self.lengths)]

    def first(self, count: int, lags: int) -> "Loaded":
        """About the first ``count`` steps, in sequences that are longer than ``lags``."""
        lengths = torch.minimum(self.lengths, count - self.lengths.cumsum(0) + self.lengths)
        lengths = lengths[: max(1, int((lengths > 0).sum()) - int(lengths[lengths > 0][-1] <= lags))]
        total = int(lengths.sum())
        known = {name: part[:total] for name, part in self.known.items()}
        return Loaded(self.x[:total], self.observed[:total], lengths, known, self.source)

    def apart(self, values: Tensor | np.ndarray) -> list[np.ndarray]:
        """For each sequence, the values at the steps that the user gave."""
        ends = np.cumsum([len(index) for index in self.source.indexes])
        return np.split(np.asarray(values)[self.source.rows], ends[:-1])

    def cells(self, rows: Tensor) -> Tensor:
        return read(self.x[rows]).masked_fill(~self.observed[rows], torch.nan)


class _Regimes(Signature):
    """The regimes as evidence on single steps. ``train_flow`` is given the flow and every step's code, in order."""

    holds_encoder = True

    def __init__(self, train_flow: Callable[[Flow, Tensor], None] | None = None) -> None:
        self.train_flow = train_flow

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        return self.guess(codes, rows)

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        return Identification(torch.eye(codes.shape[1]), [range(codes.shape[1])])

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        return canonical_blocks(factors.z, factors.rows.x, self.setting.latent_dim)

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        assert self.train_flow is not None
        self.train_flow(flow, codes.code)


@dataclass
class Regimes:
    """What fitting found, beside the weights.

    Attributes
    ----------
    evidence, candidates, time_scales
        The candidates for their number, for the law of a step, and for regimes that last.
    strengths
        Those of their edges, (regimes, lags, causes, effects).
    names
        The labels that name the first of them.
    agreement
        How well refits found each.
    temperatures
        Where they were made to last, those of `TemperedSwitching`.
    offsets, gains
        The calibration of the subjects in training.
    """

    count: int = 0
    evidence: pd.DataFrame | None = None
    strengths: np.ndarray | None = None
    names: list[Hashable] = field(default_factory=list)
    time_scales: pd.DataFrame | None = None
    agreement: Tensor | None = None
    offsets: pd.DataFrame | None = None
    gains: pd.DataFrame | None = None
    candidates: pd.DataFrame | None = None
    temperatures: Sequence[float] | None = None


class SequenceFit:
    """The programs of `pyrocrl.SwitchingDynamics`. Under a latent state, ``coder`` is the `Fit` of single steps.

    A ``segmenter``, if there is one, is the law of levels or windows by which regimes that last were searched for.
    """

    model: Any
    guide: Any
    coder: Fit
    segmenter: SwitchingModel | None = None
    population: Population | None = None

    def __init__(self, spec: DataSpec, options: Mapping[str, Any], layout: Layout) -> None:
        self.spec, self.layout, self.latent_dim = spec, layout, options["latent_dim"]
        self.least_lags = least_lags(options)
        self.record, self.regimes = Record(), Regimes()
        self.plan = Plan(
            dim=self.latent_dim or spec.num_columns,
            priors=Priors(
                None if options["shrinkage"] == "auto" else options["shrinkage"], duration=options["expected_duration"]
            ),
            batch_size=options["batch_size"] or 1024,
            lags=self.least_lags,
            covariate_dim=len(layout.covariates),
            df=STUDENT_DF if options["likelihood"] == "student_t" and not self.latent_dim else None,
            **{name: options[name] for name in ("dynamics", "degree", "covariance", "num_restarts")},
            **{name: options[name] for name in ("max_steps", "device", "progress", "n_jobs")},
        )
        self.fillers: Any = nn.ModuleDict({"states": GapFiller(self.plan.dim)})
        if self.latent_dim:
            self.mixing = make_mixing(spec, options, self.latent_dim, options["degree"], steps=True)
            if not (spec.image_shape or spec.scaling.counts):
                self.fillers["columns"] = GapFiller(spec.num_columns)

    def step_signature(self, options: Mapping[str, Any], train_flow: Any = None) -> Combination:
        return Combination([_Regimes(train_flow)], self.mixing, options)

    def assemble(self, prior: MarkovSwitching, segmenter: MarkovSwitching | None = None) -> None:
        self.plan = replace(self.plan, lags=prior.transitions.lags, df=prior.transitions.df)
        self.segmenter = None if segmenter is None else SwitchingModel(segmenter)
        self.model, self.guide = SwitchingModel(prior), EmptyGuide()
        if self.latent_dim:
            steps = self.coder.model
            self.model = LatentSwitchingModel(prior, steps.frame, steps.decoder, steps.likelihood)
            self.guide = SequenceGuide(self.coder.guide)

    @property
    def prior(self) -> MarkovSwitching:
        return self.model.prior

    @property
    def summary(self) -> MarkovSwitching:
        """The law under which the regimes were searched for."""
        return self.prior if self.segmenter is None else self.segmenter.prior

    @property
    def finder(self) -> MarkovSwitching:
        """The law under which regimes are inferred. In files of formats 3 and 4 a segmenter does that alone."""
        temperatures = self.regimes.temperatures
        return self.summary if temperatures is None else TemperedSwitching(self.prior, self.summary, temperatures)

    @property
    def weights(self) -> nn.Module:
        parts = {"model": self.model, "guide": self.guide, "fillers": self.fillers, "segmenter": self.segmenter}
        return nn.ModuleDict({name: part for name, part in parts.items() if part is not None})

    @property
    def state_names(self) -> list[str]:
        """The variables that follow the regimes: the data's columns, or the latent state's."""
        if not self.latent_dim and self.spec.columns:
            return self.spec.columns
        return [f"{'z' if self.latent_dim else 'x'}{index}" for index in range(self.plan.dim)]

    @property
    def regime_labels(self) -> list[Hashable]:
        """The user's labels as they were given, and then a name for each further regime."""
        return [*self.regimes.names, *(f"regime {k}" for k in range(len(self.regimes.names), self.regimes.count))]

    @property
    def regime_names(self) -> list[str]:
        return list(map(str, self.regime_labels))

    def get_state(self) -> dict[str, Any]:
        programs = [self.prior] + [self.summary] * (self.segmenter is not None)
        return {
            "spec": self.spec.get_state(),
            "record": vars(self.record),
            "regimes": vars(self.regimes),
            "layout": vars(self.layout),
            "latent_dim": self.latent_dim,
            "forms": [
                {"stages": each.stages, **{name: getattr(each.transitions, name) for name in _FORM}}
                for each in programs
            ],
            "window": [last.size, *last.axes.shape] if isinstance(last := self.summary, WindowSwitching) else None,
            "population": None if self.population is None else vars(self.population),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], options: Mapping[str, Any]) -> "SequenceFit":
        """With untrained weights. Formats 1 and 2 hold the options' own form, and only the column ``sequence``."""
        layout = Layout(**state["layout"]) if "layout" in state else Layout(state["sequence"])
        options = {**options, "latent_dim": state.get("latent_dim", options["latent_dim"])}
        spec = DataSpec.from_state(state["spec"])
        if options["model"] is not None:
            options = own_options(options, spec.num_columns, len(layout.covariates))
        fit = cls(spec, options, layout)
        fit.record, fit.regimes = Record(**state["record"]), Regimes(**state["regimes"])
        fit.population = Population(**state["population"]) if state.get("population") else None
        if fit.latent_dim:
            fit.coder = fit.step_signature(options).build()
        programs: list[MarkovSwitching] = []
        for form in state.get("forms", ()):
            fields = {name: form[name] for name in _FORM}
            if programs and state.get("window"):
                size, num_features, dim = state["window"]
                programs.append(WindowSwitching(Transitions(fit.regimes.count, dim, **fields), size, num_features))
            else:
                programs.append(MarkovSwitching(Transitions(fit.regimes.count, fit.plan.dim, **fields), form["stages"]))
        if options["model"] is not None:
            programs[0].transitions = OwnTransitions(programs[0].transitions, options["model"])
        fit.assemble(*programs or [fit.plan.untrained(fit.regimes.count)])
        return fit

    def load(self, sequences: Any, sequence: Hashable | None, only_past: bool = False) -> Loaded:
        """A sequence needs a step beyond its lags, unless it is ``only_past`` to a forecast."""
        shape, lags = self.spec.image_shape or (self.spec.num_columns,), max(0, self.least_lags - only_past)
        return self.standardize(self.layout.read(sequences, sequence, lags, self.spec.columns, shape))

    def standardize(self, given: Recordings) -> Loaded:
        data, scaling = given.steps, self.spec.scaling
        present, lengths = torch.from_numpy(data.present), torch.tensor(data.lengths)
        known = {
            "subjects": torch.from_numpy(pd.factorize(pd.Series(given.subjects, dtype=object))[0]).repeat_interleave(
                lengths
            )
        }
        if given.covariates is not None:
            known["covariates"] = torch.from_numpy(given.covariates).float()
        if given.labels is not None:
            known["labels"] = torch.from_numpy(pd.Index(self.regimes.names, object).get_indexer(given.labels))
        if scaling.image_shape:  # a missing frame points at a neighbour, which is masked
            x = scaling.observations(data.values, "sequences")[(present.cumsum(0) - 1).clamp_min(0)]
            return Loaded(x, present[:, None], lengths, known, given)
        missing, cells = np.isnan(data.values), torch.full((len(present), self.spec.num_columns), torch.nan).float()
        if len(data.values):
            values = read(scaling.observations(np.where(missing, scaling.centre, data.values), "sequences"))
            cells[present] = values.masked_fill(torch.from_numpy(missing), torch.nan)
        return Loaded(cells, ~cells.isnan(), lengths, known, given)

    def encoder_input(self, data: Loaded) -> Observations:
        return self.fillers["columns"](data.x, data.lengths).values if "columns" in self.fillers else data.x

    def raw_states(self, data: Loaded) -> Tensor:
        """The data or, for a latent state, each step's own estimate of it. NaN marks what is missing."""
        if not self.latent_dim:
            return read(data.x)
        states = self.coder.transform(Rows(x=self.encoder_input(data)))
        return states.masked_fill(~data.observed.any(1, keepdim=True), torch.nan)

    def codes(self, data: Loaded) -> Steps:
        """`raw_states` with the gaps filled, and the subjects calibrated."""
        steps = replace(self.fillers["states"](self.raw_states(data), data.lengths), **data.known)
        return steps if self.population is None else self.population.calibrate(steps, self.summary)

    @torch.no_grad()
    def states(self, data: Loaded, look_ahead: bool = True) -> Steps:
        """`codes`, improved by the sequence guide, which looks ahead."""
        steps = self.codes(data)
        if not (self.latent_dim and look_ahead):
            return replace(steps, look_ahead=look_ahead)
        return replace(steps, values=self.model.frame(torch.cat([law.mean for law in self.code_dists(data, steps)])))

    def code_dists(self, data: Loaded, steps: Steps | None = None) -> list[Any]:
        """The sequence guide's posterior over the codes of each sequence."""
        codes = self._in_code_units(self.codes(data) if steps is None else steps)
        parts = zip(*(part.split(data.lengths.tolist()) for part in codes), strict=True)
        return [self.guide.code_dist(*part) for part in parts]

    def windows(self, data: Loaded, steps: Steps, index: Tensor) -> Rows:
        """The steps in ``index``, ``(windows, steps)``, as the model and guide take them."""
        if not self.latent_dim:
            return steps.rows(index)
        code, doubt = (part.unflatten(0, index.shape) for part in self._in_code_units(steps.select(index)))
        x = data.x[index]
        x = x.nan_to_num() if isinstance(x, Tensor) else x
        return steps.rows(index).having(x=x, observed=data.observed[index], doubt=doubt, code=code)

    def emit(self, states: Tensor) -> np.ndarray:
        """Draw an observation of each state, in the data's units."""
        return self.spec.scaling.restore(self.coder.emit(states) if self.latent_dim else states)

    def likelihood(self, data: Loaded) -> tuple[float, int]:
        """The total log-likelihood, or ELBO, in the data's units, and the number of steps that it covers."""
        codes = self.codes(data)
        if self.latent_dim:
            parts, scored = torch.arange(len(codes)).split(data.lengths.tolist()), data.observed
            with isolated():
                objective = PenalizedELBO(self.model, self.guide)
                batches = (self.windows(data, codes, part[None]) for part in parts)
                total = sum(evaluate(objective, rows, seed)["elbo"] for seed, rows in enumerate(batches))
        else:
            total, scored = float(codes.posterior(self.prior).log_likelihood.sum()), codes.scored(self.plan.lags)
            total -= float(codes.log_gains(self.plan.lags).sum())
        return total - self.spec.scaling.log_volume_of(scored.sum(0).numpy()), int(scored.any(1).sum())

    @torch.no_grad()
    def _in_code_units(self, steps: Steps) -> tuple[Tensor, Tensor]:
        frame = self.model.frame
        return frame.inverse(steps.values), steps.doubt @ frame.weight.inverse().square()
