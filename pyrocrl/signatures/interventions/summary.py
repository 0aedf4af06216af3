"""What a fitted interventional prior says: the estimator's attributes, and what `fit` warns of."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import needed_rows
from pyrocrl.models.equations import Kind, main_targets, prevailing
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.models.scm import LatentSCM
from pyrocrl.signatures.interventions.checks import IF_PERFECT, PROGRAMME, PROGRAMMES, TO_SETTLE
from pyrocrl.signatures.interventions.declared import Knowledge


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
    ancestral: np.ndarray
    evidence: Mapping[str, Any]

    @property
    def scm_(self) -> LatentSCM:
        return self.prior.scm

    @property
    def graph_(self) -> nx.DiGraph:
        graph, scm = self.scm_.graph(), self.scm_
        nx.set_node_attributes(graph, dict(zip(scm.names, self.identified.tolist(), strict=True)), "identified")
        chances = self.evidence["edge_probability"]
        mixed = {scm.names[j] for j in np.flatnonzero(self.ancestral)}
        for i, j in scm.mechanisms.adjacency.nonzero().tolist():
            edge = graph.edges[scm.names[i], scm.names[j]]
            between = nx.descendants(graph, scm.names[i]) & nx.ancestors(graph, scm.names[j])
            edge["direct"] = not (between and mixed & {*between, scm.names[j]})
            edge["probability"] = float(self.evidence["edge_probability"][i, j])
            edge["fdr"] = float(1 - chances[chances >= chances[i, j]].mean())
            if self.evidence["mechanisms_"] == "linear":
                edge["weight"] = (scm.mechanisms.weight[i, j] * scm.scale[j] / scm.scale[i]).item()
        return graph

    @property
    def targets_(self) -> dict[Hashable, list[str]]:
        return {label: [self.scm_.names[j] for j in kinds.nonzero()] for label, kinds in self._experiments().items()}

    @property
    def kinds_(self) -> dict[Hashable, str]:
        kinds = prevailing(self.prior.kinds, 1).tolist()
        return {label: Kind(kind).name.lower() for label, kind in zip(self.labels[1:], kinds[1:], strict=True)}

    @property
    def target_probabilities_(self) -> pd.DataFrame:
        hit = (self.prior.kinds > 0).numpy()
        chance = self.evidence.get("target_probability", hit)
        chance = np.where((chance > 0.5) == hit, chance, hit)  # a combination has its parts' targets
        return pd.DataFrame(chance[1:].astype(float), self._index, self.scm_.names)

    @property
    def efficacy_(self) -> dict[Hashable, float]:
        codes, prior = self._codes, self.prior
        missed = torch.zeros(codes.shape) if prior.efficacy is None else 1 - prior.efficacy(codes).detach()
        shares = (1 - missed.where(prior.kinds.any(1)[codes], 1).prod(1)).where(prior.kinds.any(1), torch.nan)
        return dict(zip(self.labels[1:], shares[1:].tolist(), strict=True))

    @property
    def experiments_(self) -> pd.DataFrame:
        chance, curves, (main, moves) = self.target_probabilities_.max(axis=1), self.prior.curves, self._main_moves()
        by_label: dict[str, dict] = {"kind": self.kinds_, "targets": self.targets_, "efficacy": self.efficacy_}
        columns: dict[str, Any] = {name: list(values.values()) for name, values in by_label.items()}
        columns["probability"] = chance.to_numpy()
        if "false_discovery_rate" in self.evidence:
            columns["fdr"] = self.evidence["false_discovery_rate"][1:].astype(float)
        columns["main_target"] = [self.scm_.names[j] if j >= 0 else None for j in main[1:].tolist()]
        columns["move"] = moves[1:].double().numpy()
        if curves is not None:
            graded = curves.graded & self.prior.kinds.any(1) & ~self._codes[:, 1:].any(1)
            half, slope = (
                values.detach().exp().where(graded, torch.nan)[1:].double().numpy()
                for values in (curves.log_half, curves.log_slope)
            )
            low, high = curves.tried[1:].double().numpy().T
            notes = np.select([half > high, half < low], ["not reached", "below the lowest dose"], "")
            columns |= {"half_dose": np.where(notes == "", half, np.nan), "half_dose_note": notes, "hill_slope": slope}
            columns |= {"lowest_dose": low, "highest_dose": high, "reached": 1 / (1 + (half / high) ** slope)}
        return pd.DataFrame(columns, self._index)

    @property
    def moves(self) -> Tensor:
        """How far each label moves its main target's equation at full effect, in the units of the factors, or NaN."""
        return self._main_moves()[1]

    @property
    def values_(self) -> dict[Hashable, dict[str, float]]:
        values = (self.scm_.loc + self.scm_.scale * self.prior.loc).tolist()
        pinned: dict[Hashable, dict[str, float]] = {}
        for code, j in (self.prior.kinds == Kind.HARD).nonzero().tolist():
            pinned.setdefault(self.labels[code], {})[self.scm_.names[j]] = values[code][j]
        return pinned

    @property
    def blocks_(self) -> list[list[str]]:
        if self.evidence.get("programmes"):
            return [[name for name, settled in zip(self.scm_.names, self.identified, strict=True) if not settled]]
        return [[self.scm_.names[j] for j in block] for block in unsettled_blocks(self.prior.kinds, self.identified)]

    @property
    def _codes(self) -> Tensor:
        return self.prior.acting(torch.arange(len(self.labels)))[0]

    @property
    def _index(self) -> pd.Index:
        return pd.Index(np.fromiter(self.labels[1:], object), name="experiment", tupleize_cols=False)

    def _experiments(self) -> dict[Hashable, Tensor]:
        return dict(zip(self.labels[1:], self.prior.kinds[1:], strict=True))

    @torch.no_grad()
    def _main_moves(self) -> tuple[Tensor, Tensor]:
        offset = self.prior.equations(*self.prior.acting(torch.arange(len(self.labels)))).offset
        main = main_targets(self.prior.kinds, offset)
        return main, (offset * self.scm_.scale)[torch.arange(len(main)), main].where(main >= 0, torch.nan)


def findings(summary: Summary, known: Knowledge) -> list[str]:
    return [*_unseen(summary, known), *_open(summary), *_contradicted(summary, known), *summary.evidence["failed"]]


def _unseen(summary: Summary, known: Knowledge) -> list[str]:
    """In a screen, most labels are expected to do nothing."""
    unseen = {label for label, hit in summary.targets_.items() if not hit}
    if summary.evidence["screen"]:
        return [] if len(unseen) < len(known.labels) - 1 else ["No experiment has an effect that can be placed."]
    large = dict(zip(known.labels, summary.evidence["large"].tolist(), strict=True))
    small, slight = ([label for label in known.labels if label in unseen and large[label] == size] for size in (0, 1))
    result = []
    if small:
        result.append(
            f"{listing(small, 30)} have too few rows to place, and are reported as having no visible effect. Each "
            f"needs about {needed_rows(len(known.names))}; merge those that hit the same factor."
        )
    if slight:
        result.append(f"No target was found for {listing(slight, 30)}: their effect is too slight to see or place.")
    return result


def _open(summary: Summary) -> list[str]:
    if summary.evidence.get("programmes"):
        return [f"{PROGRAMMES} {PROGRAMME.advice}"]
    ancestral, result = [summary.scm_.names[j] for j in np.flatnonzero(summary.ancestral)], []
    if summary.evidence.get("sparse"):
        result.append("The experiments leave the rotation in doubt, so it rests on a prior of sparse loadings.")
    presumed = [summary.scm_.names[j] for j in np.flatnonzero(summary.evidence["presumed"] & summary.ancestral)]
    if presumed:
        result.append(
            f"The experiments seem to cut {listing(presumed, 30)} from their causes, but soft ones would look the "
            f"same. So each is identified up to its ancestors, and absent edges into it are undetermined. {IF_PERFECT}"
        )
    if softened := [name for name in ancestral if name not in presumed]:
        result.append(
            f"Shifts and soft interventions identify {listing(softened, 30)} only up to their ancestors: each may "
            f"hold a share of its causes, and graph_ may lack or add edges. {TO_SETTLE}"
        )
    if blocks := [block for block in summary.blocks_ if set(block) - set(ancestral)]:
        result.append(
            f"The experiments do not single out every factor: {blocks} are identified only as blocks. "
            "Each factor needs a hard or perfect intervention of its own."
        )
    return result


def _contradicted(summary: Summary, known: Knowledge) -> list[str]:
    prior, labels, targets, result = summary.prior, np.fromiter(known.labels, object), summary.targets_, []
    large = dict(zip(known.labels, summary.evidence["large"].tolist(), strict=True))
    given = {label: set(hit) for label, hit in known.targets.items() if large[label] or targets[label]}
    if differing := [label for label, hit in given.items() if hit - set(targets[label])]:
        result.append(f"The data contradict the targets given for {listing(differing)}. See targets_.")
    if len(opposed := labels[(known.direction * summary.moves < 0).numpy()]):
        result.append(
            f"{listing(list(opposed))} move their target against the direction given, since other labels, values or "
            "measured rows fix its sign. See experiments_."
        )
    shared = torch.zeros(len(labels), dtype=torch.bool) if prior.parts is None else prior.parts[:, 1:].any(1)
    if len(apart := labels[(known.parts[:, 1:].any(1) & ~shared).numpy()]):
        result.append(
            f"{listing(list(apart))} do not act as their parts do, and have equations of their own. Other "
            "combinations may not be predictable either."
        )
    return result
