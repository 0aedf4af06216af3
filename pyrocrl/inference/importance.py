"""The guide as an importance sampler: how far it is from the posterior, and the likelihood that it estimates."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyrocrl.inference.guides import RowGuide
from pyrocrl.io.arrays import as_matrix, as_tensor
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import chunk_rows, read
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import has_gaps

MIN_DRAWS = 25


class Draws(NamedTuple):
    """Draws ``z`` of the guide, ``(draws, rows, latent_dim)``, with log-densities ``(draws, rows)``.

    ``observed`` holds that of each observed site, and ``log_ratio`` is the prior's less the guide's.
    """

    z: Tensor
    observed: dict[str, Tensor]
    log_ratio: Tensor


@torch.no_grad()
def draw(model: LatentModel, guide: RowGuide, rows: Rows, given: dict[str, Tensor], num_draws: int) -> Draws:
    """For a chunk of rows. No penalty takes part: the densities are the programs' own conditionals."""
    x, env = read(rows.x), rows.env if "env" in rows.tensors else None
    posterior, prior = guide.z_dist(x, **given), model.prior(env, **rows.conditions)
    z = posterior.sample((num_draws,))
    parts = [
        (_likelihood(model, guide, part, x, given), prior.log_prob(part), posterior.log_prob(part))
        for part in z.split(
            min(chunk_rows(x.numel() * (1 + model.nuisance_dim * has_gaps(x))), max(1, 2**15 // len(x)))
        )
    ]
    likelihood, log_prior, log_guide = (torch.cat(part) for part in zip(*parts, strict=True))
    return Draws(z, {"x": likelihood}, log_prior.double() - log_guide)


def _likelihood(model: LatentModel, guide: RowGuide, z: Tensor, x: Tensor, given: dict[str, Tensor]) -> Tensor:
    """Any nuisance is integrated out, by one draw from its posterior. Under normal noise every draw gives the same."""
    if not model.nuisance_dim:
        return model.x_dist(z, x, **given).log_prob(x)
    posterior = guide.rest_dist(z, x, **given)
    rest = posterior.sample()
    prior = -(rest.square() + math.log(2 * math.pi)).sum(-1) / 2
    return model.x_dist(z, x, rest, **given).log_prob(x) + prior - posterior.log_prob(rest)


def log_mean_weight(log_weights: Tensor) -> Tensor:
    """The importance-sampled log-likelihood of each row, from ``(draws, rows)``."""
    return log_weights.logsumexp(0) - math.log(len(log_weights))


def resampled_log_mean(log_weights: Tensor, shares: Tensor) -> Tensor:
    """`log_mean_weight` under each row of ``shares``, which weigh the draws as in the Bayesian bootstrap."""
    peak = log_weights.amax(0)
    return (shares @ (log_weights - peak).exp()).log() + peak


def reliable_k(num_draws: int) -> float:
    """The largest Pareto k at which this many draws give a reliable estimate, as in ArviZ."""
    return min(0.7, 1 - 1 / math.log10(num_draws))


def pareto_k(log_weights: Any) -> np.ndarray:
    """The shape of the tail of each column's importance weights, ``(draws, rows)``, as in Vehtari et al. (JMLR 2024).

    Below ``1 - 1 / log10(draws)``, and 0.7 at most, the guide is close enough to that row's posterior for importance
    sampling to correct it.
    """
    values = as_tensor(as_matrix(log_weights, "log_weights", vector_is_column=True), float)
    if len(values) < MIN_DRAWS:
        raise ValueError(f"Pareto k needs at least {MIN_DRAWS} draws, got {len(values)}. Raise num_draws.")
    count = math.ceil(min(len(values) / 5, 3 * math.sqrt(len(values))))
    tails = (values.topk(count + 1, 0).values - values.amax(0)).clamp_min(-700).exp().T
    return np.array([_shape(tail[:-1] - tail[-1]) for tail in tails])


def _shape(excesses: Tensor) -> float:
    if (
        excesses[min(len(excesses) - 1, 3 * len(excesses) // 4 + 1)] < 1e-200
    ):  # the weights are all alike, or a few hold everything
        return math.inf if excesses[0] > 0.5 else -math.inf
    shape = fit_generalized_pareto(excesses)[0]
    return math.inf if math.isnan(shape) else shape
