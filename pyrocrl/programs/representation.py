"""A user's program as an estimator's fitted result: how it is fitted or adopted, reads rows, and is stored."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.diagnostics.effects import top_columns
from pyrocrl.diagnostics.tolerances import MIN_AGREEMENT
from pyrocrl.fitting.description import describe_columns
from pyrocrl.fitting.session import Outcome, run_fit
from pyrocrl.fitting.study import read_input
from pyrocrl.inference.fit import Record
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.program import Program, arguments
from pyrocrl.inference.program_fit import zeros
from pyrocrl.inference.training import FitOptions
from pyrocrl.io.arrays import listing
from pyrocrl.io.matrices import annotations
from pyrocrl.io.options import check_value, is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.scaling import Scaling
from pyrocrl.io.spec import DataSpec, Examined
from pyrocrl.io.stored import read
from pyrocrl.programs.fit import KeptFit
from pyrocrl.programs.guide import AutoEncoder
from pyrocrl.programs.start import Evidence, label_of, start
from pyrocrl.programs.training import refine
from pyrocrl.programs.verdict import stability
from pyrocrl.signatures import Signature


@dataclass(frozen=True)
class ProgramRepresentation:
    """It answers the estimator as a `pyrocrl.fitting.representation.Representation` does."""

    fit: KeptFit
    summary = None

    @property
    def names(self) -> list[str]:
        return self.fit.program.factors.names

    @property
    def weights(self) -> nn.ModuleDict:
        return self.fit.weights

    def examine(self, X: Any, env: Any = None, *, data: Any = None, groups: Any = None, **side: Any) -> Examined:
        spec, columns = self.fit.spec, getattr(annotations(X), "columns", ())
        if unread := [name for name, value in side.items() if value is not None and name not in ("whole", "argument")]:
            raise ValueError(f"Your model does not read {unread[0]}. Pass what it needs as env or in data={{...}}.")
        named = {key: name for key, name in spec.side.data.items() if name in columns}
        env = spec.side.env if env is None and spec.side.env in columns else env
        return spec.examine(X, env, data={**named, **(data or {})}, groups=groups)

    def held_factors(self, do: Mapping[str, float] | None, argument: str = "do") -> dict[int, float]:
        if unknown := [name for name in do or {} if name not in self.names]:
            raise ValueError(
                f"{argument} names the unknown factor {unknown[0]!r}. The factors are {listing(self.names, 20)}."
            )
        return {self.names.index(name): check_value(f"do[{name!r}]", value) for name, value in (do or {}).items()}

    def labelled(self, rows: Rows, env: Any) -> Rows:
        """The ``rows`` with one label for all, if one is given."""
        if env is None:
            return rows
        if self.fit.label is None:
            raise ValueError("Your model reads no label, so none can be applied. Leave it out.")
        return rows.having(**self.fit.spec.conditions([env] * len(rows), len(rows)))

    def top_columns(self, rows: Rows, z: Tensor, top: int) -> pd.DataFrame:
        return top_columns(*self.fit.response(rows), z, self.names, self.fit.spec.column_names, top, None)

    def get_state(self) -> dict[str, Any]:
        fit = self.fit
        program: dict[str, Any] = {"forms": fit.forms, "label": fit.label, "constants": fit.program.constants}
        program |= {"size": fit.program.subsample_size, "levels": getattr(fit.encoder, "levels", None)}
        return {"spec": fit.spec.get_state(), "record": vars(fit.record), "program": program}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], options: Mapping[str, Any]) -> "ProgramRepresentation":
        """With untrained weights."""
        own = state["program"]
        blank = zeros(own["forms"], 2 * own["size"] + 7)
        model, guide = _copies(options["model"], options["guide"])
        program = Program(model, blank | own["constants"], options["factors"])
        if own["levels"] is not None:
            (guide := AutoEncoder(model, options["factors"])).build(program, own["levels"])
        fit = KeptFit(DataSpec.from_state(state["spec"]), program, guide, own["label"], model is not options["model"])
        fit.record = Record(**state["record"])
        return cls(fit)


def needs_program(signatures: Any, options: Mapping[str, Any], env: Any) -> bool:
    """Whether a model must shape its own start. A plain module takes the built-in fit's factors as they are."""
    model = options.get("model")
    if model is None or options["guide"] is not None or not isinstance(signatures, list | tuple):
        return False
    has_effects = env is not None and not any(getattr(each, "label", None) for each in signatures)
    return not signatures or options["factors"] is not None or not isinstance(model, nn.Module) or has_effects


def fit_program(
    title: str, signatures: Sequence[Signature], options: Mapping[str, Any], X: Any, env: Any, **side: Any
) -> Outcome:
    if not callable(options["model"]):
        raise ValueError(f"model must be a function or a torch module, got {options['model']!r:.80}.")
    if unread := [name for name in ("domain", "X_other", "measured", "dose") if side[name] is not None]:
        raise ValueError(f"A model that shapes its own start does not read {unread[0]}. Pass it in data={{...}}.")
    if options["factors"] is not None and not len(options["factors"]):
        raise ValueError("factors is empty. Name at least one site, or leave it out for the site 'z'.")
    if torch.device(options["device"]).type != "cpu":
        raise ValueError(
            f"device={options['device']!r} needs a module with the site 'z', and signatures. A model that shapes its "
            "own start is fitted on the CPU: leave device out."
        )
    model = _copies(options["model"], None)[0]
    names = inspect.signature(getattr(model, "forward", model)).parameters
    if env is not None and "env" not in names and not any(each.kind is each.VAR_KEYWORD for each in names.values()):
        raise ValueError("env was given, but your model has no argument env. Add it, or leave env out.")

    def read_as(likelihood: str) -> tuple[DataSpec, Rows, dict[str, Tensor]]:
        spec, rows = read_input(title, {**options, "likelihood": likelihood}, X, env, env is not None, side)
        names = (*(side["data"] or ()), "x", "env")
        return spec, rows, {name: each for name, each in rows.read().items() if name in names}

    spec, rows, given = read_as(options["likelihood"])
    if not (spec.scaling.counts or spec.scaling.bounded):
        with isolated():
            support = Program(_copies(model, None)[0], given, options["factors"]).support
        if support.is_discrete or support is constraints.unit_interval:
            is_share = support in (constraints.boolean, constraints.unit_interval)
            spec, rows, given = read_as("bernoulli" if is_share else "poisson")
        elif support is not constraints.real and not support.check(given["x"].nan_to_num(1)).all():
            raise ValueError(
                f"Site 'x' has the support {support}, but fit standardises the rows. Give it a law on the line, or "
                "keep the data's units with warm_start and from_pyro."
            )
    steering = FitOptions.of(options, title=title, batch_size=options["batch_size"] or 512)

    def job() -> Outcome:
        program = Program(model, given, options["factors"])
        if not is_auto(options["latent_dim"]) and options["latent_dim"] != len(program.factors.names):
            raise ValueError(
                f"latent_dim={options['latent_dim']}, but the sites hold {listing(program.factors.names)}."
            )
        (guide := AutoEncoder(model, options["factors"])).build(program)
        fit = KeptFit(spec, program, guide, "env" if "env" in given else None, model is not options["model"])
        with fit.active():
            start(guide, given, signatures, spec.labels.get("env"))
        run = refine(fit, rows, steering)
        return Outcome(_described(fit, rows, signatures), run.status, _findings(fit))

    return run_fit({**options, "model": type(model).__name__, "signatures": list(signatures)}, rows.fingerprint(), job)


def adopt(
    title: str, model: Callable[..., Any], guide: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Outcome, Any]:
    """Wrap programs that the user trained, with their parameters as they are now. Also return the factors' sites."""
    given = arguments(model, args, kwargs)
    factors = list(guide.program.factors.shapes) if hasattr(guide, "program") else None
    if isinstance(guide, AutoEncoder) and factors is None:
        raise ValueError("This AutoEncoder has never been called. Train it first, with warm_start and SVI.")
    program, x = Program(model, given, factors), given["x"]
    if isinstance(guide, AutoEncoder):
        state, levels = guide.state_dict(), guide.levels
        (guide := AutoEncoder(model, factors)).build(program, levels)
        guide.load_state_dict(state)
    label = label_of(program)
    labels: dict[str, list[Any]] = {} if label is None else {"env": list(range(int(given[label].max()) + 1))}
    spec = DataSpec(title, Scaling(np.zeros(x.shape[1]), np.ones(x.shape[1])), x.shape[1], labels=labels)
    with pyro.get_param_store().scope(pyro.get_param_store().get_state()):
        fit = KeptFit(spec, program, guide, label, is_copy=False)
    with isolated(), torch.enable_grad():
        return Outcome(_described(fit, fit.as_rows(program.arrays), ()), "converged", _findings(fit)), factors


def _copies(model: Any, guide: Any) -> tuple[Any, Any]:
    """Modules are copied, so that fitting leaves the user's alone. What they share, the copies share."""
    return deepcopy((model, guide)) if isinstance(model, nn.Module) else (model, guide)


def _described(fit: KeptFit, rows: Rows, signatures: Sequence[Signature]) -> ProgramRepresentation:
    some = rows[rows.some(fit.spec.affordable_rows(SOLVER_ROWS, 1))]
    fit.record.description = describe_columns(fit.transform(some), read(some.x))
    fit.record.description["stability"] = stability(fit, rows, Evidence.of(fit.program, signatures))
    return ProgramRepresentation(fit)


def _findings(fit: KeptFit) -> list[str]:
    unstable = list(compress(fit.program.factors.names, fit.record.description["stability"] < MIN_AGREEMENT))
    finding = f"Refits on other rows do not find {listing(unstable)} again. diagnose() has the evidence."
    return [finding] if unstable else []
