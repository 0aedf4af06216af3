"""Whether pairs share a block, and change one factor at a time."""

from collections.abc import Sequence

from torch import Tensor

from pyrocrl.diagnostics.checks import BLOCK, COMPLETES_BLOCK, IDENTIFIED, UNIDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import SHARED, SHARED_RATIO
from pyrocrl.signatures.pairs.changes import change_axes, rank_by_agreement


def assess_pairs(z: Tensor, names: Sequence[str], shared_dim: int, one_factor: bool) -> Assessment:
    """Test factors ``(pairs, 2, latent_dim)``, of which the first ``shared_dim`` should not change within a pair."""
    dim, shared, checks = z.shape[2], range(shared_dim), []
    directions, disagreement = rank_by_agreement(z)
    limit = min(SHARED, SHARED_RATIO * float(disagreement.max()) + 1e-6)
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
        COMPLETES_BLOCK
        if shared_dim
        else Claim(UNIDENTIFIED, "The views share no direction.", "Check that the rows are paired.")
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
