"""Whether labels or pairs mark out what `MultiDomain`, `AuxiliaryICA` and `PairedViews` need."""

from collections.abc import Hashable, Sequence

import torch
from scipy.stats import chi2, ks_2samp, kstwobign
from torch import Tensor

from pyrocrl.diagnostics.checks import BLOCK, IDENTIFIED, UNIDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.experiments import divergence, min_rows
from pyrocrl.geometry.linear import group_moments
from pyrocrl.inference.starts.modulation import modulation_contrast
from pyrocrl.inference.starts.pairs import SHARED, change_axes, rank_by_agreement

_REST = Claim(UNIDENTIFIED, "It only completes the block, and the method says nothing of it.")


def populous(z: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
    """Keep the labels with enough rows to compare. Return their rows and their new codes."""
    keep = env.bincount()[env] >= min_rows(z.shape[1])
    present, codes = env[keep].unique(return_inverse=True)
    if len(present) < 2:
        raise ValueError(f"diagnose needs at least two labels with {min_rows(z.shape[1])} rows each. Add rows.")
    return z[keep], codes


def assess_domains(
    block: Tensor, env: Tensor, labels: Sequence[Hashable], names: Sequence[str], variation: Tensor, whole_law: bool
) -> Assessment:
    """Test the stable ``block`` of held-out rows, in its ``whole_law`` or else its range.

    ``variation`` is how much each direction of all the factors varies across domains, in multiples of chance.
    """
    size, dim, checks = block.shape[1], len(names), []
    stable = range(size)
    groups = [code for code in env.unique().tolist() if min_rows(size) <= (env == code).sum() <= len(env) - 10]
    advice = "Lower stable_dim or set it to 'auto'. If only its range is stable, set invariance='support'."
    for j in stable if groups else ():
        measure = _law_gap if whole_law else _range_gap
        gap, code = max((measure(block[env == code, j], block[env != code, j]), code) for code in groups)
        finding = f"{names[j]} is not the same in domain {labels[code]!r} as in the others."
        checks.append(Check("The stable block is invariant", names[j], gap, 1, True, finding, advice, stable))
    if whole_law and size > 1 and groups:
        gaps = [divergence(block[env == code], block[env != code]) for code in groups]
        gap = max(value / (chance + 0.03) for value, chance in gaps)
        finding = "The stable factors' correlations differ between domains."
        checks.append(Check("The stable block is invariant", "the block", gap, 1, True, finding, advice, stable))
    ordered = variation.sort().values.tolist()
    if size:
        finding = f"Only {sum(value <= 1 for value in ordered)} directions are the same in all domains, not {size}."
        checks.append(
            Check("The stable block is invariant", "all rows", ordered[size - 1], 1, True, finding, advice, stable)
        )
    finding = f"The domains do not vary enough: {sum(value <= 1 for value in ordered)} of {dim} directions look stable."
    advice = "Add domains that differ in the other factors, or raise stable_dim."
    least = ordered[size] if size < dim else 0.0
    checks.append(Check("The domains vary enough", "the other factors", least, 1.001, False, finding, advice, stable))
    claim = Claim(BLOCK if size > 1 else IDENTIFIED, "It is in the one block that is the same in all domains.")
    rest = _REST if size else Claim(UNIDENTIFIED, "No direction is the same in all domains.", "Check the labels.")
    caveat = "A factor that these domains happen not to change counts as stable, though another domain might change it."
    return Assessment([claim] * size + [rest] * (dim - size), checks, [caveat])


def _law_gap(rows: Tensor, others: Tensor) -> float:
    """The Kolmogorov-Smirnov distance, over what chance and an encoder's errors allow."""
    allowed = kstwobign.isf(1e-5) * (1 / len(rows) + 1 / len(others)) ** 0.5 + 0.04
    return float(ks_2samp(rows.numpy(), others.numpy(), method="asymp").statistic / allowed)


def _range_gap(rows: Tensor, others: Tensor) -> float:
    """The share of a domain's rows that lie clearly beyond the others' range, over what is allowed."""
    slack = 0.15 * others.std()
    outside = ((rows < others.min() - slack) | (rows > others.max() + slack)).float().mean()
    return float(outside / (0.03 + 3 / len(rows) + 10 / len(others)))


def assess_modulation(z: Tensor, env: Tensor, names: Sequence[str]) -> Assessment:
    """Test that each factor is uncorrelated with the others under every label, and has its own pattern of variances."""
    (counts, _, covariances), dim, checks = group_moments(z, env), z.shape[1], []
    spreads = covariances.diagonal(dim1=1, dim2=2).clamp_min(1e-12).sqrt()
    squared = torch.tensordot(counts / counts.sum(), (covariances / spreads[:, None] / spreads[..., None]) ** 2, 1)
    allowed = 0.01 + chi2.isf(1e-5, len(counts)) / len(z)
    contrasts = modulation_contrast(z, env).fill_diagonal_(torch.inf)
    for j in range(dim) if dim > 1 else ():
        i = int(squared.fill_diagonal_(0)[j].argmax())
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


def assess_pairs(z: Tensor, names: Sequence[str], shared_dim: int, one_factor: bool) -> Assessment:
    """Test factors ``(pairs, 2, latent_dim)``, of which the first ``shared_dim`` should not change within a pair."""
    dim, shared, checks = z.shape[2], range(shared_dim), []
    directions, disagreement = rank_by_agreement(z)
    limit = min(SHARED, 0.1 * float(disagreement.max()) + 1e-6)
    for j in shared:
        value = float((z[:, 0, j] - z[:, 1, j]).square().mean() / (2 * z[..., j].var()))
        finding, advice = f"{names[j]} changes within pairs.", "Check that the rows are paired, or lower shared_dim."
        checks.append(Check("The block is shared", names[j], value, limit, True, finding, advice, shared))
    least = float(disagreement[shared_dim]) if shared_dim < dim else 0.0
    finding, advice = "Directions outside the block do not change within pairs either.", "Set shared_dim='auto'."
    checks.append(
        Check("The views differ enough", "the other factors", least, limit, False, finding, advice, range(dim))
    )
    rest = (
        _REST if shared_dim else Claim(UNIDENTIFIED, "The views share no direction.", "Check that the rows are paired.")
    )
    if one_factor and shared_dim < dim:
        single = change_axes((z[:, 1] - z[:, 0]) @ directions[:, shared_dim:])[1]
        finding, advice = "Pairs do not change one factor at a time.", "Use kind='views', which finds the shared block."
        changing = range(shared_dim, dim)
        checks.append(Check("One factor changes at a time", "all pairs", single, 0.5, False, finding, advice, changing))
        rest = Claim(IDENTIFIED, "Some pairs differ by an intervention on it alone.")
    claim = Claim(BLOCK if shared_dim > 1 else IDENTIFIED, "It is in the one block that pairs share.")
    caveat = "A factor that the views happen never to change counts as shared."
    return Assessment([claim] * shared_dim + [rest] * (dim - shared_dim), checks, [caveat])
