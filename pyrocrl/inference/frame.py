"""The one optimiser of frames: the mode of a Pyro program, by annealed L-BFGS from several starts."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyrocrl.geometry.optimize import minimize
from pyrocrl.models.evidence import Evidence

# Budgets: the iterations at one temperature, and the rounds of discrete moves.
_MAX_ITERATIONS = 100
_MAX_MOVES = 6
# Potentials within this many nats are the same. Ten evaluations that gain a third of it end a descent.
_TOLERANCE = 0.3

Program = Callable[..., Any]


class _LogJoint(Messenger):
    """Give sites their ``values``, and add up the log-densities. A trace would take longer than a small program."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values, self.total = values, torch.zeros(())

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            msg["value"], msg["is_observed"] = self.values[msg["name"]], True

    def _pyro_post_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            self.total = self.total + scale_and_mask(msg["fn"].log_prob(msg["value"]), msg["scale"], msg["mask"]).sum()


class Potential:
    """A program's negative log joint density, as a function of one vector of all its sites' unconstrained values."""

    def __init__(self, program: Callable[[], Any], start: Mapping[str, Tensor]) -> None:
        self.program = program
        with pyro.validation_enabled(False):
            trace: Any = poutine.trace(poutine.condition(program, dict(start))).get_trace()
        sites = {
            name: site
            for name, site in trace.nodes.items()
            if site["type"] == "sample" and not site_is_subsample(site) and (name in start or not site["is_observed"])
        }
        self.maps = {name: biject_to(site["fn"].support) for name, site in sites.items()}
        parts = {name: self.maps[name].inv(site["value"].detach()) for name, site in sites.items()}
        self.shapes = {name: part.shape for name, part in parts.items()}
        self.dtypes = {name: part.dtype for name, part in parts.items()}
        self.start = torch.cat([part.flatten() for part in parts.values()])

    def __call__(self, vector: Tensor) -> Tensor:
        raw = self._split(vector)
        sites = {name: self.maps[name](part) for name, part in raw.items()}
        with pyro.validation_enabled(False), _LogJoint(sites) as joint:
            self.program()
        bent = [name for name in sites if sites[name] is not raw[name]]
        return -joint.total - sum(self.maps[name].log_abs_det_jacobian(raw[name], sites[name]).sum() for name in bent)

    def sites(self, vector: Tensor) -> dict[str, Tensor]:
        return {name: self.maps[name](part) for name, part in self._split(vector).items()}

    def flat(self, values: Mapping[str, Tensor]) -> Tensor:
        """Lay out a number for each entry of some sites as the vector is, with 1 for the others."""
        parts = [values.get(name, torch.ones(())).expand(shape).flatten() for name, shape in self.shapes.items()]
        return torch.cat(parts).to(self.start)

    def _split(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([math.prod(shape) for shape in self.shapes.values()], -1)
        return {
            name: part.reshape(*vector.shape[:-1], *shape).to(self.dtypes[name])
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


class Mode(NamedTuple):
    """The ``program`` with its final discrete choices, the values of its ``sites``, and its ``potential`` there."""

    program: Any
    sites: dict[str, Tensor]
    potential: float

    @property
    def frame(self) -> Tensor:
        return self.sites["frame"]


class _Plain(Evidence):
    def __init__(self, function: Program) -> None:
        self.function = function

    def __call__(self, temperature: float) -> None:
        self.function()


def find_mode(*programs: Program, start: Mapping[str, Tensor] | None = None) -> Mode:
    """Maximise the joint density of a program's latent sites, or that of the best of several rival programs.

    Each start descends through the program's temperatures, and then through its discrete moves. With several
    temperatures only the best start takes the last one. A given ``start`` replaces the programs' own. It is taken to
    be near the mode, and descends through the last two only.
    """
    evidence = [each if isinstance(each, Evidence) else _Plain(each) for each in programs]
    with torch.enable_grad():
        trials = [
            _with_moves(mode, each.temperatures[:-1] or each.temperatures)
            for each in evidence
            for mode in _annealed(each, start)
        ]
        best = min(trials, key=lambda mode: mode.potential)
        if len(temperatures := best.program.temperatures) > 1:
            best = _with_moves(_descend(best.program, best.sites, temperatures[-1]), temperatures)
    return best


def _annealed(program: Evidence, start: Mapping[str, Tensor] | None) -> list[Mode]:
    """Starts that reach the same potential have met, and only one of them goes on."""
    starts, soft = program.starts() if start is None else [start], program.temperatures[:-1] or program.temperatures
    for temperature in soft if start is None else soft[-1:]:
        found = sorted((_descend(program, sites, temperature) for sites in starts), key=lambda mode: mode.potential)
        modes = found[:1] + [mode for last, mode in pairwise(found) if mode.potential - last.potential > _TOLERANCE]
        starts = [mode.sites for mode in modes]
    return modes


def _with_moves(mode: Mode, temperatures: tuple[float, ...]) -> Mode:
    for _ in range(_MAX_MOVES):
        if (moved := mode.program.best_move(mode.sites)) is None:
            break
        mode = _descend(moved, mode.sites, temperatures[-1])
    return mode


def _descend(program: Evidence, start: Mapping[str, Tensor], temperature: float) -> Mode:
    potential = Potential(partial(program, temperature), start)
    sizes = potential.flat(program.step_sizes())

    def loss(step: Tensor) -> Tensor:
        return potential(potential.start + sizes * step)

    step, value = minimize(loss, torch.zeros_like(sizes), _MAX_ITERATIONS, _TOLERANCE / 3, 10)
    return Mode(program, potential.sites(potential.start + sizes * step), value)
