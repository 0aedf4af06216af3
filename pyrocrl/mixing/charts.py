"""Charts: coordinates for rows that lie near a curved surface, from several starts that are ranked without truth."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.geometry import manifolds
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import whiten
from pyrocrl.geometry.manifolds import relaxed
from pyrocrl.inference.backbones import NUM_ANCHORS, NUM_FEATURES, ConvBackbone
from pyrocrl.io.stored import Observations, chunks, read
from pyrocrl.mixing.codes import affine_codes
from pyrocrl.mixing.readout import smooth_readout

_NUM_TARGETS = 24
# Unrolling is fragile: too few neighbours tear the surface, and too many link its folds.
_NEIGHBOURS = (5, 8, 14)
_NUM_RELAXED = 4


class View(NamedTuple):
    """A space in which rows are compared. The anchors are at ``points``, which is ``x @ projection``."""

    projection: Tensor
    points: Tensor


class Chart(NamedTuple):
    """The anchors' ``codes`` from the start called ``name``, and the share of variance that neighbours in them miss."""

    name: str
    codes: Tensor
    error: float


@dataclass(frozen=True)
class Anchors:
    """Rows ``x`` that cover the surface evenly. The first of the ``views`` is their own, and any other is blurred."""

    x: Tensor
    views: list[View]
    image_shape: tuple[int, ...] | None

    @classmethod
    def among(cls, x: Observations, image_shape: tuple[int, ...] | None) -> "Anchors":
        x = x[torch.randperm(len(x))[: budgets.SOLVER_ROWS]]
        sample = read(x[:1500])
        projections = [principal_components(sample, NUM_FEATURES).axes]
        if image_shape:
            # Sharp edges make all images equally far apart. The blur is symmetric, so it can be moved onto the axes.
            axes = principal_components(_blurred(sample, image_shape), NUM_FEATURES).axes
            projections.append(_blurred(axes.T, image_shape).T)
        points = torch.cat([chunk @ projections[-1][:, :_NUM_TARGETS] for chunk in chunks(x)])
        chosen = read(x[manifolds.spread_rows(points, NUM_ANCHORS)])
        return cls(chosen, [View(projection, chosen @ projection) for projection in projections], image_shape)

    @property
    def targets(self) -> Tensor:
        """What a chart has to explain."""
        return self.views[0].points[:, :_NUM_TARGETS]

    @cached_property
    def distances(self) -> Tensor:
        return _distances(self.views[0].points)

    def chart(self, name: str, codes: Tensor) -> Chart:
        return Chart(name, codes, manifolds.neighbour_error(whiten(codes), self.views[0].points))


def straight_starts(anchors: Anchors, dim: int, degree: int) -> list[Chart]:
    """The charts that need no neighbours: principal components, a polynomial's codes, a smooth read-out of images."""
    found, x = {"linear": anchors.views[0].points[:, :dim]}, anchors.x
    if anchors.image_shape:
        backbone = ConvBackbone(anchors.image_shape)
        backbone.start_from(x)
        if readout := smooth_readout(backbone, x, dim):
            features = backbone.ready(x)[0]
            found["linear"] = features @ readout[0][: features.shape[1]]
    elif degree > 1:
        found["polynomial"] = affine_codes(x, torch.ones(len(x), dtype=torch.bool), dim, degree).values
    return [anchors.chart(name, codes) for name, codes in found.items()]


def unrolled_starts(anchors: Anchors, dim: int) -> list[Chart]:
    graphs = {count: manifolds.neighbour_graph(anchors.distances, count)[0] for count in _NEIGHBOURS}
    found = {f"geodesic, {count}": manifolds.geodesic_coordinates(graph, 3 * dim) for count, graph in graphs.items()}
    found["diffusion"] = manifolds.diffusion_coordinates(graphs[8], 4 * dim)
    for view in anchors.views[1:]:
        graph = manifolds.neighbour_graph(_distances(view.points), 10)[0]
        found["geodesic, blurred"] = manifolds.geodesic_coordinates(graph, 3 * dim)
    return [anchors.chart(name, manifolds.without_harmonics(codes, dim)) for name, codes in found.items()]


def best_relaxed(anchors: Anchors, starts: list[Chart]) -> tuple[Chart, Chart]:
    """Relax the most promising starts. Return the surface with most evidence, and the start it came from."""
    starts = sorted(starts, key=lambda chart: chart.error)[:_NUM_RELAXED]
    results = [relaxed(start.codes, anchors.targets) for start in starts]
    best = min(range(len(starts)), key=lambda k: results[k][1])
    return anchors.chart(f"{starts[best].name}, relaxed", results[best][0]), starts[best]


def ranked_charts(anchors: Anchors, dim: int, degree: int) -> list[Chart]:
    """The best surface, then any starts that explain the rows about as well, for a signature to choose from.

    Relaxing mends tears and folds, but also bends a chart that was straight, so the starts stay in the running.
    """
    straight = straight_starts(anchors, dim, degree)
    surface, start = best_relaxed(anchors, straight + unrolled_starts(anchors, dim))
    others = {chart.name: chart for chart in (*straight, start) if chart.error < 1.6 * surface.error}
    return [surface, *others.values()]


def _distances(points: Tensor) -> Tensor:
    return torch.cdist(points.double(), points.double()).float()


def _blurred(x: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    widths = (0, *[max(image_shape[:2]) / 16] * 2, 0)
    return torch.from_numpy(gaussian_filter(x.reshape(len(x), *image_shape[:2], -1).numpy(), widths)).flatten(1)
