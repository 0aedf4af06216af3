"""Factors that are independent given a label: their likelihood, and the tests of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
import pyro
import torch
from scipy.stats import chi2, norm
from torch import Tensor

from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim, populous
from pyrocrl.diagnostics.tolerances import MAX_SQUARED_CORRELATION, SIGNIFICANCE, STRICT_SIGNIFICANCE
from pyrocrl.geometry.linear import group_moments
from pyrocrl.geometry.small_groups import contrasts, pair_mean
from pyrocrl.models.evidence import Evidence, sample_frame

# The rows that the prior of a label's variances counts for, and the share of the pooled variance that it expects.
_PRIOR_ROWS, _PRIOR_SHARE = 3.0, 0.1


@dataclass(frozen=True, eq=False)
class Modulation(Evidence):
    r"""Within each label the factors are independent normals, with variances under an inverse gamma prior.

    .. math:: n \log|\det W| - \sum_{e,j} \frac{n_e + \nu}{2} \log(w_j^\top S_e w_j + \nu \sigma_j^2)

    is the likelihood once those are integrated out, with :math:`S_e` the label's ``scatter``. For large labels it is
    the criterion of joint diagonalisation of Pham and Cardoso (2001).
    """

    freedom: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, codes: Tensor, env: Tensor) -> "Modulation":
        counts, _, covariances = group_moments(codes.double(), env.unique(return_inverse=True)[1])
        return cls(counts.double() - 1, counts[:, None, None] * covariances)

    def __call__(self, temperature: float) -> None:
        frame = sample_frame(self.scatter.shape[1]).double()
        squares = (frame * (self.scatter @ frame)).sum(1)
        pooled, total = squares.sum(0) / self.freedom.sum(), self.freedom.sum()
        each = (self.freedom + _PRIOR_ROWS) @ (squares / pooled + _PRIOR_ROWS * _PRIOR_SHARE).log().sum(1)
        pyro.factor("labels", total * (frame.slogdet().logabsdet - pooled.log().sum() / 2) - each / 2)


def modulation_contrast(z: Tensor, env: Tensor) -> Tensor:
    """For each pair of factors, how much the ratio of their variances moves with the label. Chance stays below 1."""
    if (large := populous(z, env)) is None:
        return pooled_contrast(z, env)
    counts, _, covariances = group_moments(*large)
    log_variances = covariances.diagonal(dim1=1, dim2=2).clamp_min(1e-12).log()
    ratios = log_variances[:, :, None] - log_variances[:, None]
    ratios = ratios - torch.tensordot(counts / counts.sum(), ratios, 1)
    # The frame was chosen to spread these ratios, which gives chance two directions to work in.
    null_bound = chi2.isf(SIGNIFICANCE, 2 * (len(counts) - 1)) + 4 * z.shape[1]
    return torch.tensordot(counts / 4, ratios.square(), 1) / null_bound


def unmodulated_blocks(z: Tensor, env: Tensor) -> list[list[int]]:
    """Group the factors whose variances keep one ratio under every label. They could be rotated into each other."""
    alike = modulation_contrast(z, env) < 1
    return [sorted(block) for block in nx.connected_components(nx.from_numpy_array(alike.numpy())) if len(block) > 1]


def assess_modulation(z: Tensor, env: Tensor, names: Sequence[str]) -> Assessment:
    """Test that each factor is uncorrelated with the others under every label, and has its own pattern of variances."""
    dim, checks, large = z.shape[1], [], populous(z, env)
    squared, chance = pooled_correlations(z, env) if large is None else _correlations(*large)
    allowed = MAX_SQUARED_CORRELATION + chance
    contrasts = modulation_contrast(z, env).fill_diagonal_(torch.inf)
    for j in range(dim) if dim > 1 else ():
        i = int(squared.fill_diagonal_(-1)[j].argmax())
        finding, subject = f"{names[j]} and {names[i]} are correlated within labels.", f"{names[j]} with {names[i]}"
        advice = "If they cause each other, use Interventional. If the mixing is not polynomial, try decoder='mlp'."
        assumption = "The factors are independent given the label"
        checks.append(Check(assumption, subject, float(squared[j, i]), allowed, True, finding, advice, [j]))
        i = int(contrasts[j].argmin())
        finding = f"The labels do not change the variances of {names[j]} and {names[i]} differently."
        advice, subject = "Add labels under which they differ.", f"{names[j]} with {names[i]}"
        checks.append(Check("The labels vary enough", subject, float(contrasts[j, i]), 1, False, finding, advice, [j]))
    claim = Claim(
        IDENTIFIED, "It is uncorrelated with the others under each label, and its variance has its own pattern."
    )
    return Assessment(
        [claim] * dim, checks, ["Dependence that leaves factors uncorrelated under every label is not tested."]
    )


def _correlations(z: Tensor, env: Tensor) -> tuple[Tensor, float]:
    """Each pair's mean squared correlation within labels, and the most that chance would give."""
    counts, _, covariances = group_moments(z, env)
    spreads = covariances.diagonal(dim1=1, dim2=2).clamp_min(1e-12).sqrt()
    squared = torch.tensordot(counts / counts.sum(), (covariances / spreads[:, None] / spreads[..., None]) ** 2, 1)
    return squared, chi2.isf(STRICT_SIGNIFICANCE, len(counts)) / (len(z) - len(counts))


def pooled_contrast(z: Tensor, env: Tensor) -> Tensor:
    """For each pair of factors, the likelihood lost if they are turned half way into each other. Chance stays below 1.

    If their variances keep one ratio, no turn matters, and each label's loss is symmetric about 0.
    """
    steps, owners = _steps(z, env)
    weights = (owners.bincount().double()[:, None] + _PRIOR_ROWS + 2) / 2

    def cost(values: Tensor) -> Tensor:
        squares = values.new_zeros(len(weights), values.shape[1]).index_add(0, owners, values.square())
        return weights * (squares + _PRIOR_ROWS * _PRIOR_SHARE).log()

    own = cost(steps)
    losses = [
        cost((steps + steps[:, [j]]) / 2**0.5) + cost((steps - steps[:, [j]]) / 2**0.5) - own - own[:, [j]]
        for j in range(z.shape[1])
    ]
    errors = torch.stack([loss.sum(0) / loss.norm(dim=0).clamp_min(1e-12) for loss in losses])
    # The frame was chosen to make this large, which gives chance two directions to work in.
    return errors.float() / chi2.isf(SIGNIFICANCE, 2) ** 0.5


def pooled_correlations(z: Tensor, env: Tensor) -> tuple[Tensor, float]:
    """Each pair's mean squared correlation within labels, and the most that chance would give."""
    steps, owners = _steps(z, env)
    signs = steps.sign()
    # Signs do not feel the labels' variances. Their mean product is 2 / pi times a small correlation.
    means, errors = zip(*(pair_mean(column[:, None] * signs, owners) for column in signs.T), strict=True)
    unit = (torch.pi / 2) ** 2
    return unit * torch.stack(means).float(), unit * float(errors[0].max()) * norm.isf(STRICT_SIGNIFICANCE)


def _steps(z: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
    steps, owners = contrasts(z.double(), env)
    return steps / steps.square().mean(0).sqrt().clamp_min(1e-12), owners
