"""A fit's draws for some rows, as ArviZ's groups."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrocrl.diagnostics import export
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.importance import resampled_log_mean
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import Examined
from pyrocrl.io.stored import read

_MAX_SIMULATED_VARIANCE = 0.1


class Parameters(NamedTuple):
    """Draws of what all rows share. ``frame`` holds each draw's weight and bias, which correct the fitted factors."""

    variables: Mapping[str, export.Variable] = {}
    coordinates: dict[str, np.ndarray] = {}
    stats: dict[str, Tensor] = {}
    frame: tuple[Tensor, Tensor] | None = None

    def add_to(self, groups: export.Groups) -> export.Groups:
        variables, coordinates = groups["posterior"]
        groups["posterior"] = ({**variables, **self.variables}, coordinates | self.coordinates)
        if self.frame is not None:
            for name in {"z", "z_other"} & {*variables}:
                for z, weight, bias in zip(variables[name][1], *self.frame, strict=True):
                    z[:] = z @ weight.numpy() + bias.numpy()
        if self.stats:
            groups["sample_stats"] = ({name: (["draw"], values.numpy()) for name, values in self.stats.items()}, {})
        return groups


def row_groups(
    fit: Fit,
    data: Examined,
    factors: Sequence[str],
    plan: export.Sampling,
    optimism: Tensor,
    shared: dict[str, Tensor] | None = None,
) -> export.Groups:
    """The factors are in the fitted frame. Each row's log-likelihood is lowered by its ``optimism``.

    ``shared`` holds the draws of any global latents.
    """
    rows, dim, spec, scaling = data.rows, len(factors), fit.spec, fit.spec.scaling
    count, kept = export.predictive_plan(plan.num_scored, len(rows), spec.num_columns)
    z, densities = np.empty((plan.total, len(rows), dim), np.float32), dict[str, np.ndarray]()
    some, start, predicted = Rows(**rows[torch.from_numpy(kept)].read()), 0, plan.spread_out(count)
    shape = scaling.image_shape or (spec.num_columns,)
    prior_z = np.empty((min(count, export.PRIOR_DRAWS), len(kept), dim), np.float32)
    after, before = (np.empty((size, len(kept), *shape), np.float32) for size in (len(predicted), len(prior_z)))
    shared = shared or {}
    shares = torch.distributions.Dirichlet(torch.ones(plan.num_scored).double()).sample((plan.total,))
    for draws in fit.draw_chunks(rows, plan.num_scored, shared):
        span = slice(start, start := start + draws.z.shape[1])
        z[:, span] = repeated(draws.z, plan.total)
        weights = (draws.observed.pop("x") + draws.log_ratio).nan_to_num(-1e30, 1e30, -1e30)
        marginal = resampled_log_mean(weights, shares)
        others = {name: resampled_log_mean(weights + each, shares) - marginal for name, each in draws.observed.items()}
        for name, density in {"x": marginal, **others}.items():
            density = less_optimism(density, optimism[span] * (name == "x"))
            densities.setdefault(name, np.empty(z.shape[:2]))[:, span] = density
    for place, index in enumerate(predicted):
        drawn = {name: values[index] for name, values in shared.items()}
        after[place] = scaling.restore(fit.simulate(some, torch.from_numpy(z[index, kept]), drawn)[1])
    for index in range(len(prior_z)):
        prior_z[index], simulated = fit.simulate(some, None, {})
        before[index] = scaling.restore(simulated)
    cells, columns = export.cell_axes(scaling.image_shape, spec.column_names)
    every = {"row": export.storable(data.names), "factor": np.array(factors, object)}
    thinned = {**every, **columns, "row": every["row"][kept]}
    posterior: dict[str, export.Variable] = {"z": (["draw", "row", "factor"], z)}
    groups: export.Groups = {
        "posterior": (posterior, every),
        "log_likelihood": ({name: (["draw", "row"], density) for name, density in densities.items()}, every),
        "posterior_predictive": ({"x": (["draw", "row", *cells], after)}, thinned),
        "prior": ({"z": (["draw", "row", "factor"], prior_z)}, thinned),
        "prior_predictive": ({"x": (["draw", "row", *cells], before)}, thinned),
        "observed_data": ({"x": (["row", *cells], scaling.restore(read(some.x), clip=False))}, thinned),
    }
    if data.labels != ["all"]:
        groups["constant_data"] = ({"env": (["row"], export.storable(data.labels)[data.env.numpy()])}, every)
    if "domain" in rows.tensors and "constant_data" in groups:
        groups["constant_data"][0]["domain"] = (["row"], export.storable(spec.labels["domain"])[rows.get("domain")])
    return groups


def pair_groups(
    fit: Fit, data: Examined, factors: Sequence[str], plan: export.Sampling, optimism: Tensor
) -> export.Groups:
    """The same for pairs. The variables of the second view end in ``_other``."""
    groups, other = (
        row_groups(fit, data._replace(rows=data.rows.view(view)), factors, plan, optimism) for view in (0, 1)
    )
    for name, (variables, _) in other.items():
        groups[name][0].update({f"{key}_other": variable for key, variable in variables.items()})
    return groups


def less_optimism(log_likelihood: Tensor, optimism: Tensor) -> Tensor:
    """Draws whose leave-one-out estimate is ``log_likelihood - optimism``, for parameters that have no draws.

    Under their Laplace posterior a row's log-likelihood is normal, with its optimism for a variance. As much of that is
    simulated as importance sampling can undo, and the rest is subtracted. A trace always is, since ArviZ refuses ties.
    """
    variance = optimism.double().clamp(1e-8, _MAX_SIMULATED_VARIANCE)
    return log_likelihood - optimism + variance / 2 + variance.sqrt() * torch.randn_like(log_likelihood)


def repeated(draws: Tensor, count: int) -> Tensor:
    """``count`` draws from fewer, ``(draws, rows, ...)``. Each row picks its own, so no two draws are alike."""
    if count == len(draws):
        return draws
    return draws[torch.randint(len(draws), (count, draws.shape[1])), torch.arange(draws.shape[1])]
