"""The search for the mode of the experiments' evidence: its starts, and the choice between its rival forms."""

from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.geometry.linear import inverse_root
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions import deflation
from pyrocrl.signatures.interventions.evidence import Experiments
from pyrocrl.signatures.interventions.moments import feature_inputs
from pyrocrl.signatures.interventions.starts import Start, from_noise_axes, from_shared_pins
from pyrocrl.signatures.interventions.structure import ancestors, causal_order

# What curved mechanisms must gain, in nats a row, beyond their cost in parameters.
_LEAST_CURVATURE = 0.01
# A budget: the most entries in the labels' covariances of features, beyond which mechanisms are taken as linear.
_MAX_FEATURE_CELLS = 2_000_000


class Solved(NamedTuple):
    """The factors are ``codes @ frame``, and ``program`` is their evidence, with its mode at the identity."""

    frame: Tensor
    program: Experiments

    def turned(self, frame: Tensor, **changes: Tensor) -> "Solved":
        frame = self.program.moments.unit(frame)
        return Solved(self.frame @ frame, replace(self.program.turned(frame), **changes))  # type: ignore[arg-type]

    def value(self) -> float:
        """The log density of the codes, which lets different frames be compared."""
        return self.program.value() + float(self.program.moments.counts.sum() * self.frame.slogdet().logabsdet)

    def ordered(self) -> "Solved":
        return Solved(self.frame, self.program.with_best_order(self.program.identity))

    def climbed(self, movable: Tensor | None = None) -> "Solved":
        """Find the mode from here, turning only the factors masked by ``movable``.

        Features only approximate a curved mechanism, and would bend a frame to suit them, so there the frame stays.
        """
        program, identity = self.program, self.program.identity
        if program.rows is not None:
            for _ in range(2 * program.searches):
                program = program.with_best_order(identity).with_best_kinds(identity)
            return Solved(self.frame, program.with_hidden_causes())
        scale = program.frame_scale
        mode = find_mode(program if movable is None else replace(program, frame_scale=scale.where(movable, 1e-6)))
        found = Solved(self.frame, mode.program).turned(mode.frame, frame_scale=scale)
        hidden = Solved(found.frame, found.program.with_hidden_causes())
        return hidden if torch.equal(hidden.program.confounded, program.confounded) else hidden.climbed(movable)


def first_guess(program: Experiments, start: Start) -> Solved:
    return Solved(program.identity, program).turned(start.frame, kinds=start.kinds).ordered()


def solve(program: Experiments, start: Start, rows: Rows, nonlinear: bool | None) -> Solved:
    """Find the frame, order and kinds from the codes' ``program``, a ``start`` and weighted ``rows``.

    The linear SCM comes first. If a label that cuts its target loose still breaks other equations, hidden causes are
    tried, and then, unless ``nonlinear`` rules them out, curved mechanisms.
    """
    given, best = Solved(program.identity, program), first_guess(program, start).climbed()
    whitener, kinds = inverse_root(program.moments.covariances[0]), best.program.kinds
    white, stochastic = program.moments.turned(whitener), is_kind(kinds, Kind.PERFECT, Kind.SOFT).any(1)
    # The other starts need each label's own covariance, and a pinned factor needs no model of the others.
    asked = kinds.any(1) & (program.moments.counts >= 10 * len(whitener))
    open_ = bool((stochastic & asked).any())
    if open_ and (kinds.count_nonzero(1) > 1).any() and (oblique := deflation.with_oblique_noises(white, asked)):
        rival = given.turned(whitener @ oblique[0], kinds=Kind.PERFECT * oblique[1]).ordered()
        rival = Solved(rival.frame, rival.program.with_best_kinds(program.identity).with_hidden_causes()).climbed()
        best = max(best, rival, key=Solved.value)
    if pins := from_shared_pins(white, asked):
        rival = given.turned(whitener @ pins[0], kinds=Kind.HARD * pins[1])
        best = max(best, rival.ordered().climbed(), key=Solved.value)
    best = _cut_or_soft(best)
    if nonlinear is False or (curved := with_features(best, rows, forced=bool(nonlinear))) is None:
        return best
    trials = [curved.climbed()]
    if open_:
        given = Solved(program.identity, replace(program, rows=rows))
        starts = (deflation.deflate(white, asked, caution) for caution in (2.0, 8.0))
        found = [given.turned(whitener @ frame, kinds=Kind.PERFECT * cut).ordered() for frame, cut in starts]
        trials.append(_reverse_edges(max(found, key=Solved.value)).climbed())
    return max(trials, key=Solved.value)


def _cut_or_soft(best: Solved) -> Solved:
    """Try soft changes as perfect ones, and the reverse beside a declared one. Each reading has a frame of its own."""
    kinds, said = best.program.kinds, best.program.said.kinds[:, None]
    declared = ((kinds == Kind.PERFECT) & (said == Kind.PERFECT)).any(0)
    doubted = (said == Kind.NONE) & (kinds == torch.where(declared, Kind.PERFECT, Kind.SOFT))
    if not (doubted := doubted & ~(kinds == Kind.HARD).any(0)).any():
        return best
    other = torch.where(doubted, torch.where(declared, Kind.SOFT, Kind.PERFECT), kinds)
    return max(best, Solved(best.frame, replace(best.program, kinds=other)).climbed(), key=Solved.value)


def with_features(linear: Solved, rows: Rows, forced: bool = False) -> Solved | None:
    """The same with curved mechanisms, if those are ``forced`` or explain the factors clearly better."""
    program, dim = linear.program, len(linear.frame)
    if len(program.kinds) * len(feature_inputs(dim, True)) ** 2 > _MAX_FEATURE_CELLS:
        return None
    curved = replace(program, rows=rows.having(x=rows.get("x") @ linear.frame))
    fits = [each.equations(program.identity) for each in (program, curved)]
    # Without the floor, the encoder's slight errors would pass for curvature in nearly exact equations.
    gain = ((fits[0].variance + 0.03) / (fits[1].variance + 0.03)).log().sum() / 2
    needed = _LEAST_CURVATURE + fits[1].weight.count_nonzero() / program.moments.counts.sum()
    return Solved(linear.frame, curved) if forced or gain > needed else None


def _reverse_edges(best: Solved) -> Solved:
    """Reverse single edges while the likelihood gains, solving for the frame anew under each causal order.

    A frame is shaped by the order that it was solved under, so reordering within one frame cannot undo a wrong edge.
    """

    def under(order: list[int]) -> Solved:
        moments, place = best.program.moments, torch.tensor(order).argsort()
        whitener = inverse_root(moments.covariances[0])
        frame = deflation.frame_for_order(moments.turned(whitener), whitener.inverse(), best.program.kinds > 0, order)
        return best.turned(whitener @ frame, parents=place[:, None] < place)

    best = max(best, under(causal_order(best.program.parents)), key=Solved.value)
    for _ in range(len(best.frame)):
        before = value = best.value()
        reach = ancestors(best.program.edge_odds(best.program.parents) > 0)
        for parent, child in (reach & (reach.float() @ reach.float() == 0)).nonzero().tolist():
            order = causal_order(best.program.parents)
            span = slice(order.index(parent), order.index(child) + 1)
            order[span] = sorted(order[span], key=lambda j: j == parent or not (j == child or reach[j, child]))
            if order[span] and (gained := (trial := under(order)).value()) > value + 5:
                best, value = trial.ordered(), gained
        if value < before + 20:
            break
    return best


def anchored(given: Solved, settled: Tensor, open_: Tensor) -> Solved:
    """Find the kinds anew, once other signatures have ``settled`` factors that the experiments left ``open_``.

    Each settled factor loads on its own noise and on its ancestors', so only the right matching has no zero.
    """
    program, start = given.program, from_noise_axes(given.program.moments)
    loadings = (program.moments.covariances[0] @ start.noises).abs()
    said = (program.said.targets | ~open_ & (program.kinds > 0)).double().T @ (start.kinds == Kind.PERFECT).double()
    fit = (loadings + 0.02).log() * settled[:, None] + 5 * said.clamp_max(2)
    order = linear_sum_assignment(fit.numpy(), maximize=True)[1]
    kinds = torch.where(open_, Kind.SOFT * (start.kinds[:, order] > 0), program.kinds)
    return given.turned(torch.where(open_ & ~settled, start.frame[:, order], program.identity), kinds=kinds)
