"""The fit sequence for sequences: a coder of single steps, the regimes, joint SVI, and the graphs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.dynamics.candidates import choose_regimes
from pyrocrl.dynamics.chain import effective_moves
from pyrocrl.dynamics.checks import DISTINCT, assess_regimes
from pyrocrl.dynamics.durations import fit_durations, fit_switches
from pyrocrl.dynamics.fit import Loaded, SequenceFit
from pyrocrl.dynamics.fitting import SEARCH_STEPS, WINDOW, fit_regimes, per_step
from pyrocrl.dynamics.flows import fit_flow
from pyrocrl.dynamics.graphs import edge_strengths
from pyrocrl.dynamics.options import check_known, check_switching_data, check_switching_options, least_lags
from pyrocrl.dynamics.own import OwnTransitions, fit_own, own_options
from pyrocrl.dynamics.steps import Steps, split_windows
from pyrocrl.dynamics.tempering import temperatures
from pyrocrl.fitting.description import describe_columns
from pyrocrl.fitting.run import fit_rows
from pyrocrl.fitting.session import Outcome, run_fit
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.training import FitOptions, Run, Schedule, train
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import ordered
from pyrocrl.io.options import is_auto
from pyrocrl.io.recordings import Layout
from pyrocrl.io.rows import Rows
from pyrocrl.io.sequences import check_columns
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.io.stretches import sampled
from pyrocrl.mixing.selection import check_suited, select_size
from pyrocrl.models.likelihoods import COUNTS


def fit_sequences(title: str, options: Mapping[str, Any], sequences: Any, **columns: Any) -> Outcome:
    """``columns`` are the ``sequence``, ``time``, ``domain`` and ``labels``."""
    check_switching_options(options)
    has_domain = columns["domain"] is not None
    sequences, columns["domain"] = sampled(sequences, columns["domain"], columns["labels"])
    layout, given = Layout.learn(sequences, least_lags(options), options["covariates"], **columns)
    check_columns(table := given.steps)
    names = None if given.labels is None else ordered(list(pd.Series(given.labels).dropna().unique()))
    check_known(options, names, has_domain)
    kind = options["likelihood"]
    spec = DataSpec.of(title, table.values, table.columns, kind == "bernoulli", kind in COUNTS)
    sized = {**options, "latent_dim": _latent_dim(spec, options, table.values)}
    if options["model"] is not None:
        sized = own_options(sized, spec.num_columns, len(layout.covariates))
    fit = SequenceFit(spec, sized, layout)
    fit.regimes.names = names or []
    data = fit.standardize(given)
    check_switching_data(sized, table.values.shape[1:], data.observed, data.lengths)
    fit.record.fingerprint = Rows(x=data.x).fingerprint()
    # Labels and the like change a fit, so a checkpoint of the same steps without them must not be resumed.
    known = torch.cat([part.reshape(len(part), -1).float() for part in data.known.values()], 1)
    options = {**options, "model": type(options["model"]).__name__}
    return run_fit(options, fit.record.fingerprint + Rows(x=known).fingerprint(), partial(_fit, fit, data, sized))


def _latent_dim(spec: DataSpec, options: Mapping[str, Any], values: np.ndarray) -> int | None:
    """An automatic size is that of the steps as rows."""
    if not is_auto(options["latent_dim"]):
        return options["latent_dim"]
    rows = Rows(x=spec.scaling.observations(values[:: 1 + len(values) // 10_000]))
    return select_size(spec, {**options, "degree": "auto", "nuisance_dim": "auto"}, rows).latent_dim


def _fit(fit: SequenceFit, data: Loaded, options: Mapping[str, Any]) -> Outcome:
    interrupted = bool(fit.latent_dim) and _fit_coder(fit, data, options)
    plan, states = replace(fit.plan, max_steps=0) if interrupted else fit.plan, _fill(fit, fit.raw_states(data), data)
    free = not fit.latent_dim and is_auto(options["shrinkage"])
    count = None if is_auto(options["num_regimes"]) else int(options["num_regimes"])
    chosen = choose_regimes(states, count, plan, form=free and is_auto(options["lags"]), subjects=free)
    fit.assemble(chosen.prior, chosen.segmenter)
    regimes, fit.population, run = fit.regimes, chosen.population, chosen.run
    regimes.count, regimes.evidence = chosen.prior.transitions.num_regimes, chosen.count_evidence
    regimes.candidates, regimes.time_scales = chosen.candidates, chosen.time_scales
    regimes.agreement = chosen.agreement
    if interrupted:
        run.status = "interrupted"
    elif fit.latent_dim and run.status != "interrupted":
        run = _train_jointly(fit, data, states, _step_options(fit, options))
    if options["model"] is not None:
        fit_own(fit.prior, options["model"], fit.states(data), may_renumber=not regimes.names)
    history = pd.DataFrame(run.history)
    fit.record.history = history.assign(restart=0, kept=history.index == history["loss"].idxmin())
    _record_subjects(fit, states := fit.states(data), data)
    findings = _describe(fit, states, run)
    some = slice(None, None, 1 + len(states) // fit.spec.affordable_rows(SEARCH_STEPS, 1))
    factors = states.values if fit.latent_dim else states.posterior(fit.finder).smoothed
    fit.record.description = describe_columns(factors[some], read(data.x[some]))
    return Outcome(fit, run.status, findings)


def _fill(fit: SequenceFit, values: Tensor, data: Loaded) -> Steps:
    fit.fillers["states"].start_from(values, data.lengths)
    return replace(fit.fillers["states"](values, data.lengths), **data.known)


def _record_subjects(fit: SequenceFit, states: Steps, data: Loaded) -> None:
    """In the data's units, in which a reading is the gain times the usual subject's, plus the offset."""
    if states.gain is not None and states.offset is not None:
        axes = pd.Index(list(dict.fromkeys(data.source.subjects)), name="subject", tupleize_cols=False), fit.state_names
        scaling, gains = fit.spec.scaling, states.gain.double().numpy()
        fit.regimes.gains = pd.DataFrame(gains, *axes)
        fit.regimes.offsets = pd.DataFrame(scaling.restore(states.offset) - gains * scaling.centre, *axes)


def _step_options(fit: SequenceFit, options: Mapping[str, Any]) -> FitOptions:
    batch_size = options["batch_size"] or fit.mixing.batch_size(512)
    return FitOptions.of(options, title=fit.spec.title, batch_size=batch_size, num_restarts=1)


def _fit_coder(fit: SequenceFit, data: Loaded, options: Mapping[str, Any]) -> bool:
    """Return whether the user interrupted it."""
    if "columns" in fit.fillers:
        fit.fillers["columns"].start_from(data.x, data.lengths)
    x, present = fit.encoder_input(data), data.observed.any(1)
    rows = Rows(x=x if present.all() else x[present])
    check_suited(fit.mixing, rows.x)

    def train_flow(flow: Flow, codes: Tensor) -> None:
        values = torch.full((len(present), codes.shape[1]), torch.nan).index_put((present,), codes)
        steps, count = _fill(fit, values, data), options["num_regimes"]
        count = max(5, len(fit.regimes.names)) if is_auto(count) else int(count)
        prior, run = fit_regimes(steps, count, replace(fit.plan, max_steps=0))
        run.raise_if_interrupted()
        fit_flow(flow, prior, steps, fit.plan.max_steps, fit.plan.progress)

    fit.coder, _, status, _ = fit_rows(fit.step_signature(options, train_flow), rows, _step_options(fit, options))
    return status == "interrupted"


def _train_jointly(fit: SequenceFit, data: Loaded, states: Steps, options: FitOptions) -> Run:
    """SVI on windows. The encoder of single steps is held, or reconstruction would bend the state again."""
    model, guide, frames = fit.model, fit.guide, bool(fit.spec.image_shape)
    index = split_windows(data.lengths, 8 if frames else WINDOW, fit.plan.lags, 0.1, 400 if frames else 4000)
    size = index[0].shape[1]
    decoder_rate = 3e-4 if frames else 1e-3 * float(model.likelihood.scale.detach().median().clamp(max=1))
    others = nn.ModuleList([model.prior, model.likelihood, guide.context, guide.each_step.spread])
    rates = [(list(model.decoder.parameters()), decoder_rate), (list(others.parameters()), 1e-3 if frames else 3e-3)]
    tolerance, batch_size = size * (0.01 + 2e-3 * fit.spec.num_columns), max(2, options.batch_size // size)
    schedule = Schedule(options.max_steps, batch_size, check_every=50, patience=1, tolerance=tolerance)
    training, held = (fit.windows(data, states, part) for part in index)
    run = train(PenalizedELBO(model, guide), rates, training, held, schedule, options.bar, device=options.device)
    if not run.history:
        raise KeyboardInterrupt
    return per_step(run, size)


def _describe(fit: SequenceFit, states: Steps, run: Run) -> list[str]:
    """Order the unnamed regimes by use, and find the durations and graphs. Return what the user should be warned of."""
    weights, named = states.posterior(fit.summary).smoothed, len(fit.regimes.names)
    named = fit.regimes.count if isinstance(fit.prior.transitions, OwnTransitions) else named
    order = torch.cat([torch.arange(named), named + weights.sum(0)[named:].argsort(descending=True, stable=True)])
    weights, seen = weights[:, order], replace(states, labels=None)
    fit.prior.reorder(order)
    if lasting := fit.segmenter is not None:
        fit.summary.reorder(order)
        states = replace(states, labels=states.path(fit.summary))
    if fit.regimes.agreement is not None:
        fit.regimes.agreement = fit.regimes.agreement[order]
    if run.status != "interrupted":
        fit_durations(fit.prior, states)
        fit_switches(fit.prior, states)
    fit.regimes.temperatures = temperatures(fit.prior, fit.summary, states) if lasting else None
    describe = partial(edge_strengths, fit.prior.transitions, states, weights)
    try:
        fit.regimes.strengths = describe(0 if run.status == "interrupted" else fit.plan.max_steps).numpy()
    except KeyboardInterrupt:
        fit.regimes.strengths, run.status = describe(0).numpy(), "interrupted"
    states, seen = (each.some(SEARCH_STEPS, 1000, fit.plan.lags) for each in (states, seen))
    fit.record.sample = {"moves": effective_moves(fit.prior, states, weights.sum(0))}
    if unused := (weights.sum(0) < 2).nonzero().flatten().tolist():
        advice = "Lower num_regimes or, if they fit a glitch in the data, mark those cells as NaN."
        return [f"Regimes {listing(unused)} hold almost no steps. {advice}"]
    found = assess_regimes(fit.summary, seen, fit.regime_names, lasting)
    return Assessment([], [check for check in found.checks if check.assumption == DISTINCT]).warnings()
