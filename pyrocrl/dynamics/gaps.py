"""Fill missing cells from what came before, and from the rest of their step."""

import torch
from torch import Tensor, nn

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.dynamics.steps import Steps, positions, windows
from pyrocrl.geometry.linear import covariance, least_squares

_MAX_RANK = 48
_MIN_NOISE = 1e-5


class GapFiller(nn.Module):
    """A Kalman filter on the leading principal components, with one linear law for all regimes.

    Integrating a missing step out of a switching model exactly would cost a term for every path of regimes. The filter
    never looks ahead, so neither do filtered probabilities.
    """

    centre: Tensor
    axes: Tensor
    noise: Tensor
    slope: Tensor
    start_covariance: Tensor
    step_covariance: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        rank = min(dim, _MAX_RANK)
        shapes = {"centre": [dim], "axes": [dim, rank], "noise": [dim]}
        for name in ("centre", "axes", "noise", "slope", "start_covariance", "step_covariance"):
            self.register_buffer(name, torch.zeros(shapes.get(name, [rank, rank]), dtype=torch.float64))

    def start_from(self, values: Tensor, lengths: Tensor) -> None:
        """Fit to steps ``values``, which are NaN where missing, by measuring and filling in turn."""
        index = windows(lengths, 100, 0)
        index = index[torch.randperm(len(index))[: SOLVER_ROWS // index.shape[1]]]
        sample, lengths = values[index.flatten()].double(), torch.full((len(index),), index.shape[1])
        missing = sample.isnan()
        seen = ~missing.all(1)
        follows = (seen & seen.roll(1) & (positions(lengths) > 0)).nonzero().squeeze(1)
        filled, doubt = torch.where(missing, values.nanmean(0).double(), sample), torch.zeros_like(sample)
        for remaining in reversed(range(8 if missing[seen].any() else 1)):
            self.centre.copy_(filled[seen].mean(0))
            centred, extra = filled - self.centre, doubt[seen].mean(0)
            rank = len(self.slope)
            few = min(len(self.axes), int(seen.sum())) <= rank
            self.axes.copy_(torch.eye(*self.axes.shape) if few else torch.svd_lowrank(centred[seen], rank)[2])
            scores, jitter = centred @ self.axes, self.axes.T * (extra + _MIN_NOISE) @ self.axes
            self.noise.copy_((centred - scores @ self.axes.T)[seen].square().mean(0) + _MIN_NOISE)
            self.start_covariance.copy_(covariance(scores[seen]) + jitter)
            self.step_covariance.copy_(self.start_covariance)
            if len(follows) > 2 * len(self.slope):
                self.slope.copy_(least_squares(scores[follows - 1], scores[follows], ridge=1e-4))
                self.step_covariance.copy_(covariance(scores[follows] - scores[follows - 1] @ self.slope) + jitter)
            if remaining:
                steps = self(sample, lengths)
                filled, doubt = steps.values, steps.doubt

    def forward(self, values: Tensor, lengths: Tensor) -> Steps:
        observed, filled, doubt = ~values.isnan(), values.nan_to_num(), torch.zeros_like(values)
        gappy, first = ~observed.all(1), positions(lengths) == 0
        continues = gappy & gappy.roll(1) & ~first
        # Runs of incomplete steps are independent given the complete steps between them, and advance together.
        openings = (gappy & ~continues).nonzero().squeeze(1)
        for rows in openings.split(1 + 2**22 // self.axes.numel()):
            mean = ((filled[rows - 1] - self.centre) @ self.axes @ self.slope) * ~first[rows, None]
            spread = torch.where(first[rows, None, None], self.start_covariance, self.step_covariance)
            while len(rows):
                weighted = self.axes.T * (observed[rows] / self.noise)[:, None]
                spread = (spread.inverse() + weighted @ self.axes).inverse()
                surprise = filled[rows] - self.centre - mean @ self.axes.T
                mean = mean + (spread @ weighted @ surprise[..., None])[..., 0]
                filled[rows] = torch.where(observed[rows], filled[rows], (self.centre + mean @ self.axes.T).to(filled))
                variance = ((self.axes @ spread) * self.axes).sum(2).clamp_min(0) + self.noise
                doubt[rows] = (variance * ~observed[rows]).to(doubt)
                going = continues[(rows + 1) % len(values)]
                rows, mean = rows[going] + 1, mean[going] @ self.slope
                spread = self.slope.T @ spread[going] @ self.slope + self.step_covariance
        return Steps(filled, observed, doubt, lengths)
