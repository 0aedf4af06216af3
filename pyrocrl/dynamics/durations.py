"""How long visits last, and what covariates do to the switches, given the dynamics."""

import math

import torch
from scipy.stats import nbinom
from torch import Tensor

from pyrocrl.dynamics.steps import Steps, positions, visits
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.semi_markov import Chain
from pyrocrl.models.switching import MarkovSwitching

_STAGES = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16)
_MAX_TOTAL = 64
_MIN_VISITS = 5
# The evidence, in nats, that a regime needs for a law of its own.
_PRICE = 4.0
_MAX_STEPS = 40_000
_SWITCH_SCALE = 2.0


@torch.no_grad()
def fit_durations(prior: MarkovSwitching, steps: Steps) -> None:
    """Propose stages from the visits of the best path, and keep them if the exact likelihood gains."""
    steps = steps.some(_MAX_STEPS, 4000, prior.transitions.lags)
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
    steps = steps.some(_MAX_STEPS, 4000, prior.transitions.lags)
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
    return float(chain.smooth(evidence).log_likelihood.sum()) - _PRICE * sum(count > 1 for count in chain.stages)


def _likeliest_stages(path: Tensor, chain: Chain) -> tuple[int, ...]:
    """From the visits that a sequence does not cut. A few of them may be errors of the path."""
    starts, lengths = visits(path, chain.lengths)
    opens = positions(chain.lengths)[starts] == 0
    stages, most = [], _MAX_TOTAL // len(chain.matrix)
    for regime in range(len(chain.matrix)):
        seen = lengths[(path[starts] == regime) & ~opens & ~opens.roll(-1)].numpy()
        scores = {1: -math.inf}
        for count in _STAGES if len(seen) >= _MIN_VISITS else ():
            if count <= min(most, seen.mean()):
                mixed = 0.98 * duration_law(seen.mean(), count).pmf(seen) + 0.02 * duration_law(seen.mean(), 1).pmf(
                    seen
                )
                scores[count] = float(torch.tensor(mixed).log().sum()) - _PRICE * (count > 1)
        stages.append(max(scores, key=scores.__getitem__))
    return tuple(stages)
