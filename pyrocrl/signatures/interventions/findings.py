"""What a fit to experiments could not identify, or found at odds with what it was told."""

import numpy as np
import torch

from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import needed_rows
from pyrocrl.signatures.interventions.checks import TO_SETTLE
from pyrocrl.signatures.interventions.declared import Knowledge
from pyrocrl.signatures.interventions.summary import Summary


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
    ancestral, result = [summary.scm_.names[j] for j in np.flatnonzero(summary.ancestral)], []
    if ancestral:
        result.append(
            f"Shifts and soft interventions identify {listing(ancestral, 30)} only up to their ancestors: each may "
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
