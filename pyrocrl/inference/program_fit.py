"""The `Fit` of a user's own program and a guide, whose every answer comes from running them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrocrl.inference.fit import Fit
from pyrocrl.inference.importance import Draws
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.objective import Sites
from pyrocrl.inference.program import Arrays, Program, mean_of
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read

# For each array that has an entry for each row: the shape of an entry, and whether it holds whole numbers.
Forms = Mapping[str, tuple[tuple[int, ...], bool]]


def forms_of(arrays: Arrays) -> Forms:
    return {name: (tuple(each.shape[1:]), not each.is_floating_point()) for name, each in arrays.items()}


def zeros(forms: Forms, num_rows: int) -> dict[str, Tensor]:
    return {
        name: torch.zeros(num_rows, *shape, dtype=torch.long if whole else torch.float32)
        for name, (shape, whole) in forms.items()
    }


def pick(arrays: Arrays, index: Any) -> dict[str, Tensor]:
    """The same draw, or the same rows, of each array."""
    return {name: each[index] for name, each in arrays.items()}


class ProgramFit(Fit):
    """``label`` is the model's name for the rows' ``env``. The sites that are ``unscored`` are no likelihood.

    A subclass says where the parameters are kept, and how rows are encoded.
    """

    def __init__(self, spec: DataSpec, program: Program, guide: Callable[..., Any], label: str | None) -> None:
        super().__init__(spec, program.model, guide)
        self.program, self.encoder, self.label = program, guide, label
        self.forms, self.unscored = forms_of(program.arrays), program.statements

    def active(self) -> AbstractContextManager[None]:
        """The context in which the ``program`` and the ``encoder`` run as they were fitted."""
        raise NotImplementedError

    def sample_globals(self, x: Tensor, **arrays: Tensor) -> None:
        """The part of the guide that samples the global latents."""
        raise NotImplementedError

    @property
    def latent_dim(self) -> int:
        return len(self.program.factors.names)

    def arrays(self, rows: Rows) -> dict[str, Tensor]:
        """The rows' arrays under the model's names."""
        given = {self.label if name == "env" else name: each for name, each in rows.read().items()}
        return {name: given[name] for name in self.forms if name in given}

    def as_rows(self, arrays: Arrays) -> Rows:
        """The inverse of `arrays`."""
        return Rows(**{"env" if name == self.label else name: each for name, each in arrays.items()})

    def blank(self, num_rows: int) -> Rows:
        """Rows that are 0 throughout: the first label, and no covariate."""
        return self.as_rows(zeros(self.forms, num_rows))

    def decode(self, z: Tensor) -> Tensor:
        return self.expected(self.blank(len(z)), z)

    def emit(self, z: Tensor) -> Tensor:
        return self.simulate(self.blank(len(z)), z)[1]

    def expected(self, rows: Rows, z: Tensor) -> Tensor:
        """The mean of each row's ``x`` given its factors, with the global latents at their posterior mean."""
        with isolated():
            return self._mapped(rows, z, self.usual_globals(), lambda sites: mean_of(sites["x"]["fn"]))

    def simulate(
        self, rows: Rows, z: Tensor | None = None, shared: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        def draw(sites: Sites) -> Tensor:
            factors = self.program.factors.columns({name: site["value"] for name, site in sites.items()})
            return torch.cat([factors, sites["x"]["fn"].sample().expand(sites["x"]["value"].shape)], 1)

        drawn = self._mapped(rows, z, pick(self.draw_globals(1), 0) if shared is None else shared, draw)
        return drawn[:, : self.latent_dim], drawn[:, self.latent_dim :]

    def generate(
        self, rows: Rows, values: Arrays, handler: Callable[[Any], Any] = lambda model: model
    ) -> dict[str, Tensor]:
        """Run the model forwards from ``values``, and return every site that has rows, observed or not."""

        def each_row(sites: Sites) -> Arrays:
            drawn = (name for name, site in sites.items() if self.program.has_rows(site))
            return {name: sites[name]["value"] for name in drawn if sites[name]["value"].numel()}

        with self.active():
            return self.program.read(self.arrays(rows), values, each_row, handler(_Unobserved()(self.program.model)))

    def response(self, rows: Rows) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        return self.decode, read(rows.x).nan_to_num().std(0)

    def score(self, rows: Rows) -> float:
        """The mean ELBO of a row, over all that it observes. Global latents are drawn from their posterior."""
        with isolated():
            found = self.draw_chunks(rows, 20, self.draw_globals(20))
            return sum(float(sum(each.observed.values(), each.log_ratio).mean(0).sum()) for each in found) / len(rows)

    def usual_globals(self) -> dict[str, Tensor]:
        return {name: draws.mean(0) for name, draws in self.draw_globals(50).items()}

    @torch.no_grad()
    def draw_globals(self, num_draws: int) -> dict[str, Tensor]:
        program, arrays = self.program, self.program.first_part(self.arrays(self.blank(2)))
        with self.active():
            runs = [program.run(arrays, program=self.sample_globals) for _ in range(num_draws if program.shared else 0)]
        return {name: torch.stack([run[name]["value"] for run in runs]) for name in program.shared}

    @torch.no_grad()
    def draws(self, rows: Rows, num_draws: int, shared: dict[str, Tensor]) -> Draws:
        """A site that was observed in fitting, and is not given now, is drawn by the model and left out."""
        arrays, z, found, ratios = self.arrays(rows), [], [], []
        with self.active():
            for drawn in (pick(shared, index) for index in range(num_draws)):
                values, entropy = self.draw_rows(arrays, drawn)
                found.append(self.program.density(arrays, values | drawn, self.unscored))
                z.append(self.program.factors.columns(values))
                ratios.append(found[-1].latent + entropy)
        observed = {name: torch.stack([each.observed[name] for each in found]) for name in found[0].observed}
        return Draws(torch.stack(z), observed, torch.stack(ratios))

    def draw_rows(self, arrays: Arrays, shared: Arrays) -> tuple[dict[str, Tensor], Tensor]:
        """The guide's draw of each row's continuous latents, given any ``shared`` ones, and minus its log density."""
        program = self.program

        def reader(sites: Sites) -> Arrays:
            drawn = (site for name, site in sites.items() if not site["is_observed"] and name not in program.discrete)
            entropy: Any = -sum(map(program.by_row, filter(program.has_rows, drawn)))
            return {"": entropy, **{name: sites[name]["value"] for name in program.continuous}}

        values = program.read(arrays, shared, reader, self.encoder)
        return values, values.pop("")

    @torch.no_grad()
    def _mapped(self, rows: Rows, z: Tensor | None, shared: Arrays, reader: Callable[[Sites], Tensor]) -> Tensor:
        """What ``reader`` makes of the model's sites, a chunk of rows at a time. Without ``z`` the model draws it."""

        def read_part(part: Rows) -> Tensor:
            values = {**shared, **({} if z is None else self.program.factors.values(part.code))}
            return self.program.read(self.arrays(part), values, lambda sites: {"": reader(sites)})[""]

        with self.active():
            return rows.having(code=z).mapped(read_part)


class _Unobserved(Messenger):
    """Draws the sites that the model observes. Those that an outer handler conditions on keep their values."""

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] and not msg["infer"].get("_deterministic") and msg["value"].numel():
            msg["is_observed"], msg["value"] = False, None
