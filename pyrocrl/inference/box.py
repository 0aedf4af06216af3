"""The frame in which a cloud of points fills a box."""

from dataclasses import dataclass

import pyro
import torch
from torch import Tensor

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.geometry.linear import group_moments, inverse_root
from pyrocrl.inference.frame import find_mode
from pyrocrl.models.evidence import Evidence, sample_frame

# A budget: the rows that show a box roughly.
_SOFT_ROWS = 3000


@dataclass(frozen=True, eq=False)
class Box(Evidence):
    r"""Independent support: the factors are uniform in a box, whose volume relative to the codes' is then least.

    .. math:: n \Big( \log|\det W| - \sum_j \log \big( \max_i w_j^\top y_i - \min_i w_j^\top y_i \big) \Big)

    is the factor ``"independent_support"``. The product of the marginal supports always holds the joint support, and
    has its volume just where IOSS is 0. Extremes are log-sum-exps at the temperature: a soft range has few local
    optima but favours dense parts, and a sharp one finds the true faces. ``white`` is ``(groups, dim, rows)``, with a
    box for each group.
    """

    white: Tensor
    temperatures: tuple[float, ...] = (1 / 2, 1 / 5, 1 / 15, 1 / 50)

    @classmethod
    def of(cls, white: Tensor) -> "Box":
        return cls(white[torch.randperm(len(white))[:SOLVER_ROWS]].T.contiguous()[None])

    def __call__(self, temperature: float) -> None:
        frame, white = sample_frame(self.white.shape[1]), self.white
        white = white if temperature == self.temperatures[-1] else white[..., : max(200, _SOFT_ROWS // len(white))]
        log_ranges = _soft_ranges(frame.T, white, temperature).log().mean(0)
        pyro.factor("independent_support", white[:, 0].numel() * (frame.slogdet().logabsdet - log_ranges.sum()))


def smallest_box(codes: Tensor, groups: Tensor | None = None) -> Tensor:
    """The mode of `Box` for any ``codes``. With ``groups``, each group of rows has a box of its own in one frame."""
    groups = torch.zeros(len(codes), dtype=torch.long) if groups is None else groups
    counts, means, covariances = group_moments(codes, groups)
    whitener, size = inverse_root(covariances.mean(0)), min(int(counts.max()), max(100, SOLVER_ROWS // len(counts)))
    # A small group repeats its rows, which leaves its box as it is.
    parts = [
        (codes[groups == code] - mean)[torch.randperm(n)][torch.arange(size) % n]
        for code, (n, mean) in enumerate(zip(counts.tolist(), means, strict=True))
    ]
    frame = find_mode(Box((torch.stack(parts) @ whitener).mT.contiguous())).frame
    return whitener @ (frame / frame.norm(dim=0))


def _soft_ranges(directions: Tensor, white: Tensor, temperature: float) -> Tensor:
    """The soft maximum less the soft minimum along each direction, ``(groups, directions)``.

    The gradient of a log-sum-exp is the softly extreme point, so no graph over the rows is needed.
    """
    with torch.no_grad():
        values = torch.cat([directions, -directions]) / temperature @ white
        peak = values.amax(-1, keepdim=True)
        weights = values.sub_(peak).clamp_min_(-30).exp_()  # subnormal floats are very slow
        total = weights.sum(-1, keepdim=True)
        high, low = (weights @ white.mT / total).chunk(2, 1)
        ranges = temperature * sum((total.log() + peak)[..., 0].chunk(2, 1))
    return ranges + ((directions - directions.detach()) * (high - low)).sum(-1)
