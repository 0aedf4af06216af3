"""What a fitted interventional prior says, under the names of the estimator's attributes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
from torch import Tensor

from pyrocrl.models.interventions import InterventionalPrior, Kind
from pyrocrl.models.scm import LatentSCM


def unsettled_blocks(kinds: Tensor, identified: np.ndarray) -> list[list[int]]:
    """Group the factors that are not ``identified`` singly by the experiments that hit them."""
    blocks: dict[tuple[int, ...], list[int]] = {}
    for j in np.flatnonzero(~identified).tolist():
        blocks.setdefault(tuple(kinds[:, j].tolist()), []).append(j)
    return list(blocks.values())


@dataclass(frozen=True)
class Summary:
    """`pyrocrl.signatures.Interventions` documents the attributes. ``labels[0]`` is the control."""

    prior: InterventionalPrior
    labels: Sequence[Hashable]
    identified: np.ndarray
    evidence: Mapping[str, Any]

    @property
    def scm_(self) -> LatentSCM:
        return self.prior.scm

    @property
    def graph_(self) -> nx.DiGraph:
        graph, scm = self.scm_.graph(), self.scm_
        nx.set_node_attributes(graph, dict(zip(scm.names, self.identified.tolist(), strict=True)), "identified")
        for i, j in scm.mechanisms.adjacency.nonzero().tolist():
            edge = graph.edges[scm.names[i], scm.names[j]]
            edge["probability"] = float(self.evidence["edge_probability"][i, j])
            if self.evidence["mechanisms_"] == "linear":
                edge["weight"] = (scm.mechanisms.weight[i, j] * scm.scale[j] / scm.scale[i]).item()
        return graph

    @property
    def targets_(self) -> dict[Hashable, list[str]]:
        return {label: [self.scm_.names[j] for j in kinds.nonzero()] for label, kinds in self._experiments().items()}

    @property
    def kinds_(self) -> dict[Hashable, str]:
        return {label: Kind(int(kinds.max())).name.lower() for label, kinds in self._experiments().items()}

    @property
    def values_(self) -> dict[Hashable, dict[str, float]]:
        values = (self.scm_.loc + self.scm_.scale * self.prior.loc).tolist()
        pinned: dict[Hashable, dict[str, float]] = {}
        for code, j in (self.prior.kinds == Kind.HARD).nonzero().tolist():
            pinned.setdefault(self.labels[code], {})[self.scm_.names[j]] = values[code][j]
        return pinned

    @property
    def blocks_(self) -> list[list[str]]:
        return [[self.scm_.names[j] for j in block] for block in unsettled_blocks(self.prior.kinds, self.identified)]

    def _experiments(self) -> dict[Hashable, Tensor]:
        return dict(zip(self.labels[1:], self.prior.kinds[1:], strict=True))
