"""Which variables drive which, in each regime."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import torch
from scipy.stats import chi2, false_discovery_control
from torch import Tensor, nn

from pyrocrl.diagnostics.tolerances import MAX_FALSE_EDGES
from pyrocrl.dynamics.steps import Steps
from pyrocrl.geometry.linear import covariance, least_squares
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.models.transitions import Transitions

_AFFINE_ONLY = "The state is identified only up to an affine map, which changes these edges. Do not read them causally."
_SLOPE_ROWS = 2000
_HIDDEN_DIM = 16
_LASSO = 1.0
_TESTED_ROWS, _MAX_TESTED_WIDTH, _ROWS_PER_TERM = 30_000, 20, 20
# A network's slopes are wrong by about this share of the noise and of an effect's whole sensitivity.
_NETWORK_ERROR = 0.045


def edge_strengths(transitions: Transitions, steps: Steps, weights: Tensor, max_steps: int) -> Tensor:
    """The strength of each edge, ``(regimes, lags, causes, effects)``, and 0 where it is not clearly present.

    Strength is the root mean square slope, times the spread of the cause that the other inputs leave free, over the
    effect's noise. It has no units, and its square times the regime's steps is a likelihood-ratio statistic.
    """
    lags, dim = transitions.lags, transitions.dim
    strengths = torch.zeros(transitions.num_regimes, width := lags * dim + transitions.covariate_dim, dim)
    past, noise = steps.past(lags), transitions.scale_tril.detach().norm(dim=2)
    usable = steps.complete(lags)
    usable = usable if usable.float().mean() > 0.2 else steps.scored(lags).any(1)
    curved = bool(transitions.output_weight.any()) and max_steps > 0
    freedom = (transitions.base.shape[1] - 1) * transitions.degree / max(1, width) + 3 * curved
    for regime in range(transitions.num_regimes if lags else 0):
        rows = (usable & (weights[:, regime] > torch.rand(len(steps)))).nonzero().squeeze(1)
        if len(rows) < 2 * (width + 10):
            continue
        rows = rows[torch.randperm(len(rows))]
        slopes: Callable[[Tensor], Tensor]
        slopes, faint = partial(_own_slopes, transitions, regime), torch.zeros(width, dim)
        if curved:
            slopes, faint = _sparse_slopes(past[rows], steps.values[rows], max_steps)
        with torch.no_grad():
            sample = past[rows[:_SLOPE_ROWS]]
            squares = torch.stack([slopes(part).square().sum(0) for part in sample.split(100)]).sum(0) / len(sample)
        free = (covariance(sample.double()) + 1e-10 * torch.eye(width)).inverse().diagonal().rsqrt().float()
        strength, price = squares.sqrt() * free[:, None] / noise[regime], math.log(len(rows))
        clear = len(rows) * strength.square() > freedom + (2 * freedom * price) ** 0.5 + price / 2
        clear &= strength > curved * _NETWORK_ERROR * (1 + strength.norm(dim=0))
        strengths[regime] = strength.where(clear, faint * (faint > _NETWORK_ERROR * strength.norm(dim=0)))
    return strengths[:, : lags * dim].unflatten(1, (lags, dim))


def regime_graphs(strengths: Any, names: Sequence[str], latent: bool) -> list[nx.DiGraph]:
    """A graph over the variables for each regime, from the result of `edge_strengths`."""
    graphs = []
    for own in strengths:
        graphs.append(nx.DiGraph(**({"caveat": _AFFINE_ONLY} if latent else {})))
        graphs[-1].add_nodes_from(names)
        for i, j in np.argwhere(own.any(0)):
            lags, strength = np.flatnonzero(own[:, i, j]) + 1, np.linalg.norm(own[:, i, j])
            graphs[-1].add_edge(names[i], names[j], lags=lags.tolist(), strength=float(strength))
    return graphs


def _own_slopes(transitions: Transitions, regime: int, past: Tensor) -> Tensor:
    return transitions.slopes(past)[regime]


class _SparseNetworks(nn.Module):
    """A network for each effect, with a group lasso on each cause.

    The model's hidden units serve all effects, so each effect leans a little on causes that only others need.
    """

    def __init__(self, slope: Tensor, num_rows: int) -> None:
        super().__init__()
        width, dim = slope.shape
        self.lasso = _LASSO / num_rows**0.5
        self.slope, self.level = nn.Parameter(slope), nn.Parameter(torch.zeros(dim))
        self.inner = nn.Parameter(torch.randn(width, dim, _HIDDEN_DIM) / (2 * width) ** 0.5)
        self.bias = nn.Parameter(0.7 * torch.randn(dim, _HIDDEN_DIM))
        self.outer = nn.Parameter(torch.zeros(dim, _HIDDEN_DIM))

    def hidden(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias.flatten(), x, self.inner.flatten(1)).tanh().unflatten(1, self.bias.shape)

    def forward(self, x: Tensor, target: Tensor) -> dict[str, Tensor]:
        errors = self.level + x @ self.slope + (self.hidden(x) * self.outer).sum(2) - target
        use = ((self.inner * self.outer).square().sum(2) + self.slope.square() + 1e-8).sqrt().sum(0)
        noise = (errors.square().mean(0) + 1e-8).sqrt()
        return {"loss": (noise + self.lasso * use).log().mean()}

    def slopes(self, x: Tensor) -> Tensor:
        return self.slope + torch.einsum("njh,ijh->nij", (1 - self.hidden(x).square()) * self.outer, self.inner)


def _sparse_slopes(past: Tensor, targets: Tensor, max_steps: int) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """The slopes as a function of the past, and the strengths of the edges that a test finds."""
    centre, spread, size = past.mean(0), past.std(0).clamp_min(1e-6), targets.std(0).clamp_min(1e-6)
    x, target = (past - centre) / spread, (targets - targets.mean(0)) / size
    rows = Rows(x=x, target=target)
    networks, held = _SparseNetworks(least_squares(x, target, ridge=1e-3), len(rows)), rows.hold_out()
    schedule = Schedule(max_steps, batch_size=256, check_every=100, patience=1, tolerance=0.004)
    train(networks, [(list(networks.parameters()), 0.02)], rows[~held], rows[held], schedule).raise_if_interrupted()
    faint = _tested_strengths(networks, x[:_TESTED_ROWS], target[:_TESTED_ROWS])
    return lambda part: networks.slopes((part - centre) / spread) * size / spread[:, None], faint


@torch.no_grad()
def _tested_strengths(networks: _SparseNetworks, x: Tensor, target: Tensor) -> Tensor:
    """The lasso removes faint edges. So each cause is tested for what it adds to the networks that lack it.

    One test is of its slope, and one of its products with every cause. Their errors are robust to uneven noise.
    """
    (num_rows, width), dim = x.shape, target.shape[1]
    chances, strengths = torch.ones(width, dim), torch.zeros(width, dim)
    if width > _MAX_TESTED_WIDTH or num_rows < _ROWS_PER_TERM * (width + _HIDDEN_DIM):
        return strengths
    degree = max(
        each for each in (1, 2, 3) if each == 1 or num_monomials(width, each) < min(100, num_rows / _ROWS_PER_TERM)
    )
    for cause in range(width):
        others = x.index_fill(1, torch.tensor(cause), 0)
        curves, hidden = monomials(others[:, torch.arange(width) != cause], degree), networks.hidden(others)
        parts = torch.cat([x[:, [cause]], x[:, [cause]] * x, target, hidden.flatten(1)], 1).double()
        parts = parts - curves.double() @ least_squares(curves.double(), parts)
        terms, left, units = parts.split([1 + width, dim, dim * _HIDDEN_DIM], 1)
        for effect, own in enumerate(units.split(_HIDDEN_DIM, 1)):
            both = torch.cat([terms, left[:, [effect]]], 1)
            both = both - own @ least_squares(own, both, ridge=1e-9)
            scores = both[:, :-1] * both[:, -1:]
            total, variance = scores.sum(0), scores.T @ scores + 1e-12 * torch.eye(1 + width)
            straight, any_shape = float(total[0] ** 2 / variance[0, 0]), float(total @ variance.inverse() @ total)
            chances[cause, effect] = min(1, chi2.sf(straight, 1) / 0.8, chi2.sf(any_shape, 1 + width) / 0.2)
            strengths[cause, effect] = (max(straight, any_shape - width) / num_rows) ** 0.5
    return strengths * torch.from_numpy(false_discovery_control(chances.flatten()) < MAX_FALSE_EDGES).view(width, dim)
