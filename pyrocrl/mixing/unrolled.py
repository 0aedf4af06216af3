"""Curved mixing with no labels: whether rows lie near a surface, whose chart then gives the codes."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import EXPLAINED
from pyrocrl.geometry import manifolds
from pyrocrl.geometry.manifolds import isolated_rows
from pyrocrl.inference.backbones import Backbone, KernelBackbone, similarity
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.training import FitOptions
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import Examination, Guidance, Mixing, start_rows
from pyrocrl.mixing.charts import Anchors, Chart, ranked_charts, straight_starts, unrolled_starts
from pyrocrl.mixing.networks import assign
from pyrocrl.mixing.neural import ImageMixing, NeuralMixing
from pyrocrl.mixing.sizing import unexplained
from pyrocrl.mixing.working import Working
from pyrocrl.models.likelihoods import has_gaps

_ROWS_A_KNOT = 6
_WIDTHS = (2, 5, 12)
_RIDGES = (1e-4, 1e-3, 1e-2, 1e-1)
# A thousand anchors do not cover a surface of more dimensions, and fewer rows than this do not show one.
MAX_CHART_DIM = 4
MIN_CHART_ROWS = 200
# To replace the polynomial, the most that a chart may leave of the variance, and of what a straight one leaves.
_LEFT_IN_TABLE = 0.15
_OF_STRAIGHT = 0.75
# Where the decoder is a network in any case, a chart's only rival is an autoencoder.
_LEFT_BY_NETWORK = 0.35


class UnrolledMixing(NeuralMixing):
    """A table near a curved surface of few dimensions."""

    unrolled: ClassVar[bool] = True

    def checks(self, fit: Fit, rows: Rows, signatures: Guidance) -> Examination:
        """The chart was bent to suit the signature, so that it does suit it shows nothing."""
        return super().checks(fit, rows, signatures)._replace(affine=False)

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
    """Fit the codes by kernel ridge regression, in the view and at the sizes that best predict an anchor left out.

    The kernel's knots are means of neighbouring anchors, and half as many, so that a model file holds no row.
    """
    best, codes = torch.inf, codes.double()
    for projection, points in anchors.views:
        centre = points.mean(0)
        distances, nearest = torch.cdist(points - centre, points - centre).topk(_ROWS_A_KNOT, largest=False)
        for width in (distances[:, -1].median() * each for each in _WIDTHS):
            scaled = ((points - centre) / width).double()
            knots = scaled[nearest[: len(scaled) // 2]].mean(1)
            sizes, axes = torch.linalg.eigh(similarity(knots, knots))
            root = (axes / sizes.sqrt())[:, sizes > 1e-9 * sizes[-1]]
            left, values, right = torch.linalg.svd(similarity(scaled, knots) @ root, full_matrices=False)
            for ridge in _RIDGES:
                kept = values.square() / (values.square() + ridge)
                residuals = (codes - left * kept @ (left.T @ codes)) / (1 - left.square() @ kept)[:, None]
                if (error := float(residuals.square().mean())) < best:
                    best, weights = error, root @ (right.T * kept / values @ (left.T @ codes))
                    backbone.hold(projection / width, centre / width, knots, weights)


def surface_dim(mixing: Mixing, options: Mapping[str, Any], rows: Rows) -> int | None:
    """The number of factors, if the rows are better unrolled than left to ``mixing``. No random draw is used up."""
    free = is_auto(options["latent_dim"])
    if not _is_candidate(mixing, options, rows) or (not free and mixing.latent_dim > MAX_CHART_DIM):
        return None
    with isolated(), torch.enable_grad():
        x = rows.x[rows.some(start_rows(rows))]
        if not mixing.spec.image_shape:
            if has_gaps(x := read(x)):
                return None
            x = x[~manifolds.isolated_rows(x)]
        anchors = Anchors.among(x, mixing.spec.image_shape)
        if len(anchors.x) < MIN_CHART_ROWS:
            return None
        dim = _geodesic_dim(anchors) if free else mixing.latent_dim
        if dim > MAX_CHART_DIM or anchors.targets.shape[1] < dim:
            return None
        if mixing.decoder == "polynomial":
            return dim if _is_curved(anchors, dim, mixing.degree) else None
        if not mixing.spec.image_shape and _is_polynomial(read(x), dim, mixing.degree):
            return None
        left = _least_error(straight_starts(anchors, dim, 1) + unrolled_starts(anchors, dim))
        return dim if left < _LEFT_BY_NETWORK else None


def _is_candidate(mixing: Mixing, options: Mapping[str, Any], rows: Rows) -> bool:
    """Labels and pairs straighten a code better than its shape can, and a small polynomial that fits needs no rival."""
    plain = set(rows.tensors) <= {"x", "unit"} and len(rows.x.shape) == 2 and len(rows) >= MIN_CHART_ROWS
    if not plain or options["encoder"] is not None or options["init"] != "geometric":
        return False
    if not mixing.spec.image_shape and (mixing.spec.scaling.counts or mixing.spec.scaling.bounded):
        return False
    if mixing.decoder != "polynomial":
        return True
    if not all(is_auto(options.get(name, "auto")) for name in ("decoder", "degree", "nuisance_dim")):
        return False  # each of them asks for a polynomial
    # Enough factors span any surface.
    many = is_auto(options["latent_dim"]) and mixing.latent_dim > 2 * MAX_CHART_DIM
    return many or mixing.misfits


def _geodesic_dim(anchors: Anchors) -> int:
    """Count the geodesic axes that are no harmonics, and at least a fifth as long as the first."""
    graph = manifolds.neighbour_graph(anchors.distances, 8)[0]
    coordinates: Tensor = manifolds.geodesic_coordinates(graph, 3 * MAX_CHART_DIM)
    lengths = coordinates.std(0)
    return len(manifolds.new_columns(coordinates[:, lengths > 0.2 * lengths[0]], MAX_CHART_DIM + 1))


def _is_curved(anchors: Anchors, dim: int, degree: int) -> bool:
    """Whether a row's neighbours in an unrolled chart predict it well, and clearly better than in a straight one.

    Relaxed charts do not compete: with too few dimensions, free codes gain by winding through any cloud.
    """
    # Clusters are no surface, and with few columns to spare a surface can pass near any rows.
    if anchors.targets.shape[1] <= 2 * dim or manifolds.neighbour_graph(anchors.distances, 8)[1] < 0.9:
        return False
    left = _least_error(unrolled_starts(anchors, dim))
    return left < _LEFT_IN_TABLE and left < _OF_STRAIGHT * _least_error(straight_starts(anchors, dim, degree))


def _is_polynomial(x: Tensor, dim: int, degree: int) -> bool:
    """Whether a true polynomial explains the rows, which leaves the codes no freedom to bend."""
    return degree > 1 and unexplained(x, dim, degree) <= EXPLAINED < unexplained(x, dim, 1)


def _least_error(charts: list[Chart]) -> float:
    return min(chart.error for chart in charts)
