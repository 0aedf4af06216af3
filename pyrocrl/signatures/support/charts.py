"""Which chart of a curved surface, bent how, fills a box."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MAX_EMPTINESS, MIN_BOX_GAIN
from pyrocrl.geometry.linear import affine_regression, whiten
from pyrocrl.geometry.manifolds import cell_shares, surface_metric
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.geometry.support import ioss_penalty
from pyrocrl.inference.box import smallest_box
from pyrocrl.mixing.charts import Chart


def box_chart(charts: Sequence[Chart], targets: Tensor) -> tuple[Tensor, str]:
    """Return the codes that fill a box best, and in words how they were made.

    A surface without corners has a smallest box too, but it may lie at any angle. Then the principal axes of the first
    chart are the better guess: along them the rows change fastest and slowest.
    """
    if charts[0].codes.shape[1] == 1:
        return charts[0].codes, charts[0].name
    bent = [bent_box(chart.codes, targets) for chart in charts]
    empty, best = min((emptiness(codes), k) for k, codes in enumerate(bent))
    # In a small sample of correlated factors the rare corners look empty, but they still show in the outline.
    if empty < MAX_EMPTINESS or box_gain(charts[0].codes, bent[0]) > MIN_BOX_GAIN:
        return bent[best], f"{charts[best].name}, bent to fill a box"
    for chart in charts:
        # The axes of a flat cloud are only those of the linear map that mixed it.
        if chart.name == "linear" and chart.error <= charts[0].error:
            return chart.codes @ smallest_box(chart.codes), "linear, in its smallest box"
    return charts[0].codes, f"{charts[0].name}, on its principal axes since it fills no box"


# Many bends fill a box. These weights prefer the gentlest, and the one whose axes cross squarely on the surface.
_STIFFNESS = 0.3
_SQUARENESS = 0.5
# Where the bend shrinks volume to less than this share it is close to folding, and is pushed back hard.
_FOLD = 0.1


def bent_box(codes: Tensor, targets: Tensor) -> Tensor:
    """Map the codes, by a cubic or in many dimensions a quadratic, so that their support takes up most of its box.

    ``targets`` are the rows themselves. Each is weighted by the volume that it stands for, so that correlated factors
    are not pushed towards independence. The result is standardised.
    """
    white = whiten(codes)
    dim, shares = white.shape[1], cell_shares(white)
    degree, eye = 3 if dim <= 3 else 2, torch.eye(dim)
    terms = monomials(white, degree)[:, 1:]
    terms = terms - shares @ terms
    ahead, behind = (monomials(white[:, None] + step * eye, degree)[..., 1:] for step in (0.01, -0.01))
    slopes, lengths = (ahead - behind) / 0.02, torch.linalg.cholesky(surface_metric(white, targets)).inverse()
    mean_slopes, surface_slopes = torch.einsum("n,nij->ij", shares, slopes), lengths @ slopes

    def loss(sharpness: float, weight: Tensor) -> Tensor:
        weight = weight / (shares @ (terms @ weight).square()).sqrt()
        z, mean = sharpness * terms @ weight, mean_slopes @ weight
        relative = slopes @ (weight @ mean.inverse())
        stretch = torch.linalg.det(relative)
        short = (1 - stretch / _FOLD).clamp_min(0)
        volume = shares @ (stretch.clamp_min(_FOLD).log() - short - short.square()) + mean.slogdet().logabsdet
        ends = torch.cat([z, -z], 1)
        peak = ends.detach().amax(0)
        box = ((ends - peak).clamp_min(-30).exp().sum(0).log() + peak).view(2, dim).sum(0).log().sum()
        skew = shares @ (surface_slopes @ weight).square().sum(1).log().sum(1) / 2 - volume
        return box - volume + _STIFFNESS * shares @ (relative - eye).square().sum((1, 2)) + _SQUARENESS * skew

    weight = torch.eye(terms.shape[1], dim) @ smallest_box(white)
    for sharpness in (5, 15):
        weight = minimize(partial(loss, sharpness), weight, 60, tolerance=1e-3)[0]
    z = terms @ weight
    return (z - z.mean(0)) / z.std(0)


def emptiness(z: Tensor) -> float:
    """The joint IOSS of the rows over that of their shuffled columns, which fill a box. It is near 1 if the rows do."""
    generator = torch.Generator().manual_seed(0)
    score = partial(ioss_penalty, pairwise=False, generator=generator)
    shuffled = torch.stack([z.gather(0, torch.rand(z.shape, generator=generator).argsort(0)) for _ in range(8)])
    return float(score(z, num_probes=16_000) / score(shuffled, num_probes=2000).mean())


def box_gain(codes: Tensor, z: Tensor) -> float:
    """How much smaller, in log volume, the box of the codes is along the straight part of ``z`` than on their axes."""
    weight, count = affine_regression(codes, z)[0], max(3, len(codes) // 200)

    def log_volume(values: Tensor) -> Tensor:
        ordered = values.sort(0).values
        return (ordered[-count:].mean(0) - ordered[:count].mean(0)).log().sum()

    return float(log_volume(codes) - log_volume(codes @ weight) + weight.slogdet().logabsdet)
