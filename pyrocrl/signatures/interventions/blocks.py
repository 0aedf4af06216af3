"""The subspaces that a hard or an imperfect intervention marks out, from one environment's codes."""

import networkx as nx
import torch
from scipy.stats import chi2, ks_2samp
from torch import Tensor

from pyrocrl.diagnostics.tolerances import BOUNDED, MIN_DEPENDENCE, MIN_MOVE, SIGNIFICANCE
from pyrocrl.geometry.box import smallest_box
from pyrocrl.geometry.linear import affine_regression, inverse_root, whiten
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.geometry.support import ioss
from pyrocrl.signatures.interventions.regressions import features

_SURELY_BOUNDED = 2.2


def pinned_directions(
    within: Tensor, control: Tensor, noise: Tensor, trusted: bool = False
) -> tuple[Tensor, Tensor, int]:
    """Rank directions by their variance in an environment over that in the control, given both covariances.

    Returns the directions, the ratios, and how many of the first vary no more than the encoder's ``noise`` explains.
    Much noise is believed only if it is ``trusted``, since with few columns a decoder's misfit passes for it.
    """
    whitener = inverse_root(control)
    ratios, axes = torch.linalg.eigh(whitener @ within @ whitener)
    directions = whitener @ axes
    posterior_variance = (directions * (noise @ directions)).sum(0)
    # An inexact polynomial errs by more than simulating it shows, so a ratio under 1% gets the benefit of the doubt.
    pinned = ratios < 2e-4 + torch.maximum(
        4 * posterior_variance, (200 * posterior_variance).clamp_max(0.01)
    ).clamp_max(0.12)
    # Counts, say, blur a factor by much of its spread. It must then stand well apart from the other directions.
    noisy = ((ratios < 2 * posterior_variance) & (ratios < 0.35)).cumprod(0).bool()
    if trusted and noisy.any() and (noisy.all() or ratios[~noisy][0] > 2 * ratios[noisy][-1]):
        pinned |= noisy
    pinned &= ratios < 0.01 + 5 * ratios[0]
    return directions, ratios, int(pinned.cumprod(0).sum())


def still_depends(target: Tensor, others: Tensor, least: float = MIN_DEPENDENCE) -> bool:
    """Whether a factor's level or spread, within an environment, varies with the ``others`` that it does not cause."""
    if others.shape[1] == 0:
        return False
    inputs = features((others - others.mean(0)) / others.std(0).clamp_min(1e-9), nonlinear=True)[:, 1:]
    rank = target.argsort().argsort().double() / len(target) - 0.5
    outputs = torch.stack([rank, rank.abs(), rank.pow(3) - 0.15 * rank], 1)
    weight, bias = affine_regression(inputs, outputs)
    explained = 1 - (outputs - inputs @ weight - bias).var(0) / outputs.var(0)
    return bool(explained.max() > least + chi2.isf(SIGNIFICANCE, inputs.shape[1]) / len(target))


def moved_columns(rows: Tensor, control: Tensor, least: float = MIN_MOVE) -> Tensor:
    """Mask the columns whose law differs from the control's, by a Kolmogorov-Smirnov distance above ``least``."""
    test = ks_2samp(rows.numpy(), control.numpy(), method="asymp")
    return torch.from_numpy((test.pvalue < SIGNIFICANCE) & (test.statistic > least))


def tail_weight(rows: Tensor) -> float:
    """The median kurtosis of the columns: 1.8 for uniform ones, and 3 for normal ones."""
    centred = rows - rows.mean(0)
    return float((centred.pow(4).mean(0) / centred.square().mean(0).square().clamp_min(1e-24)).median())


def support_blocks(rows: Tensor, control: Tensor) -> tuple[Tensor, Tensor] | None:
    """Split directions into a block that the environment changed and partners whose support is independent of it.

    If the support is a product of two blocks, no face of its smallest box mixes them: the box's volume is multilinear
    in the faces. Returns ``None`` if there is no such split.
    """
    # Mardia's kurtosis needs no frame. Rows with tails heavier than a normal's fill no box, and are spared the search.
    if whiten(rows).square().sum(1).square().mean() > (rows.shape[1] + 1) ** 2:
        return None
    frame = smallest_box(rows.float(), num_starts=8).double()
    faces, before = rows @ frame, control @ frame
    # Even among normal rows the search finds faces with light tails, by about a standard error for each direction.
    by_chance = 3 - (24 * rows.shape[1] / len(rows)) ** 0.5
    if tail_weight(faces) > min(BOUNDED, max(by_chance, _SURELY_BOUNDED)):
        return None
    linked = nx.empty_graph(len(frame))
    for pair in torch.combinations(torch.arange(len(frame))):
        first, second = faces[:, pair].T
        shuffled = torch.stack([first, second[torch.randperm(len(second))]], 1)
        if ioss(faces[:, pair], num_probes=2000) > 0.02 + 2.5 * ioss(shuffled, num_probes=2000):
            linked.add_edge(*pair.tolist())
    # A face that leans a little on the other block moves a little too, so ask for more until some block is left.
    for least in (MIN_MOVE, 0.07, 0.1):
        moved = moved_columns(faces, before, least)
        for j in moved.nonzero().flatten().tolist():
            moved[list(nx.node_connected_component(linked, j))] = True
        if moved.any() and not moved.all():
            return orthonormal(frame[:, moved]), orthonormal(frame[:, ~moved])
    return None
