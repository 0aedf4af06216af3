"""A flow under which regimes with constant, normal noise explain the codes. That fixes a state up to an affine map."""

import torch
from torch import Tensor, nn

from pyrocrl.dynamics.fitting import WINDOW
from pyrocrl.dynamics.steps import Steps, split_windows
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.models.switching import MarkovSwitching


class _FlowLikelihood(nn.Module):
    def __init__(self, flow: Flow, prior: MarkovSwitching) -> None:
        super().__init__()
        self.flow, self.prior = flow, prior

    def forward(self, x: Tensor, scored: Tensor) -> dict[str, Tensor]:
        z, log_volume = self.flow(x)
        log_prob = self.prior(x.shape[1], scored[..., None], given_start=True).log_prob(z)
        return {"loss": -(log_prob.sum() + (log_volume * scored).sum()) / scored.sum().clamp_min(1)}


def fit_flow(flow: Flow, prior: MarkovSwitching, codes: Steps, max_steps: int, progress: bool) -> None:
    """Train ``flow`` and ``prior`` together, by maximum likelihood. The prior starts as a fit to the bent codes."""
    lags = prior.transitions.lags
    scored = codes.complete(lags)
    training, held = (
        Rows(x=codes.values[index], scored=scored[index] & (torch.arange(index.shape[1]) >= lags))
        for index in split_windows(codes.lengths, WINDOW, lags, 0.12, 8000)
    )
    schedule = Schedule(max_steps, batch_size=32, check_every=100, patience=2, tolerance=0.005)
    rates = [(list(flow.parameters()), 5e-3), (list(prior.parameters()), 2e-2)]
    run = train(_FlowLikelihood(flow, prior), rates, training, held, schedule, "Flow" if progress else None)
    run.raise_if_interrupted()
