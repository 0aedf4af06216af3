"""Mixing with a network on either side, whose codes are learned and then made affine by a flow."""

from typing import ClassVar

import torch
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression, covariance, inverse_root
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.training import FitOptions, Schedule
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.affine import explains
from pyrocrl.mixing.base import Examination, Guidance, Mixing
from pyrocrl.mixing.checks import explains_images
from pyrocrl.mixing.networks import assign, nearest_linear, start_decoder, start_encoder, start_noise
from pyrocrl.mixing.pretraining import Reconstruction
from pyrocrl.mixing.readout import smooth_readout
from pyrocrl.mixing.wide_code import wide_code_of
from pyrocrl.mixing.working import Working


class NeuralMixing(Mixing):
    """A table with a neural decoder, or with an encoder of the user's own."""

    def _start(
        self,
        fit: Fit,
        rows: Rows,
        inputs: Rows,
        work: Working | None,
        held: Tensor,
        signatures: Guidance,
        options: FitOptions,
    ) -> tuple[Tensor, Tensor]:
        encoder, usable = fit.guide.encoder, torch.ones(len(rows), dtype=torch.bool)
        if encoder.backbone is None and work is not None:
            usable, affine = self._from_polynomial(fit, inputs, work, held, signatures, options)
        else:
            affine = self._from_backbone(fit, inputs[~held], signatures, options)
        codes, fitting = self._encoded(fit, inputs), usable & ~held
        centre, spread = codes[fitting].flatten(0, -2).mean(0), codes[fitting].flatten(0, -2).std(0).clamp_min(1e-12)
        encoder.compose((1 / spread).diag(), -centre / spread)
        inputs = inputs.having(code=(codes - centre) / spread)
        if not affine and encoder.flow is not None and options.init == "geometric":
            inputs = self._through_flow(fit, inputs, fitting, signatures)
        self._whiten(fit, inputs, fitting)
        self._invert(fit, inputs, work, fitting)
        return inputs.code, usable

    def _from_polynomial(
        self, fit: Fit, rows: Rows, work: Working, held: Tensor, signatures: Guidance, options: FitOptions
    ) -> tuple[Tensor, bool]:
        """Return the usable rows, and whether the codes are known to be an affine image of the factors."""
        (codes, usable, chosen), model, guide = self._solve(rows, work, held, signatures), fit.model, fit.guide
        x, values, cells = read(rows.x).flatten(0, -2)[chosen], codes.values[chosen], work.values[chosen]
        if (known := self._known(rows, work, values, cells, signatures)) is not None:
            start_encoder(guide.encoder, x, _completed(known[chosen], values), None)
            return usable, True
        start_encoder(guide.encoder, x, values, nearest_linear(x, values) if guide.refines == "all" else codes.linear)
        if explains(values, cells, self.start_degree):
            # Data that a linear map explains may be any bend of the factors; a true polynomial leaves no such freedom.
            return usable, not explains(values, cells, 1)
        start_decoder(model, model.likelihood.target(x), values)
        Reconstruction(guide.encoder, model, noise=0.02).pretrain(Rows(x=x), 256, options.bar, options.device)
        return usable, False

    def _known(self, rows: Rows, work: Working, codes: Tensor, cells: Tensor, signatures: Guidance) -> Tensor | None:
        """The factors that a signature predicts from single views, unless a true polynomial gives them more exactly."""
        if "measured" not in rows.tensors or len(rows.x.shape) > 2:
            return None
        if explains(codes, cells, self.start_degree) and not explains(codes, cells, 1):
            return None
        return signatures.curved_values(wide_code_of(work.values), rows)

    def _from_backbone(self, fit: Fit, rows: Rows, signatures: Guidance, options: FitOptions) -> bool:
        """Use the cheapest code that serves: a smooth read-out, one trained on the labels, or an autoencoder's."""
        encoder, training = fit.guide.encoder, (options.batch_size, options.bar, options.device)
        if readout := smooth_readout(encoder.backbone, rows.x, self.latent_dim, unfold=self.steps):
            assign(encoder.linear, *readout)
            return not self.steps
        if supervised := signatures.pretraining(encoder, rows):
            supervised[0].pretrain(supervised[1], *training)
            return True
        Reconstruction(encoder, fit.model, noise=0.2).pretrain(Rows(x=rows.x), *training)
        return False

    def _through_flow(self, fit: Fit, rows: Rows, fitting: Tensor, signatures: Guidance) -> Rows:
        encoder, whitener = fit.guide.encoder, inverse_root(covariance(rows.code[fitting].flatten(0, -2)))
        encoder.compose(whitener)
        codes = rows.code @ whitener
        signatures.fit_flow(encoder.flow, rows.having(code=codes), fitting)
        encoder.flow.standardize(codes[fitting])
        with torch.no_grad():
            return rows.having(code=encoder.flow(codes)[0])

    def _whiten(self, fit: Fit, rows: Rows, fitting: Tensor) -> None:
        fit.model.frame.compose(inverse_root(covariance(rows.code[fitting].flatten(0, -2))))

    def _invert(self, fit: Fit, rows: Rows, work: Working | None, fitting: Tensor) -> None:
        """Start the decoder and the noise from them."""
        model = fit.model
        sample = fitting.nonzero()[:: 1 + len(rows) // (500 if work is None else 20_000), 0]
        x = read(rows.x[sample]) if work is None else work.outputs.reshape(rows.x.shape)[sample]
        x, codes = x.flatten(0, -2), rows.code[sample].flatten(0, -2)
        if work is not None:
            start_decoder(model, model.likelihood.target(x), codes)
        start_noise(model, fit.guide, x, codes, trained=work is not None)


class ImageMixing(NeuralMixing):
    """Images. They stay in the user's array, and their decoder has most of its learning still ahead when SVI starts."""

    max_examined: ClassVar[int] = 3000

    def starts_on_all(self, rows: Rows) -> bool:
        return True

    def max_held_out(self, rows: Rows) -> int:
        return 400

    def batch_size(self, usual: int) -> int:
        return 64

    def schedule(self, row_size: int, options: FitOptions) -> Schedule:
        # Under a normal likelihood this is a 2% gain in the noise; cross-entropy is far smaller.
        tolerance = row_size * (3e-4 if self.likelihood == "bernoulli" else 0.02)
        return Schedule(options.max_steps, options.batch_size, check_every=100, patience=2, tolerance=tolerance)

    def rates(self, noise: float, init: str) -> tuple[float, float]:
        return 2e-3, 2e-3 if init == "random" else 3e-4

    def checks(self, fit: Fit, rows: Rows, signatures: Guidance) -> Examination:
        some = rows[torch.randperm(len(rows))[:400].sort().values].flat()
        check = explains_images(read(some.x), fit.decode(fit.factors(some)))
        return Examination([check], torch.ones(len(rows), dtype=torch.bool), False)

    def _prepared(self, fit: Fit, rows: Rows) -> tuple[Rows, Working | None]:
        return rows, None


def _completed(known: Tensor, codes: Tensor) -> Tensor:
    """The ``known`` factors, followed by as much of the ``codes`` as they leave."""
    weight, bias = affine_regression(known, codes)
    rest = codes - known @ weight - bias
    rest = rest @ torch.linalg.eigh(covariance(rest)).eigenvectors[:, known.shape[1] :]
    return torch.cat([known, rest / rest.square().mean(0).sqrt().clamp_min(1e-6)], 1)
