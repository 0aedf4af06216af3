"""The first half of every warm start: an encoder whose codes hold the factors, and a decoder that inverts it."""

import torch
from torch import Tensor

from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.inference.backbones import Backbone
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.starts.affine import explains
from pyrocrl.inference.starts.codes import affine_codes
from pyrocrl.inference.starts.lessons import Reconstruction
from pyrocrl.inference.starts.readout import smooth_readout
from pyrocrl.inference.starts.weights import assign, start_decoder, start_encoder, start_noise
from pyrocrl.io.stored import read, some_rows


def start_networks(fit: LatentEstimator, rows: Rows, held: Tensor, progress: str | None) -> tuple[Rows, Tensor]:
    """Return the rows with their codes, which the frame then makes white, and a mask of those that are usable."""
    encoder, model = fit.guide_.encoder, fit.model_
    usable = torch.ones(len(rows), dtype=torch.bool)
    if encoder.backbone is not None:
        sample = some_rows(rows.x, 500)
        encoder.backbone.start_from(sample)
        if hasattr(model.decoder, "start_from"):
            model.decoder.start_from(model.likelihood.target(sample.mean(0)))
    if fit.init == "random":
        return fit._with_codes(rows), usable
    if encoder.backbone is None:
        usable, straight = _from_polynomial(fit, rows, held, progress)
    else:
        straight = _from_backbone(fit, encoder.backbone, rows[~held], progress)
    rows = fit._with_codes(rows)
    if fit._is_polynomial:
        return rows, usable
    rows = _standardized(fit, rows, usable & ~held)
    if not straight and encoder.flow is not None and fit.init == "geometric":
        rows = _unbent(fit, encoder.flow, rows, usable & ~held)
    model.frame.compose(inverse_root(covariance(rows.code[usable & ~held].flatten(0, -2))))
    sample_rows = rows[usable & ~held][:: 1 + len(rows) // (500 if fit._scaling.image_shape else 20_000)]
    x, codes = read(sample_rows.x).flatten(0, -2), sample_rows.code.flatten(0, -2)
    if not fit._scaling.image_shape:
        start_decoder(model, x, codes)
    start_noise(model, fit.guide_, x, codes, trained=not fit._scaling.image_shape)
    return rows, usable


def _from_polynomial(fit: LatentEstimator, rows: Rows, held: Tensor, progress: str | None) -> tuple[Tensor, bool]:
    """Return the usable rows, and whether the codes are known to be an affine image of the factors."""
    # Each view of a row, where there are several, is a row to the decoder.
    views, x = rows.x.shape[1:-1].numel(), read(rows.x).flatten(0, -2)
    degree = fit._start_degree
    env = rows.env if "env" in rows.tensors else None
    codes = affine_codes(x, (~held).repeat_interleave(views), fit.latent_dim, degree, env)
    usable = (codes.inliers & ~fit._unusable_rows(codes.values)).reshape(-1, views).all(1)
    fit._check_usable(rows[usable])
    codes = fit._revise_codes(rows, codes, usable & ~held)
    chosen = (usable & ~held).repeat_interleave(views).nonzero().squeeze(1)
    chosen = chosen[torch.randperm(len(chosen))[:20_000]]
    x, values, encoder = x[chosen], codes.values[chosen], fit.guide_.encoder
    start_encoder(encoder, x, values, codes.linear)
    if fit.decoder == "polynomial":
        start_decoder(fit.model_, x, values)
        with torch.no_grad():
            start_noise(fit.model_, fit.guide_, x, encoder(x), trained=True)
        return usable, True
    if explains(values, x, degree):
        # Data that a linear map explains may be any bend of the factors; a true polynomial leaves no such freedom.
        return usable, not explains(values, x, 1)
    start_decoder(fit.model_, x, values)
    Reconstruction(encoder, fit.model_, noise=0.02).teach(Rows(x=x), 256, progress)
    return usable, False


def _from_backbone(fit: LatentEstimator, backbone: Backbone, rows: Rows, progress: str | None) -> bool:
    """Use the cheapest code that serves: a smooth read-out, one taught by the labels, or an autoencoder's."""
    encoder = fit.guide_.encoder
    if readout := smooth_readout(backbone, rows.x, fit.latent_dim, unfold=not fit._trusts_readout):
        assign(encoder.linear, *readout)
        return fit._trusts_readout
    if lesson := fit._lesson(rows):
        lesson[0].teach(lesson[1], fit._rows_per_step, progress)
        return True
    Reconstruction(encoder, fit.model_, noise=0.2).teach(Rows(x=rows.x), fit._rows_per_step, progress)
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
