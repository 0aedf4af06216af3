"""Regimes whose visits pass through stages, and whose switches covariates may tilt, as one larger Markov chain.

A visit of r stages, each left with the same chance, lasts a negative binomial number of steps. So the recursions of
`pyrocrl.geometry.chains` sum such regimes out exactly, in time linear in the steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrocrl.geometry import chains


def staged(matrix: Tensor, stages: Sequence[int]) -> Tensor:
    """The moves between stages, ``(..., stages, stages)``, under which regimes move as in ``matrix`` on average."""
    if max(stages) == 1:
        return matrix
    counts = torch.tensor(stages, device=matrix.device)
    owner, last = owners(stages).to(matrix.device), counts.cumsum(0) - 1
    exits = matrix * (1 - torch.eye(len(counts)).to(matrix))
    leaving = exits.sum(-1).clamp_min(1e-200)
    onwards = (counts * leaving).clamp_max(1)
    result = torch.diag_embed(1 - onwards[..., owner])
    result = result + torch.diag_embed(onwards[..., owner[1:]] * (owner[1:] == owner[:-1]), 1)
    result[..., last[:, None], last - counts + 1] += exits * (onwards / leaving)[..., None]
    return result


def owners(stages: Sequence[int]) -> Tensor:
    """The regime of each stage."""
    return torch.arange(len(stages)).repeat_interleave(torch.tensor(stages))


@dataclass(frozen=True)
class Chain:
    """Regimes that move by ``matrix``, over sequences of these ``lengths``. Evidence is ``(steps, regimes)``.

    ``tilt`` has that shape too, and is added to the log-odds of being in each regime, given the step before.
    """

    matrix: Tensor
    stages: Sequence[int]
    lengths: Tensor
    tilt: Tensor | None = None

    def smooth(self, evidence: Tensor) -> chains.RegimePosterior:
        found, member = chains.smooth(*self._arguments(evidence)), self._member
        filtered = self._untilted(found.filtered) @ member
        return chains.RegimePosterior(
            found.log_likelihood, filtered, found.smoothed @ member, member.T @ found.counts @ member
        )

    def log_marginal(self, evidence: Tensor) -> Tensor:
        return chains.log_marginal(*self._arguments(evidence)).to(evidence)

    def viterbi(self, evidence: Tensor) -> Tensor:
        return self._member.argmax(1)[chains.viterbi(*self._arguments(evidence))]

    def draw_paths(self, evidence: Tensor, num_draws: int) -> Tensor:
        filtered = chains.smooth(*self._arguments(evidence)).filtered
        return owners(self.stages)[chains.draw_paths(filtered, self.lengths, self._moves, num_draws)]

    def last_stages(self, evidence: Tensor) -> Tensor:
        """The law of the stage at each sequence's last step."""
        return chains.smooth(*self._arguments(evidence)).filtered[self.lengths.cumsum(0) - 1]

    def expected(self, evidence: Tensor) -> Tensor:
        """The law of each step's regime, given the steps before."""
        arguments = self._arguments(evidence)
        ahead = (chains.smooth(*arguments).filtered.roll(1, 0) @ self._moves).where(~self._first, arguments[3])
        ahead = ahead @ self._member * (1 if self.tilt is None else (self.tilt * ~self._first).exp())
        return ahead / ahead.sum(1, keepdim=True)

    def onwards(self, law: Tensor) -> Tensor:
        """The law of the regime at each step of a sequence, from the ``law`` of the stage just before it."""
        laws, moves = [law], self._moves
        for step in range(int(self.lengths[0])):
            tilted = moves if self.tilt is None else moves * self.tilt[step, owners(self.stages)].exp()
            laws.append(laws[-1] @ (tilted / tilted.sum(1, keepdim=True)))
        return torch.stack(laws[1:]) @ self._member

    @property
    def _moves(self) -> Tensor:
        return staged(self.matrix, self.stages)

    @property
    def _member(self) -> Tensor:
        return torch.nn.functional.one_hot(owners(self.stages)).to(self.matrix)

    @property
    def _first(self) -> Tensor:
        first = torch.zeros(int(self.lengths.sum()), 1, dtype=torch.bool)
        return first.index_fill(0, self.lengths.cumsum(0) - self.lengths, True).to(self.matrix.device)

    def _arguments(self, evidence: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A tilt is evidence for its own step, and its normaliser is evidence for the step before."""
        moves, owner = self._moves, owners(self.stages)
        if self.tilt is not None:
            evidence = (evidence + self.tilt * ~self._first)[:, owner] - self._normalizers().log()
        elif len(owner) > len(self.stages):
            evidence = evidence[:, owner]
        return evidence, self.lengths, moves, chains.stationary_law(moves)

    def _normalizers(self) -> Tensor:
        assert self.tilt is not None
        return ((self.tilt.double() * ~self._first).exp()[:, owners(self.stages)] @ self._moves.T).roll(-1, 0)

    def _untilted(self, filtered: Tensor) -> Tensor:
        """Take the next step's covariates out again."""
        if self.tilt is None:
            return filtered
        filtered = filtered * self._normalizers()
        return filtered / filtered.sum(1, keepdim=True)
