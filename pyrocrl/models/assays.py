"""Noisy measurements of some factors, on some rows."""

from collections.abc import Sequence

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn


class Assay(nn.Module):
    """Site ``"measured"``: the standardised values of the factors in ``columns``, which are NaN where unknown."""

    def __init__(self, columns: Sequence[int]) -> None:
        super().__init__()
        self.columns = list(columns)
        self.slope, self.level, self.log_scale = (
            nn.Parameter(torch.full((len(columns),), v)) for v in (1.0, 0.0, -1.0)
        )

    def forward(self, z: Tensor, measured: Tensor) -> None:
        law = dist.Normal(self.level + self.slope * z[..., self.columns], self.log_scale.exp() + 1e-3)
        pyro.sample("measured", law.mask(~measured.isnan()).to_event(1), obs=measured.nan_to_num())

    @torch.no_grad()
    def start_from(self, z: Tensor, measured: Tensor) -> None:
        for k, (factor, values) in enumerate(zip(z[:, self.columns].T, measured.T, strict=True)):
            factor, values = factor[~values.isnan()], values[~values.isnan()]
            self.slope[k] = torch.stack([factor, values]).cov()[0, 1] / factor.var().clamp_min(1e-30)
            self.level[k] = (values - self.slope[k] * factor).mean()
            self.log_scale[k] = (values - self.slope[k] * factor).std().clamp_min(1e-3).log()
