"""Polynomial mixing, whose codes are solved for."""

from typing import ClassVar

import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.tolerances import EXPLAINED
from pyrocrl.geometry.outliers import clustered_rows, unexplained_rows
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.training import FitOptions
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import Guidance, Mixing, start_rows
from pyrocrl.mixing.checks import explains_data
from pyrocrl.mixing.networks import nearest_linear, start_decoder, start_encoder, start_noise
from pyrocrl.mixing.rates import affordable_rows, fit_rates
from pyrocrl.mixing.sizing import span
from pyrocrl.mixing.working import Working
from pyrocrl.models.likelihoods import NormalLikelihood


class PolynomialMixing(Mixing):
    """A polynomial decoder and the built-in encoder. Reconstruction then fixes the factors up to an affine map."""

    affine: ClassVar[bool] = True

    @torch.no_grad()
    def screen(self, fit: Fit, rows: Rows, signatures: Guidance) -> Tensor:
        # A guide that refines nothing belongs to a decoder with no warm start, which cannot be trusted to judge rows.
        if (
            not isinstance(fit.model.likelihood, NormalLikelihood)
            or fit.guide.refines == "none"
            or self.outliers == "keep"
        ):
            return super().screen(fit, rows, signatures)

        def measure(part: Rows) -> Tensor:
            x = read(part.x)
            code = part.code if "code" in part.tensors else fit.guide.guess(x, part.given)
            residuals = x - fit.model.output(code, **part.given)
            return torch.cat([*(each.square().nanmean(-1, True).nan_to_num() for each in (x, residuals)), code], -1)

        found = rows.mapped(measure).flatten(0, -2)
        unusable = unexplained_rows(found[:, 0], found[:, 1]) | signatures.unusable_rows(found[:, 2:])
        ordinary = ~unusable.reshape(len(rows), -1).any(1)
        if 0 < (~ordinary).sum() <= start_rows(rows):
            some = torch.cat([(~ordinary).nonzero()[:, 0], ordinary.nonzero()[:: 1 + len(rows) // 2000, 0]])
            ordinary[some] |= clustered_rows(read(rows.x[some]).flatten(1).nan_to_num(), ~ordinary[some], len(rows))
        return ordinary

    def should_refine(self, fit: Fit, rows: Rows) -> bool:
        """Newton steps trust the decoder over the encoder, which is right only where the decoder explains the data."""
        roomy = not self.steps and self.spec.num_columns >= 2 * self.latent_dim
        return super().should_refine(fit, rows) or (roomy and fit.lack_of_fit(rows, self.degree).share <= EXPLAINED)

    def findings(self, fit: Fit, rows: Rows) -> list[str]:
        return Assessment([], [explains_data(fit.lack_of_fit(rows, self.degree), self.degree)]).warnings()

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
        assert work is not None
        (codes, usable, chosen), model, guide = self._solve(inputs, work, held, signatures), fit.model, fit.guide
        x, values, outputs = read(inputs.x).flatten(0, -2)[chosen], codes.values[chosen], work.select(chosen).outputs
        if codes.nearly_linear and not self.steps:
            guide.refines = "all"
        start_decoder(model, model.likelihood.target(outputs), values)
        counts, fitting = self.spec.scaling.counts, usable & ~held
        if counts and (count := affordable_rows(1 + span(self.latent_dim, self.degree), self.spec.num_columns)):
            start_noise(model, guide, outputs, values, True)
            known = rows.having(code=codes.values.reshape(*rows.x.shape[:-1], -1), prepared=inputs.x)[fitting].flat()
            some = known[known.some(count)]
            x, values = some.get("prepared"), fit_rates(model, some.code, read(some.x), some.given)
            start_encoder(guide.encoder, x, values, nearest_linear(x, values))
            return self._encoded(fit, inputs), usable
        start_encoder(guide.encoder, x, values, nearest_linear(x, values) if guide.refines == "all" else codes.linear)
        with torch.no_grad():
            start_noise(model, guide, outputs, values if guide.refines == "all" else guide.encoder(x), True)
        return self._encoded(fit, inputs), usable
