"""The posterior of a switching model. A row is a step, counted over all sequences."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics import effects, export
from pyrocrl.diagnostics.posterior import Parameters, less_optimism
from pyrocrl.dynamics.chain import chain_draws
from pyrocrl.dynamics.fit import Loaded, SequenceFit
from pyrocrl.dynamics.steps import Steps, positions
from pyrocrl.geometry.linear import least_squares
from pyrocrl.inference.importance import log_mean_weight, pareto_k
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import chunk_rows

_PRIOR_STEPS = 500


def factor_names(fit: SequenceFit) -> list[str]:
    return fit.state_names if fit.latent_dim else fit.regime_names


@torch.no_grad()
def step_groups(fit: SequenceFit, data: Loaded, method: str, num_draws: int | None) -> tuple[export.Groups, int]:
    """The groups, and the number of their chains."""
    prior, spec, states, names = fit.prior, fit.spec, fit.states(data), factor_names(fit)
    plan = export.sampling(method, num_draws, len(states), len(names), spec.decoding_work)
    count, kept = export.predictive_plan(plan.num_scored, len(states), spec.num_columns)
    drawn, stats = chain_draws(fit.record, plan.num_draws, method, plan.num_chains)
    filtered, predicted = states.posterior(prior).filtered, plan.spread_out(count)
    paths = states.chain(fit.finder).draw_paths(states.evidence(fit.finder), plan.total)
    new = prior.draw(min(plan.total, export.PRIOR_DRAWS), min(_PRIOR_STEPS, len(states)))
    if fit.latent_dim:
        z = fit.model.frame(torch.cat([law.sample((plan.total,)) for law in fit.code_dists(data)], 1))
        evidence, prior_z = _state_evidence(fit, data, states, plan.num_scored), new.states
        after = np.stack([fit.emit(draw[kept]).astype(np.float32) for draw in z[predicted]])
    else:
        z, prior_z = (torch.eye(len(names))[regimes] for regimes in (paths, new.regimes))
        evidence = states.evidence(prior) - _log_volumes(fit, states)[:, None]
        after = np.stack([fit.emit(ahead(fit, states, path, kept)).astype(np.float32) for path in paths[predicted]])
    matrices = drawn["transition"] if drawn else prior.chain()[0].expand(plan.total, -1, -1)
    # Stages and covariates change a drawn chain's expectation by as much as they change the fitted one's.
    ratio = _expected(fit, states) - _plainly_expected(fit, states, filtered, prior.chain()[0])
    expectations = ((ratio + _plainly_expected(fit, states, filtered, each)).log_softmax(1) for each in matrices)
    likelihood = torch.stack([(each + evidence).logsumexp(1) for each in expectations])
    is_training = fit.record.fingerprint == Rows(x=data.x).fingerprint()
    likelihood = less_optimism(
        likelihood, torch.tensor(_effective_parameters(fit, states) / len(states) if is_training else 0.0)
    )
    cells, columns = export.cell_axes(spec.image_shape, spec.column_names)
    every = {"row": np.arange(len(states)), "factor": np.array(names, object)}
    thinned, ids = {**every, **columns, "row": kept}, export.storable(data.names).repeat(states.lengths.numpy())

    def latents(z: Tensor, regimes: Tensor) -> dict[str, export.Variable]:
        return {"z": (["draw", "row", "factor"], z.numpy()), "regime": (["draw", "row"], regimes.int().numpy())}

    observed, steps = spec.scaling.restore(data.cells(torch.from_numpy(kept)), clip=False), positions(states.lengths)
    groups: export.Groups = {
        "posterior": (latents(z, paths), every),
        "log_likelihood": ({"x": (["draw", "row"], likelihood.numpy())}, every),
        "posterior_predictive": ({"x": (["draw", "row", *cells], after)}, thinned),
        "prior": (latents(prior_z, new.regimes), {"factor": every["factor"]}),
        "observed_data": ({"x": (["row", *cells], observed)}, thinned),
        "constant_data": ({"sequence": (["row"], ids), "step": (["row"], steps.numpy())}, every),
    }
    dims = {"transition": ["from_regime", "to_regime"], "duration": ["from_regime"]}  # "regime" names the paths
    variables = {name: (["draw", *dims[name]], values.numpy()) for name, values in drawn.items()}
    return Parameters(variables, {}, stats).add_to(groups), plan.num_chains


@torch.no_grad()
def pointwise(fit: SequenceFit, data: Loaded, states: Steps, count: int | None, num_draws: int) -> pd.DataFrame:
    """For every step that has a past, or for at most ``count`` of them."""
    place, lags = positions(states.lengths), fit.plan.lags
    expected = _expected(fit, states)
    rows = ((place >= lags) & data.observed.any(1)).nonzero()[:, 0]
    if count is not None:
        count = min(count, 20 + 10 * chunk_rows(num_draws * fit.spec.decoding_work))
        rows = rows[torch.randperm(len(rows))[:count]].sort().values
    if not fit.latent_dim:
        likelihood = (expected + states.evidence(fit.prior)).logsumexp(1) - _log_volumes(fit, states)
        return pd.DataFrame({"log_likelihood": likelihood[rows], "pareto_k": np.nan}, rows.numpy())
    tables = []
    for some, by_regime in _log_weights(fit, data, states, rows, num_draws):
        weights = (expected[some] + by_regime).logsumexp(2)
        tables.append(pd.DataFrame({"log_likelihood": log_mean_weight(weights), "pareto_k": pareto_k(weights)}))
    return pd.concat(tables).set_axis(rows.numpy())


@torch.no_grad()
def top_columns(fit: SequenceFit, states: Steps, top: int) -> pd.DataFrame:
    names, columns = factor_names(fit), fit.spec.column_names
    if fit.latent_dim:
        spread = torch.from_numpy(fit.spec.scaling.spread > 0).float()
        return effects.top_columns(fit.coder.decode, spread, states.values, names, columns, top)
    return effects.regime_effects(states.values, states.posterior(fit.finder).smoothed.float(), names, columns, top)


def ahead(fit: SequenceFit, states: Steps, path: Tensor, rows: np.ndarray) -> Tensor:
    """Draw some steps anew from their real past, in the regimes of ``path``. A step without a past stays."""
    transitions, regime = fit.prior.transitions, path[rows]
    drawn = transitions.draw(states.past(transitions.lags)[rows])[regime, torch.arange(len(rows))]
    drawn = torch.where((positions(states.lengths)[rows] >= transitions.lags)[:, None], drawn, states.values[rows])
    return states.as_read(drawn, rows)


def _expected(fit: SequenceFit, states: Steps) -> Tensor:
    """The log-probability of each step's regime, given the steps before."""
    return states.chain(fit.prior).expected(states.evidence(fit.prior)).clamp_min(1e-300).log()


def _plainly_expected(fit: SequenceFit, states: Steps, filtered: Tensor, matrix: Tensor) -> Tensor:
    """The same under a Markov chain with this ``matrix``."""
    first = positions(states.lengths)[:, None] == 0
    return torch.where(first, fit.prior.chain()[1], filtered.roll(1, 0) @ matrix).clamp_min(1e-300).log()


def _log_weights(
    fit: SequenceFit, data: Loaded, states: Steps, rows: Tensor, num_draws: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some of the steps with the importance weights of their states, ``(draws, steps, regimes)``."""
    laws, transitions = fit.code_dists(data), fit.prior.transitions
    past = states.past(transitions.lags)
    mean, scale = (torch.cat([getattr(each, name) for each in laws]) for name in ("mean", "scale_tril"))
    for some in rows.split(1 + 2**15 // num_draws):
        guide = fit.model.frame.push(torch.distributions.MultivariateNormal(mean[some], scale_tril=scale[some]))
        z = guide.sample((num_draws,))
        moves = transitions.log_prob(past[some].repeat(num_draws, 1), z.flatten(0, 1)).unflatten(0, z.shape[:2])
        yield some, moves + (_emission(fit, data, some, z) - guide.log_prob(z))[..., None]


def _state_evidence(fit: SequenceFit, data: Loaded, states: Steps, num_draws: int) -> Tensor:
    """Each step's log-density in each regime with its state integrated out, and 0 where it has no past."""
    evidence = torch.zeros(len(states), fit.regimes.count, dtype=torch.float64)
    rows = ((positions(states.lengths) >= fit.plan.lags) & data.observed.any(1)).nonzero()[:, 0]
    for some, weights in _log_weights(fit, data, states, rows, num_draws):
        evidence[some] = log_mean_weight(weights).double()
    return evidence


def _effective_parameters(fit: SequenceFit, states: Steps) -> float:
    """Those of the dynamics. A decoder's are left out.

    Early stopping leaves most of a network unused. Each direction of its hidden units counts for as much as it moves
    the regime's steps, up to the one standard error that fitting noise would move them by.
    """
    transitions, usable = fit.prior.transitions, states.complete(fit.plan.lags)
    scales = transitions.scale_tril[: len(transitions.raw_scale)]
    count = float(transitions.correction.numel() + scales.count_nonzero())
    if not transitions.hidden_dim or not usable.any():
        return count
    past, smoothed = states.past(transitions.lags)[usable], states.posterior(fit.prior).smoothed[usable]
    features = transitions.features(past).double()
    for regime, root in enumerate(smoothed.sqrt().T[..., None]):
        hidden = (
            past @ transitions.whitener @ transitions.hidden_weight[regime] + transitions.hidden_bias[regime]
        ).tanh()
        curved = root * (hidden - features @ least_squares(root * features, root * hidden))
        _, sizes, axes = torch.linalg.svd(curved, full_matrices=False)
        count += float((sizes[:, None] * axes @ transitions.output_weight[regime].double()).square().clamp_max(1).sum())
    return count


def _log_volumes(fit: SequenceFit, states: Steps) -> Tensor:
    scored = states.values.masked_fill(~states.scored(fit.plan.lags), torch.nan)
    return fit.spec.scaling.log_volumes(scored) + states.log_gains(fit.plan.lags)


def _emission(fit: SequenceFit, data: Loaded, rows: Tensor, z: Tensor) -> Tensor:
    """The log-density, in the data's units, of some steps given draws ``z`` of their states."""
    size, parts = chunk_rows(len(z) * fit.spec.num_columns), []
    for some, part in zip(rows.split(size), z.split(size, 1), strict=True):
        x = data.cells(some)
        parts.append(fit.coder.model.x_dist(part, x).log_prob(x) - fit.spec.scaling.log_volumes(x))
    return torch.cat(parts, 1)
