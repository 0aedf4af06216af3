"""Codes that are a linear read-out of a backbone's untrained features."""

import warnings

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.manifold import Isomap
from torch import Tensor, nn

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import covariance, inverse_root, least_squares
from pyrocrl.geometry.optimize import minimize
from pyrocrl.inference.backbones import Backbone
from pyrocrl.io.stored import Observations, chunks

_MAX_DIM = 8
# A code is complete if rows that are neighbours in it leave less than this share of the features' variance.
_UNEXPLAINED = 0.25


@torch.no_grad()
def smooth_readout(
    backbone: Backbone, x: Observations, latent_dim: int, unfold: bool = False
) -> tuple[Tensor, Tensor] | None:
    """The weight and bias of the white read-outs that vary most for their roughness, if they determine the features.

    They are principal components of heavily smoothed features. Two spare ones compete, since a component can be large
    and yet only a function of the others. With ``unfold`` they are then made to keep short distances.
    """
    if latent_dim > _MAX_DIM:
        return None
    parts = [backbone.ready(chunk.flatten(0, -2)) for chunk in chunks(x[torch.randperm(len(x))[:SOLVER_ROWS]])]
    features, damping = torch.cat([features for features, _ in parts]), parts[0][1] ** -1.5
    components = principal_components(features * damping, latent_dim + 2)
    weight = damping[:, None] * components.axes / components.scale
    codes, kept = features @ weight, list(range(weight.shape[1]))

    def unexplained(columns: list[int]) -> float:
        asked = min(1000, len(codes) // 5)
        nearest = KDTree(codes[asked:, columns].numpy()).query(codes[:asked, columns].numpy(), k=3)[1]
        guess = features[asked:][torch.from_numpy(nearest)].mean(1)
        return float((features[:asked] - guess).square().mean() / features.var(0).mean())

    while len(kept) > latent_dim:
        best = min(([j for j in kept if j != dropped] for dropped in kept), key=unexplained)
        kept = best if unexplained(best) < 0.8 * unexplained(kept[:-1]) else kept[:-1]
    if len(kept) < latent_dim or unexplained(kept) > _UNEXPLAINED:
        return None
    weight = _unfolded(features, weight[:, kept]) if unfold else weight[:, kept]
    bias = -features.mean(0) @ weight
    return torch.cat([weight, weight.new_zeros(backbone.width - len(weight), latent_dim)]), bias


def _unfolded(features: Tensor, weight: Tensor) -> Tensor:
    """The white read-out that best keeps the distances between neighbouring rows, which a fold would shrink to 0."""
    components = principal_components(features, 64)
    points = ((features - components.centre) @ components.axes).double()
    points = points[torch.from_numpy(np.unique(features.numpy(), axis=0, return_index=True)[1])]
    points, dim = points[torch.randperm(len(points))[:1000]], weight.shape[1]
    count = 6 * dim
    if len(points) < 4 * count:
        return weight
    moves = (points[torch.from_numpy(KDTree(points).query(points, count + 1)[1][:, 1:])] - points[:, None]).flatten(
        0, 1
    )
    moves = nn.functional.normalize(moves)
    whitener = inverse_root(moves.T @ moves / len(moves) + 1e-3 * torch.eye(points.shape[1]))

    def stress(raw: Tensor) -> Tensor:
        trial = whitener @ raw
        return (((moves @ trial).norm(dim=1) - 1).square().mean() + 1e-3 * trial.square().sum()).log()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Isomap joins up a graph that falls apart, and says so
        geodesic = torch.from_numpy(
            Isomap(n_neighbors=count, n_components=dim, eigen_solver="dense")
            .set_output(transform="default")
            .fit_transform(points)
        )
    starts = [(components.axes.T @ weight).double(), least_squares(points, geodesic, ridge=1e-3)]
    starts = [whitener.inverse() @ start @ inverse_root(dim * covariance(moves @ start)) for start in starts]
    with torch.enable_grad():
        best = min((minimize(stress, start, 100, 1e-3) for start in starts), key=lambda result: result[1])[0]
    weight = components.axes @ (whitener @ best).float()
    return weight @ inverse_root(covariance(features @ weight))
