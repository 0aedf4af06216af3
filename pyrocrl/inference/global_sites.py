"""The sites of a Pyro program that all rows share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor, distributions

Sites = Mapping[str, Any]

_ROW_PLATES = ("rows", "sequences")
_NORMALS = (distributions.Normal, distributions.MultivariateNormal, distributions.LowRankMultivariateNormal)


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
