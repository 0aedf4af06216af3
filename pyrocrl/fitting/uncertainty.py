"""The posterior of a representation's parameters, worked out on first use from the sample that the fit kept."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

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
from pyrocrl.inference.parameters import ParameterPosterior
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind
from pyrocrl.models.linear_experiments import LinearExperiments
from pyrocrl.models.parameters import RefittedFrame
from pyrocrl.signatures import Interventions
from pyrocrl.signatures.combination import Combination
from pyrocrl.signatures.interventions.edges import edge_probabilities
from pyrocrl.signatures.interventions.posterior import World, parameter_model, world_of
from pyrocrl.signatures.refits import standardize

_TABLE_DRAWS = 1000
# A curved decoder that is fitted to noisy codes tilts each factor by about this share of its noise, at any size.
_SYSTEMATIC_SHARE = 0.35
_SHARP = "The experiments fix its direction"


class Uncertainty:
    """Under `Interventions` the frame, graph and responses are inferred jointly. Otherwise refits show the frame's."""

    def __init__(self, signatures: Combination, fit: Fit) -> None:
        assert fit.record.sample is not None
        assert fit.record.error is not None
        self.error = fit.record.error
        self.signatures, self.fit, self.sample = signatures, fit, Rows(**fit.record.sample)
        self.causal = isinstance(signatures.owner, Interventions)

    @cached_property
    def posterior(self) -> ParameterPosterior:
        with isolated():
            if self.causal:
                evidence = self.signatures.owner.found.evidence
                return ParameterPosterior(parameter_model(self.fit.model.prior, self.sample, self.error, evidence))
            loc, scale = self._units
            rows = self.sample.having(x=(self.sample.get("x") - loc) / scale)
            with torch.enable_grad():
                errors = self.signatures.frame_errors(rows).double()
            return ParameterPosterior(
                RefittedFrame(errors, covariance(standardize(rows.first_view().get("x"))).double())
            )

    def parameters(self, num_draws: int, method: str, num_chains: int) -> Parameters:
        """Draws in the units of the factors, as ArviZ's variables."""
        (loc, scale), (drawn, stats) = self._units, self.posterior.draws(num_draws, method, num_chains)
        frames, mixing = drawn["frame"].float(), self.signatures.mixing
        if mixing.degree > 1 or mixing.decoder != "polynomial":
            noise = (self.error.diagonal().sqrt() / scale).expand_as(frames)
            frames = frames + _SYSTEMATIC_SHARE * noise * torch.randn_like(frames) * (1 - torch.eye(len(scale)))
        frames, names = frames * scale / scale[:, None], np.array(self.signatures.names, object)
        variables: dict[str, tuple[Sequence[str], Tensor]] = {"frame": (["fitted_factor", "factor"], frames)}
        coordinates = dict.fromkeys(("fitted_factor", "cause", "effect"), names)
        if self.causal:
            variables |= self._causal_variables(drawn)
            coordinates["experiment"] = export.storable(self.signatures.owner.setting.labels[1:])
        exported = {name: (["draw", *dims], values.numpy()) for name, (dims, values) in variables.items()}
        return Parameters(exported, coordinates, stats, (frames, loc - loc @ frames))

    @cached_property
    def drawn(self) -> dict[str, Tensor]:
        """The draws behind tables, checks and queries, in standardised units."""
        with isolated():
            return self.posterior.draws(_TABLE_DRAWS).values

    def frames(self) -> Tensor | None:
        """Draws of the map that corrects the centred factors, if there are several."""
        scale = self._units[1]
        return self.drawn["frame"].float() * scale / scale[:, None] if len(scale) > 1 else None

    def worlds(self, num_draws: int) -> Iterator[World]:
        model, drawn = self.posterior.model, self.posterior.draws(num_draws).values
        for index in range(num_draws):
            yield world_of(
                self.fit.model.prior, model.derived(model.start()), {name: drawn[name][index] for name in drawn}
            )

    def checks(self) -> list[Check]:
        """Whether the experiments fix the direction of each factor that they identify without pinning it."""
        if not self.causal:
            return []
        pinned = (self.fit.model.prior.kinds == Kind.HARD).any(0).numpy()
        if not len(asked := np.flatnonzero(self.signatures.owner.found.evidence["identified"] & ~pinned)):
            return []
        spread = covariance((self.sample.get("x") / self._units[1]).double())
        shared = spread @ (frames := self.drawn["frame"])
        correlations = shared.diagonal(dim1=1, dim2=2) / (spread.diagonal() * (frames * shared).sum(1)).sqrt()
        bounds, checks = correlations.quantile(1 - FRAME_CONFIDENCE, 0).tolist(), []
        for j in asked.tolist():
            name, advice = self.signatures.names[j], "Add rows or stronger experiments, or measure it on some rows."
            finding = f"The experiments leave the direction of {name} open: it may correlate at only {bounds[j]:.2f}."
            checks.append(
                Check(
                    _SHARP,
                    f"1 - correlation of {name}",
                    1 - bounds[j],
                    1 - MIN_FRAME_FIDELITY,
                    True,
                    finding,
                    advice,
                    [j],
                )
            )
        return checks

    @cached_property
    def edges(self) -> pd.DataFrame:
        model, normal, names = self.posterior.model, self.posterior.normal, self.signatures.names
        assert isinstance(model, LinearExperiments)
        chosen, allowed = self.posterior.potential.sites(torch.arange(len(normal.mode))), model.sites["weight"].free
        graph, evidence = self.fit.model.prior.scm.mechanisms.adjacency.numpy(), self.signatures.owner.found.evidence
        place = chosen.get("weight", torch.zeros(0, dtype=torch.long))
        root = normal.root[normal.slot[place]]
        moments = normal.mode[place].numpy(), (root @ root.T).numpy()
        chance = edge_probabilities(*moments, allowed.numpy(), evidence["required"].numpy(), graph)
        if evidence["mechanisms_"] == "neural":  # an edge may be curved, and have no slope on the whole
            chance = np.maximum(chance * ~graph.T, evidence["edge_probability"])
        cause, effect = np.nonzero(~np.eye(len(names), dtype=bool))
        pairs = {"cause": np.array(names, object)[cause], "effect": np.array(names, object)[effect]}
        summary = _summary(self._causal_variables(self.drawn)["edge_weight"][1][:, cause, effect], "weight")
        return pd.DataFrame({**pairs, "probability": chance[cause, effect], **summary})

    @cached_property
    def shifts(self) -> pd.DataFrame:
        labels, names = self.signatures.owner.setting.labels[1:], self.signatures.names
        cells = {"experiment": np.fromiter(labels, object).repeat(len(names)), "factor": names * len(labels)}
        target = (self.fit.model.prior.kinds[1:] > 0).flatten().numpy()
        summary = _summary(self._causal_variables(self.drawn)["shift"][1].flatten(1), "shift")
        return pd.DataFrame({**cells, "target": target, **summary})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}

    @property
    def _units(self) -> tuple[Tensor, Tensor]:
        if self.causal:
            return self.fit.model.prior.scm.loc, self.fit.model.prior.scm.scale
        z = self.sample.first_view().get("x")
        return z.mean(0), z.std(0, correction=0).clamp_min(1e-12)

    def _causal_variables(self, drawn: dict[str, Tensor]) -> dict[str, tuple[Sequence[str], Tensor]]:
        model, scale, acts = self.posterior.model, self._units[1], self.fit.model.prior.kinds.any(1)
        assert isinstance(model, LinearExperiments)
        variables: dict[str, tuple[Sequence[str], Tensor]] = {
            "edge_weight": (["cause", "effect"], drawn["edge_weight"] * scale / scale[:, None]),
            "shift": (["experiment", "factor"], drawn["shift"][:, 1:] * scale),
            "efficacy": (["experiment"], drawn["efficacy"].where(acts, torch.nan)[:, 1:]),
        }
        if (graded := model.sites["log_half"].free).any():
            for name in ("half_dose", "hill_slope"):
                variables[name] = (["experiment"], drawn[name].where(graded, torch.nan)[:, 1:])
        return variables


def _summary(draws: Tensor, name: str) -> dict[str, np.ndarray]:
    return dict(zip((name, "low", "high"), np.quantile(draws.numpy(), [0.5, 0.05, 0.95], axis=0), strict=True))
