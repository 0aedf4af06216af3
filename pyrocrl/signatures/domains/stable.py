"""Directions in which domains do not differ."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pyro
import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import min_rows, populous
from pyrocrl.diagnostics.tolerances import SIGNAL_RATIO
from pyrocrl.geometry.invariance import range_gaps
from pyrocrl.geometry.linear import covariance, group_moments, inverse_root, random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.geometry.small_groups import between_groups
from pyrocrl.geometry.subspaces import complement, orthonormal
from pyrocrl.inference.box import smallest_box
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.signatures.domains.signal import by_signal, differing_shapes, faintest, own_variation, roughly_stable
from pyrocrl.signatures.non_gaussian import independent_components

# A share of a direction's variance that the encoder's errors can account for.
_FLOOR = 0.004
# Ends that differ by this many standard deviations, beyond sampling, are the same.
_SAME_RANGE = 0.2
# With fewer domains, a mixture of unstable factors can pass for invariant, and its signal would be no merit.
_MANY_DOMAINS = 4


class Ranking(NamedTuple):
    """Directions as columns, the most stable first, and how much each varies: at most 1 means no more than chance.

    Where the invariant ones are empty, the first ``level`` directions only have the same mean in all domains.
    """

    directions: Tensor
    variation: Tensor
    level: int = 0


def covariance_changes(covariances: Tensor, counts: Tensor) -> Tensor:
    """A quadratic form: how much a direction's covariance with all others differs between domains of white rows."""
    dim, shares = covariances.shape[1], (counts / counts.sum()).double()
    # Generalised least squares for a covariance with everything that is the same in all domains.
    slack = (0.02 + dim / counts)[:, None, None]
    precisions = (covariances + slack * torch.eye(dim)).inverse()
    centre = torch.tensordot(shares, precisions, 1).inverse() @ torch.tensordot(shares, precisions @ covariances, 1)
    deviations = covariances - centre
    return torch.tensordot(shares, deviations.mT @ precisions @ deviations, 1)


@dataclass(frozen=True, eq=False)
class Invariance(Evidence):
    r"""A block keeps its mean, and its covariance with every other direction, in all domains.

    .. math:: -\frac{n}{2} \operatorname{tr}(Q^\top J Q)

    is the factor ``"invariance"``, over ``size`` orthonormal directions :math:`Q` that are white within domains.
    :math:`J` is the ``joint`` form of `rank_by_distribution`, which finds the mode as an eigenproblem.
    """

    joint: Tensor
    whitener: Tensor
    size: int
    num_rows: int

    @classmethod
    def of(cls, codes: Tensor, env: Tensor, size: int) -> "Invariance":
        *_, whitener, joint = _within_domains(codes, env)
        return cls(joint, whitener, size, len(codes))

    def __call__(self, temperature: float) -> None:
        block = orthonormal(self.whitener.inverse() @ sample_frame(len(self.joint), self.size).double())
        pyro.factor("invariance", -self.num_rows * (block * (self.joint @ block)).sum() / 2)


def _within_domains(codes: Tensor, env: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The domains' counts, means and covariances where they are white on average, that whitener, and the joint form."""
    counts, means, covariances = group_moments(codes.double(), env)
    shares = (counts / counts.sum()).double()
    whitener = inverse_root(torch.tensordot(shares, covariances, 1))
    means, covariances = (means - shares @ means) @ whitener, whitener @ covariances @ whitener
    return counts, means, covariances, whitener, covariance_changes(covariances, counts) + means.T * shares @ means


def chance_change(counts: Tensor, dim: int) -> float:
    """The most that sampling and an encoder's errors change the moments of a stable direction."""
    return 1.25 * (((len(counts) - 1) * (dim + 1)) ** 0.5 + dim**0.5) ** 2 / int(counts.sum()) + _FLOOR


def rank_by_distribution(
    codes: Tensor,
    env: Tensor,
    stable_dim: int | None,
    beyond_moments: bool,
    signal: Tensor | None = None,
    leeway: float = 0.0,
) -> Ranking:
    """Rank directions by how much their law differs between domains. ``stable_dim=None`` looks for all there are.

    The sharpest test comes first: a stable direction usually keeps its mean and its covariance with every other.
    Where too few do, mechanisms must have changed, and only the block's own moments are compared. Where too many
    do, domains differ only in shape. ``signal`` is the Gram matrix of the codes' loadings, which decides among equals.
    ``leeway`` is a variation that is allowed beyond chance.
    """
    if (large := populous(codes, env)) is None:
        return _rank_pooled(codes, env, signal)
    codes, env = large
    counts, means, covariances, whitener, joint = _within_domains(codes, env)
    dim, shares = codes.shape[1], (counts / counts.sum()).double()
    values, axes = torch.linalg.eigh(joint)
    null_bound = chance_change(counts, dim) + leeway
    variation = values / null_bound
    count = int((variation <= 1).sum())
    signal = None if signal is None else whitener.inverse() @ signal @ whitener.inverse()
    strict, stablest = count, axes[:, :stable_dim]

    # With few domains, the block's own moments can be matched by chance.
    enough = [size for size in range(count + 1, dim) if 2 * (len(counts) - 1) > dim - size + 2]
    for size in enough if stable_dim is None else [stable_dim] * (stable_dim > count):
        block, lack_of_fit = _marginal_block(means, covariances, counts, joint, axes[:, :size])
        if lack_of_fit > 1 and (stable_dim is None or size not in enough):
            break
        rest = complement(block)
        values, turn = torch.linalg.eigh(rest.T @ joint @ rest)
        axes, count = torch.cat([block, rest @ turn], 1), size
        variation = torch.cat([torch.full((size,), lack_of_fit), (values / null_bound).clamp_min(1.001)])

    if (
        stable_dim is None
        and signal is not None
        and (level := _level_block(means, counts, axes[:, :count], signal)) is not None
    ):
        axes = torch.cat([level, by_signal(complement(level), signal)], 1)
        variation = ((axes * (joint @ axes)).sum(0) / null_bound).clamp_min(1.001)
        return Ranking((whitener @ axes).float(), variation.float(), level.shape[1])

    # A block whose own moments match is no discovery where chance could have matched them.
    proven = not stable_dim or strict >= stable_dim or (stable_dim in enough and variation[0] <= 1)
    rough = None if proven or signal is None else roughly_stable(means, covariances, shares, joint, signal, stablest)
    if rough is not None:
        block, rest = rough, complement(rough)
        values, turn = torch.linalg.eigh(rest.T @ joint @ rest)
        variation = torch.cat([(block * (joint @ block)).sum(0), values]) / null_bound
        return Ranking((whitener @ torch.cat([block, rest @ turn], 1)).float(), variation.clamp_min(1.001).float())

    if beyond_moments and count > (stable_dim or 0):
        turn, contrast = differing_shapes(codes @ (whitener @ axes[:, :count]).to(codes), env)
        differing = contrast > 1
        if differing.any():
            axes = torch.cat([axes[:, :count] @ turn.double(), axes[:, count:]], 1)
            variation = torch.cat([contrast.double(), variation[count:]])
        count -= int(differing.sum())
    if beyond_moments and stable_dim and stable_dim < count < dim:
        within = (codes.double() @ whitener - means[env])[:: -(-len(codes) // 20_000)]
        axes[:, :count] = _prefer_sources(within, joint, axes[:, :count], stable_dim)
    if signal is not None and count > (stable_dim or 0):
        ordered, size = by_signal(axes[:, :count], signal), stable_dim or count
        empty = SIGNAL_RATIO**2 * faintest(axes[:, :size], signal) < faintest(ordered[:, :size], signal)
        if len(counts) >= _MANY_DOMAINS or empty:
            axes[:, :count] = ordered
    return Ranking((whitener @ axes).float(), variation.float())


def _level_block(means: Tensor, counts: Tensor, invariant: Tensor, signal: Tensor) -> Tensor | None:
    """The directions with one mean in all domains, by their signal, if the ``invariant`` ones hold little of it.

    Real instruments and people differ a little in everything but the noise, so what is exactly invariant is empty.
    """
    values, axes = torch.linalg.eigh(means.T * (counts / counts.sum()) @ means)
    level = axes[:, values <= 1.25 * ((len(counts) - 1) ** 0.5 + len(axes) ** 0.5) ** 2 / counts.sum() + _FLOOR]
    if not 0 < level.shape[1] < len(axes):
        return None
    held, whole = ((block.T @ signal @ block).trace() for block in (invariant, level))
    return by_signal(level, signal) if held < whole / SIGNAL_RATIO and level.shape[1] > 2 else None


def _rank_pooled(codes: Tensor, env: Tensor, signal: Tensor | None) -> Ranking:
    """Rank directions by their variance between domains, of which each is one small draw from a common prior."""
    whitener, env = inverse_root(covariance(codes.double())), env.unique(return_inverse=True)[1]
    white = (codes - codes.mean(0)).double() @ whitener
    values, axes = torch.linalg.eigh(between_groups(white, env))
    # The spectrum under shuffled labels is symmetric about 0, so both of its ends measure chance.
    shuffled = [torch.linalg.eigvalsh(between_groups(white, env[torch.randperm(len(env))])) for _ in range(6)]
    variation = values.clamp_min(0) / (2 * torch.stack(shuffled).abs().amax(1).mean() + _FLOOR)
    if signal is not None and (count := int((variation <= 1).sum())):
        axes[:, :count] = by_signal(axes[:, :count], whitener.inverse() @ signal @ whitener.inverse())
    return Ranking((whitener @ axes).float(), variation.float())


def rank_by_range(codes: Tensor, env: Tensor) -> Ranking:
    """Rank the faces of the domains' smallest boxes, which share one frame, by how much their ends differ."""
    if (large := populous(codes, env)) is None:
        raise ValueError(
            f"invariance='support' compares the domains' ranges, which takes {min_rows(codes.shape[1])} rows in most "
            "of them. Use invariance='distribution', or merge labels."
        )
    codes, env = large
    directions = smallest_box(codes, groups=env)
    faces = codes @ directions
    faces = faces / group_moments(faces, env)[2].diagonal(dim1=1, dim2=2).mean(0).sqrt()
    sampling = range_gaps(faces, env[torch.randperm(len(env))]).sqrt()
    variation = range_gaps(faces, env).sqrt() / (_SAME_RANGE + 2 * sampling.clamp_max(sampling.median()))
    return Ranking(directions[:, variation.argsort()], variation.sort().values)


def _prefer_sources(within: Tensor, joint: Tensor, invariant: Tensor, size: int) -> Tensor:
    """Break a tie among ``invariant`` directions in favour of independent components of the within-domain rows.

    With few domains, shifts of two unstable factors can cancel in a mixture that looks stable. Unlike a stable
    factor, that mixture is not a source of its own.
    """
    sources = independent_components(within, "cube")
    overlap = invariant.T @ sources[:, (sources * (joint @ sources)).sum(0).argsort()[:size]]
    if overlap.square().sum(0).min() < 0.9:
        return invariant
    return invariant @ torch.linalg.qr(overlap, mode="complete").Q


def _marginal_block(
    means: Tensor, covariances: Tensor, counts: Tensor, joint: Tensor, start: Tensor
) -> tuple[Tensor, float]:
    """Find a block whose own mean and covariance are the same in all domains. Return it and its misfit over chance."""
    dim, size = start.shape
    shares, terms = counts / counts.sum(), (len(counts) - 1) * size * (size + 3) / 2
    null_bound = (terms + 5 * (2 * terms) ** 0.5) / int(counts.sum()) + _FLOOR

    def lack_of_fit(block: Tensor) -> Tensor:
        return own_variation(block, means, covariances, shares.double())

    def loss(trust: float, raw: Tensor) -> Tensor:
        block = orthonormal(raw)
        return (lack_of_fit(block) + trust * (block * (joint @ block)).sum()).log()

    # The block's own moments barely feel a small leak, so the joint test keeps as much say as they allow.
    trials = []
    for block in (start, *(random_rotation(dim)[:, :size].double() for _ in range(3))):
        for trust in (0.3, 0.03, 0.003):
            block = orthonormal(minimize(partial(loss, trust), block, 60, tolerance=1e-3)[0])
            trials.append((block, float(lack_of_fit(block)) / null_bound))
            if trials[-1][1] < 0.8:
                return trials[-1]
    return min(trials, key=lambda trial: trial[1])
