"""What a switching model leaves in its residuals. Where much is left, quick switches stand in for what it lacks."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MAX_BURSTS, MAX_BURSTS_LEFT, MAX_MEMORY, MAX_TIES
from pyrocrl.dynamics.steps import Steps
from pyrocrl.geometry.linear import group_means
from pyrocrl.models.switching import MarkovSwitching

# The steps over which the size of residuals is compared with that of the next one.
_SPAN = 5


class Residuals(NamedTuple):
    """Measured in the most probable regime of each of ``size`` complete steps.

    Attributes
    ----------
    memory
        The correlation of a whitened residual with the one before.
    bursts
        The rank correlation of its size with that of the few before.
    offsets
        The share of its variance that lies between subjects, beyond chance.
    ties, column
        The most that the regime explains of whether a column repeats its last reading, and that column.
    """

    size: int
    memory: float
    bursts: float
    offsets: float
    ties: float
    column: int

    @property
    def chance(self) -> float:
        """Three standard errors of a correlation."""
        return 3 / max(1, self.size) ** 0.5

    @property
    def are_passable(self) -> bool:
        """Whether they would not cost the regimes their verdict."""
        return self.ties <= MAX_TIES and max(self.memory - MAX_MEMORY, self.bursts - MAX_BURSTS_LEFT) <= self.chance

    @property
    def are_noise(self) -> bool:
        return self.are_passable and self.bursts <= MAX_BURSTS + self.chance


@torch.no_grad()
def residuals(prior: MarkovSwitching, steps: Steps) -> Residuals:
    transitions, regime = prior.transitions, steps.posterior(prior).smoothed.argmax(1)
    whole, rows = steps.complete(max(1, transitions.lags)), torch.arange(len(steps))
    if (follows := whole & whole.roll(1)).sum() < 10 * _SPAN:
        return Residuals(0, 0, 0, 0, 0, 0)
    errors = steps.values - transitions(steps.past(transitions.lags))
    white = torch.linalg.solve_triangular(transitions.scale_tril, errors.mT, upper=False).mT[regime, rows].clamp(-4, 4)
    memory = (white * white.roll(1, 0))[follows].sum() / white[follows].square().sum().clamp_min(1e-12)
    size = white[whole].square().sum(1).argsort().argsort().float()
    bursts = torch.corrcoef(torch.stack([size[_SPAN:], size[:-1].unfold(0, _SPAN, 1).mean(1)]))[0, 1]
    offsets = 0.0 if steps.subjects is None else float(explained(white[whole], steps.subjects[whole]).mean())
    ties, column = explained((steps.values == steps.values.roll(1, 0))[whole].float(), regime[whole]).max(0)
    return Residuals(int(follows.sum()), abs(float(memory)), float(bursts), offsets, float(ties), int(column))


def explained(values: Tensor, groups: Tensor) -> Tensor:
    """Each column's adjusted R² from the group."""
    groups = groups.unique(return_inverse=True)[1]
    left = (values - group_means(values, groups)[groups]).square().sum(0) / max(1, len(values) - int(groups.max()) - 1)
    return (values.var(0) - left) / values.var(0).clamp_min(1e-6)
