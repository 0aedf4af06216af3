"""An SCM observed under experiments: the prior that training sees, and its penalties."""

import math
from enum import IntEnum

import networkx as nx
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.distributions.transforms import ComposeTransform

from pyrocrl.geometry.support import ioss_penalty
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.priors import LabelledLaw
from pyrocrl.models.scm import Intervention, LatentSCM

# A normal guide cannot match a point mass, so a pinned factor keeps at least this share of its usual spread.
MIN_SCALE = 1e-3
_MIN_SUPPORT_ROWS = 16


class Kind(IntEnum):
    """What an environment does to a factor."""

    NONE = 0
    HARD = 1
    PERFECT = 2
    IMPERFECT = 3


class InterventionalPrior(nn.Module):
    """The factors' law in each environment, as one vectorised site. Environment 0, the default, is the control.

    Parameters
    ----------
    scm
        The `LatentSCM` whose equations hold unless they are replaced.
    num_environments
        Their number, counting the control.

    Attributes
    ----------
    kinds
        ``(num_environments, latent_dim)``: 0 where an environment leaves a factor's equation alone, as all do at first,
        and 1, 2 or 3 where a hard, perfect or imperfect intervention replaces it by a normal.
    loc, log_scale
        Those normals, in the same shape and in the SCM's standardised units.
    slope
        ``slope[e, i, j]`` is the weight that factor j keeps on its parent i under an imperfect intervention.
    given, values
        The mask of the entries of ``loc`` that the user fixed, and ``loc`` with no gradient to those.

    Examples
    --------
    >>> prior = crl.models.InterventionalPrior(crl.models.LatentSCM(["a", "b"], [[0, 1], [0, 0]]), 2)
    >>> prior.kinds[1, 0] = 2
    >>> list(prior.interventions(1)), prior(torch.tensor([0, 1, 1])).sample().shape
    (['a'], torch.Size([3, 2]))
    """

    def __init__(self, scm: LatentSCM, num_environments: int) -> None:
        super().__init__()
        shape = (num_environments, len(scm.names))
        self.scm = scm
        self.kinds: Tensor
        self.given: Tensor
        self.register_buffer("kinds", torch.zeros(shape, dtype=torch.long))
        self.register_buffer("given", torch.zeros(shape, dtype=torch.bool))
        self.loc = nn.Parameter(torch.zeros(shape))
        self.log_scale = nn.Parameter(torch.zeros(shape))
        self.slope = nn.Parameter(torch.zeros(*shape, shape[1]))

    def forward(self, env: Tensor | None = None, **conditions: Tensor) -> Distribution:
        return LabelledLaw(self, env, len(self.scm.names))

    @property
    def values(self) -> Tensor:
        return torch.where(self.given, self.loc.detach(), self.loc)

    def replaced_dist(self, standard: Tensor, env: Tensor) -> dist.Normal:
        """The law of standardised factors where their equations are replaced."""
        mean, imperfect = self.values[env], self.kinds == Kind.IMPERFECT
        if imperfect.any():
            slope = self.slope * self.scm.mechanisms.adjacency * imperfect[:, None]
            mean = mean + (standard[..., None] * slope[env]).sum(-2)
        return dist.Normal(mean, self.log_scale[env].exp() + MIN_SCALE)

    def interventions(self, env: int) -> dict[str, Intervention]:
        """Environment ``env``, as arguments for the SCM."""
        scm = self.scm

        def replacement(j: int) -> Intervention:
            def law(z: Tensor) -> Distribution:
                normal = self.replaced_dist(scm.standardize(z), torch.tensor(env))
                return dist.Normal((scm.loc + scm.scale * normal.loc)[..., j], (scm.scale.abs() * normal.scale)[..., j])

            return law

        return {scm.names[j]: replacement(j) for j in self.kinds[env].nonzero().flatten().tolist()}

    def draw(self, num_rows: int, env: Tensor | None) -> Tensor:
        env = torch.zeros(num_rows, dtype=torch.long) if env is None else env
        z = torch.empty(num_rows, len(self.scm.names))
        for code in env.unique().tolist():
            z[env == code] = self.scm.draw(int((env == code).sum()), self.interventions(code))
        return z

    def log_prob(self, z: Tensor, env: Tensor | None) -> Tensor:
        env = torch.zeros((), dtype=torch.long) if env is None else env
        scm, standard, natural = self.scm, self.scm.standardize(z), self.kinds == Kind.NONE
        shape = ComposeTransform(scm.noise.transforms())
        noise = (standard - scm.mechanisms(standard)) * natural[env]
        normal = shape.inv(noise)
        own = -(normal.square() + math.log(2 * math.pi)) / 2 - shape.log_abs_det_jacobian(normal, noise)
        total = torch.where(natural[env], own, self.replaced_dist(standard, env).log_prob(standard)).sum(-1)
        identity = torch.eye(z.shape[-1], device=z.device)
        if not torch.equal(scm.noise.correlation, identity):
            # A replaced factor's noise is never seen, so it is marginalised out of the copula.
            correlation = torch.where(natural[:, None] & natural[..., None], scm.noise.correlation, identity)
            excess = (normal[..., None] * (correlation.inverse() - identity)[env] * normal[..., None, :]).sum((-2, -1))
            total = total - (excess + correlation.logdet()[env]) / 2
        return total - scm.scale.abs().log().sum()


class PinPenalty(Penalty):
    """The mean squared distance of each pinned factor from its do-value, in standardised units."""

    def __init__(self, weight: float, prior: InterventionalPrior) -> None:
        super().__init__(weight)
        self.prior = prior

    def forward(self, z: Tensor, env: Tensor) -> Tensor:
        pinned = (self.prior.kinds == Kind.HARD)[env]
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
