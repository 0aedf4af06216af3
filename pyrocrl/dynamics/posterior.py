"""The posterior of a switching model. A row is a step, counted over all sequences."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics import effects, export
from pyrocrl.dynamics.fit import Loaded, SequenceFit
from pyrocrl.dynamics.steps import Steps, positions
from pyrocrl.geometry.chains import draw_paths
from pyrocrl.inference.importance import log_mean_weight, pareto_k
from pyrocrl.io.stored import chunk_rows
from pyrocrl.models.transitions import lagged

_PRIOR_STEPS = 500


def factor_names(fit: SequenceFit) -> list[str]:
    return fit.state_names if fit.latent_dim else fit.regime_names


@torch.no_grad()
def step_groups(fit: SequenceFit, data: Loaded, num_draws: int | None) -> export.Groups:
    prior, spec, states, names = fit.prior, fit.spec, fit.states(data), factor_names(fit)
    num_draws = export.posterior_draws(num_draws, len(states), len(names), spec.decoding_work)
    count, kept = export.predictive_plan(num_draws, len(states), spec.num_columns)
    paths = draw_paths(states.posterior(prior).filtered, states.lengths, prior.chain()[0], num_draws)
    new = prior.draw(min(num_draws, export.PRIOR_DRAWS), min(_PRIOR_STEPS, len(states)))
    if fit.latent_dim:
        z = fit.model.frame(torch.cat([law.sample((num_draws,)) for law in fit.code_dists(data)], 1))
        likelihood, prior_z = _emission(fit, data, torch.arange(len(states)), z), new.states
        after = np.stack([fit.emit(draw[kept]).astype(np.float32) for draw in z[:count]])
    else:
        z, prior_z = (torch.eye(len(names))[regimes] for regimes in (paths, new.regimes))
        likelihood = (states.evidence(prior) - _log_volumes(fit, states)[:, None]).T.gather(0, paths)
        after = np.stack([fit.emit(ahead(fit, states, path, kept)).astype(np.float32) for path in paths[:count]])
    cells, columns = export.cell_axes(spec.image_shape, spec.column_names)
    every = {"row": np.arange(len(states)), "factor": np.array(names, object)}
    thinned, ids = {**every, **columns, "row": kept}, export.storable(data.names).repeat(states.lengths.numpy())

    def latents(z: Tensor, regimes: Tensor) -> dict[str, export.Variable]:
        return {"z": (["draw", "row", "factor"], z.numpy()), "regime": (["draw", "row"], regimes.int().numpy())}

    observed, steps = spec.scaling.restore(data.cells(torch.from_numpy(kept)), clip=False), positions(states.lengths)
    return {
        "posterior": (latents(z, paths), every),
        "log_likelihood": ({"x": (["draw", "row"], likelihood.float().numpy())}, every),
        "posterior_predictive": ({"x": (["draw", "row", *cells], after)}, thinned),
        "prior": (latents(prior_z, new.regimes), {"factor": every["factor"]}),
        "observed_data": ({"x": (["row", *cells], observed)}, thinned),
        "constant_data": ({"sequence": (["row"], ids), "step": (["row"], steps.numpy())}, every),
    }


@torch.no_grad()
def pointwise(fit: SequenceFit, data: Loaded, states: Steps, count: int | None, num_draws: int) -> pd.DataFrame:
    """For every step that has a past, or for at most ``count`` of them."""
    prior, place = fit.prior, positions(states.lengths)
    (matrix, law), lags = prior.chain(), prior.transitions.lags
    expected = torch.where(place[:, None] == 0, law, states.posterior(prior).filtered.roll(1, 0) @ matrix).log()
    rows = ((place >= lags) & data.observed.any(1)).nonzero()[:, 0]
    if count is not None:
        count = min(count, 20 + 10 * chunk_rows(num_draws * fit.spec.decoding_work))
        rows = rows[torch.randperm(len(rows))[:count]].sort().values
    if not fit.latent_dim:
        likelihood = (expected + states.evidence(prior)).logsumexp(1) - _log_volumes(fit, states)
        return pd.DataFrame({"log_likelihood": likelihood[rows], "pareto_k": np.nan}, rows.numpy())
    laws, past, tables = fit.code_dists(data), lagged(states.values, lags), []
    mean, scale = (torch.cat([getattr(each, name) for each in laws]) for name in ("mean", "scale_tril"))
    for some in rows.split(1 + 2**15 // num_draws):
        guide = fit.model.frame.push(torch.distributions.MultivariateNormal(mean[some], scale_tril=scale[some]))
        z = guide.sample((num_draws,))
        moves = prior.transitions.log_prob(past[some].repeat(num_draws, 1), z.flatten(0, 1))
        weights = (expected[some] + moves.unflatten(0, z.shape[:2])).logsumexp(2) - guide.log_prob(z)
        weights = weights + _emission(fit, data, some, z)
        tables.append(pd.DataFrame({"log_likelihood": log_mean_weight(weights), "pareto_k": pareto_k(weights)}))
    return pd.concat(tables).set_axis(rows.numpy())


@torch.no_grad()
def top_columns(fit: SequenceFit, states: Steps, top: int) -> pd.DataFrame:
    names, columns = factor_names(fit), fit.spec.column_names
    if fit.latent_dim:
        spread = torch.from_numpy(fit.spec.scaling.spread > 0).float()
        return effects.top_columns(fit.coder.decode, spread, states.values, names, columns, top)
    return effects.regime_effects(states.values, states.posterior(fit.prior).smoothed.float(), names, columns, top)


def ahead(fit: SequenceFit, states: Steps, path: Tensor, rows: np.ndarray) -> Tensor:
    """Draw some steps anew from their real past, in the regimes of ``path``. A step without a past stays."""
    transitions, regime = fit.prior.transitions, path[rows]
    noise = torch.randn(len(rows), transitions.dim) @ transitions.scale_tril.mT
    drawn = (transitions(lagged(states.values, transitions.lags)[rows]) + noise)[regime, torch.arange(len(rows))]
    return torch.where((positions(states.lengths)[rows] >= transitions.lags)[:, None], drawn, states.values[rows])


def _log_volumes(fit: SequenceFit, states: Steps) -> Tensor:
    return fit.spec.scaling.log_volumes(states.values.masked_fill(~states.scored(fit.plan.lags), torch.nan))


def _emission(fit: SequenceFit, data: Loaded, rows: Tensor, z: Tensor) -> Tensor:
    """The log-density, in the data's units, of some steps given draws ``z`` of their states."""
    size, parts = chunk_rows(len(z) * fit.spec.num_columns), []
    for some, part in zip(rows.split(size), z.split(size, 1), strict=True):
        x = data.cells(some)
        parts.append(fit.coder.model.x_dist(part, x).log_prob(x) - fit.spec.scaling.log_volumes(x))
    return torch.cat(parts, 1)
