"""ArviZ's groups for every site of a user's program."""

from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.posterior import row_groups
from pyrocrl.inference.program import Arrays
from pyrocrl.inference.program_fit import ProgramFit, pick
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import Examined
from pyrocrl.programs.frame import Globals

# A budget: the steps in which each chain of NUTS adapts.
_WARM_UP = 100


def to_arviz(fit: ProgramFit, data: Examined, names: list[str], method: str, num_draws: int | None) -> Any:
    rows, program = data.rows, fit.program
    plan = export.sampling(method, num_draws, len(rows), fit.latent_dim, fit.spec.decoding_work)
    plan = plan._replace(num_draws=num_draws or min(plan.num_draws, export.DEFAULT_DRAWS))
    plan = plan._replace(num_scored=plan.total)
    shared = _nuts(fit, rows, plan) if method == "nuts" and program.shared else fit.draw_globals(plan.total)
    groups = row_groups(fit, data, names, plan, torch.zeros(len(rows)), shared)
    count, kept = export.predictive_plan(plan.num_scored, len(rows), fit.spec.num_columns)
    posterior, some = groups["posterior"][0], rows[torch.from_numpy(kept)]
    z = torch.from_numpy(posterior["z"][1])
    given = [pick(shared, k) | program.factors.values(z[k]) for k in range(plan.total)]
    sites, arrays = program.sites, fit.arrays(some)
    derived = [name for name, site in sites.items() if site["infer"].get("_deterministic")]
    outcomes = [name for name in groups["log_likelihood"][0] if name != "x" and sites[name]["value"].numel()]

    def add(group: str, names: list[str], draws: list[Any]) -> None:
        for name in names:
            values = np.stack([each[name].detach().numpy() for each in draws])
            groups[group][0][name] = (["draw", *_dims(fit, name, values.ndim - 1)], values)

    def drawn(own: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
        with fit.active():
            once = program.run(*next(program.parts(fit.arrays(own), values))[1:])
        found = {name: site["value"] for name, site in once.items()}
        return found | fit.generate(own, {name: found[name] for name in program.shared} | values)

    with torch.no_grad():
        add("posterior", program.shared, given)
        add("posterior", derived, [drawn(rows, values) for values in given] if derived else [])
        thinned = [
            {name: each if name in shared else each[kept] for name, each in given[k].items()}
            for k in plan.spread_out(count)
        ]
        add("posterior_predictive", outcomes, [fit.generate(some, values) for values in thinned] if outcomes else [])
        before = [drawn(some, {}) for _ in groups["prior"][0]["z"][1]]
        add("prior", program.shared, before)
        add("prior_predictive", outcomes, before)
        groups["prior"][0]["z"][1][:] = [program.factors.columns(each) for each in before]
        groups["prior_predictive"][0]["x"][1][:] = [fit.spec.scaling.restore(each["x"]) for each in before]
        with fit.active():
            seen = program.read(arrays, {}, lambda run: {name: run[name]["value"] for name in ("x", *outcomes)})
    for name in outcomes:
        groups["observed_data"][0][name] = (_dims(fit, name, seen[name].dim()), seen[name].numpy())
    return export.container(groups, plan.num_chains)


def _nuts(fit: ProgramFit, rows: Rows, plan: export.Sampling) -> dict[str, Tensor]:
    """The global latents given these rows, and one draw of their factors. The guide's draws set the coordinates."""
    program, arrays, shared = fit.program, fit.arrays(rows), Globals(fit.program)
    guided = {name: shared.maps[name].inv(each) for name, each in fit.draw_globals(50).items()}
    with fit.active(), torch.no_grad():
        local = fit.draw_rows(arrays, {})[0]

    def constrained(white: Arrays) -> dict[str, Tensor]:
        shared.raw = {name: each.mean(0) + each.std(0) * white[name] for name, each in guided.items()}
        return shared.values()

    def potential(white: Arrays) -> Tensor:
        found = program.density(arrays, local | constrained(white), program.statements)
        return -(found.of_rows + found.shared + shared.log_volume())

    chains = []
    with fit.active(), torch.enable_grad():
        for _ in range(plan.num_chains):
            start = {name: torch.randn_like(each[0]) for name, each in guided.items()}
            chain = MCMC(NUTS(None, potential, max_tree_depth=6), plan.num_draws, _WARM_UP, start, disable_progbar=True)
            chain.run()
            chains.append(constrained(chain.get_samples()))
    return {name: torch.cat([each[name] for each in chains]).detach() for name in guided}


def _dims(fit: ProgramFit, name: str, count: int) -> list[str]:
    """A site's plates, by their names, and then its other axes."""
    plates = sorted(
        (plate for plate in fit.program.sites[name]["cond_indep_stack"] if plate.vectorized),
        key=lambda plate: plate.dim,
    )
    named = ["row" if plate.name == fit.program.plate else plate.name for plate in plates][:count]
    return [*named, *(f"{name}_dim_{axis}" for axis in range(count - len(named)))]
