"""Directions of a wide code that are not normal."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.tolerances import MIN_SHAPE
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.signatures.non_gaussian.ica import independent_frame


def shaped_directions(wide: Wide, count: int) -> Tensor:
    """Up to ``count`` directions that are not normal: independent components of half the rows, judged on the rest."""
    directions = normalize(independent_frame(wide.codes[::2]), dim=0)
    values = wide.codes[1::2] @ directions
    values = ((values - values.mean(0)) / values.std(0)).sort(0).values
    normal = torch.special.ndtri((torch.arange(len(values)) + 0.5) / len(values))[:, None]
    gaps = (values - normal).square().mean(0)  # the squared Wasserstein distance
    order = gaps.argsort(descending=True)[:count]
    return directions[:, order[gaps[order] > MIN_SHAPE + 8 / len(values)]]
