"""What experiments do to a factor's equation: by kind, in combination, at each dose, and in the rows that respond."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyrocrl.models.scm import LatentSCM


class Kind(IntEnum):
    """What an environment does to a factor."""

    NONE = 0
    HARD = 1
    PERFECT = 2
    IMPERFECT = 3
    SHIFT = 4
    SOFT = 5


# Where several experiments hit one factor, the one that leaves least of its equation holds.
_STRONGEST_FIRST = [Kind.HARD, Kind.PERFECT, Kind.IMPERFECT, Kind.SOFT, Kind.SHIFT, Kind.NONE]


def is_kind(kinds: Tensor, *wanted: Kind) -> Tensor:
    return torch.isin(kinds, kinds.new_tensor(wanted))


def strongest(kinds: Tensor, dim: int) -> Tensor:
    """The position along ``dim``, which is kept, of the kind that prevails."""
    return kinds.new_tensor(_STRONGEST_FIRST).argsort()[kinds].argmin(dim, keepdim=True)


def prevailing(kinds: Tensor, dim: int) -> Tensor:
    return kinds.gather(dim, strongest(kinds, dim)).squeeze(dim)


def main_targets(kinds: Tensor, moves: Tensor | None = None) -> Tensor:
    """The factor whose equation each environment changes most, or -1. Among equals, the one that ``moves`` most."""
    best = (kinds == prevailing(kinds, 1)[:, None]) * (1 + (0 if moves is None else moves.abs()))
    return best.argmax(1).where(kinds.any(1), -1)


class Equations(NamedTuple):
    """Each cell's equation in standardised units: ``gain * mechanism + slope @ z + offset``, plus noise.

    A cell that is ``natural`` keeps the SCM's noise, and any other has a normal of its own ``scale``.
    """

    kinds: Tensor
    gain: Tensor
    slope: Tensor | None
    offset: Tensor
    scale: Tensor

    @property
    def natural(self) -> Tensor:
        return is_kind(self.kinds, Kind.NONE, Kind.SHIFT)

    def mean(self, scm: LatentSCM, standard: Tensor) -> Tensor:
        mean = self.gain * scm.mechanisms(standard) + self.offset
        return mean if self.slope is None else mean + (self.slope * standard[..., None, :]).sum(-1)

    def spread(self, scm: LatentSCM) -> Tensor:
        return torch.where(self.natural, scm.noise.log_scale.exp(), self.scale)

    def noise(self, scm: LatentSCM, standard: Tensor) -> Tensor:
        """Each cell's noise, over its scale."""
        return (standard - self.mean(scm, standard)) / self.spread(scm)

    def solve(self, scm: LatentSCM, noise: Tensor) -> Tensor:
        """The standardised factors that have this `noise`."""
        standard = torch.zeros_like(noise)
        for _ in scm.names:  # each pass settles one more generation
            standard = self.mean(scm, standard) + self.spread(scm) * noise
        return standard

    def holding(self, values: dict[int, Tensor]) -> "Equations":
        """With the factors at these positions pinned at standardised ``values``."""
        held, levels = torch.zeros(self.kinds.shape[-1], dtype=torch.bool), torch.zeros(self.kinds.shape[-1])
        for j, value in values.items():
            held[j], levels[j] = True, value
        slope = None if self.slope is None else self.slope * ~held[:, None]
        kinds, offset = self.kinds.masked_fill(held, Kind.HARD), torch.where(held, levels, self.offset)
        return Equations(kinds, self.gain * ~held, slope, offset, self.scale * ~held)


def hill(dose: Tensor, log_half: Tensor, slope: Tensor) -> Tensor:
    """The share of the full effect, which rises from 0 to 1 and is a half at the dose ``exp(log_half)``."""
    return torch.where(dose > 0, torch.sigmoid(slope * (dose.clamp_min(1e-30).log() - log_half)), 0)


class DoseCurves(nn.Module):
    """A Hill curve for each environment that is ``graded``. The others have their full effect at any dose above 0.

    ``tried`` holds the least and the greatest dose that each was seen at.
    """

    def __init__(self, num_environments: int) -> None:
        super().__init__()
        self.graded = nn.Buffer(torch.zeros(num_environments, dtype=torch.bool))
        self.tried = nn.Buffer(torch.full((num_environments, 2), torch.nan))
        self.log_half = nn.Parameter(torch.zeros(num_environments))
        self.log_slope = nn.Parameter(torch.zeros(num_environments))

    def forward(self, env: Tensor, dose: Tensor) -> Tensor:
        """The strength of each row's experiment. A dose of NaN stands for the full one."""
        share = hill(dose.nan_to_num(1.0), self.log_half[env], self.log_slope[env].exp())
        return torch.where(self.graded[env] & ~dose.isnan(), share, (dose != 0).to(share))


class Efficacy(nn.Module):
    """The chance that a row responds, for each environment that is ``partial``. In the others every row does."""

    def __init__(self, num_environments: int) -> None:
        super().__init__()
        self.partial = nn.Buffer(torch.zeros(num_environments, dtype=torch.bool))
        self.logit = nn.Parameter(torch.zeros(num_environments))

    def forward(self, env: Tensor) -> Tensor:
        return torch.where(self.partial[env], self.logit[env].sigmoid(), 1)

    def log_prob(self, responded: Tensor, env: Tensor) -> Tensor:
        uncertain = nn.functional.logsigmoid(torch.where(responded, self.logit[env], -self.logit[env]))
        return torch.where(self.partial[env], uncertain, responded.to(uncertain).log())
