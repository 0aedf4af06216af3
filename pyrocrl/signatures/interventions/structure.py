"""The likelihood of an additive-noise SCM as a function of the frame, the graph and the targets."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from pyrocrl.geometry.optimize import minimize
from pyrocrl.signatures.interventions.regressions import Regressions

_MAX_ROWS = {False: 30_000, True: 10_000}
# A hard intervention fixes its factor's direction about as well as this many rows of independent errors would.
_PIN_ROWS = 20
# The precision of a weak prior on shears, which settles the directions that the likelihood leaves flat.
_SHEAR_PRECISION = 25.0
# What a further target must gain, in twice the log-likelihood of a row, by whether mechanisms are non-linear. A
# slightly wrong mechanism gains less.
_TARGET_COST = {False: 0.08, True: 0.3}


@dataclass(frozen=True, eq=False)
class Structure:
    """Factors ``codes @ frame`` of unit spread, with a graph and targets. Each method returns an improved copy.

    Attributes
    ----------
    codes, counts
        Rows sorted by environment, and the number in each.
    replaced
        Environments by factors: whose equation is replaced by a law of its own.
    fixed
        The factors whose direction is already known.
    parents
        ``parents[i, j]`` says that factor i may enter the equation of factor j.
    pinned
        The entries of ``replaced`` that are hard interventions, once `with_loose_pins` has set their factors free.
    softened
        Environments by factors: whose equation has its own coefficients, as under a shift or a soft intervention.
    forbidden, required
        Edges that the order must leave out, and must allow.
    precision
        That of each shear's prior, where other evidence than the experiments says something of it.
    """

    codes: Tensor
    counts: Tensor
    frame: Tensor
    replaced: Tensor
    fixed: Tensor
    parents: Tensor
    nonlinear: bool
    pinned: Tensor | None = None
    softened: Tensor | None = None
    forbidden: Tensor | None = None
    required: Tensor | None = None
    precision: Tensor | None = None

    @cached_property
    def own(self) -> Tensor:
        """Mask the cells in which the usual equation does not hold."""
        return self.replaced if self.softened is None else self.replaced | self.softened

    @cached_property
    def z(self) -> Tensor:
        return self.codes @ self.frame

    @cached_property
    def regressions(self) -> Regressions:
        return Regressions(self.z, self.counts, self.nonlinear)

    @cached_property
    def env(self) -> Tensor:
        return torch.repeat_interleave(self.counts)

    @cached_property
    def shears(self) -> Tensor:
        """Mask the free entries (i, j): factor j may take in some of factor i."""
        return ~torch.eye(len(self.fixed)).bool() & ~self.fixed

    @cached_property
    def weights(self) -> Tensor:
        """How much each cell counts towards the certainty of the frame."""
        tempered = (_PIN_ROWS / self.counts.clamp_min(_PIN_ROWS))[:, None].expand(self.replaced.shape)
        return torch.ones_like(self.z) if self.pinned is None else tempered.where(self.pinned, 1.0)[self.env]

    @cached_property
    def shear_precision(self) -> Tensor:
        return (torch.zeros_like(self.frame) if self.precision is None else self.precision)[
            self.shears
        ] + _SHEAR_PRECISION

    def node_cost(self, j: int, parents: Tensor) -> float:
        softened = None if self.softened is None else self.softened[:, j]
        return self.regressions.total_cost(j, parents, self.replaced[:, j], softened)

    def with_loose_pins(self, pinned: Tensor, free: Tensor) -> "Structure":
        """Let the ``free`` factors move, within what their hard interventions really show.

        What varies in a pinned factor is the encoder's error, which is partly systematic and does not average out
        over rows. That matters when a child has almost no noise of its own, and so is pinned along with its parent.
        """
        # The jitter gives an exactly pinned factor a finite precision.
        jitter = 3e-3 * torch.randn_like(self.z) @ self.frame.inverse()
        return replace(self, codes=self.codes + jitter, fixed=self.fixed & ~free, pinned=pinned & self.replaced)

    def cost(self) -> float:
        """Twice the negative log-likelihood of a row, up to a constant."""
        costs = [self.node_cost(j, parents) for j, parents in enumerate(self.parents.T)]
        return sum(costs) / len(self.codes) - 2 * float(self.frame.slogdet().logabsdet)

    def with_best_order(self) -> "Structure":
        """Move single factors to their best place until none gains. Every earlier factor becomes a parent."""
        dim, none = len(self.fixed), torch.zeros_like(self.parents)
        allowed, required = (
            ~(none if self.forbidden is None else self.forbidden),
            none if self.required is None else self.required,
        )

        @cache
        def node_cost(j: int, before: frozenset[int]) -> float:
            parents = torch.tensor([i in before for i in range(dim)]) & allowed[:, j]
            return self.node_cost(j, parents) + 100 * len(self.codes) * int((required[:, j] & ~parents).sum())

        def order_cost(order: list[int]) -> float:
            return sum(node_cost(j, frozenset(order[:place])) for place, j in enumerate(order))

        order, previous = self.parents.sum(0).argsort(stable=True).tolist(), math.inf
        while order_cost(order) < previous - 1:
            previous = order_cost(order)
            for j in list(order):
                rest = [i for i in order if i != j]
                order = min([order] + [[*rest[:place], j, *rest[place:]] for place in range(dim)], key=order_cost)
        place = torch.tensor(order).argsort()
        return replace(self, parents=(place[:, None] < place) & allowed)

    def with_best_targets(self, unknown: Tensor) -> "Structure":
        """Add and drop targets of the environments masked by ``unknown``, leaving each at least one."""
        replaced = self.replaced.clone()
        for env in unknown.nonzero().flatten():
            gains = torch.zeros(len(self.fixed))
            for j in range(len(gains)):
                for hit, sign in ((False, 1), (True, -1)):
                    replaced[env, j] = hit
                    gains[j] += sign * self.regressions.total_cost(j, self.parents[:, j], replaced[:, j])
            enough = _TARGET_COST[self.nonlinear] * self.counts[env] + 3 * math.log(len(self.codes))
            replaced[env] = (gains > enough) | (gains == gains.max())
        return replace(self, replaced=replaced)

    def with_best_frame(self, max_iterations: int = 60) -> "Structure":
        """Maximise the likelihood over shears of the frame, with the equations profiled out."""
        count, identity = int(self.shears.sum()), torch.eye(len(self.fixed)).double()
        if count == 0:
            return self
        # In units of their standard errors the shears are all alike to L-BFGS.
        spread = torch.linalg.cholesky(replace(self, pinned=None).estimates()[1][:count, :count])

        def shear(step: Tensor) -> Tensor:
            return identity.masked_scatter(self.shears, spread @ step)

        def loss(step: Tensor) -> Tensor:
            z = self.z @ shear(step)
            residuals, variances, _ = self._residuals(z, Regressions(z, self.counts, self.nonlinear))
            prior = (self.shear_precision * (spread @ step).square()).sum()
            fit = (residuals.square() / variances + variances.log()).sum()
            return (fit + prior) / 2 - len(z) * shear(step).slogdet().logabsdet

        frame = self.frame @ shear(minimize(loss, torch.zeros(count).double(), max_iterations, tolerance=2.0)[0])
        return replace(self, frame=frame / (self.codes @ frame).std(0))

    def estimates(self) -> tuple[Tensor, Tensor, Tensor]:
        """The free shears and the equations' coefficients, jointly.

        Returns their values after one Newton step, their covariance from the outer product of the rows' scores, and
        for each coefficient its (factor, feature). Shears come first.
        """
        z = self.z.clone().requires_grad_()
        regressions = Regressions(z, self.counts, self.nonlinear)
        residuals, variances, coefficients = self._residuals(z, regressions)
        (slopes,) = torch.autograd.grad(-(self.weights.sqrt() * residuals.square() / variances).sum() / 2, z)
        residuals, natural = residuals.detach(), ~self.own[self.env]
        pull, stretch = residuals / variances, residuals.square() / variances - 1
        source, sheared = self.shears.nonzero().T
        terms = torch.stack([regressions.allowed(parents) for parents in self.parents.T]).nonzero()
        hit_env, hit_factor = (self.own & ~self.fixed | self.own & ~self.replaced).nonzero().T
        soft_env, soft_parent, soft_factor = ((self.own & ~self.replaced)[:, None] & self.parents).nonzero().T
        information, gradient = torch.zeros(()).double(), torch.zeros(()).double()
        for rows in torch.arange(len(z)).split(2048):
            inside = self.env[rows, None] == hit_env
            scores = [
                self.z[rows][:, source] * slopes[rows][:, sheared],
                (pull * natural)[rows][:, terms[:, 0]] * regressions.features.detach()[rows][:, terms[:, 1]],
                (stretch * natural)[rows],
                pull[rows][:, hit_factor] * inside,
                stretch[rows][:, hit_factor] * inside,
                pull[rows][:, soft_factor] * self.z[rows][:, soft_parent] * (self.env[rows, None] == soft_env),
            ]
            score = torch.cat(scores, 1)
            information, gradient = information + score.T @ score, gradient + score.sum(0)
        ridge = 1e-9 * information.diagonal() + 1e-2
        ridge[: len(source)] += self.shear_precision
        covariance, count = (information + ridge.diag()).inverse(), len(source) + len(terms)
        values = torch.cat([torch.zeros(len(source)), coefficients[terms[:, 1], terms[:, 0]]])
        return values + (covariance @ gradient)[:count], (covariance + covariance.T)[:count, :count] / 2, terms

    def _residuals(self, z: Tensor, regressions: Regressions) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's residual and its variance, and the coefficients, features by factors."""
        fits = [regressions.fit(j, self.parents[:, j], ~hit) for j, hit in enumerate(self.own.T)]
        coefficients = torch.stack([coefficients for coefficients, _ in fits], 1)
        variances = torch.where(self.replaced, regressions.variances, z.new_tensor([variance for _, variance in fits]))
        expected = torch.where(
            self.replaced[self.env], regressions.means[self.env], regressions.features @ coefficients
        )
        for env, j in (self.own & ~self.replaced).nonzero().tolist():
            own, variances[env, j] = regressions.fit(j, self.parents[:, j], torch.arange(len(self.counts)) == env)
            rows = slice(int(self.counts[:env].sum()), int(self.counts[: env + 1].sum()))
            expected[rows, j] = regressions.features[rows] @ own
        return z - expected, variances[self.env], coefficients


def structure_of(
    codes: Tensor, env: Tensor, frame: Tensor, replaced: Tensor, fixed: Tensor, used: Tensor, nonlinear: bool
) -> Structure:
    """A structure with no edges yet, on a sample of rows shared evenly by the environments masked by ``used``."""
    rows_each = max(300, _MAX_ROWS[nonlinear] // int(used.sum()))
    groups = [(env == code).nonzero().flatten() for code in range(len(used))]
    groups = [group[torch.randperm(len(group))[: rows_each * use]] for group, use in zip(groups, used, strict=True)]
    rows = codes[torch.cat(groups)].double()
    rows, frame = rows - rows.mean(0), frame.double()
    counts, none = torch.tensor([len(group) for group in groups]), torch.zeros(frame.shape, dtype=torch.bool)
    return Structure(rows, counts, frame / (rows @ frame).std(0), replaced & used[:, None], fixed, none, nonlinear)
