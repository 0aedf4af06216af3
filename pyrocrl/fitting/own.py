"""Fit a user's own model: first to the factors that the signatures found, and then by SVI with their penalties."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyrocrl import budgets
from pyrocrl.diagnostics.checks import Assessment, Check
from pyrocrl.diagnostics.tolerances import EXPLAINED_BY_NETWORK, MIN_KEPT
from pyrocrl.fitting.run import history_table
from pyrocrl.inference.contract import check_guide, check_model, sites_of
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.own_fit import OwnFit, programs
from pyrocrl.inference.own_guide import OwnGuide
from pyrocrl.inference.program_fit import ProgramFit, forms_of
from pyrocrl.inference.residuals import lack_of_fit
from pyrocrl.inference.training import FitOptions, Run, Schedule, train
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.signatures.combination import Combination

# The posterior of the global latents is annealed over five rounds of this many steps.
_ROUND = 80


def check_own(options: Mapping[str, Any], rows: Rows, names: Sequence[str]) -> int:
    """Refuse a model or guide that breaks the contract, before any fitting. Return the size of a model's z."""
    model, guide = options.get("model"), options.get("guide")
    if not isinstance(model, nn.Module) or not isinstance(guide, nn.Module | None):
        raise ValueError("model and guide must be instances of torch.nn.Module. Make your function its forward method.")
    if len(rows.x.shape) > 2:
        raise ValueError("A model of your own sees one view of each row, so it does not combine with Pairs.")
    # Batches of these sizes cannot be confused with the columns.
    sizes = [size for size in (23, 19, 17) if size != rows.x.shape[1]]
    every = _arrays(rows, names)
    large, small = (every[torch.linspace(0, len(rows) - 1, size).long()].read() for size in sizes[:2])
    with isolated(), pyro.validation_enabled(True):
        own, given = programs(model, guide, large)
        sites = sites_of(own, large)
        dim = check_model(
            sites, sites_of(own, small), large["x"], None if is_auto(options["latent_dim"]) else options["latent_dim"]
        )
        if given is not None and "z" in sites_of(given, small, "guide") and isinstance(guide, AutoGuide):
            raise ValueError(
                "An autoguide keeps one posterior for each row of a batch, so it cannot serve the site 'z'. Build it "
                "on pyro.poutine.block(model, expose=[its globals]), or leave guide out."
            )
        check_guide(sites, {} if given is None else sites_of(given, large, "guide"))
    return dim


def fit_own(
    builtin: Fit,
    signatures: Combination,
    options: Mapping[str, Any],
    rows: Rows,
    names: Sequence[str],
    steering: FitOptions,
    status: str,
) -> tuple[OwnFit, str, list[str]]:
    """Return the fit, its status, and what the user should be warned of. ``status`` is that of the built-in fit."""
    if status == "interrupted":
        raise KeyboardInterrupt
    forms = forms_of(_arrays(rows, names).having(x=None).read())
    fit = OwnFit(builtin, options["model"], options.get("guide"), forms)
    usable, held = torch.ones(len(rows), dtype=torch.bool), torch.zeros(len(rows), dtype=torch.bool)
    usable[builtin.record.outliers], held[builtin.record.held_out] = False, True
    rows = fit.with_codes(rows)
    training, validation = rows[usable & ~held], rows[usable & held]

    def descend(objective: nn.Module, rates: list[Any], schedule: Schedule, on: Rows = training) -> Run:
        return train(objective, _distinct(rates), on, validation, schedule, steering.bar, device=steering.device)

    model, guide, size, tolerance = fit.model, fit.guide, steering.batch_size, 0.02 + 1e-3 * fit.spec.num_columns
    _start_units(fit, training[training.some(2000)])
    theirs = [*model.module.parameters(), *model.loose.parameters(), *(guide.given.parameters() if guide.given else ())]
    units = [] if any(guide.local.sides) else list(model.units.parameters())
    shared, plain = list(guide.shared.parameters()), PenalizedELBO(model.without_penalties(), guide)
    start = Schedule(budgets.WARM_START_STEPS, size, check_every=50, patience=1, num_decays=3, tolerance=tolerance)
    guide.starting = True
    descend(plain, [(theirs, 0.03), (shared, 0.03), (units, 0.01)], start).raise_if_interrupted()
    guide.starting = False
    if guide.has_z:
        descend(_Imitation(guide), [(guide.given.parameters(), 0.03)], start).raise_if_interrupted()
    # Adam's steps have a fixed size, and steps larger than the noise would undo a good start.
    rate = 2e-3 * float(builtin.model.likelihood.scale.detach().median().clamp(max=1))
    rates = [(theirs, rate), (shared, rate), (guide.local.correction.parameters(), 1e-3)]
    run = descend(fit.objective(), rates, Schedule(steering.max_steps, size, 40, patience=1, tolerance=tolerance))
    if not run.history:
        raise KeyboardInterrupt
    fit.record.history = history_table({0: run}, 0)
    if fit.program.shared and run.status != "interrupted":
        # A posterior cannot overfit, so it gets the held-out rows too. Its mean must settle within its own spread.
        in_model = {id(parameter) for parameter in model.parameters()}
        given = [] if guide.has_z else [parameter for parameter in theirs if id(parameter) not in in_model]
        width = float(guide.shared.log_scale.detach().exp().median().clamp(max=0.1)) if guide.shared.sites else rate
        rates = [([guide.shared.loc], 0.3 * width), (shared, 0.02), (given, 0.005)]
        batch_size = options["batch_size"] or max(size, min(len(rows) // 20, 8 * size))
        last = descend(plain, rates, Schedule(5 * _ROUND, batch_size, _ROUND, 1, 4, tolerance=math.inf), rows[usable])
        run.status = "interrupted" if last.status == "interrupted" else run.status
    some = validation if len(validation) >= 200 else rows[usable][:2000]
    return fit, run.status, Assessment([], own_checks(fit, some, signatures.names)).warnings()


def own_checks(fit: OwnFit, rows: Rows, names: Sequence[str]) -> list[Check]:
    """Test that the model explains ``rows``, which have codes, and that its factors are still the signatures'."""
    rows = rows[:: 1 + len(rows) // fit.spec.affordable_rows(3000, 2)]
    z = fit.factors(rows)
    # An image's residuals are always alike in neighbouring pixels.
    checks = [] if fit.spec.image_shape else [explains_rows(fit, rows, z)]
    for j, name in enumerate(names):
        kept = float(torch.stack([z[:, j], rows.code[:, 0, j]]).corrcoef()[0, 1].abs().nan_to_num())
        finding = f"Your model's {name} correlates at only {kept:.2f} with the factor that the signatures found."
        advice = "Loosen its prior on z, raise penalty_weight, or leave guide= out."
        checks.append(Check("Your model keeps the factor", name, kept, MIN_KEPT, False, finding, advice, [j], True))
    return checks


def explains_rows(fit: ProgramFit, rows: Rows, z: Tensor) -> Check:
    """Test that what a user's model leaves of the ``rows``, given their factors ``z``, is noise."""
    layout, signal = fit.program.factors, fit.expected(rows, z)
    left = lack_of_fit(layout.free(layout.values(z)), signal, (read(rows.x) - signal).nan_to_num(), 1).share
    finding = f"Your model leaves structure in its residuals, {left:.1%} of the signal, that is not noise."
    advice = "Give it a more flexible decoder, or more factors."
    return Check("Your model explains the data", "all columns", left, EXPLAINED_BY_NETWORK, True, finding, advice)


class _Imitation(nn.Module):
    """The negative log-density, under a user's guide, of draws from the signatures' posterior."""

    def __init__(self, guide: OwnGuide) -> None:
        super().__init__()
        self.guide = guide

    def forward(self, x: Tensor, code: Tensor, **arrays: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            z = self.guide.local.z_dist(x, code).sample()
        site = sites_of(poutine.condition(self.guide, {"z": z}), {"x": x, **arrays}, "guide")["z"]
        return {"loss": -site["fn"].log_prob(z).mean()}


def _arrays(rows: Rows, names: Sequence[str]) -> Rows:
    """What the user's model is given."""
    return Rows(**{name: part for name, part in rows.tensors.items() if name in ("x", "env", *names)})


def _distinct(rates: Iterable[tuple[Iterable[nn.Parameter], float]]) -> list[tuple[list[nn.Parameter], float]]:
    """A parameter that several groups hold belongs to the first."""
    seen: dict[int, int] = {}
    groups = [({id(p): p for p in group}.values(), rate) for group, rate in rates]
    return [
        ([p for p in group if seen.setdefault(id(p), k) == k and p.numel()], rate)
        for k, (group, rate) in enumerate(groups)
    ]


@torch.no_grad()
def _start_units(fit: OwnFit, rows: Rows) -> None:
    """Shift, scale and flip each factor to lie where the model's prior does. At an end of its support, ends match."""
    shared = {name: draws.median(0).values for name, draws in fit.draw_globals(5).items()}
    prior, found, units = fit.simulate(rows, None, shared)[0], rows.code[:, 0], fit.model.units
    low, high = (0.002 if bounded else 0.1 for bounded in fit.guide.local.sides)

    def skew(z: Tensor) -> Tensor:
        left, middle, right = z.quantile(torch.tensor([0.05, 0.5, 0.95]), 0)
        return (left + right - 2 * middle) / (right - left).clamp_min(1e-12)

    units.sign.copy_(torch.where((skew(prior).abs() > 0.15) & (skew(prior) * skew(found) < 0), -1.0, 1.0))
    target, source = (z.quantile(torch.tensor([low, 1 - high]), 0) for z in (prior, found * units.sign))
    units.log_scale.copy_((target.diff(dim=0) / source.diff(dim=0).clamp_min(1e-6))[0].clamp_min(1e-6).log())
    units.loc.copy_(target[0] - units.log_scale.exp() * source[0])
