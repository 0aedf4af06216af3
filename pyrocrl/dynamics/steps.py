"""Sequences laid end to end, and the windows cut from them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyrocrl.geometry.chains import RegimePosterior
from pyrocrl.geometry.semi_markov import Chain
from pyrocrl.io.rows import Rows
from pyrocrl.models.switching import MarkovSwitching, TemperedSwitching, given_labels
from pyrocrl.models.transitions import lagged, past_of
from pyrocrl.models.windows import WindowSwitching

if TYPE_CHECKING:
    from pyrocrl.dynamics.subjects import Population

# Budgets: the steps that are worked on at once, and those that a check or a summary reads.
CHUNK_STEPS, CHECKED_STEPS = 8192, 30_000


@dataclass(frozen=True)
class Steps:
    """``values`` is ``(steps, dim)``. Cells that were not ``observed`` are filled in, with the variance ``doubt``.

    Attributes
    ----------
    labels
        Each step's regime, or -1.
    subjects
        Each step's subject, counted from 0.
    offset, gain
        If the subjects were calibrated, a row for each. What was read is ``values * gain + offset``.
    population
        The prior of those rows.
    look_ahead
        Whether a step's evidence may read later steps.
    """

    values: Tensor
    observed: Tensor
    doubt: Tensor
    lengths: Tensor
    covariates: Tensor | None = None
    labels: Tensor | None = None
    subjects: Tensor | None = None
    offset: Tensor | None = None
    gain: Tensor | None = None
    population: "Population | None" = None
    look_ahead: bool = True

    def __len__(self) -> int:
        return len(self.values)

    def select(self, index: Tensor) -> "Steps":
        """The windows in ``index``, ``(windows, steps)``, as sequences of their own."""
        parts = self._taken(index.flatten(), "values", "observed", "doubt", "covariates", "labels", "subjects")
        return replace(self, lengths=torch.full((len(index),), index.shape[1]), **parts)

    def some(self, count: int, size: int, lags: int) -> "Steps":
        """About ``count`` steps, in evenly spaced windows of at most ``size``."""
        if len(self) <= 1.5 * count:
            return self
        index = windows(self.lengths, size, lags)
        return self.select(index[:: max(1, round(index.numel() / count))])

    def rows(self, index: Tensor) -> Rows:
        """The windows in ``index``, as a switching model takes them."""
        return Rows(x=self.values[index], **self._taken(index, "observed", "doubt", "covariates", "labels"))

    def past(self, lags: int) -> Tensor:
        return past_of(self.values, lags, self.covariates)

    def as_read(self, values: Tensor, rows: Any = slice(None)) -> Tensor:
        """Undo the calibration of ``values`` that stand for some of the steps."""
        if self.gain is None or self.offset is None or self.subjects is None:
            return values
        return values * self.gain[self.subjects[rows]] + self.offset[self.subjects[rows]]

    def log_gains(self, lags: int) -> Tensor:
        """What to subtract from each step's log-density to have that of what was read."""
        if self.gain is None or self.subjects is None:
            return torch.zeros(len(self))
        return (self.gain.log()[self.subjects] * self.scored(lags)).sum(1)

    def scored(self, lags: int) -> Tensor:
        """Mask the observed cells of the steps that have a past."""
        return self.observed & (positions(self.lengths) >= lags)[:, None]

    def complete(self, lags: int) -> Tensor:
        """Mask the steps that have a past, with no gap in them or in it."""
        return self.scored(lags).all(1) & ~lagged(self.doubt, lags).any(1)

    @torch.no_grad()
    def evidence(self, prior: MarkovSwitching) -> Tensor:
        if isinstance(prior, TemperedSwitching):
            return given_labels(prior.tempered(replace(self, labels=None).evidence), self.labels)
        if isinstance(prior, WindowSwitching):
            evidence = prior.step_evidence(self.values, self.observed.any(1), self.lengths, self.look_ahead)
            return given_labels(evidence, self.labels)
        lags = prior.transitions.lags
        parts = (self.past(lags), self.values, self.scored(lags), lagged(self.doubt, lags))
        chunks = zip(*(part.split(CHUNK_STEPS) for part in parts), strict=True)
        return given_labels(torch.cat([prior.transitions.log_prob(*chunk) for chunk in chunks]), self.labels)

    @torch.no_grad()
    def posterior(self, prior: MarkovSwitching) -> RegimePosterior:
        return self.chain(prior).smooth(self.evidence(prior))

    @torch.no_grad()
    def path(self, prior: MarkovSwitching) -> Tensor:
        return self.chain(prior).viterbi(self.evidence(prior))

    def chain(self, prior: MarkovSwitching) -> Chain:
        return prior.over(self.lengths, self.covariates)

    def _taken(self, index: Tensor, *names: str) -> dict[str, Any]:
        return {name: part[index] for name in names if (part := getattr(self, name)) is not None}


def positions(lengths: Tensor) -> Tensor:
    """Each step's place in its sequence."""
    return torch.arange(int(lengths.sum())) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)


def usual_length(lengths: Tensor) -> int:
    """Sequences of at least this length hold 95% of the steps."""
    ordered = lengths.sort().values
    return int(ordered[ordered.cumsum(0) > 0.05 * ordered.sum()][0])


def windows(lengths: Tensor, size: int, lags: int) -> Tensor:
    """Index windows, ``(windows, steps)``, that cover the sequences and score about ``size`` steps each.

    Neighbours share the ``lags`` steps that are only conditioned on. The windows are short enough for the sequences
    that hold 95% of the steps, and for there to be ten of them; shorter sequences are left out.
    """
    size = max(1, min(size, usual_length(lengths) - lags, int((lengths - lags).sum()) // 10))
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


def visits(path: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The first step of each stay in one regime, and its length."""
    starts = ((path != path.roll(1)) | (positions(lengths) == 0)).nonzero()[:, 0]
    return starts, starts.diff(append=torch.tensor([len(path)]))
