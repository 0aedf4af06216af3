r"""A Gaussian process over conditions, which shares strength between parts, combinations and doses.

The residuals :math:`R`, ``(conditions, columns)``, are turned to their principal directions. In each band of these,
every direction is an independent draw from :math:`N(0, K_\theta + \text{noise})`, and :math:`\theta` is the mode of
its posterior (Rasmussen and Williams, 2006, chapter 5). :math:`K_\theta` is that of a sum of random effects: one for
any treatment, one for any part, one for each part, one for each step in its dose, one for each part in company, and
one for each pair. Adding effects is the case in which only the third is left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrocrl.geometry.optimize import minimize

# The dose of each part, by the part's code. The control has no part.
Condition = dict[int, float]

# The prior mean and standard deviation of each parameter. The first seven are logs of shares of a band's variance.
_PRIOR = {
    "any treatment": (-2.0, 1.5),
    "any part": (-2.0, 1.5),
    "part": (-0.7, 1.5),
    "part, from dose to dose": (-0.7, 1.5),
    "part in company": (-3.0, 1.0),
    "pair": (-2.5, 1.0),
    "noise": (0.0, 1.0),  # as a multiple of what replicates show
    "log of the band's scale": (0.0, 3.0),
    "log of the rise with dose": (-0.7, 0.7),
    "log of the dose at which the rise slows": (0.0, 1.5),
    "power of a part's size": (0.5, 0.5),
    "power of the number of parts": (0.0, 0.2),
}
# The ranks at which a new band of principal directions begins, and how far bands differ, in prior spreads.
_BANDS, _BAND_SPREAD = (2, 8, 32), 0.5
# Budgets: the conditions from which the parameters are learned, and those from which one batch is predicted.
_MAX_LEARNED, _MAX_CONSULTED = 200, 800


class Entries(NamedTuple):
    """One for each part of each condition: its ``row``, its ``part``, and its ``dose``."""

    row: Tensor
    part: Tensor
    dose: Tensor
    counts: Tensor

    @classmethod
    def of(cls, conditions: Sequence[Condition]) -> "Entries":
        listed = [(row, *each) for row, condition in enumerate(conditions) for each in condition.items()]
        row, part, dose = torch.tensor(listed, dtype=torch.float64).reshape(-1, 3).T
        return cls(row.long(), part.long(), dose, row.long().bincount(minlength=len(conditions)))


def kernel(theta: Tensor, sizes: Tensor, first: Entries, second: Entries) -> Tensor:
    """The covariances ``(bands, first, second)``, for ``theta`` of ``(bands, parameters)`` and the parts' ``sizes``."""
    treated, any_part, part, near, company, pair, _, scale, rise, bend = theta[:, :10].exp().T[..., None]
    shape, both = (len(theta), len(first.counts), len(second.counts)), (first, second)
    strengths = [((1 + bend) / (1 + bend / each.dose)) ** rise * sizes[each.part] ** theta[:, 10:11] for each in both]
    shares = [own / each.counts[each.row] ** theta[:, 11:] for own, each in zip(strengths, both, strict=True)]
    i, j = (first.part[:, None] == second.part).nonzero().T
    # From one dose to the next a response takes an independent step, as Brownian motion does.
    nearness = (-(strengths[0][:, i] / strengths[1][:, j]).log().abs()).exp()
    combined = (first.counts[first.row[i]] > 1) & (second.counts[second.row[j]] > 1)

    def summed(values: Tensor) -> Tensor:
        cells = first.row[i] * shape[2] + second.row[j]
        return values.new_zeros(shape[0], shape[1] * shape[2]).index_add(1, cells, values).reshape(shape)

    total = summed(shares[0][:, i] * shares[1][:, j] * (part + (near + company * combined) * nearness))
    if combined.any():  # the sum over the pairs of parts that two conditions share
        root = (strengths[0][:, i] * strengths[1][:, j] * nearness).sqrt()
        total = total + pair[..., None] * (summed(root).square() - summed(root.square())) / 2
    sums = [own.new_zeros(len(own), len(each.counts)).index_add(1, each.row, own) for own, each in zip(shares, both)]  # noqa: B905
    means = [own / each.counts.clamp_min(1) for own, each in zip(sums, both, strict=True)]
    for weight, (left, right) in ((any_part, sums), (treated, means)):
        total = total + (weight * left)[..., None] * right[:, None]
    return scale[..., None] * total


@dataclass(frozen=True, eq=False)
class Process:
    """The posterior, given ``residuals`` of ``conditions`` whose doses are shares of each part's highest.

    ``errors`` are the residuals' sampling variances in an average column, and ``shared`` that of the control's mean,
    which they all have in common. ``given`` parameters are not learned again.
    """

    conditions: Sequence[Condition]
    residuals: Tensor
    errors: Tensor
    shared: float
    num_parts: int
    given: Tensor | None = None

    def program(self, rows: Tensor, entries: Entries) -> None:
        """The Pyro model of these rows' coordinates, with the random effects integrated out."""
        centre, spread = self._prior
        usual = pyro.sample("usual", dist.Normal(centre[0], spread[0]).to_event(1))
        theta = pyro.sample("theta", dist.Normal(usual, _BAND_SPREAD * spread).to_event(2))
        roots = torch.linalg.cholesky(self._covariance(theta, rows, entries))
        for band, (root, values) in enumerate(zip(roots, self._bands, strict=True)):
            law = dist.MultivariateNormal(root.new_zeros(len(rows)), scale_tril=root, validate_args=False)
            pyro.sample(f"band {band}", law.expand(values.shape[1:]).to_event(1), obs=values[rows].T)

    @cached_property
    def theta(self) -> Tensor:
        if self.given is not None:
            return self.given[torch.arange(len(self._bands)).clamp_max(len(self.given) - 1)]
        rows = self._related(self.conditions[:: 1 + len(self.conditions) // 20], _MAX_LEARNED)
        entries, (centre, spread) = self._entries(rows), self._prior

        def loss(step: Tensor) -> Tensor:
            theta = centre + spread * step * pace
            # The mode of "usual", given theta.
            usual = (theta.sum(0) + _BAND_SPREAD**2 * centre[0]) / (len(theta) + _BAND_SPREAD**2)
            program = pyro.condition(self.program, {"usual": usual, "theta": theta})
            return -torch.as_tensor(pyro.poutine.trace(program).get_trace(rows, entries).log_prob_sum())

        pace = torch.tensor([(1 + len(rows) * each.shape[1] / 20) ** -0.5 for each in self._bands])[:, None]
        with torch.enable_grad():
            return centre + spread * pace * minimize(loss, torch.zeros_like(centre), 80, 1.0)[0]

    def predict(self, queries: Sequence[Condition], contrast: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean and variance of each query's residual, or of each row of ``contrast @`` them, in every column."""
        if contrast is None and len(self.conditions) > _MAX_CONSULTED and len(queries) > (size := 100):
            parts = [self.predict(queries[start : start + size]) for start in range(0, len(queries), size)]
            return torch.cat([mean for mean, _ in parts]), torch.cat([variance for _, variance in parts])
        rows, asked = self._related(queries, _MAX_CONSULTED), Entries.of(queries)
        entries, treated = self._entries(rows), (asked.counts > 0).double()
        across, own = (kernel(self.theta, self._sizes, each, asked) for each in (entries, asked))
        shared = self._noise(self.theta)[..., None] * self.shared * treated
        across, own = across + shared, own + shared * treated[:, None]
        if contrast is not None:
            across, own = across @ contrast.T, contrast @ own @ contrast.T
        root = torch.linalg.cholesky(self._covariance(self.theta, rows, entries))
        weights = torch.cholesky_solve(across, root)
        left = (own.diagonal(dim1=1, dim2=2) - (weights * across).sum(1)).clamp_min(0)
        mean = torch.cat([weight.T @ band[rows] for weight, band in zip(weights, self._bands, strict=True)], 1)
        # The axes come from the same noisy rows, so no column is known better than those rows' errors allow.
        squares = self._principal[0].square()
        least = mean.square() @ (self.errors @ squares / squares.sum(0).square().clamp_min(1e-30))
        return mean @ self._principal[1], (left.T @ self._in_columns).maximum(least[:, None])

    @property
    def noise(self) -> Tensor:
        """In each column, the variance that was learned for a residual whose ``errors`` entry is 1."""
        return self._noise(self.theta)[:, 0] @ self._in_columns

    @property
    def precision(self) -> tuple[Tensor, Tensor]:
        """Some rows, and the inverse of their covariance before anything is learned."""
        rows = self._related(self.conditions, _MAX_CONSULTED)
        return rows, self._covariance(self._prior[0], rows, self._entries(rows))[0].inverse()

    @cached_property
    def _principal(self) -> tuple[Tensor, Tensor, Tensor]:
        """The coordinates, the axes that take them back to columns, and the root mean square of each one's band."""
        left, values, right = torch.linalg.svd(self.residuals, full_matrices=False)
        parts = [part for part in values.tensor_split(_BANDS) if len(part)]
        unit = torch.cat([part.square().mean().sqrt().expand(len(part)) for part in parts]) / len(left) ** 0.5 + 1e-9
        return left * values / unit, unit[:, None] * right, unit

    @cached_property
    def _bands(self) -> list[Tensor]:
        return [band for band in self._principal[0].tensor_split(_BANDS, 1) if band.shape[1]]

    @cached_property
    def _in_columns(self) -> Tensor:
        """Bands by columns: the variance that a variance of 1 in the band amounts to."""
        coordinates, axes, _ = self._principal
        parts = (coordinates.square().mean(0)[:, None] * axes.square()).tensor_split(_BANDS)
        return torch.stack([part.sum(0) for part in parts if len(part)])

    @cached_property
    def _sizes(self) -> Tensor:
        """The root mean square of each part's residuals beyond their noise, over that of all."""
        entries, energy = Entries.of(self.conditions), self.residuals.square().mean(1)
        energy = (energy - self.errors - self.shared).maximum(self.errors / 10) + 1e-12
        energy = energy[entries.row] / entries.counts[entries.row]
        counts = entries.part.bincount(minlength=self.num_parts)
        sizes = entries.part.bincount(energy, self.num_parts) / counts / energy.mean()
        return sizes.nan_to_num(1).sqrt()

    @cached_property
    def _prior(self) -> Tensor:
        return torch.tensor([*_PRIOR.values()]).double().T[:, None].expand(-1, len(self._bands), -1)

    def _noise(self, theta: Tensor) -> Tensor:
        """The columns' noise is taken to be spread evenly over the directions."""
        unit = self._principal[2]
        units = torch.stack([part[0] for part in unit.tensor_split(_BANDS) if len(part)])[:, None]
        return theta[:, 6:7].exp() * self.residuals.shape[1] / len(unit) / units.square()

    def _covariance(self, theta: Tensor, rows: Tensor, entries: Entries) -> Tensor:
        noise = self._noise(theta)[..., None] * (self.errors[rows].diag() + self.shared)
        return kernel(theta, self._sizes, entries, entries) + noise + 1e-6 * torch.eye(len(rows))

    def _entries(self, rows: Tensor) -> Entries:
        return Entries.of([self.conditions[row] for row in rows.tolist()])

    def _related(self, queries: Sequence[Condition], count: int) -> Tensor:
        """Up to ``count`` rows: first those with only the queries' parts, then with some, then others, part by part."""
        parts = {part for query in queries for part in query}
        keys = [(not parts.issuperset(own), parts.isdisjoint(own), max(own)) for own in self.conditions]
        return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__)[:count])
