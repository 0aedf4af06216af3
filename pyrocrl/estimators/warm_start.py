"""The first half of every warm start: an encoder whose codes hold the factors, and a decoder that inverts it."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.inference.backbones import Backbone
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.encoders import Flow
from pyrocrl.io.stored import read, some_rows
from pyrocrl.mixing.affine import explains
from pyrocrl.mixing.codes import affine_codes
from pyrocrl.mixing.pretraining import Reconstruction
from pyrocrl.mixing.rates import affordable_rows, fit_rates
from pyrocrl.mixing.readout import smooth_readout
from pyrocrl.mixing.sizing import span
from pyrocrl.mixing.weights import assign, nearest_linear, start_decoder, start_encoder, start_noise
from pyrocrl.mixing.working import Working, start_preparation, working_values
from pyrocrl.models.gaps import has_gaps
from pyrocrl.models.likelihoods import NegativeBinomialLikelihood


class Started(NamedTuple):
    """The rows with their codes, which the frame makes white, and a mask of those that are usable.

    The codes are ``refined`` if Newton steps, and not the encoder alone, gave them.
    """

    rows: Rows
    usable: Tensor
    refined: bool


def start_networks(fit: LatentEstimator, rows: Rows, held: Tensor, progress: str | None) -> Started:
    encoder, model, usable = fit.guide_.encoder, fit.model_, torch.ones(len(rows), dtype=torch.bool)
    inputs, work = (rows, None) if fit._scaling.image_shape else _prepared(fit, rows)
    if encoder.backbone is not None:
        sample = some_rows(inputs.x, 500)
        encoder.backbone.start_from(sample)
        if hasattr(model.decoder, "start_from"):
            model.decoder.start_from(model.likelihood.target(sample.mean(0)))
    if fit.init == "random":
        fit.guide_.refines = "none"  # an untrained decoder would lead the steps astray
        return Started(fit._with_codes(rows), usable, False)
    if encoder.backbone is None and work is not None:
        usable, straight = _from_polynomial(fit, inputs, work, held, progress)
    else:
        straight = _from_backbone(fit, encoder.backbone, inputs[~held], progress)
    if fit._is_polynomial and fit._scaling.counts:
        _fit_counts(fit, rows[usable & ~held].flat(), inputs[usable & ~held].flat())
    with torch.no_grad():
        inputs = inputs.having(code=inputs.mapped(lambda part: encoder.eval()(read(part.x))))
    if not fit._is_polynomial:
        inputs = _invert(fit, inputs, work, usable & ~held, straight)
    refined = fit.guide_.refines == "all" or (work is not None and has_gaps(read(rows.x)))
    return Started(fit._with_codes(rows) if refined else rows.having(code=inputs.code), usable, refined)


@torch.no_grad()
def _prepared(fit: LatentEstimator, rows: Rows) -> tuple[Rows, Working]:
    """Start whatever concerns counts and covariates. Return what the encoder reads, and the working values."""
    flat, counts, model, preparation = rows.flat(), fit._scaling.counts, fit.model_, fit.guide_.preparation
    x = read(flat.x)
    work = working_values(x, flat.given, counts, span(fit.latent_dim_, fit._start_degree))
    if preparation is not None:
        start_preparation(preparation, x, flat.given, counts)
    if work.slope is not None:
        model.nuisance.weight.copy_(work.slope.T)
    if counts:
        fit.guide_.refines = "all"
        model.likelihood.usual_total.fill_(0 if "size" in flat.given else preparation.shares.sum())
    if isinstance(model.likelihood, NegativeBinomialLikelihood) and work.excess is not None:
        model.likelihood.log_excess.copy_(work.excess.log())
    inputs = preparation(x, **flat.given).nan_to_num() if counts else work.values
    return rows.having(x=inputs.reshape(rows.x.shape), covariates=None, size=None), work


def _from_polynomial(
    fit: LatentEstimator, rows: Rows, work: Working, held: Tensor, progress: str | None
) -> tuple[Tensor, bool]:
    """Return the usable rows, and whether the codes are known to be an affine image of the factors."""
    # Each view of a row, where there are several, is a row to the decoder.
    views, degree, model, guide = rows.x.shape[1:-1].numel(), fit._start_degree, fit.model_, fit.guide_
    env = rows.env if "env" in rows.tensors else None
    codes = affine_codes(work.values, (~held).repeat_interleave(views), fit.latent_dim_, degree, env)
    usable = (codes.inliers & ~fit._unusable_rows(codes.values)).reshape(-1, views).all(1)
    fit._check_usable(rows[usable])
    codes = fit._revise_codes(rows.having(x=work.values.reshape(rows.x.shape)), codes, usable & ~held)
    chosen = (usable & ~held).repeat_interleave(views).nonzero().squeeze(1)
    chosen = chosen[torch.randperm(len(chosen))[:20_000]]
    x, values, work = read(rows.x).flatten(0, -2)[chosen], codes.values[chosen], work.select(chosen)
    if codes.nearly_linear and fit._is_polynomial and fit._stands_alone:
        guide.refines = "all"
    start_encoder(guide.encoder, x, values, nearest_linear(x, values) if guide.refines == "all" else codes.linear)
    if fit.decoder == "polynomial":
        start_decoder(model, model.likelihood.target(work.outputs), values)
        with torch.no_grad():
            start_noise(model, guide, work.outputs, values if guide.refines == "all" else guide.encoder(x), True)
        return usable, True
    if explains(values, work.values, degree):
        # Data that a linear map explains may be any bend of the factors; a true polynomial leaves no such freedom.
        return usable, not explains(values, work.values, 1)
    start_decoder(model, model.likelihood.target(x), values)
    Reconstruction(guide.encoder, model, noise=0.02).pretrain(Rows(x=x), 256, progress, fit.device)
    return usable, False


@torch.no_grad()
def _fit_counts(fit: LatentEstimator, rows: Rows, inputs: Rows) -> None:
    count = affordable_rows(1 + span(fit.latent_dim_, fit.degree_), fit.n_features_in_)
    if count:
        some, encoder = rows.some(count), fit.guide_.encoder
        x, prepared, given = read(rows.x[some]), read(inputs.x[some]), rows[some].given
        codes = fit_rates(fit.model_, fit.guide_.code(x, given), x, given)
        assign(encoder.linear, *nearest_linear(prepared, codes))


def _invert(fit: LatentEstimator, rows: Rows, work: Working | None, fitting: Tensor, straight: bool) -> Rows:
    """Straighten a network's codes unless they are ``straight``, and start the decoder and the noise from them."""
    rows, model, flow = _standardized(fit, rows, fitting), fit.model_, fit.guide_.encoder.flow
    if not straight and flow is not None and fit.init == "geometric":
        rows = _unbent(fit, flow, rows, fitting)
    model.frame.compose(inverse_root(covariance(rows.code[fitting].flatten(0, -2))))
    sample = fitting.nonzero()[:: 1 + len(rows) // (500 if work is None else 20_000), 0]
    x = read(rows.x[sample]) if work is None else work.outputs.reshape(rows.x.shape)[sample]
    x, codes = x.flatten(0, -2), rows.code[sample].flatten(0, -2)
    if work is not None:
        start_decoder(model, model.likelihood.target(x), codes)
    start_noise(model, fit.guide_, x, codes, trained=work is not None)
    return rows


def _from_backbone(fit: LatentEstimator, backbone: Backbone, rows: Rows, progress: str | None) -> bool:
    """Use the cheapest code that serves: a smooth read-out, one taught by the labels, or an autoencoder's."""
    encoder = fit.guide_.encoder
    if readout := smooth_readout(backbone, rows.x, fit.latent_dim_, unfold=not fit._trusts_readout):
        assign(encoder.linear, *readout)
        return fit._trusts_readout
    if lesson := fit._lesson(rows):
        lesson[0].pretrain(lesson[1], fit._rows_per_step, progress, fit.device)
        return True
    Reconstruction(encoder, fit.model_, noise=0.2).pretrain(Rows(x=rows.x), fit._rows_per_step, progress, fit.device)
    return False


def _standardized(fit: LatentEstimator, rows: Rows, fitting: Tensor) -> Rows:
    codes = rows.code[fitting].flatten(0, -2)
    centre, spread = codes.mean(0), codes.std(0).clamp_min(1e-12)
    fit.guide_.encoder.compose((1 / spread).diag(), -centre / spread)
    return rows.having(code=(rows.code - centre) / spread)


def _unbent(fit: LatentEstimator, flow: Flow, rows: Rows, fitting: Tensor) -> Rows:
    whitener = inverse_root(covariance(rows.code[fitting].flatten(0, -2)))
    fit.guide_.encoder.compose(whitener)
    codes = rows.code @ whitener
    fit._unbend(flow, rows.having(code=codes), fitting)
    flow.standardize(codes[fitting])
    with torch.no_grad():
        return rows.having(code=flow(codes)[0])
