"""The frame in which every cluster has a diagonal covariance."""

import torch
from torch import Tensor

from pyrocrl.signatures.mixture.em import Components, fit_components, refine, row_products

SEARCH_ROWS = 4000
_MAX_ROWS = 20_000


def diagonal_mixture(codes: Tensor, num_components: int | None = None, num_starts: int = 3) -> Components:
    """Fit a mixture whose ``frame`` turns white ``codes`` into the factors. The data choose a size that is ``None``."""
    codes = codes[torch.randperm(len(codes))[:_MAX_ROWS]]
    trials = [fit_components(codes[:SEARCH_ROWS], "diagonal", num_components) for _ in range(num_starts)]
    return refine(max(trials, key=lambda trial: trial.score), row_products(codes), "diagonal", 100)
