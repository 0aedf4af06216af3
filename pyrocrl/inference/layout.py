"""Several sites of a row as one vector, whatever their supports."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrocrl.inference.objective import Sites


class Layout:
    """A row's values at continuous ``sites``, in three forms.

    *Columns* hold every value. *Free* coordinates drop the last entry of a simplex, and may lie outside the support.
    *Unconstrained* ones are Pyro's, and are as many as the free ones.
    """

    def __init__(self, sites: Sites) -> None:
        self.shapes = {name: site["value"].shape[1:] for name, site in sites.items()}
        self.simplex = {name: site["fn"].support is constraints.simplex for name, site in sites.items()}
        self.ends = {name: _ends(name, site, self.simplex[name]) for name, site in sites.items()}
        self.sizes = [shape.numel() - self.simplex[name] for name, shape in self.shapes.items()]
        self.dim = sum(self.sizes)
        self.maps = {
            name: biject_to(constraints.simplex if self.simplex[name] else interval(ends, *ends.isfinite().all(1)))
            for name, ends in self.ends.items()
        }

    @property
    def names(self) -> list[str]:
        """Each column's name: its site's, with its position if the site has several."""
        each = (
            [f"{name}{j}" for j in range(shape.numel())] if shape else [name] for name, shape in self.shapes.items()
        )
        return [name for names in each for name in names]

    @property
    def is_bounded(self) -> bool:
        return any(ends.isfinite().any() for ends in self.ends.values())

    def columns(self, values: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([values[name].reshape(-1, shape.numel()) for name, shape in self.shapes.items()], 1)

    def values(self, columns: Tensor) -> dict[str, Tensor]:
        parts = columns.split([shape.numel() for shape in self.shapes.values()], 1)
        return {name: part.reshape(-1, *shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def free(self, values: Mapping[str, Tensor]) -> Tensor:
        parts = zip(self.shapes, self.sizes, strict=True)
        return torch.cat([values[name].reshape(len(values[name]), -1)[:, :size] for name, size in parts], 1)

    def inside(self, free: Tensor, margin: Tensor | float) -> tuple[dict[str, Tensor], Tensor]:
        """The nearest values that keep a ``margin`` from the support's ends, and the squared distances to them."""
        values, gaps = {}, free.new_zeros(len(free))
        for (name, shape), part in zip(self.shapes.items(), free.split(self.sizes, 1), strict=True):
            part = torch.cat([part, 1 - part.sum(1, True)], 1) if self.simplex[name] else part
            low, high = self.ends[name].to(part)
            own = torch.as_tensor(margin).to(part).minimum((high - low) / 4)
            near = part.clamp(low + own, high - own)
            gaps = gaps + (part - part.clamp(low, high)).square().sum(1)
            values[name] = (near / near.sum(1, True) if self.simplex[name] else near).reshape(-1, *shape)
        return values, gaps

    def unconstrained(self, values: Mapping[str, Tensor]) -> Tensor:
        parts = [self.maps[name].inv(values[name].reshape(-1, shape.numel())) for name, shape in self.shapes.items()]
        return torch.cat(parts, 1)

    def constrained(self, raw: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Each site's values, and the log of how much the map expands volume in each row."""
        found = {}
        for (name, shape), part in zip(self.shapes.items(), raw.split(self.sizes, -1), strict=True):
            value = self.maps[name](part)
            volume = self.maps[name].log_abs_det_jacobian(part, value)
            found[name] = (value.reshape((*raw.shape[:-1], *shape)), volume if self.simplex[name] else volume.sum(-1))
        return found


def cell_support(law: Any) -> Any:
    """The support of one entry of a law's values."""
    support = getattr(law, "whole", law).support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def interval(ends: Tensor, has_low: Any, has_high: Any) -> Any:
    """The support between these ``ends``, ``(2, entries)``, of which either may be missing."""
    if has_low and has_high:
        return constraints.interval(*ends)
    if has_low or has_high:
        return constraints.greater_than(ends[0]) if has_low else constraints.less_than(ends[1])
    return constraints.real


def unconstrained_median(law: Any) -> Tensor:
    """Where a global latent with this prior starts."""
    return biject_to(law.support).inv(law.sample((201,))).nan_to_num().median(0).values.detach().clamp(-10, 10)


def _ends(name: str, site: Any, simplex: bool) -> Tensor:
    """The lower and upper end of each entry, ``(2, entries)``."""
    if len(site["fn"].batch_shape) > 1:
        raise ValueError(f"Site {name!r} has several batch axes. Make all but the rows' events, with .to_event().")
    support = constraints.positive if simplex else cell_support(site["fn"])
    if support is not constraints.real and not (hasattr(support, "lower_bound") or hasattr(support, "upper_bound")):
        raise ValueError(
            f"Site {name!r} has the support {support}. Give it a law on the line, an interval or a simplex."
        )
    ends = getattr(support, "lower_bound", -torch.inf), getattr(support, "upper_bound", torch.inf)
    return torch.stack([torch.as_tensor(end).detach().float().expand(site["value"].shape)[0].flatten() for end in ends])
