"""The posterior of the chain of regimes."""

import torch
from torch import Tensor

from pyrocrl.dynamics.steps import Steps, positions
from pyrocrl.inference.fit import Record
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.laplace import NO_SAMPLE, ParameterDraws, ParameterPosterior
from pyrocrl.models.parameters import RegimeChain
from pyrocrl.models.switching import MarkovSwitching

_NUM_PATHS = 60
_MIN_INFORMATION = 0.05


@torch.no_grad()
def effective_moves(prior: MarkovSwitching, some: Steps, use: Tensor) -> Tensor:
    """The counts of observed moves that would tell as much as ``use`` steps in each hidden regime do.

    By Louis's identity, hidden paths lose the variance of the score over their posterior. ``some`` steps measure that.
    """
    matrix, later = prior.chain()[0], positions(some.lengths)[1:] > 0
    with isolated():
        paths = some.chain(prior).draw_paths(some.evidence(prior), _NUM_PATHS)
    moves = (paths[:, :-1] * len(matrix) + paths[:, 1:])[:, later]
    counts = torch.stack([each.bincount(minlength=matrix.numel()) for each in moves]).unflatten(1, matrix.shape)
    stay, visits = matrix.diagonal(), counts.sum(2).double()
    lost = (counts.diagonal(dim1=1, dim2=2) - stay * visits).var(0) / (visits.mean(0) * stay * (1 - stay) + 1e-9)
    return matrix * (use * (1 - lost).clamp_min(_MIN_INFORMATION))[:, None]


def chain_draws(record: Record, num_draws: int, method: str = "laplace", num_chains: int = 1) -> ParameterDraws:
    """Draws of the ``transition`` matrix and the regimes' ``duration``, or none for an earlier release's fit."""
    if record.sample is None:
        if method == "nuts":
            raise ValueError(NO_SAMPLE)
        return ParameterDraws({}, {})
    counts = record.sample["moves"]
    return ParameterPosterior(RegimeChain(counts)).draws(
        num_draws, method if len(counts) > 1 else "laplace", num_chains
    )
