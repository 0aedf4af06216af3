"""Missing cells, which are NaN."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints


def has_gaps(x: Tensor) -> bool:
    return bool(x.sum().isnan())  # several times cheaper than looking at each cell


class WithGaps(dist.TorchDistribution):
    """A law of rows with independent cells, in which a missing cell is integrated out."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.dependent

    def __init__(self, whole: Any) -> None:
        self.whole = whole
        super().__init__(whole.batch_shape, whole.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "WithGaps":
        return WithGaps(self.whole.expand(batch_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.whole.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        cells = self.whole.base_dist if self.event_shape else self.whole
        filled = value.nan_to_num()
        if not self.event_shape and not cells.support.check(filled).all():  # 0 will not do for a positive outcome, say
            filled = torch.where(value.isnan(), cells.sample(), value)
        return dist.util.sum_rightmost(cells.log_prob(filled) * ~value.isnan(), len(self.event_shape))
