"""How long visits last, and what covariates do to the switches, given the dynamics."""

import math

import numpy as np
import torch
from scipy.stats import nbinom
from torch import Tensor

from pyrocrl.dynamics.steps import CHECKED_STEPS, Steps, positions, visits
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.semi_markov import Chain
from pyrocrl.models.switching import MarkovSwitching

# Priors: the log-odds against a regime's having several stages, and the deviation of a covariate's weight.
_LOG_PRIOR_ODDS, _SWITCH_SCALE = 4.0, 2.0
# A budget: the stages of all regimes together. One regime may have a quarter of them.
_MAX_STAGES = 64


@torch.no_grad()
def fit_durations(prior: MarkovSwitching, steps: Steps) -> None:
    """Propose stages from the visits of the best path, and keep them if the exact likelihood gains."""
    steps = steps.some(CHECKED_STEPS, 4000, prior.transitions.lags)
    evidence, chain = steps.evidence(prior), steps.chain(prior)
    best = _score(chain, evidence)
    for _ in range(3 if len(chain.matrix) > 1 else 0):
        if (stages := _likeliest_stages(chain.viterbi(evidence), chain)) == tuple(chain.stages):
            break
        trial = Chain(chain.matrix, stages, chain.lengths)
        for _ in range(2):
            moves = trial.smooth(evidence).counts + chain.matrix
            trial = Chain(moves / moves.sum(1, keepdim=True), stages, chain.lengths)
        if (score := _score(trial, evidence)) <= best:
            break
        best, chain, prior.stages = score, trial, stages
        prior.logits.copy_(chain.matrix.log())


def fit_switches(prior: MarkovSwitching, steps: Steps) -> None:
    """The chain and the covariates' weights in it, at their posterior mode."""
    steps = steps.some(CHECKED_STEPS, 4000, prior.transitions.lags)
    if (covariates := steps.covariates) is None or (size := len(prior.logits)) == 1:
        return
    evidence, chain = steps.evidence(prior), steps.chain(prior)

    def loss(point: Tensor) -> Tensor:
        logits, weight = point[:size], point[size:]
        tilted = Chain(logits.softmax(1), chain.stages, chain.lengths, covariates.double() @ weight)
        log_prior = logits.log_softmax(1).sum() / size - weight.square().sum() / (2 * _SWITCH_SCALE**2)
        return -(tilted.log_marginal(evidence.double() - evidence.amax(1, keepdim=True)).sum() + log_prior)

    with torch.enable_grad():
        point = minimize(loss, torch.cat([prior.logits, prior.switch_weight]).double(), 40, tolerance=0.1)[0]
    prior.logits.data.copy_(point[:size])
    prior.switch_weight.data.copy_(point[size:])


def duration_law(mean: float, stages: int) -> nbinom:
    return nbinom(stages, min(1, max(stages / mean, 1e-12)), loc=stages)


def _score(chain: Chain, evidence: Tensor) -> float:
    return float(chain.smooth(evidence).log_likelihood.sum()) - _LOG_PRIOR_ODDS * sum(n > 1 for n in chain.stages)


def _likeliest_stages(path: Tensor, chain: Chain) -> tuple[int, ...]:
    """From the visits that a sequence does not cut. One in fifty may be an error of the path."""
    starts, lengths = visits(path, chain.lengths)
    opens = positions(chain.lengths)[starts] == 0
    stages, most = [], _MAX_STAGES // max(4, len(chain.matrix))
    for regime in range(len(chain.matrix)):
        seen = lengths[(path[starts] == regime) & ~opens & ~opens.roll(-1)].numpy()
        scores = {1: -math.inf}
        for count in range(1, 1 + int(min(most, seen.mean()))) if len(seen) >= 5 else ():
            own, geometric = (duration_law(seen.mean(), each).pmf(seen) for each in (count, 1))
            scores[count] = np.log(0.98 * own + 0.02 * geometric).sum() - _LOG_PRIOR_ODDS * (count > 1)
        stages.append(max(scores, key=scores.__getitem__))
    return tuple(stages)
