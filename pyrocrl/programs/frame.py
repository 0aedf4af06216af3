"""The frame that a user's own prior singles out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from operator import attrgetter
from typing import NamedTuple

import pyro
import torch
from torch import Tensor
from torch.distributions import biject_to

from pyrocrl.geometry.linear import covariance, random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.inference.box import smallest_box
from pyrocrl.inference.layout import unconstrained_median
from pyrocrl.inference.program import Arrays, Program
from pyrocrl.signatures.non_gaussian import independent_components

# Budgets: the random starts, and the rows that a frame is fitted to.
_NUM_STARTS, FRAME_ROWS = 6, 2000
# How far beyond its support a factor's noise may take it, in its own standard deviations, from soft to sharp.
_TEMPERATURES = (0.2, 0.06, 0.02)


def maximize(density: Callable[[], Tensor], tensors: Sequence[Tensor], iterations: int, tolerance: float) -> float:
    """Move the ``tensors``, in place, to a maximum of what a program computes from them."""
    tensors = [each for each in tensors if each.requires_grad and each.numel()]

    def assign(vector: Tensor) -> None:
        for tensor, part in zip(tensors, vector.detach().split([each.numel() for each in tensors]), strict=True):
            tensor.data.copy_(part.reshape(tensor.shape))

    def loss(vector: Tensor) -> Tensor:
        assign(vector)
        value = -density()
        if not value.isfinite():  # a step has left the support, and a high value makes the line search come back
            return 1e12 + 0 * vector.sum()
        slopes = torch.autograd.grad(value + 0 * tensors[0].sum(), tensors, materialize_grads=True)
        return value.detach() + (vector - vector.detach()) @ torch.cat([each.flatten() for each in slopes])

    if not tensors:
        return float(density().detach())
    with torch.enable_grad(), pyro.validation_enabled(False):
        best, value = minimize(loss, torch.cat([each.detach().flatten() for each in tensors]), iterations, tolerance)
    assign(best)
    return -value


@torch.enable_grad()
def read_by(density: Callable[[], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those of the trainable ``tensors`` that ``density`` is computed from."""
    tensors, value = [each for each in tensors if each.requires_grad], density()
    if not tensors or not value.requires_grad:
        return []
    slopes = torch.autograd.grad(value, tensors, allow_unused=True)
    return [each for each, slope in zip(tensors, slopes, strict=True) if slope is not None]


class Globals:
    """Unconstrained values of a program's global latents, which start at their prior's median."""

    def __init__(self, program: Program) -> None:
        laws = {name: program.sites[name]["fn"] for name in program.shared}
        self.maps = {name: biject_to(law.support) for name, law in laws.items()}
        self.raw = {name: unconstrained_median(law).requires_grad_() for name, law in laws.items()}

    def values(self) -> dict[str, Tensor]:
        return {name: self.maps[name](raw) for name, raw in self.raw.items()}

    def log_volume(self) -> Tensor | int:
        return sum(
            self.maps[name].log_abs_det_jacobian(self.raw[name], each).sum() for name, each in self.values().items()
        )


class _Trial(NamedTuple):
    value: float
    state: list[Tensor]


@dataclass(frozen=True)
class PriorFrame:
    r"""The factors ``codes @ W + b`` follow the program's prior, with its parameters and global latents free.

    .. math:: \sum_i \log p(W^\top y_i + b \mid \theta) + n \log|\det W| + \log p(\theta)

    is maximised. Outcomes and factor statements count as prior, but for those ``without``. A value beyond its support
    is charged as if normal noise had put it there, whose scale is annealed. ``codes`` are ``(rows, dim)`` and white.
    """

    program: Program
    arrays: Arrays
    codes: Tensor
    shared: Globals
    without: Sequence[str]

    def search(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of the best of several starts."""
        dim, (centre, root) = self.codes.shape[1], self._prior_moments()
        turns = [smallest_box(self.codes), independent_components(self.codes)]
        turns += [random_rotation(dim) for _ in range(_NUM_STARTS)]
        weight, bias = torch.zeros(dim, dim, requires_grad=True), torch.zeros(dim, requires_grad=True)
        tensors = [weight, bias, *self._free()]
        initial = [each.detach().clone() for each in tensors]

        def density(temperature: float) -> Tensor:
            return self.density(weight @ root, centre + bias @ root, temperature)

        def climb(state: list[Tensor], temperatures: Sequence[float], iterations: int) -> _Trial:
            _set(tensors, state)
            for each in temperatures:
                value = maximize(partial(density, each), tensors, iterations, 0.3)
            return _Trial(value, [each.detach().clone() for each in tensors])

        cooler = _TEMPERATURES[1:] if self.program.factors.is_bounded else _TEMPERATURES[:1]
        trials = sorted((climb([turn, *initial[1:]], _TEMPERATURES[:1], 20) for turn in turns), key=attrgetter("value"))
        _set(tensors, max((climb(each.state, cooler, 80) for each in trials[-2:]), key=attrgetter("value")).state)
        return weight.detach() @ root, centre + bias.detach() @ root

    def place(self, movable: Sequence[int]) -> tuple[Tensor, Tensor]:
        """For codes that are the factors: the order of those ``movable``, and each one's sign, shift and scale."""
        (centre, root), order = self._prior_moments(), torch.eye(self.codes.shape[1])
        spread, moves = root.norm(dim=0), [(j, j) for j in range(len(order))] + list(combinations(movable, 2))
        with torch.no_grad():
            best = self.density(order * spread, centre, _TEMPERATURES[0])
            for i, j in 2 * moves:
                trial = order.clone()
                trial[:, [i, j]] = -order[:, [j, i]] if i == j else order[:, [j, i]]
                if (value := self.density(trial * spread, centre, _TEMPERATURES[0])) > best + 1:
                    best, order = value, trial
        log_scale, shift = (torch.zeros(len(order), requires_grad=True) for _ in range(2))

        def density(temperature: float) -> Tensor:
            return self.density(order * spread * log_scale.exp(), centre + spread * shift, temperature)

        for each in _TEMPERATURES if self.program.factors.is_bounded else _TEMPERATURES[:1]:
            maximize(partial(density, each), [log_scale, shift, *self._free()], 40, 0.3)
        return (order * spread * log_scale.exp()).detach(), (centre + spread * shift).detach()

    def density(self, weight: Tensor, bias: Tensor, temperature: float) -> Tensor:
        rows, shared = self._densities(weight, bias, temperature)
        return rows + shared

    def _densities(self, weight: Tensor, bias: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """That of the rows, and that of the global latents."""
        softness = temperature * weight.detach().norm(dim=0).mean()
        values, gaps = self.program.factors.inside(self.codes @ weight + bias, softness)
        values |= self.shared.values() | typical_others(self.program, len(gaps))
        found = self.program.density(self.arrays, values, ["x", *self.without])
        volume = len(gaps) * weight.slogdet().logabsdet
        return found.of_rows - gaps.sum() / (2 * softness**2) + volume, found.shared + self.shared.log_volume()

    def _free(self) -> list[Tensor]:
        """The parameters and global latents that the factors' prior reads."""
        identity = torch.eye(self.codes.shape[1], requires_grad=True)
        tensors = [*self.program.tensors, *self.shared.raw.values()]
        return read_by(lambda: self._densities(identity, identity[0] * 0, 1)[0], tensors)

    @torch.no_grad()
    def _prior_moments(self) -> tuple[Tensor, Tensor]:
        """The centre of the prior's clipped draws, and the upper Cholesky factor of their covariance."""
        layout = self.program.factors
        drawn = self.program.read(
            self.arrays, self.shared.values(), lambda sites: {name: sites[name]["value"] for name in layout.shapes}
        )
        free = layout.free(drawn)
        free = free.clamp(*free.quantile(torch.tensor([0.01, 0.99]), 0))
        return free.mean(0), torch.linalg.cholesky(covariance(free) + 1e-6 * free.var(0).diag()).T


def typical_others(program: Program, num_rows: int) -> dict[str, Tensor]:
    """A row's other continuous latents, where their unconstrained values are 0."""
    zeros = torch.zeros(num_rows, program.others.dim)
    return {name: value for name, (value, _) in program.others.constrained(zeros).items()} if zeros.numel() else {}


def _set(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value)
