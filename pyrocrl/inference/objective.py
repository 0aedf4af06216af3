"""The penalised ELBO of a model and guide, term by term, with the sites that all rows share counted once."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, distributions, nn

from pyrocrl.inference.isolation import bookmark

Sites = Mapping[str, Any]

_EVALUATION_PAIRS = 4
_ROW_PLATES = ("rows", "sequences")
_NORMALS = (distributions.Normal, distributions.MultivariateNormal, distributions.LowRankMultivariateNormal)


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
        model, guide = samples(poutine.trace(replayed).get_trace(x, **context)), samples(guide_trace)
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


def samples(trace: poutine.Trace) -> Sites:
    """A trace's sample statements, without those of its plates."""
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


def row_plates(sites: Iterable[Any], x: Tensor) -> dict[str, Any]:
    """The plates over the rows of batch ``x``, by name."""
    stacks = [(site, [plate for plate in site["cond_indep_stack"] if plate.vectorized]) for site in sites]
    plates = {plate.name: plate for _, stack in stacks for plate in stack}
    named = {name: plate for name, plate in plates.items() if name in _ROW_PLATES}
    fitting = {name: plate for name, plate in plates.items() if plate.size == len(x)}
    if not named and len(x) not in x.shape[1:]:
        return fitting
    # A plate over columns may have the batch's size by chance. Rows are the first axis of what is observed.
    first = {min(stack, key=lambda plate: plate.dim).name for site, stack in stacks if stack and site["is_observed"]}
    return named | {name: plate for name, plate in fitting.items() if name in first}


def global_names(model: Sites, guide: Sites, plates: Mapping[str, Any], batch: Mapping[str, Tensor]) -> set[str]:
    """The sites in none of the row ``plates``. Of a site that both programs have, the model decides."""

    def has_rows(site: Any) -> bool:
        if any(site["value"] is tensor for tensor in batch.values()):
            return True
        if not plates:  # a program may do without them, and then only shapes can tell
            return bool(site["value"].shape[:1] == batch["x"].shape[:1])
        return any(plate.name in plates for plate in site["cond_indep_stack"])

    return {name for name, site in {**guide, **model}.items() if not has_rows(site)}


@torch.no_grad()
def sums_over_rows(
    name: str, program: Callable[..., Any], sites: Sites, plates: Mapping[str, Any], batch: Mapping[str, Tensor]
) -> bool:
    """Whether the factor statement ``name`` doubles when the program is given every row of the batch twice.

    ``sites`` are those of its run on ``batch``, and the second run keeps their latent values.
    """
    shared = global_names(sites, {}, plates, batch)

    def twice(site: Any) -> Tensor:
        axes = [plate.dim - site["fn"].event_dim for plate in site["cond_indep_stack"] if plate.name in plates]
        return torch.cat([site["value"]] * 2, axes[0] if axes else 0)

    latents = {key: site for key, site in sites.items() if not site["is_observed"]}
    values = {key: site["value"] if key in shared else twice(site) for key, site in latents.items()}
    doubled = {key: torch.cat([part, part]) for key, part in batch.items()}
    again: Any = poutine.trace(poutine.condition(program, values)).get_trace(doubled.pop("x"), **doubled).nodes[name]
    first, second = (site["fn"].log_factor.sum() for site in (sites[name], again))
    return bool((second - 2 * first).abs() < (second - first).abs())


class Antithetic(Messenger):
    """Reflect the draws at the named sites about their mean, where the law is a normal or a transformed one."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__()
        self.names = set(names)

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.names and msg["value"] is None:
            msg["value"] = _reflected_draw(msg["fn"])


def _reflected_draw(law: Any) -> Tensor:
    if isinstance(law, distributions.Independent):
        return _reflected_draw(law.base_dist)
    if isinstance(law, distributions.TransformedDistribution):
        return distributions.ComposeTransform(law.transforms)(_reflected_draw(law.base_dist))
    return 2 * law.mean - law.rsample() if isinstance(law, _NORMALS) else law.rsample()
