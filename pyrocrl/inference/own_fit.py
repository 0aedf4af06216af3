"""The `Fit` of a user's own module, which follows the factors of a built-in fit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyrocrl.inference.contract import sites_of
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.importance import Draws
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.own_guide import GlobalGuide, LocalGuide, OwnGuide
from pyrocrl.inference.program import Program, mean_of
from pyrocrl.inference.program_fit import Forms, ProgramFit, pick, zeros
from pyrocrl.io.rows import CONDITIONS, Rows
from pyrocrl.io.stored import read
from pyrocrl.models.own import LooseParameters, OwnModel, OwnProgram, Units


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


class OwnFit(ProgramFit):
    """Untrained at first, beside the ``builtin`` fit in which the signatures found the factors.

    The model takes arrays of the forms in ``data``, besides ``x``.
    """

    def __init__(self, builtin: Fit, model: nn.Module, guide: nn.Module | None, data: Forms) -> None:
        spec, units, self.data = builtin.spec, Units(builtin.latent_dim), data
        batch = zeros({"x": ((spec.num_columns,), False), **data}, 3)
        unused = ["covariates"] * bool(spec.side.covariate_dim) + ["size"] * (spec.side.size is not None)
        unused += ["measured", "code", *(name for name in CONDITIONS if name not in data)]
        with pyro.validation_enabled(False):
            own, given = programs(model, guide, batch)
            program = Program(OwnModel(own.module, own.loose, units, nn.ModuleDict(), unused), batch, None)
            sites, guided = program.sites, {} if given is None else sites_of(given, batch, "guide")
            shared = GlobalGuide({name: sites[name] for name in program.shared if name not in guided})
        local = LocalGuide(builtin.guide, units, program.factors.ends["z"], spec.num_columns)
        super().__init__(spec, program, OwnGuide(given, local, shared, "z" in guided, unused), "env")
        # A factor statement of the user's takes the place of a penalty with its name.
        penalties = nn.ModuleDict({name: each for name, each in builtin.model.penalties.items() if name not in sites})
        self.model, self.record = OwnModel(own.module, own.loose, units, penalties, unused), replace(builtin.record)
        self.unscored = [name for name, site in sites.items() if isinstance(site["fn"], dist.Unit)]

    @contextmanager
    def active(self) -> Iterator[None]:
        self.weights.eval()
        yield

    def sample_globals(self, x: Tensor, **arrays: Tensor) -> None:
        self.guide.shared()
        if self.guide.given is not None:
            self.guide.given(x, **arrays)

    def arrays(self, rows: Rows) -> dict[str, Tensor]:
        """The guide also reads what only the built-in fit was given."""
        return rows.read()

    def plain(self, rows: Rows) -> Rows:
        return rows.having(**{name: None for name in self.data if name != "env"})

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

    @torch.no_grad()
    def draws(self, rows: Rows, num_draws: int, shared: dict[str, Tensor]) -> Draws:
        found = super().draws(rows if "code" in rows.tensors else self.with_codes(rows), num_draws, shared)
        with isolated(), pyro.validation_enabled(True):  # refuses an outcome that lies outside its law's support
            model = poutine.condition(self.program.model, pick({"z": found.z, **shared}, 0))
            for site in sites_of(model, rows.read()).values():
                site["fn"].log_prob(site["value"])
        return found
