"""Whether each experiment is visible, and changes the equation of its targets alone."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import (
    ANCESTRAL,
    BLOCK,
    IDENTIFIED,
    UNIDENTIFIED,
    VISIBLE,
    Assessment,
    Check,
    Claim,
    divergence,
    min_rows,
)
from pyrocrl.diagnostics.tolerances import (
    BOUNDED,
    LEAK_SHARE,
    MAX_DEPENDENCE,
    MAX_LEAK,
    MAX_PINNED,
    MIN_EFFECT,
    MIN_SINGLE_TARGETS,
)
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind, is_kind, prevailing
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.signatures.interventions.identifiability import Identifiability, marking
from pyrocrl.signatures.interventions.imperfect import still_depends, tail_weight
from pyrocrl.signatures.interventions.pools import by_kinds, one_each

CAVEAT = (
    "An experiment that shifts several factors in a fixed proportion looks like one that hits their mixture, and a "
    "hidden common cause of two factors can look like an edge."
)
IF_PERFECT = "If you know that the experiment cuts it from its causes, say kind='perfect'."
PROGRAMMES = (
    "The experiments do not single the factors out, so these are programmes, turned to load on few columns. That "
    "rests on a prior, and leaves every edge undetermined."
)
PROGRAMME = Claim(
    UNIDENTIFIED,
    "It is a programme, whose direction rests on a prior.",
    "For causal factors, add experiments that are more specific, or give targets, kind or measured rows.",
)
TO_SETTLE = (
    "Measure it on a few dozen rows (measured=), add an experiment that pins it, or say with forbidden= that "
    "it has no cause."
)


class _Seen(NamedTuple):
    """Standardised factors ``z``, the same less each label's move, and the noise of their own and usual equations."""

    z: Tensor
    unmoved: Tensor
    noise: Tensor
    usual: Tensor

    def rows(self, mask: Tensor) -> "_Seen":
        return _Seen(*(part[mask] for part in self))


@torch.no_grad()
def assess_experiments(
    sample: Rows, prior: InterventionalPrior, standing: Identifiability, labels: Sequence[Hashable], screen: bool
) -> Assessment:
    """Test the factors ``x`` of the rows that responded. In a ``screen``, like labels are tested together."""
    seen, env = _responders(sample, prior)
    kinds, counts, dim = prior.kinds, env.bincount(minlength=len(labels)), seen.z.shape[1]
    if counts[0] < min_rows(dim):
        raise ValueError(f"diagnose needs at least {min_rows(dim)} rows of the control {labels[0]!r}. Add some.")
    pools = by_kinds(kinds, counts, 3 * min_rows(dim)) if screen else one_each(counts >= min_rows(dim))
    control, graph, marks, checks = seen.rows(env == 0), prior.scm.graph(), marking(kinds), []
    evidence: dict[int, list[tuple[str, Kind, Check]]] = {}
    for group, code in list(enumerate(pools.first.tolist()))[1:]:
        others = int((pools.group == group).sum()) - 1
        label = f"{labels[code]!r}" + f" (with {others} like it)" * bool(others)
        subject = str(labels[code]) + f" and {others} like it" * bool(others)
        own = _label_checks(seen.rows(pools.group[env] == group), control, kinds[code], graph, label, subject)
        checks += own
        bears = torch.where(standing.ancestral & ~standing.presumed, marks[code], kinds[code] > 0)
        if (cut := is_kind(kinds, Kind.HARD, Kind.PERFECT).any(0) & (standing.identified | standing.presumed)).any():
            bears &= ~cut | is_kind(kinds[code], Kind.HARD, Kind.PERFECT)
        for j in bears.nonzero().flatten().tolist():
            evidence.setdefault(j, []).append(
                (label, Kind(int(kinds[code, j])), min(own, key=lambda check: check.margin))
            )
    claims = []
    for j, name in enumerate(prior.scm.names):
        if j not in evidence:
            claims.append(_unclaimed(bool(kinds[counts > 0, j].any())))
            continue
        label, kind, worst = max(evidence[j], key=lambda entry: entry[2].margin)
        assumption = "An experiment isolates the factor"
        checks.append(replace(worst, assumption=assumption, subject=f"{name} by {worst.subject}", factors=[j]))
        claims.append(_claim(label, kind, bool(standing.identified[j]), bool(standing.ancestral[j])))
    only_shifted = standing.ancestral & is_kind(kinds, Kind.NONE, Kind.SHIFT).all(0)
    return Assessment(claims, checks + _sparsity(kinds, prior.parts, only_shifted), [CAVEAT])


def _responders(sample: Rows, prior: InterventionalPrior) -> tuple[_Seen, Tensor]:
    scm, (codes, strength) = prior.scm, prior.acting(sample.env, **sample.conditions)
    z, equations = scm.standardize(sample.get("x")), prior.equations(codes, strength)
    seen = _Seen(z, z - equations.offset, equations.noise(scm, z), z - scm.mechanisms(z))
    env = sample.env * codes.any(1)
    if prior.efficacy is None:
        return seen, env
    kept = (
        (prior.responded(sample.get("x"), sample.env, **sample.conditions) > torch.rand(codes.shape)) | (codes == 0)
    ).all(1)
    return seen.rows(kept), env[kept]


def _unclaimed(is_hit: bool) -> Claim:
    if is_hit:
        reason = "The experiments that hit it have too few rows to test, or move other factors with it."
        return Claim(UNIDENTIFIED, reason, "Add rows, or an experiment on it alone.")
    return Claim(UNIDENTIFIED, "No experiment in these rows hits it.", "Add an experiment on it.")


def _claim(label: str, kind: Kind, identified: bool, ancestral: bool) -> Claim:
    if identified:
        return Claim(IDENTIFIED, f"{label} changes its equation and no other's.")
    if not ancestral:
        return Claim(BLOCK, f"{label} marks out only a block that holds it.", "Add a hard or perfect experiment on it.")
    if kind == Kind.SHIFT:
        return Claim(ANCESTRAL, f"{label} only shifts it, which shows its own noise but not its causes.", TO_SETTLE)
    if kind == Kind.PERFECT:
        reason = f"{label} seems to cut it loose, but so would a soft change, if it held a share of its causes."
        return Claim(ANCESTRAL, reason, f"{IF_PERFECT} {TO_SETTLE}")
    return Claim(ANCESTRAL, f"{label} may leave it tied to its causes, so it may hold a share of them.", TO_SETTLE)


def _sparsity(kinds: Tensor, parts: Tensor | None, only_shifted: Tensor) -> list[Check]:
    """Some axis lies along any one shift, so the evidence is in how many labels lie along axes that are orthogonal."""
    hits = (kinds if parts is None else kinds[(parts[:, 1:] == 0).all(1)]).count_nonzero(1)
    if not only_shifted.any():
        return []
    share = float((hits == 1).sum() / ((hits > 0).sum() + 0.5))
    finding = f"Only {int((hits == 1).sum())} of {int((hits > 0).sum())} experiments move one factor alone, and other "
    finding += "axes might suit them as well."
    advice, factors = (
        "Measure some rows, or add experiments that are more specific.",
        only_shifted.nonzero()[:, 0].tolist(),
    )
    return [
        Check(
            "Most experiments move one factor", "all", share, MIN_SINGLE_TARGETS, False, finding, advice, factors, True
        )
    ]


def _label_checks(
    rows: _Seen, control: _Seen, kinds: Tensor, graph: nx.DiGraph, label: str, subject: str
) -> list[Check]:
    effect, null_bound = divergence(rows.z, control.z)
    finding, advice = f"{label} has no visible effect.", "Add rows, strengthen it, or check the labels."
    visible = Check(VISIBLE, subject, effect, null_bound + MIN_EFFECT, False, finding, advice, [])
    if not kinds.any():
        return [visible]
    if not visible.passed:  # its targets' equations show more than all the factors at once
        value, null_bound = divergence(rows.usual[:, kinds > 0], control.usual[:, kinds > 0])
        finding = f"{label} is too slight in these rows to confirm its target."
        visible = Check(
            "The experiment's target is confirmed", subject, value, null_bound + MIN_EFFECT, False, finding, advice, []
        )
    return [visible, *(_isolation(rows, control, kinds, graph, label, subject, effect) if visible.passed else [])]


def _isolation(
    rows: _Seen, control: _Seen, kinds: Tensor, graph: nx.DiGraph, label: str, subject: str, effect: float
) -> list[Check]:
    names, kind = list(graph), prevailing(kinds, 0)
    targets = (kinds == kind).nonzero().flatten().tolist()
    advice, assumption = (
        "Declare its targets or kind, or try mechanisms='neural'.",
        "The experiment isolates its targets",
    )
    if kind == Kind.HARD:  # a pinned factor is identified whatever happens to the others
        left = float((rows.unmoved.var(0) / control.z.var(0).clamp_min(1e-12))[targets].max())
        finding = f"{label} does not pin its target, which keeps {left:.0%} of its variance."
        return [Check(assumption, subject, left, MAX_PINNED, True, finding, advice, [])]
    moved = set(targets) | {names.index(name) for j in targets for name in nx.descendants(graph, names[j])}
    spared = [j for j in range(len(names)) if j not in moved]
    compared = spared if kind == Kind.IMPERFECT else (kinds != Kind.PERFECT).nonzero().flatten().tolist()
    leak, null_bound = divergence(rows.noise[:, compared], control.noise[:, compared])
    finding = f"{label} also changes the equations of factors that it is not meant to hit."
    if kind == Kind.SHIFT:
        finding = f"{label} does more than shift its targets."
    checks = [
        Check(assumption, subject, leak, null_bound + MAX_LEAK + LEAK_SHARE * min(effect, 3), True, finding, advice, [])
    ]
    if kind == Kind.PERFECT:
        tied = any(
            still_depends(rows.unmoved[:, j].double(), rows.unmoved[:, spared].double(), MAX_DEPENDENCE)
            for j in targets
        )
        finding = f"Under {label} its target still depends on other factors."
        checks.append(Check("The experiment cuts its targets loose", subject, tied, 0.5, True, finding, advice, []))
    elif kind == Kind.IMPERFECT:
        finding = f"{label} leaves its target tied to its causes, and without bounded factors that identifies nothing."
        assumption, tails = "An imperfect experiment has bounded factors", tail_weight(rows.z)
        advice = "Try kind='soft', which needs no bounds. A stronger or more complete intervention would fix it."
        checks.append(Check(assumption, subject, tails, BOUNDED, True, finding, advice, []))
    return checks


def spared_factors(z: Tensor, env: Tensor, kinds: Tensor) -> list[int]:
    """The factors that nothing hits, if every experiment leaves their joint law as it was and some hits the others."""
    spared = ~kinds.any(0)
    groups = [code for code, count in enumerate(env.bincount().tolist()) if code and count >= min_rows(z.shape[1])]
    if spared.all() or not spared.any() or not kinds[groups].any(0)[~spared].all():
        return []
    gaps = (divergence(z[env == code][:, spared], z[env == 0][:, spared]) for code in groups)
    return spared.nonzero().flatten().tolist() if all(gap <= bound + MAX_LEAK for gap, bound in gaps) else []
