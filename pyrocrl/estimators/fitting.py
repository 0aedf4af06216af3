"""The one fit sequence: validate, warm start, SVI on the penalised ELBO, canonical form."""

import warnings
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyrocrl.diagnostics.agreement import agreement
from pyrocrl.estimators.base import MAX_BENT_DIM, LatentEstimator
from pyrocrl.estimators.options import check_enough_data, check_options, is_auto
from pyrocrl.estimators.session import Outcome, conduct
from pyrocrl.estimators.warm_start import start_networks
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.checkpoints import freeze, kept_in
from pyrocrl.inference.isolation import each_seeded, isolated
from pyrocrl.inference.residuals import EXPLAINED
from pyrocrl.inference.training import DivergenceError, Run, Schedule, evaluate, train
from pyrocrl.io.arrays import listing
from pyrocrl.io.images import as_images, holds_images
from pyrocrl.io.matrices import Matrix, as_rows, check_measured, feature_names, without_columns
from pyrocrl.io.side import SideColumns
from pyrocrl.io.stored import Observations, read
from pyrocrl.mixing.networks import make_backbone, make_decoder
from pyrocrl.mixing.sizing import choose_size
from pyrocrl.mixing.working import working_values
from pyrocrl.models.likelihoods import COUNTS

# The warm start and the final description see this many rows, or cells. SVI draws on all of them.
_MAX_START_ROWS = 40_000
_MAX_START_CELLS = 20_000_000


def begin(estimator: LatentEstimator, X: Any, env: Any = None) -> tuple[Any, Rows]:
    """Check the options and rows. Return a draft of the estimator, and the rows standardised."""
    draft = estimator._draft()
    check_options(draft._fitted_options)
    draft._side = SideColumns.of(X, env, draft.covariates, draft.size_factors)
    features = without_columns(X, draft._side.names)
    if holds_images(X):
        values: Matrix = as_images(X)
        if is_auto(draft.latent_dim) or draft.likelihood in COUNTS:
            raise ValueError(
                f"X has shape {values.shape}, so it holds images. They need a number for latent_dim, and a likelihood "
                "that is not for counts. For a table, pass shape (rows, columns)."
            )
    else:
        values = as_rows(features)
        check_measured(values, feature_names(features))
    draft._learn_units(values, feature_names(features))
    return draft, Rows(x=draft._scaling.observations(values), **draft._side.read(X))


def settle_size(draft: LatentEstimator, rows: Rows) -> None:
    """Decide the sizes that are "auto", and refuse those that the rows or the networks do not suit."""
    dim, degree = (None if is_auto(size) else int(size) for size in (draft.latent_dim, draft.degree))
    if degree is None and (draft._scaling.image_shape or draft._scaling.bounded or draft.encoder is not None):
        degree = 2  # a backbone leaves the warm start's polynomial unused, and binary cells hide the degree of logits
    draft.latent_dim_, draft.degree_ = dim or 1, degree or 1
    if dim is None and isinstance(draft.decoder, nn.Module):
        raise ValueError("latent_dim='auto' cannot size a decoder of your own. Give the width of its input.")
    check_networks(draft, rows.x)
    if dim is None or (degree is None and (draft.decoder == "polynomial" or dim <= MAX_BENT_DIM)):
        with isolated(), torch.enable_grad():
            sample, counts = rows[rows.some(min(4000, _start_rows(rows)))].flat(), draft._scaling.counts
            values = working_values(read(sample.x), sample.given, counts, 60 if counts else 100).values
            # Log-rates are only approximate, and each label needs a few rows for each factor.
            fewest = int(rows.env.bincount().min()) if "env" in rows.tensors else len(rows)
            size = choose_size(values, dim, degree, (15 if counts else 1) * EXPLAINED, fewest // 4)
            draft.latent_dim_, draft.degree_, draft.size_evidence_ = size
        check_networks(draft, rows.x)


def check_networks(draft: LatentEstimator, x: Observations) -> None:
    """Refuse a decoder or encoder that does not suit the rows, or rows that cannot hold the factors."""
    width, shape = draft.n_features_in_, draft._scaling.image_shape
    with isolated():
        if draft.decoder != "polynomial" or shape:
            make_decoder(draft.decoder, draft.latent_dim_, width, draft.degree_, shape)
        make_backbone(draft.encoder, width, shape)
    check_enough_data(x, draft.latent_dim_, draft._start_degree)


class _Fit(NamedTuple):
    """One restart. ``described`` holds the positions of the usable rows that its warm start saw."""

    estimator: LatentEstimator
    run: Run
    described: Tensor
    codes: Tensor | None


def complete(estimator: LatentEstimator, draft: LatentEstimator, rows: Rows) -> None:
    """Fit the draft, give the estimator the result, and warn of what the user should know."""

    def job() -> Outcome:
        best, status, described = best_fit(draft, rows)
        findings = best._findings(described)
        if len(best.outliers_):
            findings.insert(
                0,
                f"{len(best.outliers_)} rows lie far from the rest and were set aside as outliers: rows "
                f"{listing(best.outliers_.tolist())}. outliers_ lists them all; transform still encodes them.",
            )
        return Outcome(best, status, findings)

    draft._fingerprint = rows.first_view().having(env=None).fingerprint()
    conduct(estimator, rows.fingerprint(), job, stacklevel=4)


def best_fit(draft: LatentEstimator, rows: Rows) -> tuple[Any, str, Rows]:
    """Fit once for each restart. Return the fit with the best held-out loss, its status, and some rows with codes."""
    held = rows.hold_out(limit=400 if draft._scaling.image_shape else max(100, min(2048, _start_rows(rows) // 10)))
    fits, interrupted = _restarts(draft, rows, held)
    losses, shared = dict.fromkeys(fits, 0.0), held.clone()
    if len(fits) > 1:
        for fit in fits.values():
            shared[fit.estimator.outliers_] = False
        losses = {i: evaluate(fit.estimator._objective(), rows[shared])["loss"] for i, fit in fits.items()}
    chosen = min(losses, key=losses.__getitem__)
    best, run, described, codes = fits[chosen]
    history = pd.DataFrame([{"restart": i, **row} for i, fit in fits.items() for row in fit.run.history])
    kept = history["loss"][history["restart"] == chosen].idxmin()
    best.history_, best._held_out = history.assign(kept=history.index == kept), held.nonzero()[:, 0].numpy()
    usable = best._with_codes(rows[described]) if codes is None else rows[described].having(code=codes)
    best._finish(usable)
    if len(fits) > 1:
        found = {i: fit.estimator._encode(rows[shared]).flatten(0, -2).numpy() for i, fit in fits.items()}
        table = agreement(pd.DataFrame(found.pop(chosen), columns=best.get_feature_names_out()), found)
        table = table.rename(columns={"fit": "restart"})
        best.restart_agreement_ = table.assign(extra_loss=table["restart"].map(losses) - losses[chosen])
    return best, "interrupted" if interrupted else run.status, usable


def _start_rows(rows: Rows) -> int:
    return min(_MAX_START_ROWS, max(2000, _MAX_START_CELLS // rows.x.shape[1:].numel()))


def _restarts(draft: LatentEstimator, rows: Rows, held: Tensor) -> tuple[dict[int, _Fit], bool]:
    fits: dict[int, _Fit] = {}
    jobs = [partial(_fit_once, copy(draft), rows, held, restart) for restart in range(draft.num_restarts)]
    try:
        for restart, result in enumerate(each_seeded(jobs, draft.n_jobs)):
            if isinstance(result, DivergenceError):
                if restart == len(jobs) - 1 and not fits:
                    raise result
                warnings.warn(f"Restart {restart} was dropped. {result}", ConvergenceWarning, stacklevel=7)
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


def _fit_once(fit: LatentEstimator, rows: Rows, held: Tensor, restart: int) -> _Fit | DivergenceError:
    title = type(fit).__name__ + (f" {restart + 1}/{fit.num_restarts}" if fit.num_restarts > 1 else "")
    try:
        with kept_in(fit.checkpoint, f"restart{restart}"):
            return _start_and_train(fit, rows, held, title if fit.progress else None)
    except DivergenceError as error:
        return error


def _start_and_train(fit: LatentEstimator, rows: Rows, held: Tensor, progress: str | None) -> _Fit:
    fit._build()
    whole = len(rows) <= _start_rows(rows) or bool(fit._scaling.image_shape) or not fit._stands_alone
    some = torch.arange(len(rows)) if whole else rows.some(_start_rows(rows))
    started, inliers, refined = start_networks(fit, rows if whole else rows[some], held[some], progress)
    fit._start_factors(started[inliers & ~held[some]], fit._factors(started[inliers & ~held[some]]))
    usable = inliers if whole else fit._screen(rows).index_put((some,), inliers)
    fit.outliers_ = (~usable).nonzero().squeeze(1).numpy()
    holding = fit._holds_encoder and not fit._is_polynomial and fit.init == "geometric"
    rows = started if whole and (holding or refined) else rows
    schedule, rates = _schedule(fit, rows.x.shape[1:].numel()), _rates(fit, holding, refined)
    run = train(
        fit._objective(), rates, rows[usable & ~held], rows[usable & held], schedule, progress, device=fit.device
    )
    if not run.history:
        raise KeyboardInterrupt
    fit._refines = fit.guide_.refines = "all" if _should_refine(fit, started[inliers]) else "gaps"
    return _Fit(fit, run, some[inliers], started.code[inliers] if holding and not refined else None)


def _should_refine(fit: LatentEstimator, rows: Rows) -> bool:
    """Newton steps trust the decoder over the encoder, which is right only where the decoder explains the data."""
    if fit.guide_.refines == "all":
        return True
    roomy = fit._stands_alone and fit._is_polynomial and fit.n_features_in_ >= 2 * fit.latent_dim_
    return roomy and fit._misfit(rows).share <= EXPLAINED


def _schedule(fit: LatentEstimator, row_size: int) -> Schedule:
    steps, size = fit.max_steps, fit._rows_per_step
    if fit._scaling.image_shape:
        # Under a normal likelihood this is a 2% gain in the noise; cross-entropy is far smaller.
        tolerance = row_size * (3e-4 if fit.likelihood == "bernoulli" else 0.02)
        return Schedule(steps, size, check_every=100, patience=2, tolerance=tolerance)
    # A thousandth of a nat for each column is a 0.1% change in the noise. An unsolved frame crosses plateaus.
    tolerance, patience = (0.02 + 1e-3 * row_size, 1) if fit.init == "geometric" else (0.05, 5)
    return Schedule(steps, size, check_every=40, patience=patience, tolerance=tolerance)


def _rates(fit: LatentEstimator, holding: bool, refined: bool) -> list[tuple[list[nn.Parameter], float]]:
    """An encoder whose codes are ``refined`` is only their starting point, and gets no gradient."""
    model, encoder = fit.model_, fit.guide_.encoder
    frame, decoder = list(model.frame.parameters()), list(model.decoder.parameters())
    taken = {id(parameter) for parameter in (*frame, *decoder, *encoder.parameters())}
    others = [parameter for parameter in fit._objective().parameters() if id(parameter) not in taken]
    # Adam's steps have a fixed size, and steps larger than the noise would undo a good start.
    scale = model.likelihood.scale.detach().cpu().expand(len(fit._scaling.spread))
    noise = float(scale[torch.from_numpy(fit._scaling.spread > 0)].median().clamp(max=1))
    rate = (3e-3 if fit.init == "random" else 1e-3) * noise
    if fit._scaling.image_shape:  # the decoder has most of its learning still ahead
        rate = 2e-3 if fit.init == "random" else 3e-4
    rates = [(decoder, 2e-3 if fit._scaling.image_shape else rate), (others, 5e-3)]
    if holding:
        return rates
    return [
        *rates,
        *([] if refined else encoder.rates(rate)),
        (frame, 1e-3 * noise if fit.init == "geometric" else 2e-2),
    ]
