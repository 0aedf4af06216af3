"""Draws from the posterior of a `ParameterModel`, by the Laplace approximation or by NUTS."""

import warnings
from functools import cached_property
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import NUTS
from torch import Tensor

from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.laplace import Normal, Potential, laplace
from pyrocrl.io.stored import chunk_rows
from pyrocrl.models.parameters import ParameterModel

METHODS = ("laplace", "nuts")
NO_SAMPLE = "This model was fitted by an earlier release, which kept too little for posteriors of parameters. Refit it."
_WARMUP = 100
_THINNING = 2
# The coordinates are nearly white, so a longer trajectory means a ridge that the data leave open.
_MAX_TREE_DEPTH = 6


class ParameterDraws(NamedTuple):
    """What the model derives, with the chains end to end on the first axis, and the sampler's ``stats`` likewise."""

    values: dict[str, Tensor]
    stats: dict[str, Tensor]


class ParameterPosterior:
    def __init__(self, model: ParameterModel) -> None:
        self.model, self.potential = model, Potential(model)

    @cached_property
    def normal(self) -> Normal:
        with isolated():
            return laplace(self.potential)

    def draws(self, num_draws: int, method: str = "laplace", num_chains: int = 1) -> ParameterDraws:
        """``num_draws`` for each chain. A model with an exact ``posterior`` needs no approximation."""
        if method == "laplace" and hasattr(self.model, "posterior"):
            (name,) = self.model.start()
            return ParameterDraws(self._derived({name: self.model.posterior.sample((num_chains * num_draws,))}), {})
        if method == "laplace":
            white, stats = (
                torch.randn(num_chains * num_draws, len(self.normal.mode), dtype=torch.float64),
                dict[str, Tensor](),
            )
        else:
            white, stats = self._nuts(num_draws, num_chains)
        return ParameterDraws(self._derived(self.potential.sites(self.normal(white))), stats)

    @torch.no_grad()
    def _derived(self, sites: dict[str, Tensor]) -> dict[str, Tensor]:
        return torch.vmap(self.model.derived, chunk_size=chunk_rows(100 * len(self.potential.start)))(sites)

    def _nuts(self, num_draws: int, num_chains: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Sample in the coordinates that the Laplace approximation makes white, from starts twice as spread."""
        normal, draws, diverging = self.normal, list[Tensor](), list[bool]()
        with warnings.catch_warnings(), torch.enable_grad(), pyro.validation_enabled(False):
            warnings.simplefilter("ignore")  # tracing says that the model's masks become constants, as they are
            traced = torch.jit.trace(lambda white: self.potential(normal(white)), 0 * normal.mode, check_trace=False)
            for _ in range(num_chains):
                kernel: Any = NUTS(
                    potential_fn=lambda point: traced(point["white"]),
                    step_size=0.4,
                    adapt_mass_matrix=False,
                    max_tree_depth=_MAX_TREE_DEPTH,
                )
                kernel.initial_params = point = {"white": 2 * torch.randn_like(normal.mode)}
                kernel.setup(_WARMUP)
                for _ in range(_WARMUP):
                    point = kernel.sample(point)
                for _ in range(num_draws):
                    for _ in range(_THINNING):
                        point = kernel.sample(point)
                    draws.append(point["white"].detach())
                failed = {(step - 1) // _THINNING for step in kernel.diagnostics()["divergences"]}
                diverging += [index in failed for index in range(num_draws)]
        return torch.stack(draws), {"diverging": torch.tensor(diverging)}
