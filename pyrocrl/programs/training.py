"""SVI for a program and its `AutoEncoder`, from a warm start."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.inference.objective import Antithetic
from pyrocrl.inference.training import FitOptions, Run, Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.programs.fit import ProgramFit
from pyrocrl.programs.guide import AutoEncoder

# The global latents' posterior is annealed over five rounds of this many steps.
_ROUND = 40


class _Objective(nn.Module):
    """The negative ELBO of a row. Global sites and factor statements count once for all ``num_rows``."""

    def __init__(self, fit: ProgramFit, guide: AutoEncoder, num_rows: int, without: list[str]) -> None:
        super().__init__()
        self.weights, self.fit, self.num_rows, self.without = fit.weights, fit, num_rows, without
        self._guide = (guide,)

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        program, arrays, guide = self.fit.program, self.fit.arrays(Rows(**batch)), self._guide[0]
        (values, entropy), terms, state = self.fit.draw_rows(arrays), [], torch.get_rng_state()
        # A batch's error in a global's mean is odd in the draw, and cancels in an antithetic pair.
        for names in ([], ["_dense_globals", "_diagonal_globals"])[: 1 + bool(program.shared)]:
            torch.set_rng_state(state)
            with Antithetic(names):
                sites = program.run(arrays, program=lambda x, **_: guide.shared())
            shared = {name: sites[name]["value"] for name in program.shared}
            found = program.density(arrays, values | shared, self.without)
            rows = sum(found.observed.values(), found.latent + entropy).mean() + found.batch / len(entropy)
            terms.append(
                rows
                + (found.shared - sum(site["fn"].log_prob(site["value"]).sum() for site in sites.values()))
                / self.num_rows
            )
        elbo = torch.stack(terms).mean()
        return {"loss": -elbo, "elbo": elbo}


def refine(fit: ProgramFit, rows: Rows, options: FitOptions, without: list[str]) -> Run:
    """Train until the held-out loss is flat, and then anneal the global latents on all rows.

    The factor statements ``without`` chose the frame in the warm start, which the guide keeps.
    """
    guide, held = fit.encoder, rows.hold_out()
    assert isinstance(guide, AutoEncoder)
    objective, shared = _Objective(fit, guide, len(rows), without), guide.shared
    networks, size = (
        [*guide.network.parameters(), *guide.others.parameters()],
        fit.program.subsample_size or options.batch_size,
    )
    theirs, width = [each for each in fit.program.tensors if each.requires_grad], float(guide.gain.diagonal().median())
    rate, step = (
        2e-3 * min(1, width),
        float(shared.log_scale.detach().exp().median().clamp_max(0.1)) if shared.sites else 0,
    )
    posterior = [([shared.loc], 0.3 * step), ([shared.log_scale, shared.shear], 0.03)] * bool(shared.sites)
    schedule = Schedule(options.max_steps, size, 40, patience=1, tolerance=0.02 + 1e-3 * fit.spec.num_columns)
    with fit.active():
        groups: list[tuple[Any, float]] = [(theirs, rate), (networks, 2e-3), *posterior]
        run = train(objective, groups, rows[~held], rows[held], schedule, options.bar)
        if posterior and options.max_steps and run.status != "interrupted":
            schedule = Schedule(5 * _ROUND, max(size, min(len(rows), 2000)), _ROUND, 1, 4, tolerance=torch.inf)
            train(_Latest(objective), posterior, rows, rows[held][:2], schedule, options.bar)
    history = pd.DataFrame([{"restart": 0, **row} for row in run.history])
    fit.record.history = history.assign(kept=history["step"] == run.kept_step)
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
