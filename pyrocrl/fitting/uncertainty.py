"""The posterior of a representation's parameters, from a summary of the training rows that holds none of them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.posterior import Parameters
from pyrocrl.diagnostics.tolerances import FRAME_CONFIDENCE, MIN_FRAME_FIDELITY
from pyrocrl.geometry.linear import covariance
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.laplace import ParameterPosterior
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind
from pyrocrl.models.parameters import RefittedFrame
from pyrocrl.signatures import Interventions
from pyrocrl.signatures.combination import Combination
from pyrocrl.signatures.interventions.edges import probable_edges
from pyrocrl.signatures.interventions.posterior import ExperimentPosterior, World, label_moments
from pyrocrl.signatures.refits import standardize

# The draws behind tables, checks and queries.
_TABLE_DRAWS = 1000
_SHARP = "The experiments fix its direction"


def summarize(signatures: Combination, fit: Fit, sample: Rows) -> dict[str, Tensor]:
    """Reduce a ``sample`` of the factors ``x`` to the labels' moments under `Interventions`, or to refits' errors."""
    z = sample.first_view().get("x")
    summary = {"num_rows": torch.tensor(len(z)), "correlation": covariance(standardize(z)).double()}
    if isinstance(signatures.owner, Interventions):
        assert fit.record.error is not None
        return summary | label_moments(fit.model.prior, sample, fit.record.error)
    loc, scale = z.mean(0), z.std(0, correction=0).clamp_min(1e-12)
    with isolated(), torch.enable_grad():
        errors = signatures.frame_errors(sample.having(x=(sample.get("x") - loc) / scale))
    return summary | {"loc": loc, "scale": scale, "frame_errors": errors.double()}


class Uncertainty:
    """Under `Interventions` the frame, graph and responses are inferred jointly. Otherwise refits show the frame's."""

    def __init__(self, signatures: Combination, fit: Fit) -> None:
        assert fit.record.summary is not None
        self.signatures, self.prior, self.summary = signatures, fit.model.prior, fit.record.summary
        self.causal, self.evidence = isinstance(signatures.owner, Interventions), signatures.owner.found.evidence
        self.loc, self.scale = (
            getattr(self.prior.scm, name) if self.causal else self.summary[name] for name in ("loc", "scale")
        )

    @cached_property
    def experiments(self) -> ExperimentPosterior:
        return ExperimentPosterior(self.prior, self.summary, self.evidence)

    @cached_property
    def posterior(self) -> ParameterPosterior:
        with isolated():
            if self.causal:
                return ParameterPosterior(self.experiments)
            return ParameterPosterior(RefittedFrame(self.summary["frame_errors"], self.summary["correlation"]))

    def parameters(self, num_draws: int, method: str, num_chains: int) -> Parameters:
        """Draws in the units of the factors, as ArviZ's variables."""
        drawn, stats = self.posterior.draws(num_draws, method, num_chains)
        frames, names = (
            drawn["frame"].float() * self.scale / self.scale[:, None],
            np.array(self.signatures.names, object),
        )
        variables: dict[str, tuple[Sequence[str], Tensor]] = {"frame": (["fitted_factor", "factor"], frames)}
        coordinates = dict.fromkeys(("fitted_factor", "cause", "effect"), names)
        if self.causal:
            variables |= self._causal_variables(drawn)
            coordinates["experiment"] = export.storable(self.signatures.owner.setting.labels[1:])
        exported = {name: (["draw", *dims], values.numpy()) for name, (dims, values) in variables.items()}
        return Parameters(exported, coordinates, stats, (frames, self.loc - self.loc @ frames))

    @cached_property
    def drawn(self) -> dict[str, Tensor]:
        """In standardised units."""
        with isolated():
            return {name: values.double() for name, values in self.posterior.draws(_TABLE_DRAWS).values.items()}

    def frames(self) -> Tensor | None:
        """Draws of the map that corrects the centred factors, if there are several."""
        return self.drawn["frame"].float() * self.scale / self.scale[:, None] if len(self.scale) > 1 else None

    def worlds(self, num_draws: int) -> list[World]:
        return self.experiments.worlds(self.posterior.draws(num_draws).values)

    def checks(self) -> list[Check]:
        """Whether the experiments fix the direction of each factor that they identify without pinning it."""
        if not self.causal:
            return []
        pinned = (self.prior.kinds == Kind.HARD).any(0).numpy()
        if not len(asked := np.flatnonzero(self.evidence["identified"] & ~pinned)):
            return []
        spread, frames = self.summary["covariances"][0], self.drawn["frame"]
        correlations = (spread @ frames).diagonal(dim1=1, dim2=2) / spread.diagonal().sqrt()
        bounds, checks = correlations.quantile(1 - FRAME_CONFIDENCE, 0).tolist(), []
        for j in asked.tolist():
            name, advice = self.signatures.names[j], "Add rows or stronger experiments, or measure it on some rows."
            finding = f"The experiments leave the direction of {name} open: it may correlate at only {bounds[j]:.2f}."
            subject, limit = f"1 - correlation of {name}", 1 - MIN_FRAME_FIDELITY
            checks.append(Check(_SHARP, subject, 1 - bounds[j], limit, True, finding, advice, [j]))
        return checks

    @cached_property
    def edges(self) -> pd.DataFrame:
        names, chance = self.signatures.names, self.evidence["edge_probability"]
        if "parents" not in self.evidence:  # format 3 kept the probabilities of the graph's own edges only
            with isolated():
                chance = np.maximum(probable_edges(self.experiments.program).numpy() * (chance.T == 0), chance)
        cause, effect = np.nonzero(~np.eye(len(names), dtype=bool))
        pairs = {"cause": np.array(names, object)[cause], "effect": np.array(names, object)[effect]}
        summary = _summary(self._causal_variables(self.drawn)["edge_weight"][1][:, cause, effect], "weight")
        if self.evidence.get("programmes"):
            summary = {name: np.full(len(cause), np.nan) for name in summary}
        return pd.DataFrame({**pairs, "probability": chance[cause, effect], **summary})

    @cached_property
    def shifts(self) -> pd.DataFrame:
        labels, names = self.signatures.owner.setting.labels[1:], self.signatures.names
        entries = {"experiment": np.fromiter(labels, object).repeat(len(names)), "factor": names * len(labels)}
        summary = _summary(self._causal_variables(self.drawn)["shift"][1].flatten(1), "shift")
        return pd.DataFrame({**entries, "target": (self.prior.kinds[1:] > 0).flatten().numpy(), **summary})

    def _causal_variables(self, drawn: dict[str, Tensor]) -> dict[str, tuple[Sequence[str], Tensor]]:
        prior, acts = self.prior, self.prior.kinds.any(1)
        variables: dict[str, tuple[Sequence[str], Tensor]] = {
            "edge_weight": (["cause", "effect"], drawn["edge_weight"] * self.scale / self.scale[:, None]),
            "shift": (["experiment", "factor"], drawn["shift"][:, 1:] * self.scale),
            "efficacy": (["experiment"], drawn["efficacy"].where(acts, torch.nan)[:, 1:]),
        }
        if prior.curves is not None and (graded := acts & prior.curves.graded).any():
            for name in ("half_dose", "hill_slope"):
                variables[name] = (["experiment"], drawn[name].where(graded, torch.nan)[:, 1:])
        return variables


def _summary(draws: Tensor, name: str) -> dict[str, np.ndarray]:
    return dict(zip((name, "low", "high"), np.quantile(draws.numpy(), [0.5, 0.05, 0.95], axis=0), strict=True))
