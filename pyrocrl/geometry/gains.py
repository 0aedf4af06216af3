"""Gains, one for each column in each domain, that bring all domains' rows into one subspace.

Domains may differ in any way within the subspace of the signal, so only what lies across it is evidence of a sensor.
All arguments are in double precision. ``covariances`` are those within domains, ``(domains, columns, columns)``.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.components import noise_edge

# The variance that rounding and the likelihood's floor leave in a standardised column.
_MIN_NOISE = 1e-6
_MAX_LOG_GAIN = 2.5


class Subspace(NamedTuple):
    """Rows divided by ``noise`` have these ``variances`` along these ``axes``. The first ``rank`` hold signal."""

    noise: Tensor
    axes: Tensor
    variances: Tensor
    rank: int

    @property
    def loadings(self) -> Tensor:
        """From white scores to the signal, ``(columns, rank)``."""
        return self.noise[:, None] * self.axes[:, : self.rank] * self.variances[: self.rank].sqrt()

    @property
    def reader(self) -> Tensor:
        """From rows to white scores, ``(columns, rank)``."""
        return self.axes[:, : self.rank] / self.noise[:, None] / self.variances[: self.rank].sqrt()


def subspace(covariance: Tensor, num_rows: int) -> Subspace:
    """Split a covariance into signal and noise. A column's noise is what the others cannot predict of it."""
    width = len(covariance)
    covariance = covariance + _MIN_NOISE * torch.eye(width)
    noise = num_rows / max(1, num_rows - width) / covariance.inverse().diagonal()
    # A duplicated column looks free of noise, and would count as a signal of its own.
    noise = torch.where(noise < 0.01 * noise.median(), 3 * noise.median(), noise).sqrt()
    variances, axes = torch.linalg.eigh(covariance / noise / noise[:, None])
    return Subspace(noise, axes.flip(1), variances.flip(0), int((variances > noise_edge(num_rows, width)).sum()))


def pooled(covariances: Tensor, counts: Tensor, log_gains: Tensor) -> Tensor:
    """The covariance within domains once their gains are undone."""
    undo = (-log_gains).exp()
    return torch.tensordot(counts / counts.sum(), covariances * undo[:, None] * undo[..., None], 1)


def fit_gains(covariances: Tensor, counts: Tensor, max_rounds: int = 40) -> tuple[Tensor, float]:
    """The most probable log gains under a normal prior, and that prior's spread, which is estimated with them.

    A gain that all of a domain's columns share cannot be told from a wider spread of its factors, so each domain's
    logs have mean 0. The first rounds weigh all directions by their pooled precision, which needs no rank.
    """
    log_gains, spread, across = covariances.new_zeros(covariances.shape[:2]), 0.5, False
    for index in range(max_rounds):
        found = subspace(pooled(covariances, counts, log_gains), int(counts.sum()))
        skip = found.rank if across and found.rank < len(found.noise) else 0
        reader = found.axes[:, skip:] / found.noise[:, None] / found.variances[skip:].sqrt()
        free = found.axes[:, skip:].square().sum(1)
        moved, doubt = _step(covariances, counts, log_gains, reader @ reader.T, free, spread, across)
        change, log_gains = float((moved - log_gains).square().mean().sqrt()), moved
        spread = float((log_gains.square().mean() + doubt).sqrt())
        settled = change < 0.01 * min(float(found.noise.median()), 0.1) + 0.3 * doubt**0.5
        if settled and across:
            break
        across = across or settled or index >= max_rounds - 8
    return log_gains, spread


def _step(
    covariances: Tensor, counts: Tensor, log_gains: Tensor, precision: Tensor, free: Tensor, spread: float, own: bool
) -> tuple[Tensor, float]:
    """A Newton step for every domain, and the mean posterior variance. ``free`` is each column's share of noise.

    Noise may arise before the gain or after it. If each domain has its ``own`` in each column, neither biases the gain.
    """
    undo = (-log_gains).exp()
    undone = covariances * undo[:, None] * undo[..., None] + _MIN_NOISE * torch.eye(len(free))
    undone = undone * (free.sum() / (precision * undone).sum((1, 2)))[:, None, None]
    misfit, pull, noise = precision * undone, 1 / (spread**2 * counts[:, None]), free
    if own:
        noise = free * (undone @ precision * precision).sum(1) / precision.diagonal().clamp_min(1e-30)
        noise = noise * free.sum() / noise.sum(1, keepdim=True)
    curvature = misfit + (free + pull).diag_embed()
    slope = misfit.sum(2) - noise - pull * log_gains
    step = torch.cholesky_solve(slope[..., None], torch.linalg.cholesky(curvature))[..., 0]
    moved = log_gains - (1 - step).clamp(0.3, 3).log()
    moved = moved - moved.mean(1, keepdim=True)
    moved = (moved - counts / counts.sum() @ moved).clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)
    return moved, float((1 / (counts[:, None] * curvature.diagonal(dim1=1, dim2=2))).mean())
