"""A user's own Pyro program, made to own its parameters and to carry the signatures' penalties."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from pyrocrl.models.latent import Wrapper
from pyrocrl.models.likelihoods import make_scorable
from pyrocrl.models.penalties import add_penalties


class LooseParameters(nn.Module):
    """What a program creates with `pyro.param`, kept here so that it is trained and saved with no store."""

    def __init__(self) -> None:
        super().__init__()
        self.unconstrained, self.constraints = nn.ParameterList(), dict[str, Any]()

    def adopt(self, name: str, unconstrained: Tensor, constraint: Any) -> None:
        self.unconstrained.append(nn.Parameter(unconstrained.detach().clone()))
        self.constraints[name] = constraint

    def forward(self, name: str) -> Tensor:
        return transform_to(self.constraints[name])(self.unconstrained[list(self.constraints).index(name)])


class _Adapter(Messenger):
    """Serves loose parameters, and integrates missing cells out. Notes ``z`` as the program receives it."""

    def __init__(self, module: nn.Module, loose: LooseParameters) -> None:
        super().__init__()
        self.module, self.loose, self.z = module, loose, torch.empty(0)

    def _pyro_param(self, msg: Any) -> None:
        if msg["name"] in self.loose.constraints:
            msg["value"] = self.loose(msg["name"])

    def _pyro_post_param(self, msg: Any) -> None:
        if msg["name"] not in self.loose.constraints:
            leaf = msg["value"].unconstrained()
            if not any(leaf is parameter for parameter in self.module.parameters()):
                self.loose.adopt(msg["name"], leaf, msg["kwargs"].get("constraint", constraints.real))

    def _pyro_sample(self, msg: Any) -> None:
        make_scorable(msg)

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] == "z":
            self.z = msg["value"]


class OwnProgram(Wrapper):
    """Calls a user's ``module``, whose attributes it also shows."""

    _inner = "module"

    def __init__(self, module: nn.Module, loose: LooseParameters) -> None:
        super().__init__()
        self.module, self.loose = module, loose
        arguments = inspect.signature(module.forward).parameters.values()
        self.takes_env = any(each.name == "env" or each.kind is each.VAR_KEYWORD for each in arguments)

    def forward(self, x: Tensor, env: Tensor | None = None, **data: Tensor) -> Any:
        return self.run(x, env, data)[0]

    def run(self, x: Tensor, env: Tensor | None, data: Mapping[str, Tensor]) -> tuple[Any, Tensor]:
        """Return what the module does, and its ``z``."""
        labels = {"env": env} if env is not None and self.takes_env else {}
        # A `PyroModule` takes its values from any store that has its names, so each call gets an empty one.
        with (
            torch.device(x.device) if x.device.type != "cpu" else nullcontext(),
            pyro.get_param_store().scope(),
            poutine.block(hide_types=["param"]),
            _Adapter(self.module, self.loose) as seen,
        ):
            return self.module(x, **labels, **data), seen.z


class Units(nn.Module):
    """The shift and scale, with its sign, from each of the signatures' factors to that of a user's model."""

    def __init__(self, latent_dim: int) -> None:
        super().__init__()
        self.loc, self.log_scale = nn.Parameter(torch.zeros(latent_dim)), nn.Parameter(torch.zeros(latent_dim))
        self.sign = nn.Buffer(torch.ones(latent_dim))

    @property
    def scale(self) -> Tensor:
        return self.sign * self.log_scale.exp()

    def forward(self, z: Tensor) -> Tensor:
        return self.loc + self.scale * z

    def inverse(self, z: Tensor) -> Tensor:
        return (z - self.loc) / self.scale


class OwnModel(OwnProgram):
    """A user's model, then the signatures' ``penalties`` on its ``z``.

    It takes whatever `prepare` gives. The arrays that are ``unused`` serve only the guide.
    """

    def __init__(
        self, module: nn.Module, loose: LooseParameters, units: Units, penalties: nn.ModuleDict, unused: list[str]
    ) -> None:
        super().__init__(module, loose)
        self.units, self.penalties, self.unused = units, penalties, unused

    def forward(self, x: Tensor, env: Tensor | None = None, domain: Any = None, **data: Tensor) -> Any:
        result, z = self.run(x, env, {name: part for name, part in data.items() if name not in self.unused})
        add_penalties(self.penalties, self.units.inverse(z), env, domain, len(x))
        return result

    def without_penalties(self) -> "OwnModel":
        """The same process and parameters, without the signatures' factor statements."""
        return OwnModel(self.module, self.loose, self.units, nn.ModuleDict(), self.unused)
