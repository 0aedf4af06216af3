"""The penalised ELBO of a model and guide, term by term."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyrocrl.inference.global_sites import Antithetic, Sites, global_names, row_plates, sums_over_rows
from pyrocrl.inference.isolation import bookmark

_EVALUATION_PAIRS = 4


class _Draw(NamedTuple):
    """``entropies`` has the negative log-density, per element, of each global latent that the guide draws at random."""

    terms: dict[str, Tensor]
    entropies: dict[str, Tensor]


class PenalizedELBO(nn.Module):
    """A reparameterised estimate of the loss that `pyro.infer.Trace_ELBO` computes, for each row.

    Calling it returns ``"loss"``, ``"elbo"`` and one entry for each factor statement, with
    ``loss = -elbo + the sum of those entries``. Pyro's own ELBO would count the penalties as likelihood.

    Sites in the plate over rows are divided by the batch size. That plate is named ``"rows"`` or ``"sequences"``, or
    has the size ``len(x)``. Other sites are global, and are divided by ``num_rows``. So is a factor statement outside
    the plate, unless it grows with the batch, as a sum over rows and `pyrocrl.models.penalty_factor` do. The estimate
    is one draw; with global latents it is an antithetic pair, and four pairs in evaluation mode.

    Parameters
    ----------
    model, guide
        Pyro programs, as modules that take a batch ``x`` and the call's keywords. ``code`` goes to the guide alone,
        which must draw every latent site by reparameterisation.
    num_rows
        The number of rows that the batches come from, which `train` sets. By default the batch is all of them.

    Attributes
    ----------
    entropies
        The last call's estimate of the guide's entropy, per element, at each global latent that is not a point mass.

    Examples
    --------
    >>> from pyrocrl.models import Frame, LatentModel, MixturePrior, MLPDecoder, NormalLikelihood, SupportPenalty
    >>> frame, penalties = Frame(2), {"support": SupportPenalty(10.0)}
    >>> model = LatentModel(MixturePrior(2), frame, MLPDecoder(2, 10), NormalLikelihood(10), penalties)
    >>> guide = crl.inference.AmortizedGuide(crl.inference.Encoder(10, 2), frame)
    >>> list(crl.inference.PenalizedELBO(model, guide)(torch.randn(64, 10)))
    ['loss', 'elbo', 'support']
    """

    num_rows: int | None = None
    entropies: tuple[float, ...] = ()

    def __init__(self, model: nn.Module, guide: nn.Module, *, num_rows: int | None = None) -> None:
        super().__init__()
        if num_rows is not None and num_rows < 1:
            raise ValueError(f"num_rows must be at least 1, got {num_rows!r}. Pass the number of training rows.")
        self.model, self.guide, self.num_rows = model, guide, num_rows
        self._sums_rows: dict[str, bool] = {}

    def forward(self, x: Tensor, **context: Tensor) -> dict[str, Tensor]:
        draws: list[_Draw] = []
        for _ in range(1 if self.training else _EVALUATION_PAIRS):
            rewind = bookmark(x.device)
            draws.append(first := self._draw(x, context))
            if not first.entropies:
                return first.terms
            # A batch's error in a global's mean swamps the gradient of its scale by about sqrt(num_rows / len(x)).
            # That error is odd in the draw, so it cancels in a pair that shares all other random numbers.
            rewind()
            with Antithetic(first.entropies):
                draws.append(self._draw(x, context))
        self.entropies = tuple(map(float, _mean(draw.entropies for draw in draws).values()))
        return _mean(draw.terms for draw in draws)

    def _draw(self, x: Tensor, context: dict[str, Tensor]) -> _Draw:
        guide_trace = poutine.trace(self.guide).get_trace(x, **context)
        whole_batch = {"x": x, **context}
        context = {name: part for name, part in context.items() if name != "code"}  # that is for the guide alone
        replayed: Callable[..., Any] = poutine.replay(self.model, trace=guide_trace)
        model, guide = _samples(poutine.trace(replayed).get_trace(x, **context)), _samples(guide_trace)
        _check_guide(model, guide)
        plates = row_plates([*model.values(), *guide.values()], x)
        shared = global_names(model, guide, plates, {"x": x, **context})
        # A plate that subsamples has already scaled its rows up to the whole data set.
        scaled = any(plate.full_size not in (None, plate.size) for plate in plates.values())
        num_rows = len(x) if scaled or self.num_rows is None else self.num_rows
        if num_rows != len(x):
            shared -= self._row_sums(self.model, model, shared, plates, {"x": x, **context})
            shared -= self._row_sums(self.guide, guide, shared, plates, whole_batch)
        elbo, penalties, entropies = torch.zeros((), device=x.device), {}, {}
        for sign, sites in ((1, model), (-1, guide)):
            for name, site in sites.items():
                log_prob = site["fn"].log_prob(site["value"])
                total = dist.util.scale_and_mask(log_prob, site["scale"], site["mask"]).sum()
                per_row = total * (sign / (num_rows if name in shared else len(x)))
                if isinstance(site["fn"], dist.Unit):
                    penalties[name] = -per_row
                    continue
                elbo = elbo + per_row
                if sign < 0 and name in shared and not _is_point_mass(site["fn"]):
                    entropies[name] = -log_prob.detach().sum() / max(1, site["value"].numel())
        return _Draw({"loss": sum(penalties.values(), -elbo), "elbo": elbo, **penalties}, entropies)

    def _row_sums(
        self, program: nn.Module, sites: Sites, shared: set[str], plates: dict[str, Any], batch: dict[str, Tensor]
    ) -> set[str]:
        """The factor statements among the ``shared`` sites that grow with the batch. Each is tested once."""
        factors = {name: site for name, site in sites.items() if name in shared and isinstance(site["fn"], dist.Unit)}
        for name, site in factors.items():
            if site["infer"].get("sums_rows"):
                self._sums_rows[name] = True
            elif name not in self._sums_rows and site["fn"].log_factor.any():  # twice 0 would tell nothing
                rewind = bookmark(batch["x"].device)
                self._sums_rows[name] = sums_over_rows(name, program, sites, plates, batch)
                rewind()
        return {name for name in factors if self._sums_rows.get(name)}


def _samples(trace: poutine.Trace) -> Sites:
    sites: Sites = trace.nodes
    return {name: site for name, site in sites.items() if site["type"] == "sample" and not site_is_subsample(site)}


def _check_guide(model: Sites, guide: Sites) -> None:
    for name, site in model.items():
        if not site["is_observed"] and name not in guide:
            raise ValueError(f"The guide has no site for the model's latent {name!r}. Sample it in the guide.")
    for name, site in guide.items():
        if not site["is_observed"] and not site["fn"].has_rsample:
            raise ValueError(f"The guide's site {name!r} is not reparameterised. Train it with pyro.infer.SVI.")


def _is_point_mass(law: Any) -> bool:
    return _is_point_mass(law.base_dist) if hasattr(law, "base_dist") else isinstance(law, dist.Delta)


def _mean(draws: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    first, *rest = draws
    return {name: sum((other[name] for other in rest), value) / (1 + len(rest)) for name, value in first.items()}
