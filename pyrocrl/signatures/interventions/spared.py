"""The block that no experiment touches, which another signature may cut into."""

from torch import Tensor

from pyrocrl.diagnostics.checks import divergence, min_rows
from pyrocrl.diagnostics.tolerances import MAX_LEAK


def spared_factors(z: Tensor, env: Tensor, kinds: Tensor) -> list[int]:
    """The factors that nothing hits, if every experiment leaves their joint law as it was and some hits the others."""
    spared = ~kinds.any(0)
    groups = [code for code, count in enumerate(env.bincount().tolist()) if code and count >= min_rows(z.shape[1])]
    if spared.all() or not spared.any() or not kinds[groups].any(0)[~spared].all():
        return []
    gaps = (divergence(z[env == code][:, spared], z[env == 0][:, spared]) for code in groups)
    return spared.nonzero().flatten().tolist() if all(gap <= bound + MAX_LEAK for gap, bound in gaps) else []
