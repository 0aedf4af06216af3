"""How far rows respond to an experiment: whether they do at all, and how strongly at each dose."""

import torch
from torch import Tensor, nn


def hill(dose: Tensor, log_half: Tensor, slope: Tensor) -> Tensor:
    """The share of the full effect, which rises from 0 to 1 and is a half at the dose ``exp(log_half)``."""
    return torch.where(dose > 0, torch.sigmoid(slope * (dose.clamp_min(1e-30).log() - log_half)), 0)


class DoseCurves(nn.Module):
    """A Hill curve for each environment that is ``graded``. The others have their full effect at any dose above 0.

    ``tried`` holds the least and the greatest dose that each was seen at.
    """

    graded: Tensor
    tried: Tensor

    def __init__(self, num_environments: int) -> None:
        super().__init__()
        self.register_buffer("graded", torch.zeros(num_environments, dtype=torch.bool))
        self.register_buffer("tried", torch.full((num_environments, 2), torch.nan))
        self.log_half = nn.Parameter(torch.zeros(num_environments))
        self.log_slope = nn.Parameter(torch.zeros(num_environments))

    def forward(self, env: Tensor, dose: Tensor) -> Tensor:
        """The strength of each row's experiment. A dose of NaN stands for the full one."""
        share = hill(dose.nan_to_num(1.0), self.log_half[env], self.log_slope[env].exp())
        return torch.where(self.graded[env] & ~dose.isnan(), share, (dose != 0).to(share))


class Efficacy(nn.Module):
    """The chance that a row responds, for each environment that is ``partial``. In the others every row does."""

    partial: Tensor

    def __init__(self, num_environments: int) -> None:
        super().__init__()
        self.register_buffer("partial", torch.zeros(num_environments, dtype=torch.bool))
        self.logit = nn.Parameter(torch.zeros(num_environments))

    def forward(self, env: Tensor) -> Tensor:
        return torch.where(self.partial[env], self.logit[env].sigmoid(), 1)

    def log_prob(self, responded: Tensor, env: Tensor) -> Tensor:
        uncertain = nn.functional.logsigmoid(torch.where(responded, self.logit[env], -self.logit[env]))
        return torch.where(self.partial[env], uncertain, responded.to(uncertain).log())
