"""Let the experiments choose the code when reconstruction chooses wrongly.

If the mixing is not polynomial, the best-reconstructing directions can drop a faint factor in favour of a strong
curved term. The factors may still be linear in the data, and are then the directions in which each experiment
changes a single axis.
"""

from dataclasses import dataclass

import pyro
import torch
from torch import Tensor

from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import affine_regression, inverse_root
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.inference.frame import find_mode
from pyrocrl.mixing.codes import Codes, linear_codes
from pyrocrl.models.evidence import NUM_STARTS, Evidence, sample_frame
from pyrocrl.signatures.interventions.deflation import UNCHANGED, chance, divergence
from pyrocrl.signatures.interventions.moments import Moments
from pyrocrl.signatures.interventions.starts import from_noise_axes


@dataclass(frozen=True, eq=False)
class LoneTargets(Evidence):
    """``dim`` orthogonal axes of wider ``white`` codes, of which each label changes one."""

    white: Moments
    dim: int

    def __call__(self, temperature: float) -> None:
        left, total = self.misfits(orthonormal(sample_frame(self.white.means.shape[1], self.dim, torch.float64)))
        # Dividing by the total misfit keeps the search away from directions in which nothing happens.
        each = 0.2 * (-(left + 1).log() / 0.2).logsumexp(1) + (total + 1).log()
        pyro.factor("labels", 30 * each[divergence(self.white) > UNCHANGED * chance(self.white)].sum())

    def misfits(self, axes: Tensor) -> tuple[Tensor, Tensor]:
        """Each label's divergence without each axis in turn, and on all of them, in multiples of chance."""
        inner = self.white.turned(axes)
        precisions = (inner.covariances + 1e-6 * torch.eye(self.dim)).inverse().diagonal(dim1=1, dim2=2)
        gains, total = (inner.variances + inner.means.square() + precisions.log() - 1) / 2, divergence(inner)
        return (total[:, None] - gains).clamp_min(0) / chance(self.white)[:, None], total / chance(self.white)

    def explains(self, axes: Tensor) -> bool:
        left, total = self.misfits(axes)
        return bool((left.amin(1) < UNCHANGED).all()) and len(left.argmin(1)[total > UNCHANGED].unique()) == self.dim


def codes_from_experiments(x: Tensor, env: Tensor, codes: Codes, fitting: Tensor) -> Codes:
    """Return other codes if they make every factor the lone target of some experiment and ``codes`` do not."""
    dim, rows, env = codes.values.shape[1], x[fitting], env[fitting]
    components = principal_components(rows[torch.randperm(len(rows))[:1000]], 2 * dim + 1)
    if not dim < len(components.scale) <= 2 * dim or int(env.max()) < dim:
        return codes
    weight = (components.axes / components.scale).double()
    moments = Moments.of(rows.double() @ weight, env, torch.ones(len(env)), int(env.max()) + 1)
    whitener = inverse_root(moments.covariances[0])
    program, weight = LoneTargets(moments.turned(whitener), dim), weight @ whitener
    present = orthonormal(affine_regression(rows.double() @ weight, codes.values[fitting].double())[0])
    start = orthonormal(present @ from_noise_axes(program.white.turned(present)).noises)
    if program.explains(start):
        return codes
    for sites in [{"frame": start}, *[{}] * 2 * NUM_STARTS]:
        if program.explains(axes := orthonormal(find_mode(program, start=sites).frame)):
            return linear_codes(x, (weight @ axes).float(), codes.inliers, fitting)
    return codes
