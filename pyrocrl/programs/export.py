"""ArviZ's groups for every site of a user's program."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.posterior import row_groups
from pyrocrl.io.spec import Examined
from pyrocrl.programs.fit import ProgramFit

# Independent draws are dealt into so many chains, since R-hat needs several.
_NUM_CHAINS = 2


def to_arviz(fit: ProgramFit, data: Examined, method: str, num_draws: int | None) -> Any:
    if method == "nuts":
        raise ValueError("method='nuts' is for the built-in model. Leave method out, or run Pyro's NUTS on model_.")
    rows, program = data.rows, fit.program
    usual = export.sampling(method, num_draws, len(rows), fit.latent_dim, fit.spec.decoding_work).num_draws
    each = num_draws or usual // _NUM_CHAINS
    plan = export.Sampling(method, _NUM_CHAINS, each, _NUM_CHAINS * each)
    groups = row_groups(fit, data, program.factors.names, plan, torch.zeros(len(rows)))
    count, kept = export.predictive_plan(plan.num_scored, len(rows), fit.spec.num_columns)
    posterior, some = groups["posterior"][0], rows[torch.from_numpy(kept)]
    z, shared = (
        torch.from_numpy(posterior["z"][1]),
        {name: torch.from_numpy(posterior[name][1]) for name in program.shared},
    )
    given = [
        {name: draws[k] for name, draws in shared.items()} | program.factors.values(z[k]) for k in range(plan.total)
    ]
    sites, arrays = program.sites, fit.arrays(some)
    derived = [name for name, site in sites.items() if site["infer"].get("_deterministic")]
    outcomes = [name for name in groups["log_likelihood"][0] if name != "x" and sites[name]["value"].numel()]

    def add(group: str, names: list[str], draws: list[Any]) -> None:
        for name in names:
            values = np.stack([each[name].detach().numpy() for each in draws])
            groups[group][0][name] = (["draw", *_dims(fit, name, values.ndim - 1)], values)

    def drawn(own: Any, values: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
        with fit.active():
            once = program.run(*next(program.parts(fit.arrays(own), values))[1:])
        return {name: once[name]["value"] for name in names} | fit.generate(
            own, {name: once[name]["value"] for name in program.shared} | values
        )

    with torch.no_grad():
        add("posterior", program.shared, given)
        add("posterior", derived, [drawn(rows, values, derived) for values in given] if derived else [])
        thinned = [
            {name: each if name in shared else each[kept] for name, each in given[k].items()}
            for k in plan.spread_out(count)
        ]
        add("posterior_predictive", outcomes, [fit.generate(some, values) for values in thinned] if outcomes else [])
        before = [drawn(some, {}, program.shared) for _ in groups["prior"][0]["z"][1]]
        add("prior", program.shared, before)
        add("prior_predictive", outcomes, before)
        groups["prior"][0]["z"][1][:] = [program.factors.columns(each) for each in before]
        groups["prior_predictive"][0]["x"][1][:] = [fit.spec.scaling.restore(each["x"]) for each in before]
        with fit.active():
            seen = program.read(arrays, {}, lambda run: {name: run[name]["value"] for name in ("x", *outcomes)})
    for name in outcomes:
        groups["observed_data"][0][name] = (_dims(fit, name, seen[name].dim()), seen[name].numpy())
    return export.container(groups, _NUM_CHAINS)


def _dims(fit: ProgramFit, name: str, count: int) -> list[str]:
    """A site's plates, by their names, and then its other axes."""
    plates = sorted(
        (plate for plate in fit.program.sites[name]["cond_indep_stack"] if plate.vectorized),
        key=lambda plate: plate.dim,
    )
    named = ["row" if plate.name == fit.program.plate else plate.name for plate in plates][:count]
    return [*named, *(f"{name}_dim_{axis}" for axis in range(count - len(named)))]
