"""SVI for a program and its `AutoEncoder`, from a warm start."""

from typing import Any

import torch
from torch import Tensor, nn

from pyrocrl.fitting.run import history_table
from pyrocrl.inference.objective import Antithetic
from pyrocrl.inference.training import FitOptions, Run, Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.programs.fit import KeptFit
from pyrocrl.programs.guide import AutoEncoder

# The global latents' posterior is annealed over five rounds of this many steps.
_ROUND = 40


class _Objective(nn.Module):
    """The negative ELBO of a row. Global sites and factor statements count once for all ``num_rows``."""

    def __init__(self, fit: KeptFit, num_rows: int) -> None:
        super().__init__()
        self.weights, self.fit, self.num_rows = fit.weights, fit, num_rows

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        fit, program, arrays = self.fit, self.fit.program, self.fit.arrays(Rows(**batch))
        (values, entropy), terms, state = fit.draw_rows(arrays, {}), [], torch.get_rng_state()
        # A batch's error in a global's mean is odd in the draw, and cancels in an antithetic pair.
        for names in ([], ["_dense_globals", "_diagonal_globals"])[: 1 + bool(program.shared)]:
            torch.set_rng_state(state)
            with Antithetic(names):
                sites = program.run(arrays, program=fit.sample_globals)
            shared = {name: sites[name]["value"] for name in program.shared}
            found = program.density(arrays, values | shared, fit.unscored)
            guided = sum(site["fn"].log_prob(site["value"]).sum() for site in sites.values())
            terms.append(found.of_rows / len(entropy) + entropy.mean() + (found.shared - guided) / self.num_rows)
        elbo = torch.stack(terms).mean()
        return {"loss": -elbo, "elbo": elbo}


def refine(fit: KeptFit, rows: Rows, options: FitOptions) -> Run:
    """Train until the held-out loss is flat, and then anneal the global latents on all rows.

    The factor statements that stand for a signature chose the frame in the warm start, which the guide keeps.
    """
    guide, held = fit.encoder, rows.hold_out()
    assert isinstance(guide, AutoEncoder)
    objective, shared = _Objective(fit, len(rows)), guide.shared
    networks = [*guide.network.parameters(), *guide.others.parameters()]
    size = fit.program.subsample_size or options.batch_size
    theirs, width = [each for each in fit.program.tensors if each.requires_grad], float(guide.gain.diagonal().median())
    step = float(shared.log_scale.detach().exp().median().clamp_max(0.1)) if shared.sites else 0
    posterior = [([shared.loc], 0.3 * step), ([shared.log_scale, shared.shear], 0.03)] * bool(shared.sites)
    schedule = Schedule(options.max_steps, size, 40, patience=1, tolerance=0.02 + 1e-3 * fit.spec.num_columns)
    with fit.active():
        groups: list[tuple[Any, float]] = [(theirs, 2e-3 * min(1, width)), (networks, 2e-3), *posterior]
        run = train(objective, groups, rows[~held], rows[held], schedule, options.bar)
        if posterior and options.max_steps and run.status != "interrupted":
            schedule = Schedule(5 * _ROUND, max(size, min(len(rows), 2000)), _ROUND, 1, 4, tolerance=torch.inf)
            train(_Latest(objective), posterior, rows, rows[held][:2], schedule, options.bar)
    fit.record.history = history_table({0: run}, 0)
    return run


class _Latest(nn.Module):
    """A posterior cannot overfit, so each check counts as a gain and the last weights are kept."""

    def __init__(self, objective: _Objective) -> None:
        super().__init__()
        self.objective, self.checks = objective, 0

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        if self.training:
            return self.objective(**batch)
        self.checks += 1
        return {"loss": torch.tensor(-float(self.checks))}
