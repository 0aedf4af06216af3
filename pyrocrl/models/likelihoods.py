"""Likelihoods: modules from a decoder's output to a distribution over one row."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution


class Likelihood(nn.Module):
    """Subclasses define ``forward(output)``, and say how the decoder's output relates to a row."""

    @property
    def scale(self) -> Tensor:
        """The size of the noise, in the units of the decoder's output."""
        return torch.ones(1)

    def mean(self, output: Tensor) -> Tensor:
        """The expected row."""
        return output

    def target(self, x: Tensor) -> Tensor:
        """A rough inverse of `mean`, for a warm start to fit the decoder to by least squares."""
        return x

    def start_from(self, residuals: Tensor) -> None:
        """Match the noise to residuals of shape ``(rows, num_columns)``."""


class NormalLikelihood(Likelihood):
    """Normal noise with a learned scale for each column. With ``num_columns=1`` any number of columns share one.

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
        scale = self._measure(residuals.reshape(-1, len(self.log_scale)))
        self.log_scale.copy_((scale - self.min_scale).clamp_min(1e-4 * self.min_scale).log())

    def _measure(self, residuals: Tensor) -> Tensor:
        return residuals.square().mean(0).sqrt()

    def forward(self, output: Tensor) -> Distribution:
        return dist.Normal(output, self.scale).to_event(1)


class StudentTLikelihood(NormalLikelihood):
    """Heavy-tailed noise, for data in which single cells are sometimes far off. The degrees of freedom are learned."""

    def __init__(self, num_columns: int, min_scale: float = 1e-3) -> None:
        super().__init__(num_columns, min_scale)
        self.log_excess_df = nn.Parameter(torch.tensor(1.0))

    def _measure(self, residuals: Tensor) -> Tensor:
        return residuals.abs().median(0).values / 0.73  # the upper quartile at the starting df

    def forward(self, output: Tensor) -> Distribution:
        return dist.StudentT(2 + self.log_excess_df.exp(), output, self.scale).to_event(1)


class BernoulliLikelihood(Likelihood):
    """Binary cells, given logits. Values between 0 and 1, such as grey pixels, are scored by cross-entropy."""

    def __init__(self, num_columns: int = 1) -> None:
        super().__init__()

    def mean(self, output: Tensor) -> Tensor:
        return output.sigmoid()

    def target(self, x: Tensor) -> Tensor:
        return x.logit(eps=0.05)

    def forward(self, output: Tensor) -> Distribution:
        return dist.Independent(dist.Bernoulli(logits=output, validate_args=False), 1, validate_args=False)


LIKELIHOODS: dict[str, type[NormalLikelihood | BernoulliLikelihood]] = {
    "normal": NormalLikelihood,
    "student_t": StudentTLikelihood,
    "bernoulli": BernoulliLikelihood,
}
