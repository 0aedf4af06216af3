"""The `Fit` of a program and its guide. It keeps its own values of their parameters, apart from Pyro's store."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn

from pyrocrl.inference.contract import Sites
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.importance import Draws
from pyrocrl.inference.isolation import seeded
from pyrocrl.inference.own_fit import mean_of
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.programs.guide import AutoEncoder
from pyrocrl.programs.parameters import KeptParameters
from pyrocrl.programs.program import Arrays, Program, recorded_parameters


class Active(nn.Module):
    """Calls a ``program`` with a fit's values of its parameters, and shows its attributes."""

    def __init__(self, program: Callable[..., Any], fit: "ProgramFit") -> None:
        super().__init__()
        self._held = (program, fit)  # in a tuple, so that neither is part of the state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return self._held[0] if name == "module" else getattr(self._held[0], name)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._held[1].active(), poutine.block(hide_types=["param"]):
            return self._held[0](x, *args, **kwargs)


class ProgramFit(Fit):
    """``label`` is the model's name for the rows' ``env``. The parameters start at the values that they have now.

    Unless the model ``is_copy``, its modules are the user's own objects, and hold the fit's values only for a call.
    """

    def __init__(
        self, spec: DataSpec, program: Program, guide: Callable[..., Any], label: str | None, is_copy: bool
    ) -> None:
        self.program, self.label, self.encoder = program, label, guide
        super().__init__(spec, Active(program.model, self), Active(guide, self))
        guided = list[Tensor]()
        if not isinstance(guide, AutoEncoder):
            with recorded_parameters(guide) as (guided, _):
                program.run(next(program.parts(program.arrays, {}))[1], program=guide)
        self.values = KeptParameters(list({id(each): each for each in (*program.tensors, *guided)}.values()), is_copy)
        self.active = self.values.active
        self.forms = {
            name: (tuple(each.shape[1:]), not each.is_floating_point()) for name, each in program.arrays.items()
        }

    @property
    def latent_dim(self) -> int:
        return len(self.program.factors.names)

    @property
    def weights(self) -> nn.ModuleDict:
        own = {"guide": self.encoder} if isinstance(self.encoder, AutoEncoder) else {}
        return nn.ModuleDict({"program": self.values, **own})

    def arrays(self, rows: Rows) -> dict[str, Tensor]:
        """The rows' arrays under the model's names."""
        given = {self.label if name == "env" else name: each for name, each in rows.read().items()}
        return {name: given[name] for name in self.forms if name in given}

    def blank(self, num_rows: int) -> Rows:
        """Rows that are 0 throughout: the first label, and no covariate."""
        arrays = {
            "env" if name == self.label else name: torch.zeros(num_rows, *shape, dtype=torch.long if whole else None)
            for name, (shape, whole) in self.forms.items()
        }
        return Rows(**arrays)

    def plain(self, rows: Rows) -> Rows:
        return rows

    @torch.no_grad()
    def with_codes(self, rows: Rows) -> Rows:
        return rows.having(code=rows.mapped(lambda part: self._encode(self.arrays(part))))

    def factors(self, rows: Rows) -> Tensor:
        return rows.code

    def decode(self, z: Tensor) -> Tensor:
        return self.expected(self.blank(len(z)), z)

    @torch.no_grad()
    def expected(self, rows: Rows, z: Tensor) -> Tensor:
        """The mean of each row's ``x`` given its factors, with the global latents at their posterior mean."""
        with seeded(0):
            values = self.usual_globals() | self.program.factors.values(z)
            return self.read(rows, values, lambda sites: {"x": mean_of(sites["x"]["fn"])})["x"]

    @torch.no_grad()
    def simulate(
        self, rows: Rows, z: Tensor | None = None, shared: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        shared = {name: each[0] for name, each in self.draw_globals(1).items()} if shared is None else shared
        drawn = self.generate(rows, shared | ({} if z is None else self.program.factors.values(z)))
        return self.program.factors.columns(drawn), drawn["x"]

    def generate(
        self, rows: Rows, values: Arrays, handler: Callable[[Any], Any] = lambda model: model
    ) -> dict[str, Tensor]:
        """Run the model forwards from ``values``, and return every site that has rows, observed or not."""

        def each_row(sites: Sites) -> Arrays:
            drawn = (name for name, site in sites.items() if self.program.has_rows(site))
            return {name: sites[name]["value"] for name in drawn if sites[name]["value"].numel()}

        return self.read(rows, values, each_row, handler(_Unobserved(self.program.model)))

    def read(
        self, rows: Rows, values: Arrays, reader: Callable[[Sites], Arrays], program: Any = None
    ) -> dict[str, Tensor]:
        with self.active():
            return self.program.read(self.arrays(rows), values, reader, program)

    def response(self, rows: Rows) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        return self.decode, read(rows.x).nan_to_num().std(0)

    def score(self, rows: Rows) -> float:
        """The mean ELBO of a row, over all that it observes. Global latents are drawn from their posterior."""
        with seeded(0):
            found = self.draw_chunks(rows, 20, self.draw_globals(20))
            return sum(float(sum(each.observed.values(), each.log_ratio).mean(0).sum()) for each in found) / len(rows)

    def usual_globals(self) -> dict[str, Tensor]:
        return {name: draws.mean(0) for name, draws in self.draw_globals(50).items()}

    @torch.no_grad()
    def draw_globals(self, num_draws: int) -> dict[str, Tensor]:
        program, arrays = self.program, next(self.program.parts(self.arrays(self.blank(2)), {}))[1]
        guide = (lambda x, **_: self.encoder.shared()) if isinstance(self.encoder, AutoEncoder) else self.encoder  # type: ignore[attr-defined]
        with self.active():
            runs = [program.run(arrays, program=guide) for _ in range(num_draws if program.shared else 0)]
        return {name: torch.stack([run[name]["value"] for run in runs]) for name in program.shared}

    @torch.no_grad()
    def draws(self, rows: Rows, num_draws: int, shared: dict[str, Tensor]) -> Draws:
        z, observed, ratios = [], dict[str, list[Tensor]](), []
        with self.active():
            for index in range(num_draws):
                values, entropy = self.draw_rows(arrays := self.arrays(rows))
                found = self.program.density(
                    arrays, values | {name: each[index] for name, each in shared.items()}, self.program.statements
                )
                z.append(self.program.factors.columns(values))
                ratios.append(found.latent + entropy)
                for name, density in found.observed.items():
                    observed.setdefault(name, []).append(density)
        return Draws(torch.stack(z), {name: torch.stack(each) for name, each in observed.items()}, torch.stack(ratios))

    def draw_rows(self, arrays: Arrays) -> tuple[dict[str, Tensor], Tensor]:
        """The guide's draw of each row's continuous latents, and minus its log density."""
        program = self.program

        def reader(sites: Sites) -> Arrays:
            local = {name: site for name, site in sites.items() if program.has_rows(site)}
            names = (*program.factors.shapes, *program.others.shapes)
            return {"": -sum(map(program.by_row, local.values())), **{name: local[name]["value"] for name in names}}

        values = program.read(arrays, {}, reader, self.encoder)
        return values, values.pop("")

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


class _Unobserved(poutine.messenger.Messenger):
    """Draws the sites that the model observes. Those that an outer handler conditions on keep their values."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self.model(*args, **kwargs)

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] and not msg["infer"].get("_deterministic") and msg["value"].numel():
            msg["is_observed"], msg["value"] = False, None
