"""What each label does to each factor's equation, given the factors and their parents.

Each kind is a small regression within the label, and is weighed by its marginal likelihood. How common each kind is,
and how often a factor is hit, is learned from all labels, so that those of a handful of rows borrow from the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions.regressions import feature_inputs, features

_FIT_ROWS = 30_000
# The prior spread of a move or a slope, in the control's standard deviations.
_MOVE = 1.5
# The share of a factor's variance that its encoder may blur, and below which it counts as pinned.
_BLUR = 0.01
# With many rows any slight misfit is significant. So a freer kind must also gain this much in twice the log-likelihood
# of a row, and much more where it would be a label's second target.
_LEAST_GAIN = {Kind.HARD: 0.02, Kind.PERFECT: 0.02, Kind.IMPERFECT: math.inf, Kind.SOFT: 0.05}
_SECOND_GAIN = 0.3
# An equation is trusted to within these shares of a factor's spread, of its own move, and of its parents' moves.
_DOUBT = {False: (0.04, 0.07, 0.01), True: (0.06, 0.1, 0.06)}


class Cells(NamedTuple):
    """Labels by factors: the likeliest `Kind`, the ``probability`` of being hit, and a label's ``first`` targets."""

    kinds: Tensor
    probability: Tensor
    first: Tensor


class Evidence(NamedTuple):
    """Twice the negative log-likelihood of each `Kind`, ``(labels, factors, kinds)``, and which factors ``moved``."""

    costs: Tensor
    moved: Tensor
    counts: Tensor

    def cells(self, placed: Tensor) -> Cells:
        """Choose the kinds. The cells masked by ``placed`` are known to be hit."""
        costs = self.costs
        gains = costs[..., 0].clamp_max(1e30) - costs[..., 1:].amin(-1)
        first = torch.where(placed.any(1, keepdim=True), placed, gains == gains.amax(1, keepdim=True))
        costs = costs + _SECOND_GAIN * self.counts[:, None, None] * (~first[..., None] & _changes_spread())
        costs[..., 1:][~first & ~self.moved] = torch.inf
        costs[..., 0][placed & costs[..., 1:].isfinite().any(-1)] = torch.inf
        costs[0, :, 1:], costs[costs.isinf().all(-1)] = (
            torch.inf,
            torch.tensor([0.0] + [torch.inf] * (len(Kind) - 1)).double(),
        )
        # Each of the two classes of cell starts from a prior that is worth a few labels.
        usual = torch.tensor([1.0, 0.01, 0.01, 0.0, 0.02, 0.005]).double()
        chance, dim = (usual.log() - costs / 2).softmax(-1), costs.shape[1]
        for _ in range(10):
            main = (chance * first[..., None])[1:, :, 1:].sum((0, 1)) + 100 * usual[1:]
            others = (chance * ~first[..., None])[1:, :, 1:].sum((0, 1)) + 10 * usual[1:]
            misses = (chance[1:, :, 0] * first[1:]).sum() + 10
            odds = torch.where(first[..., None], main / misses / dim, others / ((~first[1:]).sum() + 100))
            chance = (torch.cat([torch.zeros_like(odds[..., :1]), odds.log()], -1) - costs / 2).softmax(-1)
        probability = 1 - chance[..., 0]
        return Cells((1 + chance[..., 1:].argmax(-1)) * (probability > 0.5), probability.float(), first)


def as_declared(kinds: Tensor, declared: Tensor, first: Tensor) -> Tensor:
    """Give a label's ``first`` targets its ``declared`` kind. Soft may look perfect, and perfect hard."""
    said = declared[:, None].expand(kinds.shape)
    stays = (said == Kind.NONE) | (said == Kind.SOFT) & (kinds == Kind.PERFECT) | ~first | (kinds == Kind.NONE)
    return torch.where(stays | (said == Kind.PERFECT) & (kinds == Kind.HARD), kinds, said)


def weigh(z: Tensor, env: Tensor, strength: Tensor, parents: Tensor, natural: Tensor, nonlinear: bool) -> Evidence:
    """The usual equations come from the cells masked by ``natural``, within labels, so that no shift can bend them."""
    (num_labels, dim), control = natural.shape, env == 0
    z, strength = z.double(), strength.double()
    counts, inputs = env.bincount(minlength=num_labels).double(), feature_inputs(dim, nonlinear)
    pooled = (z - z.mean(0)) / z.std(0)
    z = (z - z[control].mean(0)) / z[control].std(0).clamp_min(1e-9)
    every, costs = features(pooled, nonlinear), []
    means = _sums(z, env, num_labels) / counts.clamp_min(1)[:, None]
    for j in range(dim):
        used = ~(inputs & ~parents[:, j]).any(1) & inputs.any(1)
        usual, variance, doubt = _equation(every[:, used], z[:, j], env, natural[:, j], counts)
        moves = torch.stack(
            [
                torch.ones_like(counts),
                _sums(usual[:, None], env, num_labels)[:, 0] / counts.clamp_min(1),
                means[:, parents[:, j]].norm(dim=1),
            ],
            1,
        )
        doubt = doubt + (moves * moves.new_tensor(_DOUBT[nonlinear])).square().sum(1)
        columns = torch.cat([torch.stack([z[:, j], z[:, j] - usual, strength, usual], 1), z[:, parents[:, j]]], 1)
        grams = torch.stack([_sums(columns * column[:, None], env, num_labels) for column in columns.T], 1)
        # Heavy tails make every comparison of spreads noisier than under a normal.
        tails = (((columns[control, 1].pow(4).mean() + 3 * _BLUR**2) / (variance + _BLUR) ** 2 - 1) / 2).clamp(1, 10)
        own = _costs(grams, counts, variance + _BLUR, doubt, bool(parents[:, j].any()))
        costs.append(
            own + (own[:, [Kind.SHIFT]] - own).nan_to_num(0, 0, 0).clamp_min(0) * (1 - 1 / tails) * _changes_spread()
        )
    spreads = (_sums(z.square(), env, num_labels) / counts.clamp_min(1)[:, None] - means.square()).clamp_min(1e-6)
    change = means.square() + spreads - 1 - spreads.log()
    moved = change > 0.01 + 6 * (1 / counts.clamp_min(1) + 1 / counts[0])[:, None]
    return Evidence(torch.stack(costs, 1), moved, counts)


def _changes_spread() -> Tensor:
    return ~is_kind(torch.arange(len(Kind)), Kind.NONE, Kind.SHIFT)


def _sums(values: Tensor, env: Tensor, num_labels: int) -> Tensor:
    return values.new_zeros(num_labels, values.shape[1]).index_add(0, env, values)


def _equation(
    inputs: Tensor, output: Tensor, env: Tensor, natural: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's expected value, the noise's variance, and the variance of the error in each label's expected mean."""
    both = torch.cat([inputs, output[:, None]], 1)
    means = _sums(both, env, len(counts)) / counts.clamp_min(1)[:, None]
    rows = (natural[env] & (counts[env] > 1) | (env == 0)).nonzero()[:, 0]
    rows = rows[:: 1 + len(rows) // _FIT_ROWS]
    centred = (both[rows] - means[env[rows]]) * (counts / (counts - 1).clamp_min(1)).sqrt()[env[rows], None]
    gram = centred.T @ centred
    inverse = (gram[:-1, :-1] + 1e-2 * torch.eye(inputs.shape[1])).inverse()
    slopes, away = inverse @ gram[:-1, -1], (means - means[0])[:, :-1]
    variance = (gram[-1, -1] - gram[:-1, -1] @ slopes).clamp_min(0) / max(1, len(rows) - len(slopes))
    return (inputs - means[0, :-1]) @ slopes, variance, variance * ((away @ inverse * away).sum(1) + 1 / counts[0])


def _costs(grams: Tensor, counts: Tensor, variance: Tensor, doubt: Tensor, has_parents: bool) -> Tensor:
    """``grams`` are each label's, of the factor, its residual, the strength, the usual mean and the parents."""
    costs, weight = grams.new_full((len(grams), len(Kind)), torch.inf), grams[:, 2, 2].clamp_min(1e-12)
    move = grams[:, 1, 2] / weight
    spread = (grams[:, 1, 1] - move.square() * weight + _BLUR * counts) / variance + counts * (
        2 * math.pi * variance
    ).log()
    for kind, prior in ((Kind.NONE, doubt), (Kind.SHIFT, doubt + _MOVE**2)):
        costs[:, kind] = spread + move.square() / (variance / weight + prior) + (1 + weight * prior / variance).log()
    costs[:, Kind.HARD] = _own_law(grams, counts, [2], _BLUR, 30)
    costs[:, Kind.PERFECT] = _own_law(grams, counts, [2], 0.5, 2)
    if has_parents:
        costs[:, Kind.SOFT] = _own_law(grams, counts, list(range(2, grams.shape[1])), 0.5, 2)
    pinned = grams[:, 0, 0] - grams[:, 0, 2].square() / weight < _BLUR * (counts - 1)
    costs[~pinned, Kind.HARD], costs[pinned & (counts > 4), Kind.PERFECT] = torch.inf, torch.inf
    for kind, least in _LEAST_GAIN.items():
        costs[:, kind] += least * counts.clamp_min(1)
    costs[counts == 0, 1:] = torch.inf
    return costs


def _own_law(grams: Tensor, counts: Tensor, inputs: list[int], typical: float, certainty: float) -> Tensor:
    """A regression of the factor on some ``inputs``, whose variance has an inverse gamma prior about ``typical``."""
    gram, cross = grams[:, inputs][:, :, inputs], grams[:, inputs, 0]
    left, freedom = grams[:, 0, 0], (counts - len(inputs)).clamp_min(0)
    variance = torch.full_like(counts, typical)
    for _ in range(2):
        ridged = gram + (variance / _MOVE**2)[:, None, None] * torch.eye(len(inputs))
        weights = torch.linalg.solve(ridged, cross)
        size = weights.square().sum(1) / _MOVE**2
        left = (grams[:, 0, 0] - (weights * cross).sum(1) - variance * size).clamp_min(0) + _BLUR * counts
        variance = (left + certainty * typical) / (freedom + certainty)
    scale = (freedom + certainty) * (left + certainty * typical).log() - certainty * math.log(certainty * typical)
    constant = freedom * math.log(math.pi) - 2 * ((freedom + certainty) / 2).lgamma() + 2 * math.lgamma(certainty / 2)
    return scale + constant + size + (ridged * _MOVE**2).logdet() + len(inputs) * math.log(2 * math.pi)
