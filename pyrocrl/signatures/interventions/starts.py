"""Frames from which the SCM's likelihood is climbed."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyro
import torch
from scipy.stats import chi2
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from pyrocrl.diagnostics.tolerances import MAX_PINNED, SAME_DIRECTION, SIGNIFICANCE
from pyrocrl.geometry.linear import inverse_root
from pyrocrl.geometry.subspaces import adapted_basis, completed, orthonormal, outside
from pyrocrl.inference.frame import find_mode
from pyrocrl.models.equations import Kind
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.signatures.interventions.moments import Moments

# The weight of the log of a covariance's misfit. It outweighs one more shift, which is no misfit at all.
_SPREAD_WEIGHT = 5.0


class Start(NamedTuple):
    """The factors are ``codes @ frame``, their noises ``codes @ noises``, and the labels change them by ``kinds``."""

    frame: Tensor
    noises: Tensor
    kinds: Tensor


@dataclass(frozen=True, eq=False)
class NoiseAxes(Evidence):
    r"""Where the control is white, a linear SCM's noises are orthogonal axes, and a label leaves most of them alone.

    .. math:: \sum_e \min_j \big[ 5 \log(D_{ej} + \nu_e) + \sum_{i \ne j} \log(1 + m_{ei}^2 / \tau_e) \big]

    is minimised over rotations. :math:`D_{ej}` is the divergence of label e's covariance from the identity with axis j
    left out, :math:`\nu_e` its value by chance, and :math:`m_e` the label's mean. The logarithms are those of misfits
    of unknown scale, so that one badly described label cannot bend the axes of all others.
    """

    white: Moments
    temperatures = (0.3, 0.1, 0.04)

    def __call__(self, temperature: float) -> None:
        axes = orthonormal(sample_frame(self.white.means.shape[1], dtype=torch.float64))
        softness = 10 * temperature
        pyro.factor("labels", softness * (-self.costs(axes, temperature) / softness).logsumexp(1).sum())

    def starts(self) -> list[dict[str, Tensor]]:
        """An experiment moves the mean along its target's axis, so large and unlike means are a guess at the axes."""
        means = self.white.means
        chosen = 1e-3 * torch.eye(means.shape[1]).double()
        rest = means / (1 + 4 * self.white.errors[:, None].sqrt() + means.norm(dim=1, keepdim=True))
        for j in range(min(means.shape)):
            best = rest.norm(dim=1).argmax()
            chosen[:, j] += normalize(means[best], dim=0) * rest[best].norm()
            rest = rest - (rest @ normalize(rest[best], dim=0)).outer(normalize(rest[best], dim=0))
        left, _, right = torch.linalg.svd(chosen)
        return [{"frame": left @ right}, *super().starts()]

    def costs(self, axes: Tensor, blur: float) -> Tensor:
        """Labels by axes: the cost of the label if that axis is its target."""
        means = self.white.means
        shifts = ((means @ axes).square() / (4 * self.white.errors + blur**2 * means.square().sum(1))[:, None]).log1p()
        misfit = (self.divergence[:, None] - self.gains(axes)).clamp_min(0) + self.chance[:, None]
        return _SPREAD_WEIGHT * misfit.log() + shifts.sum(1, keepdim=True) - shifts

    def gains(self, axes: Tensor) -> Tensor:
        """What a label gains, in nats a row, from a regression of its own for one axis on all the others."""
        return ((axes * (self._matrices[0] @ axes)).sum(1) + self.precisions(axes).log() - 1) / 2

    def precisions(self, axes: Tensor) -> Tensor:
        """Labels by axes: the reciprocal of the variance that such a regression leaves."""
        return (axes * (self._matrices[1] @ axes)).sum(1)

    @cached_property
    def divergence(self) -> Tensor:
        covariances = self._matrices[0]
        return ((covariances.diagonal(dim1=1, dim2=2) - 1).sum(1) - covariances.logdet()) / 2

    @cached_property
    def chance(self) -> Tensor:
        dim = self.white.means.shape[1]
        return dim * (dim + 1) / 4 * self.white.errors

    @cached_property
    def _matrices(self) -> tuple[Tensor, Tensor]:
        """The covariances and their inverses. A label with too few rows for one borrows the rest from the control."""
        counts, means, covariances = self.white
        lacking = ((3 * means.shape[1] - counts).clamp_min(0) / (3 * means.shape[1]) + 1e-6)[:, None, None]
        covariances = (1 - lacking) * covariances + lacking * torch.eye(means.shape[1])
        return covariances, covariances.inverse()


def from_noise_axes(moments: Moments) -> Start:
    """Where its equation is replaced, a factor is the part of its noise that the other noises do not predict."""
    whitener, dim = inverse_root(moments.covariances[0]), moments.means.shape[1]
    white, treated = moments.turned(whitener), (moments.counts > 0) & (torch.arange(len(moments.counts)) > 0)
    program = NoiseAxes(white._replace(counts=white.counts.clamp_min(1)))
    terms = dim * (dim + 1) / 2
    changed = program.divergence > chi2.isf(SIGNIFICANCE, terms) / terms * program.chance
    visible = treated & (changed | (white.means.square().sum(1) > chi2.isf(0.01, dim) * white.errors))
    axes = torch.eye(dim).double()
    if visible.any():
        axes = orthonormal(find_mode(NoiseAxes(white.select(visible.index_fill(0, torch.tensor(0), True)))).frame)
    target = one_hot(program.costs(axes, program.temperatures[-1]).argmin(1), dim) * visible[:, None]
    # Labels count by their precision, and not at all if they leave the covariance as it was.
    weights = target * white.counts[:, None] * program.precisions(axes) * (2 * program.gains(axes)).clamp(0, 1).square()
    pooled = torch.tensordot(weights.T, white.covariances + 1e-6 * torch.eye(dim), 1) + torch.eye(dim)
    directions = torch.linalg.solve(pooled, axes.T).T
    shifted = (white.means @ axes).square() > (16 * white.errors).clamp_min(0.04)[:, None]
    kinds = torch.where(target > 0, Kind.PERFECT, Kind.SHIFT * (shifted & visible[:, None]))
    return Start(whitener @ directions, whitener @ axes, kinds)


def from_shared_pins(white: Moments, asked: Tensor) -> tuple[Tensor, Tensor] | None:
    """The frame and targets if some label pins several directions: the factors are where such subspaces meet."""
    variances, axes = torch.linalg.eigh(white.covariances)
    still = (variances < MAX_PINNED / 10) & asked[:, None]
    if still.sum(1).max() < 2:
        return None
    spans = [own[:, mask] for own, mask in zip(axes, still, strict=True)]
    frame = completed(adapted_basis([span for span in spans if span.numel()], SAME_DIRECTION / 2))
    return frame, torch.stack([outside(frame, span) < SAME_DIRECTION / 2 for span in spans])
