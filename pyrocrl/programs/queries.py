"""Interventions, counterfactuals and effects, by running a user's own program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from scipy.stats import norm
from torch import Tensor, distributions
from torch.linalg import solve_triangular

from pyrocrl.geometry.linear import least_squares
from pyrocrl.inference.layout import Layout
from pyrocrl.inference.program import Arrays, Program, mean_of
from pyrocrl.inference.program_fit import ProgramFit, pick
from pyrocrl.io.arrays import as_matrix
from pyrocrl.io.options import check_level
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.signatures.interventions.effects import Effect, features

# A budget: the draws behind an effect's interval.
_NUM_DRAWS = 30


class _Changed(Messenger):
    """Holds the factors that are not NaN in ``held``, and rebuilds each site that has ``noise`` from it."""

    def __init__(self, layout: Layout, held: Tensor, noise: Arrays | None = None) -> None:
        super().__init__()
        self.held, self.noise = layout.values(held), noise or {}

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.noise:
            msg["value"] = _noise_maps(msg["fn"])[1](self.noise[msg["name"]])

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] in self.held:
            msg["value"] = self.held[msg["name"]].where(~self.held[msg["name"]].isnan(), msg["value"])


def draw(fit: ProgramFit, rows: Rows, held: Mapping[int, float]) -> Tensor:
    """New rows with the labels of ``rows``, under the intervention, each part with its own draw of the globals."""
    handler = _Changed(fit.program.factors, _held(fit, held, 1))
    parts = torch.arange(len(rows)).split(-(-len(rows) // 20))
    shared = fit.draw_globals(len(parts))
    return torch.cat([fit.generate(rows[part], pick(shared, k), handler)["x"] for k, part in enumerate(parts)])


@torch.no_grad()
def counterfactual(fit: ProgramFit, rows: Rows, held: Tensor, under: Rows, shared: Arrays) -> dict[str, Tensor]:
    """Abduction, action and prediction. Returns the factors' sites, and each observed site's change of mean.

    ``held`` is ``(rows, latent_dim)``, NaN where a factor is free, and ``under`` holds the labels that act instead.
    """
    program, layout, found = fit.program, fit.program.factors, []
    values = layout.values(fit.transform(rows)) | dict(shared)
    arrays = fit.arrays(rows) | {f"under {name}": each for name, each in fit.arrays(under).items()} | {"held ": held}
    with fit.active():
        for count, part, given in program.parts(arrays, values):
            before = {name: each for name, each in part.items() if " " not in name}
            after = before | {
                name.removeprefix("under "): each for name, each in part.items() if name.startswith("under ")
            }
            given = {**fit.draw_rows(before, shared)[0], **given}
            given |= _likeliest(program, before, given) if program.discrete else {}
            seen = program.run(before, given)
            noise = {name: _noise_maps(seen[name]["fn"])[0](given[name]) for name in layout.shapes}
            kept = {name: each for name, each in given.items() if name not in noise}
            changed = program.run(after, kept, _Changed(layout, part["held "], noise)(program.model))
            outcomes = [
                name
                for name, site in seen.items()
                if program.has_rows(site) and name not in given and site["value"].numel()
            ]
            own = {name: mean_of(changed[name]["fn"]) - mean_of(seen[name]["fn"]) for name in outcomes}
            found.append(pick(own | {name: changed[name]["value"] for name in noise}, slice(count)))
    return {name: torch.cat([each[name] for each in found]) for name in found[0]}


def counterfactual_rows(
    fit: ProgramFit, rows: Rows, held: Mapping[int, float], under: Rows, num_draws: int | None
) -> list[Tensor]:
    """One answer for each draw of the global latents, or one at their mean."""
    drawn = fit.draw_globals(num_draws) if num_draws else {}
    worlds = [pick(drawn, k) for k in range(num_draws)] if num_draws else [fit.usual_globals()]
    return [read(rows.x) + counterfactual(fit, rows, _held(fit, held, len(rows)), under, each)["x"] for each in worlds]


def effect(
    fit: ProgramFit, rows: Rows, outcome: Any, index: int, level: float, contrast: Sequence[float] | None
) -> Effect:
    """The mean change of an outcome between two values of a factor or, by default, over one unit about each row's own.

    The outcome is the name of a site, or else numbers, which are regressed on the factors. The interval is over draws
    of the global latents, each with a Bayesian bootstrap of the rows.
    """
    check_level(level)
    z, shared, estimates = fit.transform(rows), fit.draw_globals(_NUM_DRAWS), []
    ends = [z[:, index] + step for step in (-0.5, 0.5)] if contrast is None else [float(each) for each in contrast]
    measure, worlds = _outcome(fit, z, outcome), list[dict[str, Tensor]]()
    for k in range(_NUM_DRAWS):
        if shared or not worlds:
            drawn = pick(shared, k)
            worlds = [counterfactual(fit, rows, _held(fit, {index: end}, len(z)), rows, drawn) for end in ends]  # type: ignore[dict-item]
        weights = torch.empty(len(z)).exponential_()
        estimates.append(weights @ (measure(worlds[1], weights) - measure(worlds[0], weights)) / weights.sum())
    value, error = float(torch.stack(estimates).mean()), float(torch.stack(estimates).std())
    margin = error * float(norm.ppf((1 + level) / 2))
    return Effect(value, value - margin, value + margin, level, error, ())


def _outcome(fit: ProgramFit, z: Tensor, outcome: Any) -> Callable[[Arrays, Tensor], Tensor]:
    program = fit.program
    if isinstance(outcome, str):
        site = program.sites.get(outcome)
        if site is None or not program.has_rows(site) or site["value"].dim() != 1 or outcome in program.discrete:
            raise ValueError(f"outcome={outcome!r} is no site with one number for each row. Name one, or pass values.")
        return lambda world, weights: world[outcome]
    y = torch.as_tensor(as_matrix(outcome, "outcome", vector_is_column=True, allow_missing=True)).double()
    if y.shape != (len(z), 1):
        raise ValueError(f"outcome must hold one number for each of {len(z)} rows, got shape {tuple(y.shape)}.")
    seen = ~y[:, 0].isnan()

    def design(values: Tensor) -> Tensor:
        return features(((values - z.mean(0)) / z.std(0)).double(), nonlinear=bool(seen.sum() > 200 * z.shape[1]))

    def regressed(world: Arrays, weights: Tensor) -> Tensor:
        root = weights[seen, None].sqrt()
        slopes = least_squares(design(z[seen]) * root, y[seen] * root, 1e-4)
        return (design(program.factors.columns(world)) @ slopes)[:, 0].float()

    return regressed


def _held(fit: ProgramFit, held: Mapping[int, float], num_rows: int) -> Tensor:
    table = torch.full((num_rows, fit.latent_dim), torch.nan)
    for index, value in held.items():
        table[:, index] = value
    return table


def _likeliest(program: Program, arrays: Arrays, values: Arrays) -> dict[str, Tensor]:
    """Each row's most probable discrete latents."""
    options = program.configurations(len(arrays["x"]))
    runs = [program.run(arrays, {**values, **each}).values() for each in options]
    scores: Any = [sum(program.by_row(s) for s in run if program.has_rows(s) and s["is_observed"]) for run in runs]
    best = torch.stack(scores).argmax(0), torch.arange(len(arrays["x"]))
    return {name: torch.stack([each[name] for each in options])[best] for name in program.discrete}


def _noise_maps(law: Any) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """To and from what a site keeps in another world: its standardised value, its quantile or else its value."""
    if isinstance(law, distributions.Independent):
        return _noise_maps(law.base_dist)
    if isinstance(law, distributions.MultivariateNormal):
        return (
            lambda value: solve_triangular(law.scale_tril, (value - law.loc)[..., None], upper=False)[..., 0],
            lambda noise: law.loc + (law.scale_tril @ noise[..., None])[..., 0],
        )
    if hasattr(law, "scale") and hasattr(law, "loc") and law.support is distributions.constraints.real:
        return lambda value: (value - law.loc) / law.scale, lambda noise: law.loc + law.scale * noise
    if type(law).icdf is not distributions.Distribution.icdf:
        return lambda value: law.cdf(value).clamp(1e-6, 1 - 1e-6), law.icdf
    return torch.clone, torch.clone
