"""Codes that are a linear read-out of a backbone's untrained features."""

import torch
from scipy.spatial import KDTree
from torch import Tensor

from pyrocrl.inference.backbones import Backbone
from pyrocrl.inference.starts.affine import principal_components
from pyrocrl.io.stored import Observations, chunks

_MAX_ROWS = 8000
_MAX_DIM = 8
# A code is complete if rows that are neighbours in it leave less than this share of the features' variance.
_UNEXPLAINED = 0.25


@torch.no_grad()
def smooth_readout(backbone: Backbone, x: Observations, latent_dim: int) -> tuple[Tensor, Tensor] | None:
    """The weight and bias of the white read-outs that vary most for their roughness, if they determine the features.

    They are principal components of heavily smoothed features. Two spare ones compete, since a component can be large
    and yet only a function of the others.
    """
    if latent_dim > _MAX_DIM:
        return None
    parts = [backbone.ready(chunk.flatten(0, -2)) for chunk in chunks(x[torch.randperm(len(x))[:_MAX_ROWS]])]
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
    weight, bias = weight[:, kept], -codes[:, kept].mean(0)
    return torch.cat([weight, weight.new_zeros(backbone.width - len(weight), latent_dim)]), bias
