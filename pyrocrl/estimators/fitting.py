"""The one fit sequence: validate, warm start, SVI on the penalised ELBO, canonical form."""

import warnings
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.estimators.options import check_enough_data, check_options, own_decoder
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.starts.codes import affine_codes
from pyrocrl.inference.starts.weights import start_weights
from pyrocrl.inference.training import DivergenceError, Run, Schedule, evaluate, train
from pyrocrl.io.arrays import as_matrix, column_names, listing
from pyrocrl.io.options import as_seed
from pyrocrl.io.scaling import Scaling


def begin(estimator: LatentEstimator, X: Any) -> tuple[Any, Tensor]:
    """Check the options and rows. Return an unfitted copy of the estimator, and the rows standardised.

    Fitting works on the copy, so that a failure at any point leaves the estimator as it was.
    """
    options = estimator.get_params(deep=False)
    check_options(options)
    draft = type(estimator)(**options)
    values, names = as_matrix(X), column_names(X)
    draft._fitted_options, draft._scaling, draft.n_features_in_ = options, Scaling.of(values), values.shape[1]
    if names is not None:
        draft.feature_names_in_ = np.array(names, dtype=object)
    x = draft._scaling.standardize(values)
    check_enough_data(x, draft.latent_dim, draft.degree)
    if isinstance(draft.decoder, nn.Module):
        with isolated():
            own_decoder(draft.decoder, draft.latent_dim, draft.n_features_in_)
    return draft, x


def complete(estimator: LatentEstimator, draft: LatentEstimator, rows: Rows) -> None:
    """Fit the draft once for each restart, and give the estimator the fit with the best held-out loss."""
    with isolated(as_seed(draft.random_state)), torch.enable_grad():
        held = rows.hold_out()
        fits, interrupted = _restarts(draft, rows, held)
        chosen = next(iter(fits))
        if len(fits) > 1:
            shared = held.clone()
            for fit, _ in fits.values():
                shared[fit.outliers_] = False
            chosen = min(fits, key=lambda restart: evaluate(fits[restart][0]._objective(), rows[shared])["loss"])
        best, run = fits[chosen]
        history = pd.DataFrame([{"restart": i, **row} for i, (_, each) in fits.items() for row in each.history])
        kept = history["loss"][history["restart"] == chosen].idxmin()
        best.history_ = history.assign(kept=history.index == kept)
        usable = torch.ones(len(rows), dtype=torch.bool)
        usable[best.outliers_] = False
        best._finish(rows[usable])
    for name in [name for name in vars(estimator) if name.endswith("_")]:
        delattr(estimator, name)
    estimator.__dict__.update(vars(best))
    _report(best, run, interrupted)


def _restarts(draft: LatentEstimator, rows: Rows, held: Tensor) -> tuple[dict[int, tuple[LatentEstimator, Run]], bool]:
    fits: dict[int, tuple[LatentEstimator, Run]] = {}
    for restart in range(draft.num_restarts):
        candidate, last = copy(draft), restart == draft.num_restarts - 1
        title = type(draft).__name__ + (f" {restart + 1}/{draft.num_restarts}" if draft.num_restarts > 1 else "")
        try:
            run = _fit_once(candidate, rows, held, title if draft.progress else None)
        except DivergenceError as error:
            if last and not fits:
                raise
            warnings.warn(f"Restart {restart} was dropped. {error}", ConvergenceWarning, stacklevel=4)
            continue
        except KeyboardInterrupt:
            if not fits:
                raise
            return fits, True
        fits[restart] = candidate, run
        if run.status == "interrupted":
            return fits, True
    return fits, False


def _fit_once(fit: LatentEstimator, rows: Rows, held: Tensor, progress: str | None) -> Run:
    fit._build()
    usable = torch.ones(len(rows), dtype=torch.bool)
    if fit.init != "random":
        # Each view of a row, where there are several, is a row to the decoder.
        views = rows.x.shape[1:-1].numel()
        x = rows.x.flatten(0, -2)
        codes = affine_codes(x, (~held).repeat_interleave(views), fit.latent_dim, fit.degree)
        usable = (codes.inliers & ~fit._unusable_rows(codes.values)).reshape(-1, views).all(1)
        fit._check_usable(rows[usable])
        codes = fit._revise_codes(rows, codes, usable & ~held)
        start_weights(fit.model_, fit.guide_, x, codes, (usable & ~held).repeat_interleave(views))
    training, validation = rows[usable & ~held], rows[usable & held]
    fit._start_factors(training, fit._encode(training.x))
    fit.outliers_ = (~usable).nonzero().squeeze(1).numpy()
    device = torch.device(fit.device)
    objective = fit._objective().to(device)
    # A thousandth of a nat for each column is a 0.1% change in the noise. An unsolved frame crosses plateaus.
    tolerance, patience = (0.02 + 1e-3 * rows.x[0].numel(), 1) if fit.init == "geometric" else (0.05, 5)
    schedule = Schedule(fit.max_steps, fit.batch_size, check_every=40, patience=patience, tolerance=tolerance)
    run = train(objective, _rates(fit), training.to(device), validation.to(device), schedule, progress)
    objective.cpu()
    if not run.history:
        raise KeyboardInterrupt
    return run


def _rates(fit: LatentEstimator) -> list[tuple[list[nn.Parameter], float]]:
    model = fit.model_
    frame = list(model.frame.parameters())
    networks = [*model.decoder.parameters(), *fit.guide_.encoder.parameters()]
    taken = {id(parameter) for parameter in frame + networks}
    others = [parameter for parameter in fit._objective().parameters() if id(parameter) not in taken]
    # Adam's steps have a fixed size, and steps larger than the noise would undo a good start.
    noise = float(model.likelihood.scale.detach()[torch.from_numpy(fit._scaling.spread > 0)].median().clamp(max=1))
    frame_rate = 1e-3 * noise if fit.init == "geometric" else 2e-2
    return [(networks, (3e-3 if fit.init == "random" else 1e-3) * noise), (frame, frame_rate), (others, 5e-3)]


def _report(fit: LatentEstimator, run: Run, interrupted: bool) -> None:
    if len(fit.outliers_):
        warnings.warn(
            f"{len(fit.outliers_)} rows lie far from the rest and were set aside as outliers: rows "
            f"{listing(fit.outliers_.tolist())}. outliers_ lists them all; transform still encodes them.",
            stacklevel=4,
        )
    for finding in fit._findings():
        warnings.warn(finding, stacklevel=4)
    if interrupted:
        warnings.warn("Training was interrupted. The best model so far is kept.", ConvergenceWarning, stacklevel=4)
    elif run.status == "max_steps" and fit.max_steps > 0:
        message = f"Training reached max_steps={fit.max_steps} before the held-out loss was flat. Raise it to go on."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
