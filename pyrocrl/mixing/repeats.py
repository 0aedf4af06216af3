"""Whether factors that were searched for among nuisance stand on rows that the search did not see."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MAX_PINNED, MIN_AGREEMENT, MIN_FIDELITY
from pyrocrl.geometry.linear import affine_regression, group_means
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.base import Guidance
from pyrocrl.mixing.wide_code import Wide

_NUM_FOLDS = 3
_MIN_ROWS = 20
# A label that leaves a factor more of its usual variance than this may only have narrowed it.
_STILL = 0.4 * MAX_PINNED
_ADVICE = "Add rows, labels or measured rows."


def found_again(wide: Wide, rows: Rows, z: Tensor, signatures: Guidance) -> Tensor:
    """Each row's factors ``z``, as far as the directions of a search on other rows span them."""
    folds, again, dim = torch.randperm(len(rows)) % _NUM_FOLDS, torch.empty_like(z), z.shape[-1]
    for fold in range(_NUM_FOLDS):
        seen = folds != fold
        some = wide.select(seen)
        inputs = wide.codes[~seen] @ some.leading(signatures.search(some, rows[seen], dim), dim)
        weight, bias = affine_regression(inputs.flatten(0, -2), z[~seen].flatten(0, -2))
        again[~seen] = inputs @ weight + bias
    return again


def search_repeats(z: Tensor, again: Tensor, names: Sequence[str]) -> list[Check]:
    z, again = z.flatten(0, -2), again.flatten(0, -2)
    agreement = (1 - (z - again).var(0) / z.var(0).clamp_min(1e-20)).clamp_min(0).sqrt().tolist()
    finding = "{} is not found again when the search among the nuisance is repeated on other rows."
    return [
        Check("The search repeats", name, agreement[j], MIN_AGREEMENT, False, finding.format(name), _ADVICE, [j], True)
        for j, name in enumerate(names)
    ]


def stays_still(z: Tensor, again: Tensor, env: Tensor, names: Sequence[str]) -> list[Check]:
    """What varies where a label holds a factor still is noise. The search shrank it on its own rows, so take others."""
    env = env.unique(return_inverse=True)[1]
    counts, checks = env.bincount(), []
    fitted, unseen = ((part - group_means(part, env)[env]).square() for part in (z, again))
    stills = (group_means(fitted, env) < _STILL * fitted.mean(0)) & (counts >= _MIN_ROWS)[:, None]
    for j in stills.any(0).nonzero()[:, 0].tolist():
        still = stills[env, j]
        shares = unseen[still, j] / unseen[~still, j].mean().clamp_min(1e-20)
        # A few wild rows can hold most of the noise, and then its size is in doubt.
        noise = float((shares.mean() + shares.std() / len(shares) ** 0.5).clamp_max(1))
        finding = (
            f"Labels hold {names[j]} still, but on rows that the search did not see it keeps up to {noise:.0%} of its "
            f"variance, so a single row may read it at a correlation of only {(1 - noise) ** 0.5:.2f}."
        )
        assumption = "A pinned factor is still on other rows"
        checks.append(Check(assumption, names[j], (1 - noise) ** 0.5, MIN_FIDELITY, False, finding, _ADVICE, [j]))
    return checks
