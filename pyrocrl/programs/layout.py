"""Several sites of a row as one vector, whatever their supports."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrocrl.inference.contract import Sites, bounds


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
        self.maps = {name: biject_to(_support(self.ends[name], self.simplex[name])) for name in sites}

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


def _ends(name: str, site: Any, simplex: bool) -> Tensor:
    """The lower and upper end of each entry, ``(2, entries)``."""
    support, value = site["fn"].support, site["value"]
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    low, high = (0.0, None) if simplex else bounds(site)
    if low is None and high is None and support is not constraints.real:
        raise ValueError(
            f"Site {name!r} has the support {support}. Give it a law on the line, an interval or a simplex."
        )
    ends = [torch.as_tensor(free if end is None else end) for end, free in ((low, -torch.inf), (high, torch.inf))]
    return torch.stack([end.detach().float().expand(value.shape)[0].flatten() for end in ends])


def _support(ends: Tensor, simplex: bool) -> Any:
    low, high = ends.isfinite().all(1)
    if simplex or not (low or high):
        return constraints.simplex if simplex else constraints.real
    if low and high:
        return constraints.interval(*ends)
    return constraints.greater_than(ends[0]) if low else constraints.less_than(ends[1])
