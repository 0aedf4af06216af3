"""Likelihoods: modules from a decoder's output to a distribution over one row."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution


class NormalLikelihood(nn.Module):
    """Normal noise with a learned scale for each column.

    The scale stays above ``min_scale``, or noise-free, constant and duplicated columns would have unbounded density.
    """

    def __init__(self, num_columns: int, min_scale: float = 1e-3) -> None:
        super().__init__()
        self.min_scale = min_scale
        self.log_scale = nn.Parameter(torch.zeros(num_columns))

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp() + self.min_scale

    @torch.no_grad()
    def start_from(self, residuals: Tensor) -> None:
        """Match the noise to residuals of shape ``(rows, num_columns)``."""
        self._set_scale(residuals.square().mean(0).sqrt())

    def _set_scale(self, scale: Tensor) -> None:
        self.log_scale.copy_((scale - self.min_scale).clamp_min(1e-4 * self.min_scale).log())

    def forward(self, loc: Tensor) -> Distribution:
        return dist.Normal(loc, self.scale).to_event(1)


class StudentTLikelihood(NormalLikelihood):
    """Heavy-tailed noise, for data in which single cells are sometimes far off. The degrees of freedom are learned."""

    def __init__(self, num_columns: int, min_scale: float = 1e-3) -> None:
        super().__init__(num_columns, min_scale)
        self.log_excess_df = nn.Parameter(torch.tensor(1.0))

    @torch.no_grad()
    def start_from(self, residuals: Tensor) -> None:
        self._set_scale(residuals.abs().median(0).values / 0.73)  # the upper quartile at the starting df

    def forward(self, loc: Tensor) -> Distribution:
        return dist.StudentT(2 + self.log_excess_df.exp(), loc, self.scale).to_event(1)


LIKELIHOODS: dict[str, type[NormalLikelihood]] = {"normal": NormalLikelihood, "student_t": StudentTLikelihood}
