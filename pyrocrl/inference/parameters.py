"""Draws from the posterior of a `ParameterModel`, by the Laplace approximation or by NUTS."""

import warnings
from functools import cached_property
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import NUTS
from torch import Tensor

from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.laplace import Normal, Potential, laplace, straightened
from pyrocrl.io.stored import chunk_rows
from pyrocrl.models.parameters import ParameterModel

METHODS = ("laplace", "nuts")
NO_SAMPLE = "This model was fitted by an earlier release, which kept too little for posteriors of parameters. Refit it."
# Only the step size is adapted.
_WARMUP = 60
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
            white = torch.randn(num_chains * num_draws, len(self.normal.mode), dtype=torch.float64)
            return ParameterDraws(self._derived(self.potential.sites(self.normal(white))), {})
        vectors, diverging = self._nuts(num_draws, num_chains)
        return ParameterDraws(self._derived(self.potential.sites(vectors)), {"diverging": diverging})

    @torch.no_grad()
    def _derived(self, sites: dict[str, Tensor]) -> dict[str, Tensor]:
        return torch.vmap(self.model.derived, chunk_size=chunk_rows(100 * len(self.potential.start)))(sites)

    def _nuts(self, num_draws: int, num_chains: int) -> tuple[Tensor, Tensor]:
        """Sample in the coordinates that the Laplace approximation makes white, from starts twice as spread."""
        normal, draws, diverging = self.normal, list[Tensor](), list[bool]()
        with warnings.catch_warnings(), torch.enable_grad(), pyro.validation_enabled(False):
            warnings.simplefilter("ignore")  # tracing says that the model's masks become constants, as they are
            to_sites = straightened(self.potential, normal)
            traced = torch.jit.trace(lambda white: self.potential(to_sites(white)), 0 * normal.mode, check_trace=False)
            for _ in range(num_chains):
                kernel: Any = NUTS(
                    potential_fn=lambda point: traced(point["white"]),
                    step_size=0.4,
                    adapt_mass_matrix=False,
                    max_tree_depth=_MAX_TREE_DEPTH,
                )
                kernel.initial_params = point = {"white": 2 * torch.randn_like(normal.mode)}
                kernel.setup(_WARMUP)
                chain = [point := kernel.sample(point) for _ in range(_WARMUP + num_draws)]
                draws += [each["white"].detach() for each in chain[_WARMUP:]]
                failed = set(kernel.diagnostics()["divergences"])
                diverging += [index in failed for index in range(num_draws)]
        return to_sites(torch.stack(draws)), torch.tensor(diverging)
