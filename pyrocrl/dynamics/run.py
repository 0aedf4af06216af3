"""The fit sequence for sequences: a coder of single steps, the regimes, joint SVI, and the graphs."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.dynamics.chain import effective_moves
from pyrocrl.dynamics.checks import DISTINCT, assess_regimes
from pyrocrl.dynamics.fit import Loaded, SequenceFit
from pyrocrl.dynamics.fitting import WINDOW, fit_regimes, per_step
from pyrocrl.dynamics.flows import fit_flow
from pyrocrl.dynamics.graphs import edge_strengths
from pyrocrl.dynamics.options import check_switching_data, check_switching_options
from pyrocrl.dynamics.selection import choose_num_regimes
from pyrocrl.dynamics.steps import Steps, split_windows, windows
from pyrocrl.fitting.run import fit_rows
from pyrocrl.fitting.session import Outcome, run_fit
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.options import FitOptions
from pyrocrl.inference.training import Run, Schedule, train
from pyrocrl.io.arrays import listing
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.sequences import check_columns, read_sequences
from pyrocrl.io.spec import DataSpec
from pyrocrl.mixing.selection import check_suited

_MAX_CHECKED_STEPS = 20_000


def fit_sequences(title: str, options: Mapping[str, Any], sequences: Any, sequence: Hashable | None) -> Outcome:
    check_switching_options(options)
    given = read_sequences(sequences, sequence, options["lags"])
    check_columns(given)
    spec = DataSpec.of(title, given.values, given.columns, options["likelihood"] == "bernoulli", counts=False)
    fit = SequenceFit(spec, options, sequence)
    data = fit.standardize(given)
    check_switching_data(options, given.values.shape[1:], data.observed, data.lengths)
    fit.record.fingerprint = Rows(x=data.x).fingerprint()
    return run_fit(options, fit.record.fingerprint, partial(_fit, fit, data, options))


def _fit(fit: SequenceFit, data: Loaded, options: Mapping[str, Any]) -> Outcome:
    interrupted = bool(fit.latent_dim) and _fit_coder(fit, data, options)
    plan, states = replace(fit.plan, max_steps=0) if interrupted else fit.plan, _fill(fit, fit.raw_states(data), data)
    if is_auto(options["num_regimes"]):
        fit.regimes.count, fit.regimes.evidence = choose_num_regimes(states, plan)
    else:
        fit.regimes.count = int(options["num_regimes"])
    prior, run = fit_regimes(states, fit.regimes.count, plan)
    fit.assemble(prior)
    if interrupted:
        run.status = "interrupted"
    elif fit.latent_dim and run.status != "interrupted":
        run = _train_jointly(fit, data, states, _step_options(fit, options))
    history = pd.DataFrame(run.history)
    fit.record.history = history.assign(restart=0, kept=history.index == history["loss"].idxmin())
    findings = _describe(fit, fit.states(data), run)
    return Outcome(fit, run.status, findings)


def _fill(fit: SequenceFit, values: Tensor, data: Loaded) -> Steps:
    fit.fillers["states"].start_from(values, data.lengths)
    return fit.fillers["states"](values, data.lengths)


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
        steps, count = _fill(fit, values, data), 5 if is_auto(options["num_regimes"]) else int(options["num_regimes"])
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
    """Order the regimes by use and find their graphs. Return what the user should be warned of."""
    weights = states.posterior(fit.prior).smoothed
    use, order = weights.sum(0).sort(descending=True, stable=True)
    fit.prior.reorder(order)
    describe = partial(edge_strengths, fit.prior.transitions, states, weights[:, order])
    try:
        fit.regimes.strengths = describe(0 if run.status == "interrupted" else fit.plan.max_steps).numpy()
    except KeyboardInterrupt:
        fit.regimes.strengths, run.status = describe(0).numpy(), "interrupted"
    if len(states) > _MAX_CHECKED_STEPS:
        index = windows(states.lengths, 200, fit.plan.lags)
        states = states.select(index[:: -(-index.numel() // _MAX_CHECKED_STEPS)])
    fit.record.sample = {"moves": effective_moves(fit.prior, states, use)}
    if unused := (use < 2).nonzero().flatten().tolist():
        return [
            f"Regimes {listing(unused)} hold almost no steps. Lower num_regimes or, if they fit a glitch in the data, "
            "mark those cells as NaN."
        ]
    found = assess_regimes(fit.prior, states, fit.regime_names)
    return Assessment([], [check for check in found.checks if check.assumption == DISTINCT]).warnings()
