"""The `Fit` of a program and its guide. It keeps its own values of their parameters, apart from Pyro's store."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn

from pyrocrl.inference.isolation import seeded
from pyrocrl.inference.program import Program, mean_of, recorded_parameters
from pyrocrl.inference.program_fit import ProgramFit
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.programs.guide import AutoEncoder
from pyrocrl.programs.parameters import KeptParameters


class Active(nn.Module):
    """Calls a ``program`` with a fit's values of its parameters, and shows its attributes."""

    def __init__(self, program: Callable[..., Any], fit: "KeptFit") -> None:
        super().__init__()
        self._held = (program, fit)  # in a tuple, so that neither is part of the state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return self._held[0] if name == "module" else getattr(self._held[0], name)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._held[1].active(), poutine.block(hide_types=["param"]):
            return self._held[0](x, *args, **kwargs)


class KeptFit(ProgramFit):
    """The parameters start at the values that they have now.

    Unless the model ``is_copy``, its modules are the user's own objects, and hold the fit's values only for a call.
    """

    def __init__(
        self, spec: DataSpec, program: Program, guide: Callable[..., Any], label: str | None, is_copy: bool
    ) -> None:
        super().__init__(spec, program, guide, label)
        self.model, self.guide = Active(program.model, self), Active(guide, self)
        guided = list[Tensor]()
        if not isinstance(guide, AutoEncoder):
            with recorded_parameters(guide) as (guided, _):
                program.run(program.first_part(program.arrays), program=guide)
        self.values = KeptParameters(list({id(each): each for each in (*program.tensors, *guided)}.values()), is_copy)

    def active(self) -> AbstractContextManager[None]:
        return self.values.active()

    def sample_globals(self, x: Tensor, **arrays: Tensor) -> None:
        if isinstance(self.encoder, AutoEncoder):
            self.encoder.shared()
        else:
            self.encoder(x, **arrays)

    @property
    def weights(self) -> nn.ModuleDict:
        own = {"guide": self.encoder} if isinstance(self.encoder, AutoEncoder) else {}
        return nn.ModuleDict({"program": self.values, **own})

    @torch.no_grad()
    def with_codes(self, rows: Rows) -> Rows:
        return rows.having(code=rows.mapped(lambda part: self._encode(self.arrays(part))))

    def factors(self, rows: Rows) -> Tensor:
        return rows.code

    def _encode(self, arrays: Mapping[str, Tensor]) -> Tensor:
        if isinstance(self.encoder, AutoEncoder):
            return self.encoder.mean(arrays["x"], **{name: each for name, each in arrays.items() if name != "x"})
        layout = self.program.factors
        with self.active(), seeded(0):
            runs = [
                self.program.read(
                    arrays, {}, lambda sites: {name: mean_of(sites[name]["fn"]) for name in layout.shapes}, self.encoder
                )
                for _ in range(16)  # a site's mean may depend on the draws before it
            ]
        return torch.stack([layout.columns(run) for run in runs]).mean(0)
