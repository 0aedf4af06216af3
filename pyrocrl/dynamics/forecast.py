"""Sequences simulated onwards."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pyrocrl.dynamics.chain import chain_draws
from pyrocrl.dynamics.fit import SequenceFit
from pyrocrl.dynamics.steps import Steps
from pyrocrl.geometry.semi_markov import owners
from pyrocrl.io.arrays import as_matrix, listing


class Forecast(NamedTuple):
    """The coming steps, ``(steps, ...)`` in the data's units, and the probability of each regime at each."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    regimes: np.ndarray


@torch.no_grad()
def forecasts(
    fit: SequenceFit, states: Steps, steps: int, level: float, num_samples: int, covariates: Any
) -> list[Forecast]:
    """Without coming ``covariates``, each sequence keeps its last ones."""
    prior, results, lags = fit.prior, [], fit.plan.lags
    coming, member = _read_coming(fit, covariates, steps, len(states.lengths)), owners(prior.stage_counts)
    laws = states.chain(fit.finder).last_stages(states.evidence(fit.finder))
    if laws.shape[1] < len(member):  # the segmenter of an earlier format knows nothing of stages
        laws = laws[:, member] / member.bincount()[member]
    matrices = chain_draws(fit.record, num_samples).values.get("transition")
    ends = states.lengths.cumsum(0).tolist()
    for end, length, law, given in zip(ends, states.lengths.tolist(), laws, coming, strict=True):
        last = (end - 1 - torch.arange(lags)).clamp_min(end - length)
        past, doubt = (part[last].flatten() for part in (states.values, states.doubt))
        past, stage = (
            past + doubt.sqrt() * torch.randn(num_samples, len(past)),
            torch.multinomial(law, num_samples, True),
        )
        if given is None and states.covariates is not None:
            given = states.covariates[end - 1].expand(steps, -1)
        paths = prior.extend(past, member[stage], steps, matrices, stage=stage, covariates=given).states
        summaries = [
            [draws.mean(0), *np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)]
            for draws in map(fit.emit, states.as_read(paths, end - 1).unbind(1))
        ]
        mean, low, high = np.swapaxes(summaries, 0, 1)
        results.append(Forecast(mean, low, high, prior.over(torch.tensor([steps]), given).onwards(law).numpy()))
    return results


def _read_coming(fit: SequenceFit, covariates: Any, steps: int, count: int) -> list[Any]:
    if covariates is None:
        return [None] * count
    if not (names := list(fit.layout.covariates)):
        raise ValueError("The model was fitted without covariates. Leave them out, or set the option and fit again.")
    parts = covariates if isinstance(covariates, list) and np.ndim(covariates[0]) == 2 else [covariates] * count
    parts = [part[names] if isinstance(part, pd.DataFrame) and {*names} <= {*part} else part for part in parts]
    parts = [as_matrix(part, "covariates", vector_is_column=True) for part in parts]
    if len(parts) != count or any(part.shape != (steps, len(names)) for part in parts):
        raise ValueError(
            f"covariates must have shape ({steps}, {len(names)}), for the coming steps and {listing(names)}, or be a "
            f"list of {count} such tables, one for each sequence."
        )
    return [torch.from_numpy(fit.layout.standardize(part)).float() for part in parts]
