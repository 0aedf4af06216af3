"""A factor's effect on a measured outcome, by back-door adjustment."""

from typing import Any, NamedTuple

import networkx as nx
import torch
from scipy.stats import norm
from torch import Tensor

from pyrocrl.geometry.linear import least_squares
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.arrays import as_matrix, as_tensor
from pyrocrl.io.options import check_level
from pyrocrl.io.rows import Rows
from pyrocrl.signatures.interventions.regressions import features
from pyrocrl.signatures.interventions.summary import Summary

_NUM_FRAMES = 64
_ROWS_PER_TERM = 20


class Effect(NamedTuple):
    """The change in the outcome for one unit of the factor, with an interval from ``low`` to ``high`` at ``level``."""

    estimate: float
    low: float
    high: float
    level: float
    standard_error: float
    adjusted_for: tuple[str, ...]

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high


def effect(fit: Fit, summary: Summary, rows: Rows, outcome: Any, index: int, level: float) -> Effect:
    """The total effect of the factor at ``index``. Rows whose experiment hit a descendant of it are left out."""
    y, scm = as_matrix(outcome, "outcome", vector_is_column=True), summary.scm_
    if y.shape != (len(rows), 1):
        raise ValueError(f"outcome must hold one number for each of {len(rows)} rows, got shape {y.shape}.")
    check_level(level)
    caused = nx.descendants(scm.graph(), scm.names[index])
    adjust = {j: name for j, name in enumerate(scm.names) if j != index and name not in caused}
    keep = torch.ones(len(y), dtype=torch.bool)
    if "env" in rows.tensors:
        keep = ~summary.prior.kinds[:, [scm.names.index(name) for name in caused]].any(1)[rows.env]
    if keep.sum() < len(scm.names) + 10:
        raise ValueError(f"effect needs at least {len(scm.names) + 10} usable rows, got {int(keep.sum())}.")
    # Dividing the outcome by the scale puts the estimate in the units that transform returns.
    z, scale = scm.standardize(fit.transform(rows[keep])).double(), float(scm.scale[index])
    with isolated():
        shears = torch.from_numpy(summary.evidence["shear_covariance"])
        return adjusted_effect(z, as_tensor(y[:, 0], float)[keep] / scale, index, adjust, shears, level)


def adjusted_effect(
    z: Tensor, outcome: Tensor, factor: int, adjust: dict[int, str], shear_covariance: Tensor, level: float
) -> Effect:
    """Regress the outcome on one of the standardised factors ``z``, adjusting flexibly for those in ``adjust``.

    The interval adds the regression's robust variance and the variance over frames drawn from ``shear_covariance``.
    """
    dim, columns = z.shape[1], list(adjust)
    curved = len(z) >= _ROWS_PER_TERM * features(z[:1, columns], nonlinear=True).shape[1]

    def slope(z: Tensor, outcome: Tensor) -> tuple[Tensor, Tensor]:
        controls, both = features(z[:, columns], curved), torch.stack([z[:, factor], outcome], 1)
        cause, response = (both - controls @ least_squares(controls, both)).T
        if cause.var() < 1e-3 * z[:, factor].var() or cause.var() < 1e-4:
            raise ValueError(
                "In these rows the factor barely varies apart from its causes, so its effect cannot be estimated. "
                "Pass rows in which it varies, such as the control's."
            )
        estimate = cause @ response / (cause @ cause)
        variance = (cause * (response - estimate * cause)).square().sum() / (cause @ cause) ** 2
        return estimate, variance * len(z) / (len(z) - controls.shape[1] - 1)

    estimate, variance = slope(z, outcome)
    if shear_covariance.any():
        variances, axes = torch.linalg.eigh(shear_covariance)
        shears = (torch.randn(_NUM_FRAMES, dim * dim).double() * variances.clamp_min(0).sqrt() @ axes.T).reshape(
            -1, dim, dim
        )
        some = torch.randperm(len(z))[:5000]
        variance = (
            variance + torch.stack([slope(z[some] + z[some] @ shear, outcome[some])[0] for shear in shears]).var()
        )
    centre, error = float(estimate), float(variance.sqrt())
    margin = error * float(norm.ppf((1 + level) / 2))
    return Effect(centre, centre - margin, centre + margin, level, error, tuple(adjust.values()))
