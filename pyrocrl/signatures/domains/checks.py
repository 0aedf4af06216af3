"""Whether the stable block is the same in all domains, and all else is not."""

from collections.abc import Hashable, Sequence

from scipy.stats import ks_2samp, kstwobign
from torch import Tensor

from pyrocrl.diagnostics.checks import (
    BLOCK,
    COMPLETES_BLOCK,
    IDENTIFIED,
    UNIDENTIFIED,
    Assessment,
    Check,
    Claim,
    divergence,
    min_rows,
)
from pyrocrl.diagnostics.tolerances import MAX_BLOCK_GAP, MAX_LAW_GAP, MAX_OUTSIDE, RANGE_SLACK, STRICT_SIGNIFICANCE
from pyrocrl.io.labels import MANY_LABELS


def assess_domains(
    block: Tensor, env: Tensor, labels: Sequence[Hashable], names: Sequence[str], variation: Tensor, whole_law: bool
) -> Assessment:
    """Test the stable ``block`` of held-out rows, in its ``whole_law`` or else its range.

    ``variation`` is how much each direction of all the factors varies across domains, in multiples of chance.
    """
    size, dim, checks = block.shape[1], len(names), []
    stable = range(size)
    # Of many domains the largest are tested one by one, and the rest only together, in ``variation``.
    counts = env.bincount()
    largest = sorted(counts.argsort(descending=True, stable=True)[:MANY_LABELS].tolist())
    groups = [code for code in largest if min_rows(size) <= counts[code] <= len(env) - 10]
    advice = "Lower stable_dim or set it to 'auto'. If only its range is stable, set invariance='support'."
    for j in stable if groups else ():
        measure = _law_gap if whole_law else _range_gap
        gap, code = max((measure(block[env == code, j], block[env != code, j]), code) for code in groups)
        finding = f"{names[j]} is not the same in domain {labels[code]!r} as in the others."
        checks.append(Check("The stable block is invariant", names[j], gap, 1, True, finding, advice, stable))
    if whole_law and size > 1 and groups:
        gaps = [divergence(block[env == code], block[env != code]) for code in groups]
        gap = max(value / (null_bound + MAX_BLOCK_GAP) for value, null_bound in gaps)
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
    rest = (
        COMPLETES_BLOCK
        if size
        else Claim(UNIDENTIFIED, "No direction is the same in all domains.", "Check the labels.")
    )
    caveat = "A factor that these domains happen not to change counts as stable, though another domain might change it."
    return Assessment([claim] * size + [rest] * (dim - size), checks, [caveat])


def _law_gap(rows: Tensor, others: Tensor) -> float:
    """The Kolmogorov-Smirnov distance, over what chance and an encoder's errors allow."""
    allowed = kstwobign.isf(STRICT_SIGNIFICANCE) * (1 / len(rows) + 1 / len(others)) ** 0.5 + MAX_LAW_GAP
    return float(ks_2samp(rows.numpy(), others.numpy(), method="asymp").statistic / allowed)


def _range_gap(rows: Tensor, others: Tensor) -> float:
    """The share of a domain's rows that lie clearly beyond the others' range, over what is allowed."""
    slack = RANGE_SLACK * others.std()
    outside = ((rows < others.min() - slack) | (rows > others.max() + slack)).float().mean()
    return float(outside / (MAX_OUTSIDE + 3 / len(rows) + 10 / len(others)))
