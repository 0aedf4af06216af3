"""What a fitted `Interventional` reports and answers. Everything here is read from its prior."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.report import Picture
from pyrocrl.estimators.labelled import LabelledEstimator
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.arrays import as_matrix, as_tensor
from pyrocrl.io.matrices import as_rows, without_columns
from pyrocrl.io.options import check_level
from pyrocrl.io.stored import chunk_rows, chunks, read
from pyrocrl.models.interventions import InterventionalPrior, Kind
from pyrocrl.models.scm import LatentSCM
from pyrocrl.signatures.interventions.checks import assess_experiments
from pyrocrl.signatures.interventions.effects import Effect, adjusted_effect


class CausalQueries(LabelledEstimator):
    """The causal half of `pyrocrl.Interventional`."""

    mechanisms_: str
    _names: list[str]
    _identified: np.ndarray
    _edge_probability: np.ndarray
    _shear_covariance: np.ndarray
    _saved = (
        *LabelledEstimator._saved,
        "mechanisms_",
        "_names",
        "_identified",
        "_edge_probability",
        "_shear_covariance",
    )

    @property
    def scm_(self) -> LatentSCM:
        """The fitted mechanisms and noise, as a Pyro program with one site for each factor."""
        return self._prior.scm

    @property
    def graph_(self) -> nx.DiGraph:
        """The acyclic graph. Nodes carry ``identified``; edges carry ``probability``, and ``weight`` if linear."""
        graph, scm = self.scm_.graph(), self.scm_
        nx.set_node_attributes(graph, dict(zip(self._names, self._identified.tolist(), strict=True)), "identified")
        for i, j in scm.mechanisms.adjacency.nonzero().tolist():
            edge = graph.edges[self._names[i], self._names[j]]
            edge["probability"] = float(self._edge_probability[i, j])
            if self.mechanisms_ == "linear":
                edge["weight"] = (scm.mechanisms.weight[i, j] * scm.scale[j] / scm.scale[i]).item()
        return graph

    @property
    def targets_(self) -> dict[Hashable, list[str]]:
        """The factors that each experiment hit. For an imperfect one, the block that holds its target."""
        return {label: [self._names[j] for j in kinds.nonzero()] for label, kinds in self._experiments().items()}

    @property
    def kinds_(self) -> dict[Hashable, str]:
        """Each experiment's kind: "hard", "perfect", "imperfect", or "none" if it had no visible effect."""
        return {label: Kind(int(kinds.max())).name.lower() for label, kinds in self._experiments().items()}

    @property
    def values_(self) -> dict[Hashable, dict[str, float]]:
        """The value at which each hard experiment pinned its targets."""
        values = (self.scm_.loc + self.scm_.scale * self._prior.loc).tolist()
        pinned: dict[Hashable, dict[str, float]] = {}
        for code, j in (self._prior.kinds == Kind.HARD).nonzero().tolist():
            pinned.setdefault(self.environments_[code], {})[self._names[j]] = values[code][j]
        return pinned

    @property
    def blocks_(self) -> list[list[str]]:
        """The factors that are not identified singly, grouped by the experiments that hit them."""
        blocks: dict[tuple[int, ...], list[str]] = {}
        for kinds, name, identified in zip(self._prior.kinds.T, self._names, self._identified, strict=True):
            if not identified:
                blocks.setdefault(tuple(kinds.tolist()), []).append(name)
        return list(blocks.values())

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the factors' names: those given in ``targets``, and ``z0, z1, ...`` for the rest."""
        return np.array(self.scm_.names, dtype=object)

    def counterfactual(self, X: Any, do: Mapping[str, float], env: Any = None) -> np.ndarray:
        """Return what rows ``X`` would have been had the factors in ``do`` been held at those values.

        Each row keeps its own noise, in the factors and in the measurements. Give ``env`` for rows from experiments:
        a factor that a row's experiment had cut from its parents then stays where it was.
        """
        values, rows = self._held_factors(do), self._rows(X, env)
        z = self._encode(rows)
        held, levels = self._cut(rows), z.clone()
        for index, value in values.items():
            held[:, index], levels[:, index] = True, value
        with torch.no_grad():
            changed = self.scm_.counterfactual(z, held, levels)
        if self._scaling.image_shape or self._scaling.bounded:
            size = chunk_rows(self.n_features_in_)
            parts = zip(chunks(rows.x), z.split(size), changed.split(size), strict=True)
            return np.concatenate([self._redraw(*part) for part in parts])
        if self._scaling.counts:  # a count keeps its ratio to its rate
            x = read(rows.x)
            before, after = (self.model_.decode(part, x, **rows.given).detach() for part in (z, changed))
            return (x * after / before).double().numpy()
        features = without_columns(X, [*self._side.names, *([env] if isinstance(env, str) else [])])
        difference = (self._decode(changed) - self._decode(z)).numpy() * self._scaling.spread
        return as_rows(features, "X", getattr(self, "feature_names_in_", None))[:] + difference

    def effect(self, X: Any, outcome: Any, factor: str, env: Any = None, *, level: float = 0.9) -> Effect:
        """Estimate the total effect of one unit of ``factor`` on ``outcome``, a number measured for each row of ``X``.

        Adjusts for every factor that ``factor`` does not cause. Assumes that the outcome causes no factor, and shares
        no cause with ``factor`` beyond the factors. The interval allows for sampling and for the frame's uncertainty,
        not for a wrong graph. With ``env``, rows whose experiment hit a descendant of ``factor`` are left out.
        """
        index, rows = self._factor_index(factor, "factor"), self._rows(X, env)
        y = as_matrix(outcome, "outcome", vector_is_column=True)
        if y.shape != (len(rows), 1):
            raise ValueError(f"outcome must hold one number for each of {len(rows)} rows, got shape {y.shape}.")
        check_level(level)
        self._warn_if_mixed([index])
        caused = nx.descendants(self.graph_, factor)
        adjust = {j: name for j, name in enumerate(self._names) if j != index and name not in caused}
        keep = torch.ones(len(y), dtype=torch.bool)
        if env is not None:
            keep = ~self._prior.kinds[:, [self._names.index(name) for name in caused]].any(1)[rows.env]
        if keep.sum() < len(self._names) + 10:
            raise ValueError(f"effect needs at least {len(self._names) + 10} usable rows, got {int(keep.sum())}.")
        # Dividing the outcome by the scale puts the estimate in the units that transform returns.
        z, scale = self.scm_.standardize(self._encode(rows[keep])).double(), float(self.scm_.scale[index])
        with isolated():
            shears = torch.from_numpy(self._shear_covariance)
            return adjusted_effect(z, as_tensor(y[:, 0], float)[keep] / scale, index, adjust, shears, level)

    @property
    def _prior(self) -> InterventionalPrior:
        self._check_fitted()
        return self.model_.prior

    def _assess(self, rows: Rows, held: Tensor) -> Assessment:
        return assess_experiments(
            self._factors(rows), rows.env, self._prior, list(self._identified), self.environments_
        )

    def _pictures(self, sample: pd.DataFrame, labels: np.ndarray) -> list[Picture]:
        shifts = {"Z": sample, "env": labels, "control": self.environments_[0], "targets": self.targets_}
        return [
            ("The graph, from causes on the left. Grey factors are mixtures.", "graph", {"model": self.graph_}),
            ("How far each experiment moves each factor. Its targets are outlined.", "environment_shifts", shifts),
        ]

    def _experiments(self) -> dict[Hashable, Tensor]:
        kinds = self._prior.kinds
        return dict(zip(self.environments_[1:], kinds[1:], strict=True))

    def _redraw(self, x: Tensor, z: Tensor, changed: Tensor) -> np.ndarray:
        """Where a pixel changes, its residual belongs to what was drawn there, and would stay behind as a ghost."""
        before, after = self._decode(z), self._decode(changed)
        kept = (1 - 10 * (after - before).abs()).clamp_min(0)
        return self._scaling.restore((after + kept * (x - before)).clamp(0, 1))

    def _cut(self, rows: Rows) -> Tensor:
        kinds = self._prior.kinds[rows.env if "env" in rows.tensors else torch.zeros(len(rows), dtype=torch.long)]
        return (kinds == Kind.HARD) | (kinds == Kind.PERFECT)

    def _held_factors(self, do: Mapping[str, float] | None) -> dict[int, float]:
        held = super()._held_factors(do)
        self._warn_if_mixed(list(held))
        return held

    def _sample_factors(self, n: int, held: Mapping[int, float]) -> Tensor:
        return self.scm_(n, {self._names[index]: value for index, value in held.items()})

    def _warn_if_mixed(self, indices: list[int]) -> None:
        for index in indices:
            if not self._identified[index]:
                message = f"{self._names[index]!r} is a mixture of factors (see blocks_), so this is no causal answer."
                warnings.warn(message, stacklevel=3)
