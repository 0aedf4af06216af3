"""The Laplace approximation to a `ParameterModel`, in time linear in the number of labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to

from pyrocrl.geometry.optimize import minimize
from pyrocrl.models.parameters import ParameterModel

# No direction is taken to be flatter than the widest prior.
_MIN_CURVATURE = 0.01
_ROUNDS = 4
_HESSIAN_BATCH = 32
_MAX_LOOSE, _MAX_DENSE = 20, 500
_STEP = 0.05


class Potential:
    """The negative log joint density, as a function of all sites' unconstrained values in one vector."""

    def __init__(self, model: ParameterModel) -> None:
        self.model, start = model, model.start()
        trace: Any = poutine.trace(poutine.condition(model, start)).get_trace()
        self.maps = {name: biject_to(trace.nodes[name]["fn"].support) for name in start}
        parts = {name: self.maps[name].inv(value) for name, value in start.items()}
        self.shapes, owners = {name: part.shape for name, part in parts.items()}, model.owners()
        self.start = torch.cat([part.flatten() for part in parts.values()])
        self.owner = torch.cat([owners.get(name, torch.full((part.numel(),), -1)) for name, part in parts.items()])

    def __call__(self, vector: Tensor) -> Tensor:
        raw, sites = self._split(vector), self.sites(vector)
        with pyro.validation_enabled(False):
            total: Any = poutine.trace(poutine.condition(self.model, sites)).get_trace().log_prob_sum()
        bent = [name for name in sites if sites[name] is not raw[name]]
        return -total - sum(self.maps[name].log_abs_det_jacobian(raw[name], sites[name]).sum() for name in bent)

    def sites(self, vector: Tensor) -> dict[str, Tensor]:
        return {name: self.maps[name](part) for name, part in self._split(vector).items()}

    def _split(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([math.prod(shape) for shape in self.shapes.values()], -1)
        return {name: part.unflatten(-1, shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}


@dataclass(frozen=True)
class Normal:
    """A normal law in which the labels' own entries are independent given the shared ones.

    ``slot`` is each entry's place among the shared ones, or among its label's. ``root`` and ``roots`` are the square
    roots of their covariances, and ``pull`` is the regression of each label's entries on the shared ones.
    """

    mode: Tensor
    owner: Tensor
    slot: Tensor
    root: Tensor
    roots: Tensor
    pull: Tensor

    def __call__(self, white: Tensor) -> Tensor:
        """Map standard normals ``(..., entries)`` to draws."""
        shared, own = (self.owner < 0).nonzero()[:, 0], (self.owner >= 0).nonzero()[:, 0]
        step = white[..., shared] @ self.root.T
        places = self.owner[own] * self.roots.shape[1] + self.slot[own]
        padded = white.new_zeros(*white.shape[:-1], self.roots.shape[:2].numel()).index_copy(
            -1, places, white[..., own]
        )
        local = torch.einsum("lij,...lj->...li", self.roots, padded.unflatten(-1, self.roots.shape[:2])).flatten(-2)
        local = local + step @ self.pull.flatten(0, 1).T
        return self.mode + torch.cat([step, local[..., places]], -1)[..., torch.cat([shared, own]).argsort()]


def laplace(potential: Potential) -> Normal:
    """Alternate between the curvature, and L-BFGS in the coordinates that it makes white."""
    with torch.enable_grad():
        normal = _curvature(potential, potential.start)
        for _ in range(_ROUNDS):
            step = minimize(_whitened(potential, normal), torch.zeros_like(normal.mode), 60, tolerance=0.01)[0].detach()
            if step.square().sum() < 1:
                return replace(normal, mode=normal(step))
            normal = _curvature(potential, normal(step))
    return normal


def straightened(potential: Potential, normal: Normal) -> Callable[[Tensor], Tensor]:
    """A map from white coordinates to the sites that follows the posterior's curved ridges. Its Jacobian is constant.

    Each of the tight coordinates gains the quadratic of the loose ones that keeps it at its best, to second order.
    """
    shared, size = (normal.owner < 0).nonzero()[:, 0], len(normal.mode)
    axes = torch.linalg.eigh(normal.root).eigenvectors.flip(1)[:, : min(_MAX_LOOSE, len(shared) // 3)]
    loose = torch.zeros(size, axes.shape[1]).to(axes).index_copy(0, shared, axes)
    loss = _whitened(potential, normal)

    def slope(white: Tensor) -> Tensor:
        return torch.autograd.grad(loss(point := white.clone().requires_grad_()), point)[0]

    level = slope(torch.zeros_like(normal.mode))

    def bend(direction: Tensor) -> Tensor:
        return (slope(_STEP * direction) + slope(-_STEP * direction) - 2 * level) / (2 * _STEP**2)

    bends = torch.zeros(loose.shape[1], *loose.T.shape).to(loose)
    for i, direction in enumerate(loose.T):
        bends[i, i] = bend(direction)
    for i, j in combinations(range(len(bends)), 2):
        bends[i, j] = bend(loose[:, i] + loose[:, j]) - bends[i, i] - bends[j, j]
    bends = bends.flatten(0, 1)
    bends = bends - bends @ loose @ loose.T
    dense = normal(torch.eye(size).to(loose)) - normal.mode if size <= _MAX_DENSE else None

    def to_sites(white: Tensor) -> Tensor:
        along = white @ loose
        white = white - (along[..., None] * along[..., None, :]).flatten(-2) @ bends
        return normal(white) if dense is None else normal.mode + white @ dense

    return to_sites


def _whitened(potential: Potential, normal: Normal) -> Callable[[Tensor], Tensor]:
    return lambda white: potential(normal(white))


def _curvature(potential: Potential, vector: Tensor) -> Normal:
    """One Hessian-vector product serves the same slot of every label, since two labels' entries never meet."""
    owner = potential.owner
    order = owner.argsort(stable=True)
    slot = (torch.arange(len(owner)) - torch.searchsorted(owner[order], owner[order]))[order.argsort()]
    own, count = owner >= 0, int((owner < 0).sum())
    probes = torch.nn.functional.one_hot(slot + count * own).T.double()
    point = vector.detach().requires_grad_()
    (slope,) = torch.autograd.grad(potential(point), point, create_graph=True)
    products = torch.cat(
        [
            torch.autograd.grad(slope, point, part, retain_graph=True, is_grads_batched=True)[0]
            for part in probes.split(_HESSIAN_BATCH)
        ]
    ).T
    width = len(probes) - count
    rows = torch.cat([torch.zeros(width, count), torch.eye(width)], 1).double().repeat(int(owner.max()) + 1, 1, 1)
    rows[owner[own], slot[own]] = products[own]
    roots, across = _inverse_root(rows[..., count:]), rows[..., :count]
    pull = -roots @ roots.mT @ across
    shared = products[~own, :count] + across.flatten(0, 1).T @ pull.flatten(0, 1)
    return Normal(vector.detach(), owner, slot, _inverse_root(shared), roots, pull)


def _inverse_root(hessian: Tensor) -> Tensor:
    """Away from a mode a curvature may be negative, and its size then sets the step."""
    values, axes = torch.linalg.eigh((hessian + hessian.mT) / 2)
    return axes * values.abs().clamp_min(_MIN_CURVATURE).rsqrt()[..., None, :] @ axes.mT
