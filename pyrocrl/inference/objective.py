"""The penalised ELBO of a model and guide, term by term."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn


class PenalizedELBO(nn.Module):
    """One reparameterised draw of the loss that `pyro.infer.Trace_ELBO` computes, divided by the batch size.

    Calling it returns ``"loss"``, ``"elbo"`` and one entry for each factor statement, with
    ``loss = -elbo + the sum of those entries``. Pyro's own ELBO would count the penalties as likelihood.
    """

    def __init__(self, model: nn.Module, guide: nn.Module) -> None:
        super().__init__()
        self.model, self.guide = model, guide

    def forward(self, x: Tensor, **context: Tensor) -> dict[str, Tensor]:
        guide_trace = poutine.trace(self.guide).get_trace(x, **context)
        context.pop("code", None)  # for the guide alone
        replayed: Callable[..., Any] = poutine.replay(self.model, trace=guide_trace)
        model_trace = poutine.trace(replayed).get_trace(x, **context)
        elbo, penalties = torch.zeros((), device=x.device), {}
        for sign, trace in ((1, model_trace), (-1, guide_trace)):
            site: Any
            for name, site in trace.nodes.items():
                if site["type"] != "sample" or site_is_subsample(site):
                    continue
                if not site["is_observed"] and name not in guide_trace:
                    raise ValueError(f"The guide has no site for the model's latent {name!r}. Sample it in the guide.")
                if not site["is_observed"] and sign < 0 and not site["fn"].has_rsample:
                    raise ValueError(f"The guide's site {name!r} is not reparameterised. Train it with pyro.infer.SVI.")
                log_prob = dist.util.scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])
                term = log_prob.sum() * (sign / len(x))
                if isinstance(site["fn"], dist.Unit):
                    penalties[name] = -term
                else:
                    elbo = elbo + term
        return {"loss": sum(penalties.values(), -elbo), "elbo": elbo, **penalties}
