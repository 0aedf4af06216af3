"""Whether several controls are alike enough to be pooled."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from pyrocrl.diagnostics.groups import divergence, min_rows
from pyrocrl.diagnostics.tolerances import MAX_CONTROL_GAP
from pyrocrl.inference.fit import Fit
from pyrocrl.io.arrays import listing
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read

_MAX_ROWS = 4000


def control_findings(fit: Fit, rows: Rows, columns: Rows, labels: Sequence[Hashable], codes: Tensor) -> list[str]:
    """Compare each control with the largest, in the factors of ``rows`` and in the cells of ``columns``.

    ``codes`` are the rows' positions in ``labels``, where the controls are still apart.
    """
    controls = {*fit.spec.aliases, *fit.spec.aliases.values()}
    groups = {label: (codes == code).nonzero()[:, 0] for code, label in enumerate(labels) if label in controls}
    groups = {label: group for label, group in groups.items() if len(group) >= min_rows(fit.latent_dim)}
    if len(groups) < 2:
        return []
    largest, most = max(groups, key=lambda label: len(groups[label])), fit.spec.affordable_rows(_MAX_ROWS, 2)
    groups = {label: group[:: 1 + len(group) // most] for label, group in groups.items()}
    reference = groups.pop(largest)
    z, x = fit.transform(rows[reference]), read(columns.x[reference])
    comparable = not (rows.given or fit.spec.scaling.counts)  # or else covariates and sizes move the cells

    def differs(group: Tensor) -> bool:
        gap, null_bound = divergence(fit.transform(rows[group]), z)
        return gap > null_bound + MAX_CONTROL_GAP or (comparable and _offset(read(columns.x[group]), x))

    if not (odd := [label for label, group in groups.items() if differs(group)]):
        return []
    return [
        f"The controls differ from each other: the rows of {listing(odd)} are not like those of {largest!r}, but are "
        "pooled with them. If they are in other batches, pass domain=. If they have an effect, take them out of "
        "the controls."
    ]


def _offset(x: Tensor, reference: Tensor) -> bool:
    """Whether the columns' means differ on average, even if they all shared one sampling error."""
    centre = reference.nanmean(0)
    variance = (reference - centre).square().nanmean()
    gap = (x.nanmean(0) - centre).square().nanmean() / variance.clamp_min(1e-12)
    return bool(gap > 2 * MAX_CONTROL_GAP + 16 * (1 / len(x) + 1 / len(reference)))
