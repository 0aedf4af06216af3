"""The number of regimes, by held-out likelihood."""

import math
from dataclasses import replace

import pandas as pd
import torch

from pyrocrl.dynamics.fitting import Plan, fit_regimes
from pyrocrl.dynamics.steps import Steps, split_windows
from pyrocrl.models.switching import MarkovSwitching

MAX_REGIMES = 20
_MAX_STEPS = 40_000
# A gain below this many nats, for each dimension of a step, is what a spare regime earns by patching another's misfit.
_MIN_GAIN = 0.005
# The same for each step of a regime that holds under this share of them.
_MIN_RARE_GAIN, _RARE_SHARE = 0.05, 0.1


def choose_num_regimes(steps: Steps, plan: Plan) -> tuple[int, pd.DataFrame]:
    """Add regimes until two in a row bring no clear gain on held-out windows. Return the choice and its evidence."""
    training, held = split_windows(steps.lengths, max(100, 50 * plan.priors.block), plan.lags, 0.25, _MAX_STEPS // 2)
    fitting, scoring = steps.select(training[: _MAX_STEPS // training.shape[1]]), steps.select(held)
    size, plan = held.shape[1] - plan.lags, replace(plan, num_restarts=min(3, plan.num_restarts))
    scores, evidence, priors = {}, {}, {}
    chosen = least = 1 if steps.labels is None else int(steps.labels.max()) + 1
    for count in range(least, max(least, min(MAX_REGIMES, len(fitting) // 20)) + 1):
        prior, run = fit_regimes(fitting, count, plan)
        run.raise_if_interrupted()
        priors[count] = prior
        scores[count] = scoring.posterior(prior).log_likelihood / size
        gains = scores[count] - scores[chosen]
        error = float(torch.std(gains) / len(gains) ** 0.5) if len(gains) > 1 else 0.0
        evidence[count] = {"log_likelihood": float(scores[count].mean()), "gain": float(gains.mean()), "error": error}
        may_be_rare = count == chosen + 1 and not plan.resolution and gains.mean() > -2 * error
        if gains.mean() > max(2 * error, _MIN_GAIN * plan.dim) or (
            may_be_rare and _adds_rare(prior, priors[chosen], fitting, scoring)
        ):
            chosen = count
        elif count - chosen == 2:
            break
    return chosen, pd.DataFrame.from_dict(evidence, "index").rename_axis("num_regimes")


def _adds_rare(larger: MarkovSwitching, smaller: MarkovSwitching, *parts: Steps) -> bool:
    """A rare regime has too few held-out visits to be judged by them. So count all, and charge for its parameters."""
    posteriors = [part.posterior(larger) for part in parts]
    gains = torch.cat(
        [
            each.log_likelihood - part.posterior(smaller).log_likelihood
            for each, part in zip(posteriors, parts, strict=True)
        ]
    )
    use = torch.cat([each.smoothed for each in posteriors]).unflatten(0, (len(gains), -1)).sum(1)
    use, transitions = use[:, use.sum(0).argmin()], larger.transitions
    size, dim = float(use.sum()), transitions.dim
    price = dim * (transitions.base.shape[1] + (dim + 1) / 2) * math.log1p(size) / 2
    is_rare = size < _RARE_SHARE * sum(map(len, parts))
    return is_rare and float(gains[use > 1].sum()) - price > _MIN_RARE_GAIN * dim * size
