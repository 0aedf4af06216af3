"""Regimes that show in the level and the rhythm of the steps around each step."""

import torch
from torch import Tensor, nn

from pyrocrl.geometry.semi_markov import Chain
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.models.transitions import Transitions

# Least effects, for standardised columns: the variance under which a change counts as stillness, and what a difference
# in level counts for beside one in log spread. Levels differ between visits to one regime far more than spreads do.
_STILL, _LEVEL_WEIGHT = 0.1, 0.2
# A budget: the columns whose pairs are read too, which makes the features indifferent to a sensor's orientation.
_PAIRED_COLUMNS = 4


def window_features(values: Tensor, seen: Tensor, first: Tensor, starts: Tensor, ends: Tensor, size: int) -> Tensor:
    """For each window ``values[start:end]``, its mean and the log spread of its changes over three spans.

    The spans are fixed shares of the usual ``size`` of a window. ``seen`` masks the steps that count, and ``first`` is
    the first step of each step's sequence.
    """
    values, dim = values.double().clamp(-8, 8), values.shape[1]
    one, other = torch.eye(dim).to(values)[torch.combinations(torch.arange(min(dim, _PAIRED_COLUMNS))).T]
    along = torch.cat([values, values @ (one + other).T / 2**0.5, values @ (one - other).T / 2**0.5], 1)
    counts = _sums(seen[:, None].double(), starts, ends).clamp_min(1)
    features = [_LEVEL_WEIGHT * _sums(values * seen[:, None], starts, ends) / counts]
    for span in sorted({max(1, size // share) for share in (64, 16, 4)}):
        changes = along - along[torch.maximum(torch.arange(len(values)) - span, first)]
        variances = _sums(changes.square() / 2 * seen[:, None], starts, ends) / counts
        features.append((variances + _STILL).log() / 2 * (dim / along.shape[1]) ** 0.5)
    return torch.cat(features, 1)


class WindowSwitching(MarkovSwitching):
    """A hidden Markov model of ``window_features @ axes``, for windows of ``size`` steps.

    It is fitted to windows that lie a `hop` apart. Each step then has the evidence of the window around it, divided
    by that hop. So its log-density ranks paths of regimes, but is no density of the steps.
    """

    axes: Tensor

    def __init__(self, transitions: Transitions, size: int, num_features: int) -> None:
        super().__init__(transitions)
        self.size = size
        self.register_buffer("axes", torch.eye(num_features, transitions.dim, dtype=torch.float64))

    @property
    def hop(self) -> int:
        return max(1, self.size // 3)

    def over(self, lengths: Tensor, covariates: Tensor | None = None) -> Chain:
        return super().over(lengths)

    def evidence(
        self, z: Tensor, observed: Tensor | None = None, doubt: Tensor | None = None, covariates: Tensor | None = None
    ) -> Tensor:
        seen = torch.ones(z.shape[:-1], dtype=torch.bool) if observed is None else observed.expand_as(z).any(-1)
        lengths = torch.full((z.shape[:-2].numel(),), z.shape[-2])
        return self.step_evidence(z.flatten(0, -2), seen.flatten(), lengths).unflatten(0, z.shape[:-1])

    def step_evidence(self, values: Tensor, seen: Tensor, lengths: Tensor, look_ahead: bool = True) -> Tensor:
        """``(steps, regimes)``, for sequences that lie end to end. A window counts by the share of it that was seen."""
        features, shares = around(values, seen, lengths, torch.arange(len(values)), self.size, look_ahead)
        points = (features @ self.axes).to(values)
        return self.transitions.log_prob(points[:, :0], points) * (shares / self.hop).to(values)


def around(
    values: Tensor, seen: Tensor, lengths: Tensor, rows: Tensor, size: int, look_ahead: bool = True
) -> tuple[Tensor, Tensor]:
    """The features of the window that is centred on each of ``rows``, or ends there, and the share of it ``seen``."""
    last = lengths.cumsum(0).repeat_interleave(lengths)
    first = last - lengths.repeat_interleave(lengths)
    ends = torch.minimum(torch.maximum(rows + size // 2, first[rows] + size), last[rows]) if look_ahead else rows + 1
    starts = torch.maximum(ends - size, first[rows])
    return window_features(values, seen, first, starts, ends, size), _sums(seen[:, None].double(), starts, ends) / size


def _sums(series: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    totals = nn.functional.pad(series.cumsum(0), (0, 0, 1, 0))
    return totals[ends] - totals[starts]
