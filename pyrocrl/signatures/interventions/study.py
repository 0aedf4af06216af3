"""What the experiments do to factors whose frame is found: each cell's kind, and the graph."""

from dataclasses import dataclass, replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression, covariance
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.signatures.interventions.cells import Cells, as_declared, weigh
from pyrocrl.signatures.interventions.discovery import Declared
from pyrocrl.signatures.interventions.doses import full_moves, levelled
from pyrocrl.signatures.interventions.graph import Graph, learn_graph, without_weak_edges
from pyrocrl.signatures.interventions.pools import AMPLE, Pools, by_kinds, one_each
from pyrocrl.signatures.interventions.shifts import with_kinds
from pyrocrl.signatures.interventions.sparse_axes import sparse_axes
from pyrocrl.signatures.interventions.structure import Structure, structure_of

# The precision of a shear of a factor that another signature settled without measuring it.
_SETTLED_PRECISION = 2500.0


@dataclass(frozen=True)
class Study:
    """Standardised factors ``z`` of the rows that responded, with what is known of their labels.

    Attributes
    ----------
    alone
        Masks the labels that the solver saw one by one. In a ``screen`` the others are pooled by what they do.
    parts
        The codes of the labels that each label names, padded with 0. Combinations are kept out of the graph.
    settled, precision
        The factors whose frame is known, and the precision of their shears where the experiments leave those open.
    """

    z: Tensor
    env: Tensor
    strength: Tensor
    declared: Declared
    alone: Tensor
    screen: bool
    parts: Tensor
    settled: Tensor
    precision: Tensor
    required: Tensor
    forbidden: Tensor

    @property
    def counts(self) -> Tensor:
        return self.env.bincount(minlength=len(self.alone))

    @property
    def single(self) -> Tensor:
        return (self.parts[:, 1:] == 0).all(1)

    def pools(self, kinds: Tensor) -> Pools:
        if self.screen:
            # The labels that leave their target little spread show its direction best.
            narrow = ((self._means(self.z.square()) < 1 + self._means(self.z).square()) & (kinds == Kind.PERFECT)).any(
                1
            )
            return by_kinds(kinds * self.single[:, None], self.counts, AMPLE * self.z.shape[1] // 2, narrow)
        return one_each(self.alone & (self.counts > 1))

    def structure(self, kinds: Tensor, nonlinear: bool) -> Structure:
        pools = self.pools(kinds)
        kinds, group = kinds[pools.first], pools.group[self.env]
        z = self.z if nonlinear else self._alike(pools)
        fixed, used = (kinds == Kind.HARD).any(0), ~(kinds == Kind.IMPERFECT).any(1)
        found = structure_of(z[group >= 0], group[group >= 0], torch.eye(len(fixed)), kinds > 0, fixed, used, nonlinear)
        found = replace(found, required=self.required, forbidden=self.forbidden, precision=self.precision)
        return with_kinds(found, kinds * used[:, None], ~self.settled)

    def graph(self, kinds: Tensor, nonlinear: bool, mixed: Tensor) -> tuple[Structure, Graph]:
        """Factors that are ``mixed`` by the same experiments get no edge between them."""
        seen = kinds[self.pools(kinds).first]
        structure = self.structure(kinds, nonlinear).with_loose_pins(seen == Kind.HARD, self.settled)
        together = mixed & mixed[:, None] & (seen[:, :, None] == seen[:, None]).all(0)
        return structure, learn_graph(structure, forbidden=together & ~self.required)

    def cells(self, kinds: Tensor, structure: Structure, placed: Tensor) -> Cells:
        """Classify every label, twice, since the usual equations come from the cells that are not hit."""
        parents = without_weak_edges(structure.with_best_order()).parents
        kept = is_kind(kinds, Kind.HARD, Kind.IMPERFECT) & self.alone[:, None] | (kinds == Kind.IMPERFECT).any(
            1, keepdim=True
        )
        kept |= (kinds == Kind.PERFECT) & (self.alone & (self.declared.kinds == Kind.PERFECT))[:, None]
        kept |= (self.declared.known & ~self.declared.targets.any(1))[:, None]
        natural = (kinds == Kind.NONE) & (self.alone | kinds.any(1))[:, None]
        for _ in range(2):
            evidence = weigh(
                self.z, self.env, self.strength, parents, natural & self.single[:, None], structure.nonlinear
            )
            found = evidence.cells(placed | (kinds[self.parts] > 0).any(1) & ~self.single[:, None])
            new = torch.where(
                kept | (self.counts == 0)[:, None], kinds, as_declared(found.kinds, self.declared.kinds, found.first)
            )
            if torch.equal(new == Kind.NONE, natural):
                break
            natural, kinds = new == Kind.NONE, torch.where(self.single[:, None], new, kinds)
        return Cells(new, torch.where(kept, (new > 0).float(), found.probability), found.first)

    def anchored(self, kinds: Tensor, open_: Tensor, nonlinear: bool) -> tuple[Tensor, Tensor]:
        """Return a frame and the kinds in it, once other signatures have turned factors that the experiments left open.

        Each settled factor loads on its own noise and on its ancestors', so only the right matching has no zero.
        """
        pools = self.pools(kinds)
        group, z = pools.group[self.env], levelled(self.z, self.env, self.strength).double()
        found = sparse_axes(z[group >= 0], group[group >= 0])
        loadings = (covariance(z[self.env == 0]) @ found.noises).abs()
        said = (self.declared.known[:, None] | ~open_) & (kinds > 0)
        agreement = said[pools.first].double().T @ (2 * found.altered + found.shifted).double()
        fit = (loadings + 0.02).log() * self.settled[:, None] + 5 * agreement.clamp_max(2)
        found = found.in_order(torch.from_numpy(linear_sum_assignment(fit.numpy(), maximize=True)[1]))
        frame = torch.where(open_ & ~self.settled, found.directions, torch.eye(len(open_))).float()
        frame = frame / (self.z @ frame)[self.env == 0].std(0)
        new = pools.spread(torch.where(found.altered, Kind.SOFT, Kind.SHIFT * found.shifted))
        kinds, study = torch.where(open_ & (pools.group >= 0)[:, None], new, kinds), replace(self, z=self.z @ frame)
        for _ in range(2):
            structure = study.structure(kinds, nonlinear)
            structure = replace(structure, fixed=~open_, parents=learn_graph(structure).probability > 0)
            turn = structure.with_best_frame().frame.float()
            frame, study = frame @ turn, replace(study, z=study.z @ turn)
            kinds = study.cells(kinds, structure, (kinds > 0) & ~open_ & self.alone[:, None]).kinds
        return frame, kinds

    def _means(self, values: Tensor) -> Tensor:
        return full_moves(values, self.env, torch.ones(len(values)), len(self.alone))

    def _alike(self, pools: Pools) -> Tensor:
        """The rows with one dose a label and one mean a pool, which leaves linear equations as they are."""
        z = levelled(self.z, self.env, self.strength)
        if not self.screen:
            return z
        means, group = self._means(z), pools.group + 1
        signs = (means * means[pools.first][pools.group]).sum(1).sign()
        middle = full_moves(z * signs[self.env, None], group[self.env], torch.ones(len(z)), int(group.max()) + 1)
        spread = (self.counts / (self.counts - 1).clamp_min(1)).sqrt()
        return (z - means[self.env]) * spread[self.env, None] + middle[group[self.env]]


def measured_precision(z: Tensor, sample: Rows) -> Tensor:
    """The rows that measure each factor, over their noise's share of its variance, and 0 if there are none."""
    z, weight = ((z - z.mean(0)) / z.std(0)).double(), torch.zeros(z.shape[1]).double()
    for column in sample.get("measured").double().T if "measured" in sample.tensors else ():
        rows, values = z[~column.isnan()], column[~column.isnan(), None]
        if len(rows) > z.shape[1] + 2:
            j = ((rows - rows.mean(0)) / rows.std(0) * (values - values.mean())).sum(0).abs().argmax()
            slope, bias = affine_regression(rows[:, [j]], values)
            noise = (values - rows[:, [j]] @ slope - bias).var() / slope[0, 0].square().clamp_min(1e-12)
            weight[j] = (len(rows) - z.shape[1]) / noise.clamp_min(1e-3)
    return weight


def shear_precision(z: Tensor, measured: Tensor, anchored: Tensor) -> Tensor:
    """How well other evidence fixes each shear of the ``anchored`` factors, at unit pooled spread."""
    z, weight = ((z - z.mean(0)) / z.std(0)).double(), anchored * measured.where(measured > 0, _SETTLED_PRECISION)
    return weight / covariance(z).inverse().diagonal()[:, None]
