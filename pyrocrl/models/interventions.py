"""An SCM observed under experiments: the prior that training sees, and its penalties."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import product

import networkx as nx
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.distributions.transforms import AffineTransform, ComposeTransform

from pyrocrl.geometry.support import ioss_penalty
from pyrocrl.models.equations import DoseCurves, Efficacy, Equations, Kind, is_kind, strongest
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.priors import LabelledLaw
from pyrocrl.models.scm import Intervention, LatentSCM

# A normal guide cannot match a point mass, so a pinned factor keeps at least this share of its usual spread.
MIN_SCALE = 1e-3
_MIN_SUPPORT_ROWS = 16


class InterventionalPrior(nn.Module):
    """The factors' law in each environment, as one vectorised site. Environment 0, the default, is the control.

    Besides ``env`` it takes each row's ``dose``, and the codes of further ``parts`` that act with it, ``(rows, count)``
    with 0 for none. Whether a row responded is summed out, and `with_responses` has it as a site.

    Parameters
    ----------
    scm
        The `LatentSCM` whose equations hold unless they are replaced.
    num_environments
        Their number, counting the control.
    efficacy, doses
        Whether rows may escape their experiment, and whether it has a dose curve.
    parts
        ``(num_environments, count)``: the environments whose equations each one applies. By default its own.

    Attributes
    ----------
    kinds
        ``(num_environments, latent_dim)``: 0 where an environment leaves a factor's equation alone, as all do at first.
        A hard (1), perfect (2), imperfect (3) or soft (5) one gives it a normal of its own, and a shift (4) adds to it.
    loc, log_scale
        Those normals or shifts, in the same shape and in the SCM's standardised units. A dose scales ``loc``.
    slope
        ``slope[e, i, j]`` is the weight of parent i on factor j under an imperfect intervention. A soft one adds it to
        the usual mechanism, whose gain is ``1 + slope[e, j, j]``.
    efficacy, curves
        The modules of the chance to respond and of the dose curves, or ``None``.
    plain
        Masks the environments without escapers, doses or parts.
    given, values
        The mask of the entries of ``loc`` that the user fixed, and ``loc`` with no gradient to those.

    Examples
    --------
    >>> prior = crl.models.InterventionalPrior(crl.models.LatentSCM(["a", "b"], [[0, 1], [0, 0]]), 2)
    >>> prior.kinds[1, 0] = 2
    >>> list(prior.interventions(1)), prior(torch.tensor([0, 1, 1])).sample().shape
    (['a'], torch.Size([3, 2]))
    """

    def __init__(
        self,
        scm: LatentSCM,
        num_environments: int,
        *,
        efficacy: bool = False,
        doses: bool = False,
        parts: Tensor | None = None,
    ) -> None:
        super().__init__()
        shape = (num_environments, len(scm.names))
        self.scm = scm
        self.kinds = nn.Buffer(torch.zeros(shape, dtype=torch.long))
        self.given = nn.Buffer(torch.zeros(shape, dtype=torch.bool))
        self.loc = nn.Parameter(torch.zeros(shape))
        self.log_scale = nn.Parameter(torch.zeros(shape))
        self.slope = nn.Parameter(torch.zeros(*shape, shape[1]))
        self.efficacy = Efficacy(num_environments) if efficacy else None
        self.curves = DoseCurves(num_environments) if doses else None
        self.parts: Tensor | None
        self.register_buffer("parts", parts, persistent=False)

    def forward(self, env: Tensor | None = None, **conditions: Tensor) -> Distribution:
        return LabelledLaw(self, env, len(self.scm.names), (), **conditions)

    def with_responses(self, env: Tensor, z: Tensor | None = None, **conditions: Tensor) -> Tensor:
        """A Pyro program of the same law, in which the site ``"responded"`` is marked for enumeration.

        Its value has a bit for each part of a row's experiment, so for a single one it is 0 or 1.
        """
        codes = self.acting(env, **conditions)[0]
        patterns = self._patterns(codes)
        logits = torch.stack([self._log_chance(pattern, codes) for pattern in patterns], -1)
        with pyro.plate("rows", len(env), dim=-1):
            choice = pyro.sample("responded", dist.Categorical(logits=logits), infer={"enumerate": "parallel"})
            return pyro.sample(
                "z", self(env, **conditions, responded=patterns[choice]).expand(choice.shape[:-1] + env.shape), obs=z
            )

    @property
    def values(self) -> Tensor:
        return torch.where(self.given, self.loc.detach(), self.loc)

    @property
    def plain(self) -> Tensor:
        """Masks the environments in which every row follows the same equations, which are its own."""
        plain = torch.ones_like(self.given[:, 0])
        plain = plain if self.efficacy is None else plain & ~self.efficacy.partial
        plain = plain if self.curves is None else plain & self.curves.tried[:, 0].isnan()
        return plain if self.parts is None else plain & (self.parts[:, 1:] == 0).all(1)

    def acting(self, env: Tensor, dose: Tensor | None = None, parts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The environments that act on each row, ``(rows, count)``, and their strengths.

        ``dose`` has an entry for each row, or a column for ``env`` and for each of the ``parts``.
        """
        codes = env[..., None] if parts is None else torch.cat([env[..., None], parts], -1)
        dose = torch.full(codes.shape, torch.nan, device=env.device) if dose is None else dose.reshape(*env.shape, -1)
        dose = dose.expand(codes.shape)
        if self.parts is not None:
            codes, dose = self.parts[codes].flatten(-2), dose.repeat_interleave(self.parts.shape[1], -1)
        strength = (dose != 0).to(self.loc) if self.curves is None else self.curves(codes, dose)
        return codes * (dose != 0), strength

    def equations(self, codes: Tensor, strength: Tensor) -> Equations:
        """The equations of rows on which these environments act. Shifts add, and of other kinds the strongest holds."""
        each, moves = self.kinds[codes], self.values[codes] * strength[..., None]
        place, factors = strongest(each, -2), torch.arange(each.shape[-1], device=codes.device)
        kinds, holder = each.gather(-2, place)[..., 0, :], codes.gather(-1, place[..., 0, :])
        shifts = (moves * (each == Kind.SHIFT)).sum(-2) * (kinds != Kind.HARD)
        offset = shifts + moves.gather(-2, place)[..., 0, :] * ~is_kind(kinds, Kind.NONE, Kind.SHIFT)
        gain, slope = is_kind(kinds, Kind.NONE, Kind.SHIFT, Kind.SOFT).to(offset), None
        if (tied := is_kind(kinds, Kind.IMPERFECT, Kind.SOFT)).any():
            slope = self.slope[holder, :, factors] * tied[..., None]
            gain = gain + slope.diagonal(dim1=-2, dim2=-1) * (kinds == Kind.SOFT)
            slope = slope * self.scm.mechanisms.adjacency.T
        return Equations(kinds, gain, slope, offset, self.log_scale[holder, factors].exp() + MIN_SCALE)

    def replaced_dist(self, standard: Tensor, env: Tensor) -> dist.Normal:
        """The law of standardised factors where they have a normal of their own."""
        equations = self.equations(*self.acting(env))
        return dist.Normal(equations.mean(self.scm, standard), equations.scale)

    def interventions(self, env: int) -> dict[str, Intervention]:
        """Environment ``env`` in a row that responds in full, as arguments for the SCM."""
        scm, equations = self.scm, self.equations(*self.acting(torch.tensor(env)))

        def law(j: int, z: Tensor) -> Distribution:
            if equations.natural[j]:
                usual = scm.factor_dist(j, z, dist.Normal(torch.zeros_like(z[..., j]), 1.0))
                return dist.TransformedDistribution(usual, [AffineTransform(scm.scale[j] * equations.offset[j], 1.0)])
            mean = scm.loc + scm.scale * equations.mean(scm, scm.standardize(z))
            return dist.Normal(mean[..., j], (scm.scale.abs() * equations.scale)[j])

        return {scm.names[j]: partial(law, j) for j in equations.kinds.nonzero().flatten().tolist()}

    def draw(
        self,
        num_rows: int,
        env: Tensor | None,
        held: Mapping[int, float] | None = None,
        responded: Tensor | None = None,
        **conditions: Tensor,
    ) -> Tensor:
        """Draw factors with no Pyro statement. Those at the positions in ``held`` are pinned."""
        scm, usual = self.scm, self.scm.standardize(self.scm.draw(num_rows))
        codes, strength = self.acting(torch.zeros(num_rows, dtype=torch.long) if env is None else env, **conditions)
        if responded is None and self.efficacy is not None:
            responded = torch.rand(codes.shape) < self.efficacy(codes)
        equations = self.holding(
            self.equations(codes if responded is None else codes * responded, strength), held or {}
        )
        noise = (usual - scm.mechanisms(usual)) / scm.noise.log_scale.exp()
        return scm.loc + scm.scale * equations.solve(scm, noise.where(equations.natural, torch.randn_like(noise)))

    def holding(self, equations: Equations, held: Mapping[int, float]) -> Equations:
        return equations.holding({j: (value - self.scm.loc[j]) / self.scm.scale[j] for j, value in held.items()})

    def log_prob(self, z: Tensor, env: Tensor | None, responded: Tensor | None = None, **conditions: Tensor) -> Tensor:
        codes, strength = self.acting(torch.zeros((), dtype=torch.long) if env is None else env, **conditions)
        if responded is not None or self.efficacy is None:
            return self._log_density(z, self.equations(codes if responded is None else codes * responded, strength))
        return self._log_joint(z, codes, strength).logsumexp(-1)

    def responded(self, z: Tensor, env: Tensor, **conditions: Tensor) -> Tensor:
        """The posterior chance that each environment that is `acting` on a row took effect."""
        codes, strength = self.acting(env, **conditions)
        if self.efficacy is None:
            return (codes > 0).to(z)
        return self._log_joint(z, codes, strength).softmax(-1) @ self._patterns(codes).to(z) * (codes > 0)

    def _patterns(self, codes: Tensor) -> Tensor:
        return codes.new_tensor(list(product([0, 1], repeat=codes.shape[-1]))).bool()

    def _log_chance(self, pattern: Tensor, codes: Tensor) -> Tensor:
        if self.efficacy is None:
            return pattern.all().float().log().expand(codes.shape[:-1])
        return self.efficacy.log_prob(pattern, codes).sum(-1)

    def _log_joint(self, z: Tensor, codes: Tensor, strength: Tensor) -> Tensor:
        terms = [
            self._log_chance(pattern, codes) + self._log_density(z, self.equations(codes * pattern, strength))
            for pattern in self._patterns(codes)
        ]
        return torch.stack(terms, -1)

    def _log_density(self, z: Tensor, equations: Equations) -> Tensor:
        scm, standard, natural = self.scm, self.scm.standardize(z), equations.natural
        shape, residual = ComposeTransform(scm.noise.transforms()), standard - equations.mean(scm, standard)
        normal = shape.inv(noise := residual * natural)
        own = -(normal.square() + math.log(2 * math.pi)) / 2 - shape.log_abs_det_jacobian(normal, noise)
        total = torch.where(natural, own, dist.Normal(0.0, equations.scale).log_prob(residual)).sum(-1)
        identity = torch.eye(z.shape[-1], device=z.device)
        if not torch.equal(scm.noise.correlation, identity):
            # A replaced factor's noise is never seen, so it is marginalised out of the copula.
            kept, which = natural.reshape(-1, len(identity)).unique(dim=0, return_inverse=True)
            correlation = torch.where(kept[:, None] & kept[..., None], scm.noise.correlation, identity)
            which = which.reshape(natural.shape[:-1])
            excess = (normal[..., None] * (correlation.inverse() - identity)[which] * normal[..., None, :]).sum(
                (-2, -1)
            )
            total = total - (excess + correlation.logdet()[which]) / 2
        return total - scm.scale.abs().log().sum()


class PinPenalty(Penalty):
    """The mean squared distance of each pinned factor from its do-value, in standardised units."""

    def __init__(self, weight: float, prior: InterventionalPrior) -> None:
        super().__init__(weight)
        self.prior = prior

    def forward(self, z: Tensor, env: Tensor) -> Tensor:
        pinned = ((self.prior.kinds == Kind.HARD) & self.prior.plain[:, None])[env]
        distance = (self.prior.scm.standardize(z) - self.prior.values[env]).square()
        return (distance * pinned).sum((-2, -1)) / pinned.sum().clamp_min(1)


class CutSupportPenalty(Penalty):
    """Pairwise IOSS, within an environment, between a stochastic intervention's targets and what they do not cause.

    Each call looks at a few of those environments, drawn at random.
    """

    def __init__(self, weight: float, prior: InterventionalPrior, max_environments: int = 2) -> None:
        super().__init__(weight)
        self.prior, self.max_environments = prior, max_environments

    def forward(self, z: Tensor, env: Tensor) -> Tensor:
        kinds, scm = self.prior.kinds.cpu(), self.prior.scm
        kinds = kinds * (is_kind(kinds, Kind.HARD, Kind.PERFECT, Kind.IMPERFECT) & self.prior.plain.cpu()[:, None])
        usable = (kinds >= Kind.PERFECT).any(1) & (env.cpu().bincount(minlength=len(kinds)) >= _MIN_SUPPORT_ROWS)
        codes, values = usable.nonzero().flatten(), []
        for code in codes[torch.randperm(len(codes))[: self.max_environments]]:
            targets, graph = kinds[code].nonzero().flatten().tolist(), scm.graph()
            moved = set(targets) | {
                scm.names.index(name) for j in targets for name in nx.descendants(graph, scm.names[j])
            }
            pairs = [(j, other) for j in targets for other in range(len(scm.names)) if other not in moved]
            if pairs:
                values.append(ioss_penalty(z[..., env == code, :], pairs=torch.tensor(pairs), max_pairs=4))
        return torch.stack(values).mean(0) if values else z.new_zeros(z.shape[:-2])
