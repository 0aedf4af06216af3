"""Whether the factors are independent given the label, and modulated by it."""

from collections.abc import Sequence

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim, populous
from pyrocrl.diagnostics.tolerances import MAX_SQUARED_CORRELATION, STRICT_SIGNIFICANCE
from pyrocrl.geometry.linear import group_moments
from pyrocrl.signatures.auxiliary.modulation import modulation_contrast
from pyrocrl.signatures.auxiliary.pooled import pooled_correlations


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
