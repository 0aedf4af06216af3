"""The guide of a user's own model: the signatures' posterior of each row, and a normal one for the global latents."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from copy import copy
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import biject_to, constraints

from pyrocrl.inference.guides import RowGuide
from pyrocrl.inference.layout import interval, unconstrained_median
from pyrocrl.inference.objective import Sites
from pyrocrl.models.decoders import perceptron
from pyrocrl.models.own import OwnProgram, Units

# The smallest sites get one full covariance, up to this many numbers in all. The others get a variance for each.
_MAX_DENSE = 200


class LocalGuide(nn.Module):
    """The built-in posterior of each row in the ``units`` of the user's model, moved and rescaled by a network.

    That network works in posterior standard deviations. A prior that is wrong about the factors' correlation can
    therefore shrink them as it should, but cannot turn them away from what the signatures found. ``ends`` are
    those of the factors' support.
    """

    def __init__(self, builtin: RowGuide, units: Units, ends: Tensor, num_columns: int) -> None:
        super().__init__()
        dim, self.units, self._builtin = len(units.loc), units, (builtin,)  # in a tuple, so that it is not trained
        self.correction = perceptron(num_columns + dim, 64, 2 * dim)
        self.sides = ends.isfinite().all(1).tolist()
        self.ends = nn.Buffer(ends.clamp(-1e30, 1e30))

    @torch.no_grad()
    def code(self, x: Tensor, given: dict[str, Tensor]) -> Tensor:
        """The built-in posterior, ``(rows, 1 + latent_dim, latent_dim)``: its mean, then its Cholesky factor."""
        guide = self._builtin[0].eval()
        mean, scale_tril = guide.posterior(x, given)
        triangle = torch.linalg.qr(scale_tril.mT @ guide.frame.weight).R.mT
        return torch.cat([guide.frame(mean)[:, None], triangle * triangle.diagonal(dim1=1, dim2=2).sign()[:, None]], 1)

    def moments(self, x: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, which keeps clear of the ends of the support, and the Cholesky factor of the covariance."""
        shift, stretch = self.correction(torch.cat([x.nan_to_num(), code[:, 0]], 1).asinh()).chunk(2, -1)
        mean, scale = self.units(code[:, 0] + (code[:, 1:] @ shift[..., None])[..., 0]), self.units.scale
        scale_tril = scale[:, None] * code[:, 1:] * (scale.sign() * (3 * torch.tanh(stretch / 3)).exp())[:, None]
        margin = torch.minimum(scale_tril.detach().norm(dim=2), self.ends.diff(dim=0) / 4)
        return mean.clamp(self.ends[0] + margin, self.ends[1] - margin), scale_tril

    def z_dist(self, x: Tensor, code: Tensor) -> Any:
        mean, scale_tril = self.moments(x, code)
        if not any(self.sides):
            return dist.MultivariateNormal(mean, scale_tril=scale_tril)
        onto = biject_to(interval(self.ends, *self.sides))
        free = onto.inv(mean)
        slope = onto.log_abs_det_jacobian(free, mean).exp()
        return dist.TransformedDistribution(
            dist.MultivariateNormal(free, scale_tril=scale_tril / slope[..., None]), onto
        )

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", self.z_dist(x, code))


class GlobalGuide(nn.Module):
    """A normal posterior for the model's global latents ``sites``, on their unconstrained scales."""

    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self.sites, starts = dict[str, Any](), []
        for name, site in sorted(sites.items(), key=lambda entry: entry[1]["value"].numel()):
            law, plates = site["fn"], [(p.name, p.size, p.dim) for p in site["cond_indep_stack"] if p.vectorized]
            start = unconstrained_median(law)
            self.sites[name] = (law.support, start.shape, law.event_dim, plates)
            starts.append(start.flatten())
        self.sizes = [len(start) for start in starts]
        dense = max([0, *(int(total) for total in torch.tensor(self.sizes).cumsum(0) if total <= _MAX_DENSE)])
        self.loc = nn.Parameter(torch.cat([torch.zeros(0), *starts]).float())
        self.log_scale = nn.Parameter(torch.full_like(self.loc, -4.0))
        self.shear = nn.Parameter(torch.zeros(dense, dense))

    def forward(self) -> None:
        if not self.sites:
            return
        dense, scale, parts = len(self.shear), self.log_scale.exp(), []
        if dense:
            scale_tril = scale[:dense, None] * (self.shear.tril(-1) + torch.eye(dense).to(scale))
            parts.append(self._draw("dense", dist.MultivariateNormal(self.loc[:dense], scale_tril=scale_tril)))
        if dense < len(scale):
            parts.append(self._draw("diagonal", dist.Normal(self.loc[dense:], scale[dense:]).to_event(1)))
        frames = {frame for *_, stack in self.sites.values() for frame in stack}
        plates = {name: pyro.plate(name, size, dim=dim) for name, size, dim in sorted(frames)}
        for (name, (support, shape, event_dim, stack)), part in zip(
            self.sites.items(), torch.cat(parts, -1).split(self.sizes, -1), strict=True
        ):
            # Particles lie on an axis to the left of the plates, and the site's own shape takes the plates' axes.
            onto, plate_axes = biject_to(_on_device_of(part, support)), max([0, *(-dim for *_, dim in stack)])
            free = part.reshape((*part.shape[: max(0, part.dim() - 1 - plate_axes)], *shape))
            value = onto(free)
            volume = onto.log_abs_det_jacobian(free, value)
            volume = dist.util.sum_rightmost(volume, volume.dim() - value.dim() + event_dim)
            with ExitStack() as inside:
                for plate, *_ in stack:
                    inside.enter_context(plates[plate])
                pyro.sample(name, dist.Delta(value, -volume, event_dim))

    def _draw(self, name: str, law: Any) -> Tensor:
        return pyro.sample(f"_{name}_globals", law, infer={"is_auxiliary": True})


def _on_device_of(value: Tensor, support: Any) -> Any:
    """A support with its bounds, which are no part of a module's state, beside the ``value``."""
    moved = copy(support)
    for name, each in vars(support).items():
        if isinstance(each, Tensor | constraints.Constraint):
            setattr(moved, name, each.to(value.device) if isinstance(each, Tensor) else _on_device_of(value, each))
    return moved


class OwnGuide(nn.Module):
    """The guide that the user has ``given``, if any, and ours for the sites that it lacks.

    While ``starting``, ours serves ``z`` even if theirs has it. The arrays that are ``unused`` are not shown to theirs.
    """

    def __init__(
        self, given: OwnProgram | None, local: LocalGuide, shared: GlobalGuide, has_z: bool, unused: list[str]
    ) -> None:
        super().__init__()
        self.given, self.local, self.shared = given, local, shared
        self.has_z, self.unused, self.starting = has_z, unused, False

    def forward(
        self, x: Tensor, env: Tensor | None = None, domain: Any = None, code: Tensor | None = None, **data: Tensor
    ) -> None:
        self.shared()
        ours = self.starting or not self.has_z
        if self.given is not None:
            with poutine.block(hide=["z", "rows"]) if ours else nullcontext():
                self.given(x, env, **{name: part for name, part in data.items() if name not in self.unused})
        if ours:
            self.local(x, self.code(x, data) if code is None else code)

    def code(self, x: Tensor, data: Mapping[str, Tensor]) -> Tensor:
        return self.local.code(
            x, {name: data[name] for name in ("covariates", "size") if name in data and name in self.unused}
        )
