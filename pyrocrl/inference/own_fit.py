"""The `Fit` of a user's own model, whose every answer comes from running that model."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyrocrl.inference.contract import Sites, by_row, row_plate, sites_of
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.importance import Draws
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.own_guide import GlobalGuide, LocalGuide, OwnGuide
from pyrocrl.io.rows import CONDITIONS, Rows
from pyrocrl.io.stored import read
from pyrocrl.models.own import LooseParameters, OwnModel, OwnProgram, Units

# For each per-row array that a model takes besides ``x``: the shape of an entry, and whether it holds whole numbers.
Arrays = Mapping[str, tuple[tuple[int, ...], bool]]


def programs(
    model: nn.Module, guide: nn.Module | None, batch: Mapping[str, Tensor]
) -> tuple[OwnProgram, OwnProgram | None]:
    """Copies, so that fitting leaves the user's modules alone. What those share, the copies share."""
    if isinstance(guide, AutoGuide) and guide.prototype_trace is None:
        # A copy of an autoguide has no model, so the original must first learn its sites.
        with pyro.get_param_store().scope():
            sites_of(guide, batch, "guide")
    (model, guide), loose = deepcopy((model, guide)), LooseParameters()
    return OwnProgram(model.float().cpu(), loose), None if guide is None else OwnProgram(guide.float().cpu(), loose)


class OwnFit(Fit):
    """Untrained at first, beside the ``builtin`` fit in which the signatures found the factors."""

    def __init__(self, builtin: Fit, model: nn.Module, guide: nn.Module | None, arrays: Arrays) -> None:
        self.builtin, self.arrays, self.spec = builtin, arrays, builtin.spec
        batch, side, units = self.blank(3).read(), builtin.spec.side, Units(builtin.latent_dim)
        unused = ["covariates"] * bool(side.covariate_dim) + ["size"] * (side.size is not None) + ["measured"]
        unused += [name for name in CONDITIONS if name not in arrays]
        with pyro.validation_enabled(False):
            own, given = programs(model, guide, batch)
            sites, guided = sites_of(own, batch), {} if given is None else sites_of(given, batch, "guide")
        shared = {name: site for name, site in sites.items() if not site["is_observed"] and not row_plate(site)}
        self.global_names = list(shared)
        # A factor statement of the user's takes the place of a penalty with its name.
        penalties = nn.ModuleDict({name: each for name, each in builtin.model.penalties.items() if name not in sites})
        local = LocalGuide(builtin.guide, units, sites["z"], builtin.spec.num_columns)
        with pyro.validation_enabled(False):
            ours = GlobalGuide({name: site for name, site in shared.items() if name not in guided})
        whole = (
            OwnModel(own.module, own.loose, units, penalties, unused),
            OwnGuide(given, local, ours, "z" in guided, unused),
        )
        super().__init__(builtin.spec, *whole)
        self.record = replace(builtin.record)

    @property
    def latent_dim(self) -> int:
        return self.builtin.latent_dim

    def blank(self, num_rows: int) -> Rows:
        """Rows that are 0 throughout: the first label, and no covariate."""
        arrays = {
            name: torch.zeros(num_rows, *shape, dtype=torch.long if whole else torch.float32)
            for name, (shape, whole) in self.arrays.items()
        }
        return Rows(x=torch.zeros(num_rows, self.spec.num_columns), **arrays)

    def plain(self, rows: Rows) -> Rows:
        return rows.having(**{name: None for name in self.arrays if name != "env"})

    def in_builtin_units(self, z: Tensor) -> Tensor:
        return self.model.units.inverse(z).detach()

    def with_codes(self, rows: Rows) -> Rows:
        return rows.having(code=rows.mapped(lambda part: self.guide.code(read(part.x), part.read())))

    @torch.no_grad()
    def factors(self, rows: Rows) -> Tensor:
        if not self.guide.has_z:
            return rows.mapped(lambda part: self.guide.local.moments(read(part.x), part.code)[0])
        with isolated():
            return rows.mapped(lambda part: mean_of(sites_of(self.guide.eval(), part.read(), "guide")["z"]["fn"]))

    def decode(self, z: Tensor) -> Tensor:
        return self.expected(self.blank(len(z)), z)

    @torch.no_grad()
    def expected(self, rows: Rows, z: Tensor) -> Tensor:
        """The mean of each row's ``x`` given its factors, with the global latents at their posterior mean."""
        with isolated(), pyro.validation_enabled(False):
            shared = {name: draws.mean(0) for name, draws in self.draw_globals(50).items()}
            return rows.having(code=z).mapped(
                lambda part: mean_of(self._run(part, {**shared, "z": part.code})["x"]["fn"])
            )

    def emit(self, z: Tensor) -> Tensor:
        with pyro.validation_enabled(False):
            return self.simulate(self.blank(len(z)), z)[1]

    @torch.no_grad()
    def simulate(
        self, rows: Rows, z: Tensor | None = None, shared: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if shared is None:
            shared = {name: draws[0] for name, draws in self.draw_globals(1).items()}

        def draw(part: Rows) -> Tensor:
            sites = self._run(part, shared if z is None else {**shared, "z": part.code})
            return torch.cat([sites["z"]["value"], sites["x"]["fn"].sample().expand(part.x.shape)], 1)

        drawn = rows.having(code=z).mapped(draw)
        return drawn[:, : self.latent_dim], drawn[:, self.latent_dim :]

    def response(self, rows: Rows) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        return self.decode, read(rows.x).nan_to_num().std(0)

    def score(self, rows: Rows) -> float:
        """The mean ELBO of a row, over all that it observes. Global latents are drawn from their posterior."""
        total, num_draws = 0.0, 20
        with isolated():
            for found in self.draw_chunks(rows, num_draws, self.draw_globals(num_draws)):
                total += float(sum(found.observed.values(), found.log_ratio).mean(0).sum())
        return total / len(rows)

    @torch.no_grad()
    def draw_globals(self, num_draws: int) -> dict[str, Tensor]:
        def program(x: Tensor, **arrays: Tensor) -> None:
            self.guide.shared()
            if self.guide.given is not None:
                self.guide.given.eval()(x, **arrays)

        with pyro.validation_enabled(False):
            runs = [
                sites_of(program, self.blank(2).read(), "guide") for _ in range(num_draws if self.global_names else 0)
            ]
        return {name: torch.stack([run[name]["value"] for run in runs]) for name in self.global_names}

    @torch.no_grad()
    def draws(self, rows: Rows, num_draws: int, shared: dict[str, Tensor]) -> Draws:
        """A site that was observed in fitting, and is not given now, is drawn by the model and left out."""
        rows = Rows(**(rows if "code" in rows.tensors else self.with_codes(rows)).read())
        z, observed, ratios = [], dict[str, list[Tensor]](), list[Any]()
        for index in range(num_draws):
            drawn = {name: values[index] for name, values in shared.items()}
            with pyro.validation_enabled(index == 0):
                guide = sites_of(poutine.condition(self.guide.eval(), drawn), rows.read(), "guide")
                local = {name: site for name, site in guide.items() if row_plate(site) and not site["is_observed"]}
                model = self._run(rows, drawn | {name: site["value"] for name, site in local.items()})
            z.append(local["z"]["value"])
            ratios.append(
                sum(by_row(model[name]) for name in local if name in model) - sum(map(by_row, local.values()))
            )
            for name, site in model.items():
                if (
                    site["is_observed"]
                    and row_plate(site)
                    and name not in local
                    and not isinstance(site["fn"], dist.Unit)
                ):
                    observed.setdefault(name, []).append(by_row(site))
        return Draws(torch.stack(z), {name: torch.stack(each) for name, each in observed.items()}, torch.stack(ratios))

    def _run(self, rows: Rows, values: Mapping[str, Tensor]) -> Sites:
        model: Any = poutine.condition(self.model.without_penalties().eval(), dict(values))
        return sites_of(model, rows.having(code=None).read())


def mean_of(law: Any) -> Tensor:
    """A law's mean or, where it has none in closed form, the median of some draws."""
    try:
        if (mean := getattr(law, "whole", law).mean).isfinite().all():
            return mean
    except NotImplementedError:
        pass
    return law.sample((51,)).median(0).values
