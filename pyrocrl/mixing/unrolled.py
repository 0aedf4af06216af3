"""Curved mixing with no labels: the codes are a chart of the rows' surface, which kernel regression extends."""

from typing import ClassVar

import torch
from torch import Tensor

from pyrocrl.geometry.neighbours import isolated_rows
from pyrocrl.inference.backbones import Backbone, KernelBackbone, similarity
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.options import FitOptions
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.base import Examination, Guidance
from pyrocrl.mixing.charts import Anchors, ranked_charts
from pyrocrl.mixing.neural import ImageMixing, NeuralMixing
from pyrocrl.mixing.weights import assign
from pyrocrl.mixing.working import Working

_WIDTHS = (2, 5, 12)
_RIDGES = (1e-4, 1e-3, 1e-2, 1e-1)


class UnrolledMixing(NeuralMixing):
    """A table near a curved surface of few dimensions."""

    unrolled: ClassVar[bool] = True

    def checks(self, fit: Fit, rows: Rows, held: Tensor, signatures: Guidance) -> Examination:
        """The chart was bent to suit the signature, so that it does suit it shows nothing."""
        return super().checks(fit, rows, held, signatures)._replace(affine=False)

    def _make_backbone(self) -> Backbone:
        return KernelBackbone(self.spec.num_columns, self.latent_dim)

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
        encoder, dim, usable = fit.guide.encoder, self.latent_dim, torch.ones(len(rows), dtype=torch.bool)
        if work is not None:
            usable = self._kept(work.values, ~isolated_rows(work.values))
        anchors = Anchors.among(inputs.x[usable & ~held], self.spec.image_shape)
        charts = ranked_charts(anchors, dim, self.degree)
        factors = signatures.straighten(charts, anchors.targets)
        codes = charts[0].codes if factors is None else factors
        _regress(encoder.backbone, anchors, (codes - codes.mean(0)) / codes.std(0))
        assign(encoder.linear, torch.eye(dim), torch.zeros(dim))
        inputs = inputs.having(code=self._encoded(fit, inputs))
        if factors is None:
            self._whiten(fit, inputs, usable & ~held)
        self._invert(fit, inputs, work, usable & ~held)
        return inputs.code, usable


class UnrolledImageMixing(UnrolledMixing, ImageMixing):
    """Images near such a surface."""

    def holds_encoder(self, signatures: Guidance) -> bool:
        """An untrained decoder would bend the chart, and so would batches too small to fill the corners."""
        return True


def _regress(backbone: KernelBackbone, anchors: Anchors, codes: Tensor) -> None:
    """Fit the codes by kernel ridge regression, in the view and at the sizes that best predict an anchor left out."""
    best = torch.inf
    for projection, points in anchors.views:
        centre = points.mean(0)
        spacing = torch.cdist(points - centre, points - centre).kthvalue(6).values.median()
        for width in (spacing * each for each in _WIDTHS):
            scaled = ((points - centre) / width).double()
            values, vectors = torch.linalg.eigh(similarity(scaled, scaled))
            for ridge in _RIDGES:
                inverse = vectors / (values + ridge)
                weights = inverse @ (vectors.T @ codes.double())
                if (error := float((weights / (inverse * vectors).sum(1, keepdim=True)).square().mean())) < best:
                    best = error
                    backbone.hold(projection / width, centre / width, scaled, weights)
