"""Sequences laid end to end, and the windows cut from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrocrl.geometry.chains import RegimePosterior, smooth
from pyrocrl.io.rows import Rows
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.models.transitions import lagged

_CHUNK_STEPS = 16_384


@dataclass(frozen=True)
class Steps:
    """``values`` is ``(steps, dim)``. Cells that were not ``observed`` are filled in, with the variance ``doubt``."""

    values: Tensor
    observed: Tensor
    doubt: Tensor
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def select(self, index: Tensor) -> "Steps":
        """The windows in ``index``, ``(windows, steps)``, as sequences of their own."""
        rows, lengths = index.flatten(), torch.full((len(index),), index.shape[1])
        return Steps(self.values[rows], self.observed[rows], self.doubt[rows], lengths)

    def rows(self, index: Tensor) -> Rows:
        """The windows in ``index``, as a switching model takes them."""
        return Rows(x=self.values[index], observed=self.observed[index], doubt=self.doubt[index])

    def scored(self, lags: int) -> Tensor:
        """Mask the observed cells of the steps that have a past."""
        return self.observed & (positions(self.lengths) >= lags)[:, None]

    def complete(self, lags: int) -> Tensor:
        """Mask the steps that have a past, with no gap in them or in it."""
        return self.scored(lags).all(1) & ~lagged(self.doubt, lags).any(1)

    @torch.no_grad()
    def evidence(self, prior: MarkovSwitching) -> Tensor:
        lags = prior.transitions.lags
        parts = (lagged(self.values, lags), self.values, self.scored(lags), lagged(self.doubt, lags))
        chunks = zip(*(part.split(_CHUNK_STEPS) for part in parts), strict=True)
        return torch.cat([prior.transitions.log_prob(*chunk) for chunk in chunks])

    @torch.no_grad()
    def posterior(self, prior: MarkovSwitching) -> RegimePosterior:
        return smooth(self.evidence(prior), self.lengths, *prior.chain())


def positions(lengths: Tensor) -> Tensor:
    """Each step's place in its sequence."""
    return torch.arange(int(lengths.sum())) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)


def windows(lengths: Tensor, size: int, lags: int) -> Tensor:
    """Index windows, ``(windows, steps)``, that cover the sequences and score about ``size`` steps each.

    Neighbours share the ``lags`` steps that are only conditioned on. The windows are short enough for the sequences
    that hold 95% of the steps, and for there to be ten of them; shorter sequences are left out.
    """
    ordered = lengths.sort().values
    usual = int(ordered[ordered.cumsum(0) > 0.05 * ordered.sum()][0])
    size = max(1, min(size, usual - lags, int((lengths - lags).sum()) // 10))
    starts = []
    for start, length in zip((lengths.cumsum(0) - lengths).tolist(), lengths.tolist(), strict=True):
        if length >= size + lags:
            count = -(-(length - lags) // size)
            starts.append(start + torch.linspace(0, length - lags - size, count, dtype=torch.float64).round().long())
    return torch.cat(starts)[:, None] + torch.arange(size + lags)


def split_windows(lengths: Tensor, size: int, lags: int, share: float, limit: int) -> tuple[Tensor, Tensor]:
    """Divide `windows` at random into training ones and held-out ones, of which there are at most ``limit`` steps.

    Neighbouring windows are too alike to test each other, so they are held out together: whole sequences, or pieces of
    one that is more than a tenth of the data.
    """
    index = windows(lengths, size, lags)
    _, counts = torch.searchsorted(lengths.cumsum(0), index[:, 0].contiguous(), right=True).unique(return_counts=True)
    longest = max(1, len(index) // 10)
    groups = [piece for sequence in index.split(counts.tolist()) for piece in sequence.split(longest)]
    groups = [groups[i] for i in torch.randperm(len(groups))]
    count, total = max(1, min(int(share * len(index)), limit // index.shape[1])), 0
    while total < count:
        groups.append(groups.pop(0))
        total += len(groups[-1])
    training, held = torch.cat(groups).split([len(index) - total, total])
    return training[torch.randperm(len(training))], held[torch.randperm(total)[: max(1, limit // index.shape[1])]]
