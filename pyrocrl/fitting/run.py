"""The one fit sequence for rows: codes, the signatures' directions, SVI on the penalised ELBO, canonical form."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyrocrl.diagnostics.comparison import agreement
from pyrocrl.inference.checkpoints import freeze, kept_in
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import each_seeded
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.training import DivergenceError, FitOptions, Run, evaluate, train
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.base import Mixing, start_rows
from pyrocrl.notices import warn
from pyrocrl.signatures.combination import Combination


class Fitted(NamedTuple):
    """The best restart, the ``status`` of its training, and some of the usable rows with their codes."""

    fit: Fit
    signatures: Combination
    status: str
    rows: Rows


class _Restart(NamedTuple):
    """``described`` holds the positions of the usable rows that the warm start saw."""

    fit: Fit
    signatures: Combination
    run: Run
    described: Tensor
    codes: Tensor | None


class _Solved(PenalizedELBO):
    """A polynomial's frame is the evidence's mode already, so the penalties are reported and not trained."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit.model, fit.guide)
        self._plain = (PenalizedELBO(fit.model.without_penalties(), fit.guide),)  # a tuple keeps it out of the state

    def forward(self, x: Tensor, **context: Tensor) -> dict[str, Tensor]:
        return self._plain[0].forward(x=x, **context) if self.training else super().forward(x=x, **context)


def fit_rows(signatures: Combination, rows: Rows, options: FitOptions) -> Fitted:
    """Fit once for each restart, and keep the fit with the best held-out loss."""
    held = rows.hold_out(limit=signatures.mixing.max_held_out(rows))
    fits, interrupted = _restarts(signatures, rows, held, options)
    losses, shared = dict.fromkeys(fits, 0.0), held.clone()
    if len(fits) > 1:
        for each in fits.values():
            shared[each.fit.record.outliers] = False
        losses = {i: evaluate(each.fit.objective(), rows[shared])["loss"] for i, each in fits.items()}
    chosen = min(losses, key=losses.__getitem__)
    best, signatures, run, described, codes = fits[chosen]
    best.record.history = history_table({i: each.run for i, each in fits.items()}, chosen)
    best.record.held_out = held.nonzero()[:, 0].numpy()
    usable = best.with_codes(rows[described]) if codes is None else rows[described].having(code=codes)
    signatures.finish(best, usable)
    if signatures.mixing.holds_encoder(signatures) and not signatures.mixing.affine:
        best.record.description["unseen"] = signatures.confirmed_by_held_out(best, usable, held[described])
    if len(fits) > 1:
        found = {i: each.fit.transform(rows[shared]).flatten(0, -2).numpy() for i, each in fits.items()}
        table = agreement(pd.DataFrame(found.pop(chosen), columns=signatures.names), found)
        table = table.rename(columns={"fit": "restart"})
        best.record.agreement = table.assign(extra_loss=table["restart"].map(losses) - losses[chosen])
    return Fitted(best, signatures, "interrupted" if interrupted else run.status, usable)


def history_table(runs: dict[int, Run], chosen: int) -> pd.DataFrame:
    history = pd.DataFrame([{"restart": i, **row} for i, run in runs.items() for row in run.history])
    return history.assign(kept=(history["restart"] == chosen) & (history["step"] == runs[chosen].kept_step))


def _restarts(
    signatures: Combination, rows: Rows, held: Tensor, options: FitOptions
) -> tuple[dict[int, _Restart], bool]:
    fits: dict[int, _Restart] = {}
    jobs = [partial(_fit_once, copy(signatures), rows, held, options, i) for i in range(options.num_restarts)]
    try:
        for restart, result in enumerate(each_seeded(jobs, options.n_jobs)):
            if isinstance(result, DivergenceError):
                if restart == len(jobs) - 1 and not fits:
                    raise result
                warn(f"Restart {restart} was dropped. {result}", ConvergenceWarning)
                continue
            fits[restart] = result
            if result.run.status == "interrupted":
                return fits, True
    except KeyboardInterrupt:
        if not fits:
            raise
        freeze()
        return fits, True
    return fits, False


def _fit_once(
    signatures: Combination, rows: Rows, held: Tensor, options: FitOptions, restart: int
) -> _Restart | DivergenceError:
    if options.num_restarts > 1:
        options = replace(options, title=f"{options.title} {restart + 1}/{options.num_restarts}")
    try:
        with kept_in(options.checkpoint, f"restart{restart}"):
            return _start_and_train(signatures, rows, held, options)
    except DivergenceError as error:
        return error


def _start_and_train(signatures: Combination, rows: Rows, held: Tensor, options: FitOptions) -> _Restart:
    fit, mixing = signatures.build(), signatures.mixing
    whole = mixing.starts_on_all(rows)
    some = torch.arange(len(rows)) if whole else rows.some(start_rows(rows))
    started, inliers, refined = mixing.codes(fit, rows if whole else rows[some], held[some], signatures, options)
    if len(missed := rows.missed_by(some)):  # a sample serves the mixing, but the signatures must see every label
        more = fit.with_codes(rows[missed])
        some, inliers = torch.cat([some, missed]), torch.cat([inliers, mixing.screen(fit, more, signatures)])
        started = rows[some].having(code=torch.cat([started.code, more.code]))
    training = started[inliers & ~held[some]]
    signatures.start(fit, mixing.with_searched(training))
    usable = inliers if whole else mixing.screen(fit, rows, signatures).index_put((some,), inliers)
    fit.record.outliers = (~usable).nonzero().squeeze(1).numpy()
    holding = (mixing.holds_encoder(signatures) or mixing.too_wide(rows)) and options.init == "geometric"
    rows = started if whole and (holding or refined) else rows
    schedule, rates = mixing.schedule(rows.x.shape[1:].numel(), options), _rates(fit, mixing, options, holding, refined)
    objective = _Solved(fit) if mixing.affine and options.init == "geometric" else fit.objective()
    run = train(
        objective, rates, rows[usable & ~held], rows[usable & held], schedule, options.bar, device=options.device
    )
    if not run.history:
        raise KeyboardInterrupt
    fit.guide.refines = "all" if mixing.should_refine(fit, started[inliers]) else "gaps"
    return _Restart(fit, signatures, run, some[inliers], started.code[inliers] if holding and not refined else None)


def _rates(
    fit: Fit, mixing: Mixing, options: FitOptions, holding: bool, refined: bool
) -> list[tuple[list[nn.Parameter], float]]:
    """An encoder whose codes are ``refined`` is only their starting point, and gets no gradient."""
    model, encoder, spread = fit.model, fit.guide.encoder, fit.spec.scaling.spread
    frame, decoder = list(model.frame.parameters()), list(model.decoder.parameters())
    taken = {id(parameter) for parameter in (*frame, *decoder, *encoder.parameters())}
    others = [parameter for parameter in fit.weights.parameters() if id(parameter) not in taken]
    noise = float(model.likelihood.scale.detach().cpu().expand(len(spread))[spread > 0].median().clamp(max=1))
    decoder_rate, encoder_rate = mixing.rates(noise, options.init)
    rates = [(decoder, decoder_rate), (others, 5e-3)]
    if holding:
        return rates
    rates += [] if refined else encoder.rates(encoder_rate)
    if options.init != "geometric":
        return [*rates, (frame, 2e-2)]
    return rates if mixing.affine else [*rates, (frame, 1e-3 * noise)]  # a polynomial's frame is the evidence's mode
