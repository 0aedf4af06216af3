"""The one fit sequence: validate, warm start, SVI on the penalised ELBO, canonical form."""

import warnings
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.estimators.estimator import Estimator
from pyrocrl.estimators.networks import make_backbone, make_decoder
from pyrocrl.estimators.options import check_enough_data, check_options
from pyrocrl.estimators.warm_start import start_networks
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.training import DivergenceError, Run, Schedule, evaluate, train
from pyrocrl.io.arrays import as_matrix, column_names, listing
from pyrocrl.io.images import as_images, holds_images
from pyrocrl.io.options import as_seed
from pyrocrl.io.scaling import Scaling
from pyrocrl.io.stored import Observations


def begin(estimator: LatentEstimator, X: Any) -> tuple[Any, Observations]:
    """Check the options and rows. Return an unfitted copy of the estimator, and the rows standardised.

    Fitting works on the copy, so that a failure at any point leaves the estimator as it was.
    """
    options = estimator.get_params(deep=False)
    check_options(options)
    draft = type(estimator)(**options)
    values, names = as_images(X) if holds_images(X) else as_matrix(X), column_names(X)
    draft._fitted_options, draft.n_features_in_ = options, values[0].size
    draft._scaling = Scaling.of(values, bounded=draft.likelihood == "bernoulli")
    if names is not None:
        draft.feature_names_in_ = np.array(names, dtype=object)
    x = draft._scaling.observations(values)
    check_networks(draft, x)
    return draft, x


def check_networks(draft: LatentEstimator, x: Observations) -> None:
    """Refuse a decoder or encoder that does not suit the rows, or rows that cannot hold the factors."""
    with isolated():
        make_decoder(draft.decoder, draft.latent_dim, draft.n_features_in_, draft.degree, draft._scaling.image_shape)
        make_backbone(draft.encoder, draft.n_features_in_, draft._scaling.image_shape)
    check_enough_data(x, draft.latent_dim, draft._start_degree)


class _Fit(NamedTuple):
    """One restart. ``rows`` are the usable ones, with their codes if training did not change those."""

    estimator: LatentEstimator
    run: Run
    rows: Rows


def complete(estimator: LatentEstimator, draft: LatentEstimator, rows: Rows) -> None:
    """Fit the draft, give the estimator the result, and warn of what the user should know."""
    with isolated(as_seed(draft.random_state)), torch.enable_grad():
        best, run, interrupted = best_fit(draft, rows)
    adopt(estimator, best)
    findings = best._findings()
    if len(best.outliers_):
        findings.insert(
            0,
            f"{len(best.outliers_)} rows lie far from the rest and were set aside as outliers: rows "
            f"{listing(best.outliers_.tolist())}. outliers_ lists them all; transform still encodes them.",
        )
    report(findings, run, interrupted, best.max_steps, stacklevel=4)


def best_fit(draft: LatentEstimator, rows: Rows) -> tuple[Any, Run, bool]:
    """Fit once for each restart. Return the fit with the best held-out loss, its run, and if Ctrl-C cut them short."""
    held = rows.hold_out(limit=400 if draft._scaling.image_shape else 2048)
    fits, interrupted = _restarts(draft, rows, held)
    chosen = next(iter(fits))
    if len(fits) > 1:
        shared = held.clone()
        for fit in fits.values():
            shared[fit.estimator.outliers_] = False
        chosen = min(fits, key=lambda i: evaluate(fits[i].estimator._objective(), rows[shared])["loss"])
    best, run, usable = fits[chosen]
    history = pd.DataFrame([{"restart": i, **row} for i, fit in fits.items() for row in fit.run.history])
    kept = history["loss"][history["restart"] == chosen].idxmin()
    best.history_ = history.assign(kept=history.index == kept)
    best._finish(usable if "code" in usable.tensors else best._with_codes(usable))
    return best, run, interrupted


def adopt(estimator: Estimator, fitted: Estimator) -> None:
    for name in [name for name in vars(estimator) if name.endswith("_")]:
        delattr(estimator, name)
    estimator.__dict__.update(vars(fitted))


def _restarts(draft: LatentEstimator, rows: Rows, held: Tensor) -> tuple[dict[int, _Fit], bool]:
    fits: dict[int, _Fit] = {}
    for restart in range(draft.num_restarts):
        candidate, last = copy(draft), restart == draft.num_restarts - 1
        title = type(draft).__name__ + (f" {restart + 1}/{draft.num_restarts}" if draft.num_restarts > 1 else "")
        try:
            fits[restart] = _fit_once(candidate, rows, held, title if draft.progress else None)
        except DivergenceError as error:
            if last and not fits:
                raise
            warnings.warn(f"Restart {restart} was dropped. {error}", ConvergenceWarning, stacklevel=4)
            continue
        except KeyboardInterrupt:
            if not fits:
                raise
            return fits, True
        if fits[restart].run.status == "interrupted":
            return fits, True
    return fits, False


def _fit_once(fit: LatentEstimator, rows: Rows, held: Tensor, progress: str | None) -> _Fit:
    fit._build()
    rows, usable = start_networks(fit, rows, held, progress)
    fit._start_factors(rows[usable & ~held], fit._factors(rows[usable & ~held]))
    fit.outliers_ = (~usable).nonzero().squeeze(1).numpy()
    holding = fit._holds_encoder and not fit._is_polynomial and fit.init == "geometric"
    rows, device = rows if holding else rows.having(code=None), torch.device(fit.device)
    objective, rates = fit._objective().to(device), _rates(fit, holding)
    training, validation = rows[usable & ~held].to(device), rows[usable & held].to(device)
    run = train(objective, rates, training, validation, _schedule(fit, rows.x.shape[1:].numel()), progress)
    objective.cpu()
    if not run.history:
        raise KeyboardInterrupt
    return _Fit(fit, run, rows[usable])


def _schedule(fit: LatentEstimator, row_size: int) -> Schedule:
    steps, size = fit.max_steps, fit._rows_per_step
    if fit._scaling.image_shape:
        # Under a normal likelihood this is a 2% gain in the noise; cross-entropy is far smaller.
        tolerance = row_size * (3e-4 if fit.likelihood == "bernoulli" else 0.02)
        return Schedule(steps, size, check_every=100, patience=2, tolerance=tolerance)
    # A thousandth of a nat for each column is a 0.1% change in the noise. An unsolved frame crosses plateaus.
    tolerance, patience = (0.02 + 1e-3 * row_size, 1) if fit.init == "geometric" else (0.05, 5)
    return Schedule(steps, size, check_every=40, patience=patience, tolerance=tolerance)


def _rates(fit: LatentEstimator, holding: bool) -> list[tuple[list[nn.Parameter], float]]:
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
    return [*rates, *encoder.rates(rate), (frame, 1e-3 * noise if fit.init == "geometric" else 2e-2)]


def report(findings: list[str], run: Run, interrupted: bool, max_steps: int, stacklevel: int = 3) -> None:
    for finding in findings:
        warnings.warn(finding, stacklevel=stacklevel)
    if interrupted:
        warnings.warn("Training was interrupted. The best model so far is kept.", ConvergenceWarning, stacklevel)
    elif run.status == "max_steps" and max_steps > 0:
        message = f"Training reached max_steps={max_steps} before the held-out loss was flat. Raise it to go on."
        warnings.warn(message, ConvergenceWarning, stacklevel)
