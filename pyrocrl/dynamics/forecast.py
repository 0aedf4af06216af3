"""Sequences simulated onwards."""

from typing import NamedTuple

import numpy as np
import torch

from pyrocrl.dynamics.chain import chain_draws
from pyrocrl.dynamics.fit import SequenceFit
from pyrocrl.dynamics.steps import Steps


class Forecast(NamedTuple):
    """The coming steps, ``(steps, ...)`` in the data's units, and the probability of each regime at each."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    regimes: np.ndarray


@torch.no_grad()
def forecasts(fit: SequenceFit, states: Steps, steps: int, level: float, num_samples: int) -> list[Forecast]:
    prior, results = fit.prior, []
    filtered, matrix = states.posterior(prior).filtered, prior.chain()[0].numpy()
    matrices = chain_draws(fit.record, num_samples).values.get("transition")
    for end in states.lengths.cumsum(0).tolist():
        last = slice(end - prior.transitions.lags, end)
        past, doubt = (part[last].flip(0).flatten() for part in (states.values, states.doubt))
        past = past + doubt.sqrt() * torch.randn(num_samples, len(past))
        paths = prior.extend(past, torch.multinomial(filtered[end - 1], num_samples, True), steps, matrices).states
        summaries, regimes = [], [filtered[end - 1].numpy()]
        for draws in map(fit.emit, paths.unbind(1)):
            summaries.append([draws.mean(0), *np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)])
            regimes.append(regimes[-1] @ matrix)
        mean, low, high = np.swapaxes(summaries, 0, 1)
        results.append(Forecast(mean, low, high, np.array(regimes[1:])))
    return results
