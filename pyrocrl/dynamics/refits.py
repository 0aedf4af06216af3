"""Whether regimes are found again in other steps."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_FORM_GAIN
from pyrocrl.dynamics.fitting import SEARCH_STEPS, Found, candidate
from pyrocrl.dynamics.steps import windows


def regime_agreement(found: Found) -> Tensor:
    """Each regime's `matches` in the worse of two refits, on alternate stretches and from new starts.

    A new start that ends clearly lower than the fitted regimes do was only stuck, and gives way to them.
    """
    steps, plan = found.steps.some(SEARCH_STEPS, 1000, found.plan.lags), replace(found.plan, progress=False)
    index, ours, result = windows(steps.lengths, 100, plan.lags), steps.posterior(found.prior).smoothed, []
    for turn in range(2):
        half = steps.select(index[turn::2])
        fresh, warm = (candidate(half, found.num_regimes, plan, (turn,), earlier) for earlier in (None, found))
        stuck = fresh.state.bound < warm.state.bound - MIN_FORM_GAIN * plan.dim * len(half)
        result.append(matches(ours, steps.posterior((warm if stuck else fresh).prior).smoothed))
    return torch.minimum(*result)


def matches(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each of our regimes, its probability's highest correlation with that of one of theirs."""
    size = ours.shape[1]
    return torch.corrcoef(torch.cat([ours, theirs], 1).T)[:size, size:].nan_to_num().amax(1)
