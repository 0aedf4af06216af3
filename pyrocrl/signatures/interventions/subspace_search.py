"""Let the experiments choose the code when reconstruction chooses wrongly.

If the mixing is not polynomial, the best-reconstructing directions can drop a faint factor in favour of a strong
curved term. The factors may still be linear in the data, and are then the directions in which each experiment
changes a single axis.
"""

import torch
from torch import Tensor

from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import affine_regression
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.mixing.codes import Codes, linear_codes
from pyrocrl.signatures.interventions.noise_axes import UNCHANGED, control_moments, single_targets, visible

_NUM_STARTS = 8


def codes_from_experiments(x: Tensor, env: Tensor, codes: Codes, fitting: Tensor) -> Codes:
    """Return other codes if they make every factor the lone target of some experiment and ``codes`` do not."""
    dim, rows, env = codes.values.shape[1], x[fitting], env[fitting]
    components = principal_components(rows[torch.randperm(len(rows))[:1000]], 2 * dim + 1)
    width = len(components.scale)
    if not dim < width <= 2 * dim or int(env.max()) < dim:
        return codes
    whitener = components.axes / components.scale
    wide = (rows @ whitener).double()
    moments = control_moments(wide, env)
    moved = visible(moments)

    def explains(axes: Tensor) -> bool:
        inner = moments.within(axes)
        divergences, targets = inner.lack_of_fit_without(torch.eye(dim).double()).min(1)
        return (
            bool((divergences < UNCHANGED * moments.null_bound).all()) and len(targets[visible(inner)].unique()) == dim
        )

    def loss(raw: Tensor) -> Tensor:
        inner = moments.within(orthonormal(raw))
        each = (inner.lack_of_fit_without(torch.eye(dim).double()) + moments.null_bound[:, None]).log()
        # Dividing by the total misfit keeps the search away from directions in which nothing happens.
        return (-0.2 * (-each / 0.2).logsumexp(1) - (inner.total_lack_of_fit() + moments.null_bound).log())[moved].sum()

    present = orthonormal(affine_regression(wide @ moments.whitener, codes.values[fitting].double())[0])
    start = present @ single_targets(moments.within(present), torch.zeros(len(moved), dim).bool(), moved)[0]
    if explains(start):
        return codes
    for _ in range(_NUM_STARTS):
        axes = orthonormal(minimize(loss, start, 200, tolerance=1e-2)[0])
        if explains(axes):
            return linear_codes(x, whitener @ (moments.whitener @ axes).float(), codes.inliers, fitting)
        start = torch.randn(width, dim).double()
    return codes
