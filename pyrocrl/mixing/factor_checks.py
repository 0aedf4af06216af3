"""Whether a decoder's lack of fit could have moved each factor.

No decoder explains real rows whole. A factor that labels move can stand all the same, if it is strong beside what is
left, and if the labels would not have chosen another direction had the code held the residuals too.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MIN_FIDELITY, MIN_KEPT_WIDENED, SIGNIFICANCE
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import affine_regression, group_means
from pyrocrl.inference.residuals import Decoded
from pyrocrl.models.frame import Frame

# The components of the residuals that widen a code.
_WIDENING = 20
# What a factor may have absorbed of the missing structure, over what the residuals still show.
_ABSORBED = 2
_OUTWEIGHS, _KEPT = "The factor outweighs noise and lack of fit", "A wider code keeps the factor"


@torch.no_grad()
def each_factor(
    general: Sequence[Check], rows: Decoded, frame: Frame, env: Tensor, names: Sequence[str]
) -> list[Check]:
    """Give the factors that labels move checks of their own, and leave the rest to the ``general`` ones.

    The first of those is the one that found lack of fit.
    """
    z, env = frame(rows.codes[rows.usual]).double(), env[rows.usual].unique(return_inverse=True)[1]
    means = _others_means(z, env)
    shared = ((means - means.mean(0)) * (z - z.mean(0))).mean(0) / z.var(0)
    moved = shared > (chi2.isf(SIGNIFICANCE, int(env.max())) - env.max()) / len(z)
    if not moved.any():
        return list(general)
    signal, spread = rows.signal[rows.usual].double(), frame.weight.T.double() @ rows.scale_tril[rows.usual].double()
    loadings, misfit = affine_regression(z, signal)[0], general[0]
    # The part of a factor's signal that no other factor could mimic.
    own = z.var(0) / torch.linalg.pinv(loadings @ loadings.T).diagonal() / signal.var(0).sum()
    clear = z.var(0) / (z.var(0) + spread.square().sum(2).median(0).values)
    kept = _kept_when_widened(z, rows.residuals[rows.usual].double(), means)
    checks = [replace(check, factors=(~moved).nonzero()[:, 0].tolist()) for check in general]
    for j in moved.nonzero()[:, 0].tolist():
        name, noise, ratio = names[j], 1 - float(clear[j]), misfit.value / max(float(own[j]), 1e-12)
        fidelity = ((1 - noise) / (1 + _ABSORBED * ratio)) ** 0.5
        rough = (
            f"Labels move {name}, but a single row may read it at a correlation of only {fidelity:.2f}: noise is "
            f"{noise:.0%} of its variance, and the lack of fit {ratio:.0%} of the signal that is its alone."
        )
        advice = "Compare the labels' means, or measure more columns." if noise > ratio else misfit.advice
        checks.append(Check(_OUTWEIGHS, name, fidelity, MIN_FIDELITY, False, rough, advice, [j]))
        partial = f"Part of what the labels do to {name} lies in the decoder's residuals."
        checks.append(Check(_KEPT, name, float(kept[j]), MIN_KEPT_WIDENED, False, partial, misfit.advice, [j]))
    return checks


def _others_means(z: Tensor, env: Tensor) -> Tensor:
    """The mean of the other rows with each row's label. A row would predict a mean that held it."""
    counts = env.bincount()[env, None]
    return torch.where(counts > 1, (group_means(z, env)[env] * counts - z) / (counts - 1).clamp_min(1), z.mean(0))


def _kept_when_widened(z: Tensor, residuals: Tensor, means: Tensor) -> Tensor:
    """The correlation of two predictions of each column of ``means``: from ``z``, and from the residuals as well."""
    components = principal_components(residuals, min(_WIDENING, len(z) // 20))

    def explained(inputs: Tensor) -> Tensor:
        weight, bias = affine_regression(inputs, means)
        left = (means - inputs @ weight - bias).square().sum(0) / max(1, len(z) - inputs.shape[1] - 1)
        return 1 - left / means.var(0).clamp_min(1e-20)

    narrow, wide = explained(z), explained(torch.cat([z, residuals @ components.axes], 1))
    return (narrow / wide.clamp_min(1e-9)).clamp(0, 1).sqrt()
