"""Draws from the posterior of a `ParameterModel`, by the Laplace approximation or by NUTS."""

import warnings
from functools import cached_property
from typing import NamedTuple

import pyro
import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from pyrocrl.geometry.optimize import minimize
from pyrocrl.inference.frame import Potential
from pyrocrl.inference.isolation import isolated
from pyrocrl.models.parameters import ParameterModel

METHODS = ("laplace", "nuts")
NO_SAMPLE = "This model was fitted by an earlier release, which kept too little for posteriors of parameters. Refit it."


class Normal(NamedTuple):
    """A normal law with the covariance ``root @ root.T``."""

    mode: Tensor
    root: Tensor

    def __call__(self, white: Tensor) -> Tensor:
        """Map standard normals ``(..., entries)`` to draws."""
        return self.mode + white @ self.root.T


def laplace(potential: Potential, num_rounds: int = 2) -> Normal:
    """Alternate between the curvature, and L-BFGS in the coordinates that it makes white, until the mode stands."""
    with torch.enable_grad():
        normal = _curvature(potential, potential.start)
        for left in reversed(range(num_rounds)):
            step = minimize(lambda white, at=normal: potential(at(white)), 0 * normal.mode, 60, 0.01)[0]  # type: ignore[misc]
            if step.square().mean() < 0.1 or not left:
                break
            normal = _curvature(potential, normal(step))
    return normal._replace(mode=normal(step))


def _curvature(potential: Potential, vector: Tensor) -> Normal:
    """Away from a mode a curvature may be negative, and its size then counts. None is flatter than the priors are."""
    point = vector.detach().requires_grad_()
    (slope,) = torch.autograd.grad(potential(point), point, create_graph=True)
    probes = torch.eye(len(point)).to(point).split(32)
    hessian = torch.cat([torch.autograd.grad(slope, point, each, True, is_grads_batched=True)[0] for each in probes])
    values, axes = torch.linalg.eigh((hessian + hessian.T) / 2)
    return Normal(vector.detach(), axes * values.abs().clamp_min(0.5).rsqrt() @ axes.T)


class ParameterDraws(NamedTuple):
    """What the model derives, with the chains end to end on the first axis, and the sampler's ``stats`` likewise."""

    values: dict[str, Tensor]
    stats: dict[str, Tensor]


class ParameterPosterior:
    def __init__(self, model: ParameterModel) -> None:
        self.model, self.potential = model, Potential(model, model.start())

    @cached_property
    def normal(self) -> Normal:
        with isolated():
            return laplace(self.potential)

    def draws(self, num_draws: int, method: str = "laplace", num_chains: int = 1) -> ParameterDraws:
        """``num_draws`` for each chain. A model with an exact ``posterior`` needs no approximation."""
        if method == "laplace" and hasattr(self.model, "posterior"):
            (name,) = self.model.start()
            return ParameterDraws(
                self.model.derived({name: self.model.posterior.sample((num_chains * num_draws,))}), {}
            )
        white, stats = torch.randn(num_chains * num_draws, len(self.normal.mode), dtype=torch.float64), {}
        if method == "nuts":
            white, stats["diverging"] = map(
                torch.cat, zip(*(self._chain(num_draws) for _ in range(num_chains)), strict=True)
            )
        with torch.no_grad():
            return ParameterDraws(self.model.derived(self.potential.sites(self.normal(white))), stats)

    def _chain(self, num_draws: int) -> tuple[Tensor, Tensor]:
        """Sample in the coordinates that the Laplace approximation makes white, from a start twice as spread.

        Only the step size is adapted. A trajectory of over 63 steps would mean a ridge that the data leave open.
        """
        normal, start = self.normal, 2 * torch.randn_like(self.normal.mode)
        with warnings.catch_warnings(), torch.enable_grad(), pyro.validation_enabled(False):
            warnings.simplefilter("ignore")  # tracing says that the model's masks become constants, as they are
            traced = torch.jit.trace(lambda white: self.potential(normal(white)), start, check_trace=False)
            kernel = NUTS(None, lambda point: traced(point["white"]), 0.4, adapt_mass_matrix=False, max_tree_depth=6)
            chain = MCMC(kernel, num_draws, 60, {"white": start}, disable_progbar=True)
            chain.run()
            failed = torch.tensor(chain.diagnostics()["divergences"]["chain 0"], dtype=torch.long)
        return chain.get_samples()["white"].detach(), torch.isin(torch.arange(num_draws), failed)
