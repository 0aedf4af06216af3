"""What a step is worth as evidence for its regime, where no law of a step is right.

A right law's log-likelihood ratio has a variance of twice its mean. Real steps repeat the same misfit for long
stretches, so the long-run variance is larger, and the likelihood is tempered by that ratio (Pauli, Racugno and
Ventura, 2011). The chain's own durations then say what a switch costs.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pyrocrl.dynamics.em import by_stretch
from pyrocrl.dynamics.steps import CHECKED_STEPS, Steps
from pyrocrl.inference.choose import choose
from pyrocrl.inference.dependence import design_effects
from pyrocrl.io.rows import Rows
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.models.windows import WindowSwitching

# A least effect: the share of the steps that a lower temperature must put back in their regime.
_LEAST_GAIN = 0.005


@torch.no_grad()
def temperatures(prior: MarkovSwitching, summary: MarkovSwitching, steps: Steps) -> tuple[float, float]:
    """Those of the dynamics and of the ``summary``, from ``steps`` that are labelled with the stays found.

    The second is halved for as long as the model would lose stays that it was fitted to. Windows count by their hop.
    """
    steps = steps.some(CHECKED_STEPS, 4000, prior.transitions.lags)
    path, steps = steps.labels, replace(steps, labels=None)
    assert path is not None
    first = _overcount(dynamics := steps.evidence(prior), path)
    if isinstance(summary, WindowSwitching):
        return first, 1.0
    levels = steps.evidence(summary)
    trials = [_overcount(levels, path) / 2**power for power in range(6)]
    paths = [steps.chain(prior).viterbi(dynamics / first + levels / trial) for trial in trials]
    return first, trials[choose(by_stretch([(each == path).float() for each in paths]), _LEAST_GAIN)]


def _overcount(evidence: Tensor, path: Tensor) -> float:
    """The median over regimes, each against its likeliest rival."""
    ratios = [torch.tensor(1.0).double()]
    for regime in (path.bincount() > 10).nonzero()[:, 0] if evidence.shape[1] > 1 else ():
        gaps = (evidence[:, [regime]] - evidence)[path == regime].double()
        gap = gaps[:, [gaps.mean(0).index_fill(0, regime, torch.inf).argmin()]]
        ratios.append(design_effects(gap, Rows(x=gap)).effects[0, 0] * gap.var() / (2 * gap.mean()).clamp_min(1e-6))
    return max(1.0, float(torch.stack(ratios[1:] or ratios).quantile(0.5)))
