"""The evidence of experiments: an additive-noise SCM of the factors, whose equations the labels change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrocrl.geometry.linear import inverse_root
from pyrocrl.inference.dependence import label_effects, slow_axes
from pyrocrl.inference.frame import Potential
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.models.evidence import Evidence
from pyrocrl.models.parameters import SHEAR_SCALE
from pyrocrl.signatures.interventions.moments import Moments, feature_inputs, features
from pyrocrl.signatures.interventions.structure import Said, best_kinds, best_order, edge_odds, grams, regress
from pyrocrl.signatures.interventions.switches import at_switches

# Priors, for factors of unit variance in the control. The standard deviation of an edge's weight:
WEIGHT_SCALE = 0.6
# The scale of the Cauchy law of an experiment's move.
MOVE_SCALE = 1.5
# The typical variance of a target that is drawn anew, and the rows that this is worth.
OWN_VARIANCE, OWN_ROWS = 0.5, 2.0
# The rows that back the belief that a pinned target varies only by the encoder's error.
PINNED_ROWS = 20.0
# The standard deviation of a label's own offset in an equation that it does not hit, over that equation's noise.
LABEL_SPREAD = 0.03
# The variance that any factor or equation keeps, since no decoder is exact.
FLOOR = 1e-4
# The most of a label's variance, in any direction, that is put down to the encoder's error.
_MAX_ERROR_SHARE = 0.8


class Equations(NamedTuple):
    """The usual equations ``z = features(z) @ weight + bias + noise``, and what they leave of each label.

    ``moments`` are those of the features, and ``residuals`` those of the noise. ``blur`` is each factor's error.
    """

    weight: Tensor
    bias: Tensor
    variance: Tensor
    moments: Moments
    residuals: Moments
    blur: Tensor


@dataclass(frozen=True, eq=False)
class Experiments(Evidence):
    r"""The factors ``z = codes @ frame`` follow an SCM, in which label e changes factor j by ``kinds[e, j]``.

    .. math:: \sum_e n_e \log|\det(W (I - B_e))| + \sum_{e,j} \log p(z_{ej} \mid \text{kind}_{ej}, z_{e,pa(j)})

    is the log-likelihood of the frame :math:`W`, with :math:`B_e` the weights that label e leaves in place. A label's
    own means, spreads and slopes are integrated out under conjugate priors, so a screen is only many small labels.
    The usual noises are at their conditional mode, and so are the weights unless some are ``free``.

    Attributes
    ----------
    moments
        Those of the codes, less the encoder's ``error``, a covariance. The frame's prior is centred on the identity,
        with the standard deviations ``frame_scale``.
    kinds, log_prior
        ``(labels, factors)``, and the log prior of each kind there, which all labels share.
    parents, confounded
        ``(factors, factors)``: i enters the equation of j, and their noises have a hidden common cause.
    said
        What the user declared, which the discrete moves respect.
    rows
        For non-linear mechanisms, the codes ``x`` with their ``env`` and ``weight``.
    free
        For the posterior, the weights that are latent sites. A pair whose order is open has one each way.
    searches
        Whether the causal order is still to be found.
    label_spread
        The standard deviation of each label's own offset, over an equation's noise. Wells and drift add to it.
    overcount
        Dependent rows count as fewer, but as enough for a covariance. Edges are judged without that allowance.
    """

    moments: Moments
    error: Tensor
    frame_scale: Tensor
    kinds: Tensor
    log_prior: Tensor
    parents: Tensor
    confounded: Tensor
    said: Said
    rows: Rows | None = None
    free: Tensor | None = None
    searches: bool = True
    label_spread: Tensor | float = LABEL_SPREAD
    overcount: Tensor | float = 1.0

    @classmethod
    def of(cls, moments: Moments, error: Tensor, said: Said) -> "Experiments":
        """A program with no edges or targets yet, from the ``moments`` of codes that include the ``error``."""
        (num_labels, dim), error = moments.means.shape, error.double()
        # A pinned factor shows how large the error can be at most.
        whiteners = inverse_root(moments.covariances[moments.counts >= 5 * dim] + 1e-12 * torch.eye(dim))
        share = max([_MAX_ERROR_SHARE, *torch.linalg.eigvalsh(whiteners @ error @ whiteners)[:, -1].tolist()])
        values, axes = torch.linalg.eigh(moments.covariances - error * _MAX_ERROR_SHARE / share)
        moments = moments._replace(covariances=axes * values.clamp_min(0)[:, None] @ axes.mT)
        none, kinds = torch.zeros(dim, dim).bool(), torch.zeros(num_labels, dim).long()
        scale, log_prior = error.new_full((dim, dim), SHEAR_SCALE), error.new_zeros(num_labels, dim, len(Kind))
        return cls(moments, error, scale, kinds, log_prior, none, none, said)

    def __call__(self, temperature: float = 1.0) -> None:
        identity = self.identity
        shear = pyro.sample("frame", dist.Normal(identity, self.frame_scale).to_event(2))
        frame = self.moments.unit(shear * (1 - identity) + identity)  # a factor's scale is no parameter
        pyro.sample("kind", dist.Categorical(logits=self.log_prior.clamp_min(-1e4)).to_event(2), obs=self.kinds)
        weight = None
        if self.free is not None and self.free.any():
            prior = dist.Normal(identity.new_zeros(int(self.free.sum())), WEIGHT_SCALE).to_event(1)
            weight = self.spread_out(pyro.sample("weight", prior))
        equations = self.equations(frame, weight)
        cells, slopes = self.cells(equations, is_kind(self.kinds, Kind.SOFT, Kind.IMPERFECT))
        log_volume = frame.slogdet().logabsdet
        if weight is not None:
            kept = ~is_kind(self.kinds, Kind.HARD, Kind.PERFECT)
            log_volume = log_volume + (identity - weight * kept[:, None] - slopes).slogdet().logabsdet
        own = cells.gather(2, self.kinds[..., None]).sum() + self._hidden_causes(equations)
        pyro.factor("labels", own + (self.moments.counts * log_volume).sum())

    def starts(self) -> list[dict[str, Tensor]]:
        weights = (
            {}
            if self.free is None or not self.free.any()
            else {"weight": self.equations(self.identity).weight[self.free]}
        )
        return [{"frame": self.identity, **weights}]

    def step_sizes(self) -> dict[str, Tensor]:
        """A column of the frame is as sure as the factor's noise is small, which a pin makes very sure."""
        fitted = self.equations(self.identity)
        own = fitted.moments.variances[:, : len(self.error)] + fitted.blur
        variances = torch.where(is_kind(self.kinds, Kind.HARD), own, fitted.variance)
        return {"frame": (self.moments.counts @ variances.reciprocal() + self.frame_scale**-2).rsqrt()}

    def best_move(self, sites: Mapping[str, Tensor]) -> "Experiments | None":
        """Move to the best causal order, and then enumerate the kinds of every label and factor."""
        if not self.searches:
            return None
        frame = self.moments.unit(sites["frame"])
        if not torch.equal((moved := self.with_best_order(frame)).parents, self.parents):
            return moved
        moved = self.with_best_kinds(frame)
        return None if torch.equal(self.kinds, moved.kinds) else moved

    def with_best_order(self, frame: Tensor) -> "Experiments":
        scatter, allowed = self._grams(self.feature_moments(frame)), ~self.said.forbidden & ~self.confounded
        return replace(self, parents=best_order(scatter, self.inputs, self.parents, allowed, self.said.required))

    def with_best_kinds(self, frame: Tensor) -> "Experiments":
        """An imperfect experiment is told by its support, which this program does not see, so it stays as it is."""
        equations = self.equations(frame)
        kinds, log_prior = best_kinds(self._every_kind(equations), equations, self.said, self.rows is not None)
        imperfect = (self.kinds == Kind.IMPERFECT).any(1, keepdim=True)
        return replace(self, kinds=torch.where(imperfect, self.kinds, kinds), log_prior=log_prior)

    def target_probabilities(self) -> Tensor:
        """The chance that each label hits each factor, given the frame."""
        return 1 - (self._every_kind(self.equations(self.identity)) + self.log_prior).softmax(2)[..., Kind.NONE]

    def edge_odds(self, parents: Tensor) -> Tensor:
        """The log odds of those edges among ``parents`` that stand if the frame is exact, and -inf elsewhere."""
        own = self.strict()
        return edge_odds(own._grams(own.feature_moments(self.identity)), self.inputs, parents, self.said.required)  # noqa: SLF001

    def strict(self) -> "Experiments":
        """The program in which rows count for no more than they are worth."""
        return replace(self, moments=self.moments._replace(counts=self.moments.counts / self.overcount), overcount=1.0)

    def with_dependence(self, rows: Rows, fixed: bool = False) -> "Experiments":
        """Temper the likelihood of the ``rows`` behind the moments by their design effects.

        If the frame is ``fixed``, only means are in question, and each factor has its own effect. Otherwise any factor
        may turn into the slowest direction.
        """
        counts, dim, x = self.moments.counts, len(self.error), rows.get("x")
        means, spreads = label_effects(x if fixed else x @ slow_axes(x, rows), rows, len(counts))
        means, sizes = means if fixed else means.amax(1, keepdim=True), counts[:, None]
        worth = counts if fixed else (counts / spreads).maximum(counts.clamp_max(3))
        used = worth.maximum(counts.clamp_max(10 * dim))
        error = means / (sizes - means + 1).maximum(sizes / 10).clamp_min(1)
        spread = (LABEL_SPREAD**2 + (error - 1 / used.clamp_min(1)[:, None]).clamp_min(0)).sqrt()
        moments, overcount = self.moments._replace(counts=used), (used / worth).nan_to_num(1)
        if (switches := at_switches(x, rows.env, len(counts))) is not None:
            linked = (switches.errors < error.amax(1))[:, None]
            spread = (LABEL_SPREAD**2 + switches.errors[:, None]).sqrt().where(linked, spread)
            moments = moments._replace(means=(moments.means[0] + switches.shifts).where(linked, moments.means))
        return replace(self, moments=moments, label_spread=spread, overcount=overcount)

    def value(self) -> float:
        """The log density of the factors as they stand."""
        return -float((potential := Potential(self, self.starts()[0]))(potential.start))

    def with_hidden_causes(self) -> "Experiments":
        """A factor whose own law ignores an experiment on its parent is no target. It only shares a cause with that."""
        _, means, _ = self.moments
        variances = self.moments.variances + FLOOR
        change = means.square() + variances - 1 - variances.log()
        unmoved = ~is_kind(self.kinds, Kind.NONE, Kind.IMPERFECT) & (change < 0.01 + 6 * self.moments.errors[:, None])
        unmoved &= change < change.where(self.kinds > 0, 0).amax(1, keepdim=True)
        kinds = self.kinds * ~unmoved
        hidden = (kinds.double().T @ unmoved.double() > 0) & self.parents & ~self.said.required
        return replace(
            self, kinds=kinds, parents=self.parents & ~hidden, confounded=self.confounded | hidden | hidden.T
        )

    def turned(self, frame: Tensor) -> "Experiments":
        """The same program of the codes ``codes @ frame``, at unit variance in the control."""
        frame = self.moments.unit(frame)
        rows = self.rows and self.rows.having(x=self.rows.get("x") @ frame)
        return replace(self, moments=self.moments.turned(frame), error=frame.T @ self.error @ frame, rows=rows)

    def spread_out(self, weights: Tensor) -> Tensor:
        """The matrix of the ``free`` weights."""
        assert self.free is not None
        return self.error.new_zeros(self.free.shape).index_put(self.free.nonzero(as_tuple=True), weights)

    @cached_property
    def identity(self) -> Tensor:
        return torch.eye(len(self.error), dtype=torch.float64)

    @cached_property
    def inputs(self) -> Tensor:
        return feature_inputs(len(self.error), self.rows is not None)

    def feature_moments(self, frame: Tensor) -> Moments:
        if self.rows is None:
            return self.moments.turned(frame)
        z = self.rows.get("x") @ frame
        centre, spread = z.mean(0), z.std(0)
        values = features((z - centre) / spread, nonlinear=True)
        values = torch.cat([z, values[:, z.shape[1] :]], 1)
        found = Moments.of(values, self.rows.env, self.rows.get("weight"), len(self.kinds))
        return Moments(self.moments.counts, found.means - found.means[0], found.covariances)

    def equations(self, frame: Tensor, weight: Tensor | None = None) -> Equations:
        moments, dim = self.feature_moments(frame), len(frame)
        if weight is None:
            weight = regress(self._grams(moments), self.inputs, self.parents)[0]
        left = moments.turned(torch.eye(len(weight), dim).to(weight) - weight)
        worth, within = self._worth, moments.counts[:, None] * is_kind(self.kinds, Kind.NONE, Kind.SHIFT)
        bias = (worth * left.means).sum(0) / worth.sum(0)
        left, blur = left._replace(means=left.means - bias), (frame * (self.error @ frame)).sum(0) + FLOOR
        variance = (within * left.variances + worth * left.means.square()).sum(0) / within.sum(0) + blur
        return Equations(weight, bias, variance, moments, left, blur)

    def cells(self, equations: Equations, tied: Tensor) -> tuple[Tensor, Tensor]:
        """The log marginal likelihood of each label's values of each factor, ``(labels, factors, kinds)``.

        Soft changes are worked out for the ``tied`` entries only. Their slopes are returned too, by label and parent.
        """
        _, _, variance, moments, left, blur = equations
        dim, counts = len(variance), moments.counts[:, None].clamp_min(1)
        squares, own = counts * (left.variances + blur), counts * (moments.variances[:, :dim] + blur)
        usual = -((counts - 1) * (2 * math.pi * variance).log() + squares / variance) / 2
        offset = variance * (1 / counts + self.label_spread**2)
        shifted, placed = _move(left.means), _move(moments.means[:, :dim])
        explained, cost, slopes = self._own_slopes(equations, tied)
        soft = _own_spread(squares - explained, counts, OWN_VARIANCE, OWN_ROWS) + shifted - cost
        by_kind = {
            Kind.NONE: usual - ((2 * math.pi * offset).log() + left.means.square() / offset) / 2,
            Kind.HARD: _own_spread(own, counts, 2 * blur, PINNED_ROWS) + placed,
            Kind.PERFECT: _own_spread(own, counts, OWN_VARIANCE, OWN_ROWS) + placed,
            Kind.IMPERFECT: soft,
            Kind.SHIFT: usual + shifted,
            Kind.SOFT: soft,
        }
        cells = torch.stack([by_kind[kind] for kind in Kind], -1) - counts.log()[..., None] / 2
        return cells * (moments.counts > 0)[:, None, None], slopes

    @cached_property
    def _worth(self) -> Tensor:
        """The rows that a label's mean is worth to each equation, which is none if the label moves it."""
        counts = self.moments.counts[:, None]
        return counts / (1 + counts * self.label_spread**2) * (self.kinds == Kind.NONE)

    def _every_kind(self, equations: Equations) -> Tensor:
        return self.cells(equations, self.parents.any(0).expand_as(self.kinds))[0]

    def _grams(self, moments: Moments) -> Tensor:
        within = moments.counts[:, None] * is_kind(self.kinds, Kind.NONE, Kind.SHIFT)
        return grams(moments, within, self._worth)

    def _own_slopes(self, equations: Equations, tied: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Bayesian regressions of residuals on parents within labels: the squares explained, Occam's cost, slopes."""
        weight, _, variance, moments, _, _ = equations
        dim, (labels, factors) = len(variance), tied.nonzero().T
        blank, slopes = variance.new_zeros(tied.shape), variance.new_zeros(len(tied), dim, dim)
        if not len(labels):
            return blank, blank, slopes
        used, scatter = self.parents.T[factors], moments.counts[:, None, None] * moments.covariances[:, :dim]
        across = (scatter @ (torch.eye(len(weight), dim).to(weight) - weight))[labels, :, factors] * used
        ridge = (variance / WEIGHT_SCALE**2)[factors, None, None]
        root = torch.linalg.cholesky(
            scatter[labels, :, :dim] * (used[:, None] & used[..., None]) / ridge + torch.eye(dim)
        )
        found = torch.cholesky_solve(across[..., None] / ridge, root)[..., 0]
        return (
            blank.index_put((labels, factors), (found * across).sum(1)),
            blank.index_put((labels, factors), root.diagonal(dim1=1, dim2=2).log().sum(1)),
            slopes.index_put((labels, factors), found).mT,
        )

    def _hidden_causes(self, equations: Equations) -> Tensor | float:
        """The Gaussian copula of the noises that are ``confounded``, at their correlation in the control."""
        if not self.confounded.any():
            return 0.0
        counts, means, covariances = equations.residuals
        natural, identity = is_kind(self.kinds, Kind.NONE, Kind.SHIFT), torch.eye(len(self.error))
        means = means * (self.kinds == Kind.NONE)
        second = covariances + means[:, None] * means[..., None] + equations.blur.diag()
        second = second / equations.variance.outer(equations.variance).sqrt()
        shared = second[0] / second[0].diagonal().outer(second[0].diagonal()).sqrt() * self.confounded
        shared = shared / (0.01 - torch.linalg.eigvalsh(shared.detach())[0]).clamp_min(1)  # keep it definite
        correlation = identity + shared * (natural[:, None] & natural[..., None])
        return -counts @ (correlation.logdet() + ((correlation.inverse() - identity) * second).sum((1, 2))) / 2


def _move(mean: Tensor) -> Tensor:
    return -math.log(math.pi * MOVE_SCALE) - (mean / MOVE_SCALE).square().log1p()


def _own_spread(squares: Tensor, counts: Tensor, typical: Tensor | float, worth: float) -> Tensor:
    """The density of a label's deviations from its mean, with their variance integrated over an inverse gamma prior."""
    total, prior = (counts - 1 + worth) / 2, worth * torch.as_tensor(typical)
    constant = total.lgamma() - math.lgamma(worth / 2) - (counts - 1) / 2 * math.log(math.pi)
    return constant + worth / 2 * prior.log() - total * (squares + prior).log()
