"""Whether noise, a decoder's lack of fit or a search among nuisance could have moved each factor.

No decoder explains real rows whole. A factor can stand all the same, if it is strong beside what is left, and if the
labels would not have chosen another direction had the code held the residuals too.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.checks import CONSTRAINED, SPARE, Check
from pyrocrl.diagnostics.tolerances import (
    MAX_PINNED,
    MIN_AGREEMENT,
    MIN_FIDELITY,
    MIN_KEPT_WIDENED,
    MIN_SIGNAL,
    SIGNIFICANCE,
)
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import affine_regression, group_means
from pyrocrl.inference.residuals import Decoded
from pyrocrl.io.labels import MIN_LABEL_ROWS
from pyrocrl.models.latent import Frame

# The components of the residuals that widen a code.
_WIDENING = 20
# What a factor may have absorbed of the missing structure, over what the residuals still show.
_ABSORBED = 2
_OUTWEIGHS, _KEPT = "The factor outweighs noise and lack of fit", "A wider code keeps the factor"


@torch.no_grad()
def each_factor(
    general: Sequence[Check], rows: Decoded, frame: Frame, env: Tensor | None, names: Sequence[str]
) -> list[Check]:
    """Turn the ``general`` checks of a polynomial decoder, of which the first is its lack of fit, into each factor's.

    A spare direction is put down to the factor with the least signal of its own.
    """
    z, misfit = frame(rows.codes[rows.usual]).double(), general[0]
    signal, spread = rows.signal[rows.usual].double(), frame.weight.T.double() @ rows.scale_tril[rows.usual].double()
    loadings, variance = affine_regression(z, signal)[0], z.var(0).clamp_min(1e-20)
    # The part of a factor's signal that no other factor could mimic.
    own = variance / torch.linalg.pinv(loadings @ loadings.T).diagonal().clamp_min(1e-20) / signal.var(0).sum()
    clear = variance / (variance + spread.square().sum(2).median(0).values)
    spare = [int(own.where(clear >= MIN_SIGNAL, clear - 1).argmin())]
    bearing = {SPARE: spare, CONSTRAINED: None}
    checks = [replace(check, factors=bearing.get(check.assumption, [])) for check in general]
    for j, name in enumerate(names):
        noise, ratio = 1 - float(clear[j]), 0.0 if misfit.passed else misfit.value / max(float(own[j]), 1e-12)
        fidelity = ((1 - noise) / (1 + _ABSORBED * ratio)) ** 0.5
        rough = f"A single row may read {name} at a correlation of only {fidelity:.2f}: "
        rough += f"noise is {noise:.0%} of its variance"
        rough += f", and the structure in the decoder's residuals {ratio:.0%} of its own signal." if ratio else "."
        advice = "Measure more columns, or average rows." if noise > ratio else misfit.advice
        checks.append(
            Check(_OUTWEIGHS, f"1 - correlation of {name}", 1 - fidelity, 1 - MIN_FIDELITY, True, rough, advice, [j])
        )
    if misfit.passed or env is None:
        return checks
    return checks + _widened(z, rows.residuals[rows.usual].double(), env[rows.usual], names, misfit.advice)


def _widened(z: Tensor, residuals: Tensor, env: Tensor, names: Sequence[str], advice: str) -> list[Check]:
    """For the factors whose mean the labels move."""
    env = env.unique(return_inverse=True)[1]
    means, checks = _others_means(z, env), []
    shared = ((means - means.mean(0)) * (z - z.mean(0))).mean(0) / z.var(0)
    moved, kept = shared > (chi2.isf(SIGNIFICANCE, int(env.max())) - env.max()) / len(z), _kept(z, residuals, means)
    for j in moved.nonzero()[:, 0].tolist():
        partial = f"Part of what the labels do to {names[j]} lies in the decoder's residuals."
        checks.append(Check(_KEPT, names[j], float(kept[j]), MIN_KEPT_WIDENED, False, partial, advice, [j]))
    return checks


def _others_means(z: Tensor, env: Tensor) -> Tensor:
    """The mean of the other rows with each row's label. A row would predict a mean that held it."""
    counts = env.bincount()[env, None]
    return torch.where(counts > 1, (group_means(z, env)[env] * counts - z) / (counts - 1).clamp_min(1), z.mean(0))


def _kept(z: Tensor, residuals: Tensor, means: Tensor) -> Tensor:
    """The correlation of two predictions of each column of ``means``: from ``z``, and from the residuals as well."""
    components = principal_components(residuals, min(_WIDENING, len(z) // 20))

    def explained(inputs: Tensor) -> Tensor:
        weight, bias = affine_regression(inputs, means)
        left = (means - inputs @ weight - bias).square().sum(0) / max(1, len(z) - inputs.shape[1] - 1)
        return 1 - left / means.var(0).clamp_min(1e-20)

    narrow, wide = explained(z), explained(torch.cat([z, residuals @ components.axes], 1))
    return (narrow / wide.clamp_min(1e-9)).clamp(0, 1).sqrt()


# A label that leaves a factor more of its usual variance than this may only have narrowed it.
_STILL = 0.4 * MAX_PINNED
_ADVICE = "Add rows, labels or measured rows."


def search_repeats(z: Tensor, again: Tensor, names: Sequence[str]) -> list[Check]:
    z, again = z.flatten(0, -2), again.flatten(0, -2)
    agreement = (1 - (z - again).var(0) / z.var(0).clamp_min(1e-20)).clamp_min(0).sqrt().tolist()
    finding = "{} is not found again when the search among the nuisance is repeated on other rows."
    return [
        Check("The search repeats", name, agreement[j], MIN_AGREEMENT, False, finding.format(name), _ADVICE, [j], True)
        for j, name in enumerate(names)
    ]


def check_held_out_variance(z: Tensor, again: Tensor, env: Tensor, names: Sequence[str]) -> list[Check]:
    """What varies where a label holds a factor still is noise. The search shrank it on its own rows, so take others."""
    env = env.unique(return_inverse=True)[1]
    counts, checks = env.bincount(), []
    fitted, unseen = ((part - group_means(part, env)[env]).square() for part in (z, again))
    stills = (group_means(fitted, env) < _STILL * fitted.mean(0)) & (counts >= MIN_LABEL_ROWS)[:, None]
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
