"""A fit's draws for some rows, as ArviZ's groups."""

from collections.abc import Sequence

import numpy as np
import torch

from pyrocrl.diagnostics import export
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import Examined
from pyrocrl.io.stored import read


def row_groups(fit: Fit, data: Examined, factors: Sequence[str], num_draws: int | None, seed: int) -> export.Groups:
    rows, dim, spec, scaling = data.rows, len(factors), fit.spec, fit.spec.scaling
    num_draws = export.posterior_draws(num_draws, len(rows), dim, spec.decoding_work)
    count, kept = export.predictive_plan(num_draws, len(rows), spec.num_columns)
    z, densities = np.empty((num_draws, len(rows), dim), np.float32), dict[str, np.ndarray]()
    some, start = Rows(**rows[torch.from_numpy(kept)].read()), 0
    shape = scaling.image_shape or (spec.num_columns,)
    prior_z = np.empty((min(count, export.PRIOR_DRAWS), len(kept), dim), np.float32)
    after, before = (np.empty((size, len(kept), *shape), np.float32) for size in (count, len(prior_z)))
    with isolated(seed):
        shared = fit.draw_globals(num_draws)
        for draws in fit.draw_chunks(rows, num_draws, shared):
            span = slice(start, start := start + draws.z.shape[1])
            z[:, span] = draws.z
            for name, density in draws.observed.items():
                densities.setdefault(name, np.empty(z.shape[:2], np.float32))[:, span] = density
        for index in range(count):
            drawn = {name: values[index] for name, values in shared.items()}
            after[index] = scaling.restore(fit.simulate(some, torch.from_numpy(z[index, kept]), drawn)[1])
        for index in range(len(prior_z)):
            prior_z[index], simulated = fit.simulate(some, None, {})
            before[index] = scaling.restore(simulated)
    cells, columns = export.cell_axes(scaling.image_shape, spec.column_names)
    every = {"row": export.storable(data.names), "factor": np.array(factors, object)}
    thinned = {**every, **columns, "row": every["row"][kept]}
    posterior: dict[str, export.Variable] = {"z": (["draw", "row", "factor"], z)}
    for name, values in shared.items():
        posterior[name] = (["draw", *(f"{name}_dim_{axis}" for axis in range(values.dim() - 1))], values.numpy())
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


def pair_groups(fit: Fit, data: Examined, factors: Sequence[str], num_draws: int | None, seed: int) -> export.Groups:
    """The same for pairs. The variables of the second view end in ``_other``."""
    groups, other = (
        row_groups(fit, data._replace(rows=data.rows.view(view)), factors, num_draws, seed + view) for view in (0, 1)
    )
    for name, (variables, _) in other.items():
        groups[name][0].update({f"{key}_other": variable for key, variable in variables.items()})
    return groups
