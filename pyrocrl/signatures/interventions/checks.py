"""Whether each experiment is visible, and changes the equation of its targets alone."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import networkx as nx
import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import BLOCK, IDENTIFIED, UNIDENTIFIED, VISIBLE, Assessment, Check, Claim
from pyrocrl.diagnostics.groups import divergence, min_rows
from pyrocrl.diagnostics.tolerances import BOUNDED, LEAK_SHARE, MAX_DEPENDENCE, MAX_LEAK, MAX_PINNED, MIN_EFFECT
from pyrocrl.models.interventions import InterventionalPrior, Kind
from pyrocrl.signatures.interventions.blocks import still_depends, tail_weight

CAVEAT = (
    "An experiment that shifts several factors in a fixed proportion looks like one that hits their mixture, and a "
    "hidden common cause of two factors can look like an edge."
)


@torch.no_grad()
def assess_experiments(
    z: Tensor, env: Tensor, prior: InterventionalPrior, singled_out: Sequence[bool], labels: Sequence[Hashable]
) -> Assessment:
    """Test factors ``z`` under the fitted ``prior``. ``singled_out`` marks those that its targets identify singly."""
    scm, dim = prior.scm, z.shape[1]
    standard = scm.standardize(z)
    noise, control, checks = standard - scm.mechanisms(standard), env == 0, []
    evidence: dict[int, list[tuple[Hashable, Check]]] = {}
    if control.sum() < min_rows(dim):
        raise ValueError(f"diagnose needs at least {min_rows(dim)} rows of the control {labels[0]!r}. Add some.")
    for code, label in enumerate(labels):
        if code == 0 or (rows := env == code).sum() < min_rows(dim):
            continue
        (effect, null_bound), hit = divergence(z[rows], z[control]), prior.kinds[code] > 0
        finding, advice = f"{label!r} has no visible effect.", "Add rows, strengthen it, or check the labels."
        own = [Check(VISIBLE, str(label), effect, null_bound + MIN_EFFECT, False, finding, advice, [])]
        if own[0].passed and hit.any():
            own += _isolation(z, noise, rows, control, prior.kinds[code], scm.graph(), label, effect)
        checks += own
        for j in hit.nonzero().flatten().tolist():
            if not (singled_out[j] and prior.kinds[code, j] == Kind.IMPERFECT):
                evidence.setdefault(j, []).append((label, min(own, key=lambda check: check.margin)))
    claims = []
    for j, name in enumerate(scm.names):
        if j not in evidence:
            claims.append(Claim(UNIDENTIFIED, "No experiment in these rows hits it.", "Add an experiment on it."))
            continue
        label, worst = max(evidence[j], key=lambda entry: entry[1].margin)
        assumption = "An experiment isolates the factor"
        checks.append(replace(worst, assumption=assumption, subject=f"{name} by {label}", factors=[j]))
        claims.append(
            Claim(IDENTIFIED, f"{label!r} changes its equation and no other's.")
            if singled_out[j]
            else Claim(
                BLOCK, f"{label!r} marks out only a block that holds it.", "Add a hard or perfect experiment on it."
            )
        )
    return Assessment(claims, checks, [CAVEAT])


def _isolation(
    z: Tensor,
    noise: Tensor,
    rows: Tensor,
    control: Tensor,
    kinds: Tensor,
    graph: nx.DiGraph,
    label: Hashable,
    effect: float,
) -> list[Check]:
    names, targets = list(graph), kinds.nonzero().flatten().tolist()
    advice, assumption = (
        "Declare its targets or kind, or try mechanisms='neural'.",
        "The experiment isolates its targets",
    )
    if kinds.max() == Kind.HARD:  # a pinned factor is identified whatever happens to the others
        left = float((z[rows].var(0) / z[control].var(0).clamp_min(1e-12))[targets].max())
        finding = f"{label!r} does not pin its target, which keeps {left:.0%} of its variance."
        return [Check(assumption, str(label), left, MAX_PINNED, True, finding, advice, [])]
    moved = set(targets) | {names.index(name) for j in targets for name in nx.descendants(graph, names[j])}
    spared = [j for j in range(len(names)) if j not in moved]
    compared = spared if kinds.max() == Kind.IMPERFECT else (kinds == 0).nonzero().flatten().tolist()
    leak, null_bound = divergence(noise[rows][:, compared], noise[control][:, compared])
    finding = f"{label!r} also changes the equations of factors that it is not meant to hit."
    allowed = null_bound + MAX_LEAK + LEAK_SHARE * min(effect, 3)
    checks = [Check(assumption, str(label), leak, allowed, True, finding, advice, [])]
    if kinds.max() == Kind.PERFECT:
        tied = any(still_depends(z[rows, j].double(), z[rows][:, spared].double(), MAX_DEPENDENCE) for j in targets)
        finding = f"Under {label!r} its target still depends on other factors."
        checks.append(Check("The experiment cuts its targets loose", str(label), tied, 0.5, True, finding, advice, []))
    else:
        finding = (
            f"{label!r} leaves its target tied to its causes, and without bounded factors that identifies nothing."
        )
        assumption, tails = "An imperfect experiment has bounded factors", tail_weight(z[rows])
        advice = (
            "The factor is still the direction that it moves. A stronger or more complete intervention would fix it."
        )
        checks.append(Check(assumption, str(label), tails, BOUNDED, True, finding, advice, []))
    return checks
