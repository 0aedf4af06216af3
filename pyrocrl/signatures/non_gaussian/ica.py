"""Independent component analysis that learns each factor's density as it goes."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrocrl.geometry.linear import covariance, inverse_root, random_rotation

_SEARCH_ROWS = 3000
_MAX_ROWS = 30_000
# A score function is a line plus steps with these centres and slopes. The shallow step serves heavy tails.
_CENTRES = torch.tensor([0.0, -1.6, -0.8, 0.0, 0.8, 1.6])[:, None]
_SLOPES = torch.tensor([0.5, 2.0, 2.0, 2.0, 2.0, 2.0])[:, None]


def independent_frame(codes: Tensor, num_starts: int = 4) -> Tensor:
    """The ``(dim, dim)`` directions along which ``codes`` are uncorrelated and as far from normal as can be."""
    codes = codes[torch.randperm(len(codes))[:_MAX_ROWS]]
    whitener = inverse_root(covariance(codes))
    white = (whitener @ (codes - codes.mean(0)).T).contiguous()
    some, trials = white[:, :_SEARCH_ROWS].contiguous(), []
    for _ in range(num_starts):
        # Far from the answer every projection is nearly normal, and a learned score would chase noise.
        rotation = _fixed_point(some, random_rotation(len(white)), _tanh_score, 40)
        trials.append(_fixed_point(some, rotation, _learned_score, 30))
    best = max(trials, key=lambda rotation: float(_learned_score(rotation @ some)[1].log1p().sum()))
    return whitener @ _fixed_point(white, best, _learned_score, 30).T


def _fixed_point(
    white: Tensor, rotation: Tensor, score: Callable[[Tensor], tuple[Tensor, Tensor]], max_iterations: int
) -> Tensor:
    """Symmetric FastICA on ``(dim, rows)``. ``score`` gives a contrast's derivative and the mean of its second."""
    for _ in range(max_iterations):
        values, slopes = score(rotation @ white)
        left, _, right = torch.linalg.svd(slopes[:, None] * rotation - values @ white.T / white.shape[1])
        rotation, before = left @ right, rotation
        if (rotation * before).sum(1).abs().min() > 1 - 1e-5:
            break
    return rotation


def _tanh_score(sources: Tensor) -> tuple[Tensor, Tensor]:
    values = sources.tanh()
    return values, 1 - values.square().mean(1)


def _learned_score(sources: Tensor) -> tuple[Tensor, Tensor]:
    """Each source's score less a normal's, by score matching, and its Fisher information less a normal's.

    Both vanish for a normal source, which therefore takes the direction that the others leave.
    """
    size = sources.shape[1]
    steps = (_SLOPES * (sources[:, None] - _CENTRES)).tanh()
    linear = steps @ sources[..., None] / size
    slopes = _SLOPES * (1 - steps.square().mean(2, keepdim=True)) - linear
    steps = steps - steps.mean(2, keepdim=True) - linear * sources[:, None]
    # The ridge keeps the score finite for a factor with a few discrete levels.
    weights = torch.linalg.solve(steps @ steps.mT / size + 1e-3 * torch.eye(len(_CENTRES)), slopes)
    return (weights.mT @ steps).squeeze(1), (weights * slopes).sum((1, 2))
