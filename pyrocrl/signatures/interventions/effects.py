"""A factor's effect on a measured outcome, by back-door adjustment."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from scipy.stats import norm
from torch import Tensor

from pyrocrl.geometry.glm import BERNOULLI, GLM, NORMAL, POISSON, Family, fit_glm
from pyrocrl.geometry.linear import affine_regression, least_squares
from pyrocrl.inference.dependence import design_effects
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.arrays import as_matrix, as_tensor, listing
from pyrocrl.io.options import check_choice, check_level, check_value
from pyrocrl.io.rows import Rows
from pyrocrl.notices import warn
from pyrocrl.signatures.interventions import moments
from pyrocrl.signatures.interventions.summary import Summary

# The interval is robust to the variance, so one fit serves both laws of counts.
_FAMILIES = {"normal": NORMAL, "bernoulli": BERNOULLI, "poisson": POISSON, "negative_binomial": POISSON}
_FAMILIES |= {"gaussian": NORMAL, "binomial": BERNOULLI}  # as R and statsmodels name them
_NUM_FRAMES = 64
_FRAME_ROWS = 5000
_ROWS_PER_TERM = 20
_SPARE_ROWS = 10
_MIN_EVENTS = 5
_MAX_WEIGHT = 20.0
# Half the step, in standard deviations, over which a slope is taken.
_STEP = 0.01


class Effect(NamedTuple):
    """The change in the mean outcome over a contrast or one unit, with an interval from ``low`` to ``high``."""

    estimate: float
    low: float
    high: float
    level: float
    standard_error: float
    adjusted_for: tuple[str, ...]

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high


class _Study(NamedTuple):
    """Rows with an outcome ``y``, and the ``population`` that an effect is averaged over. Factors are standardised."""

    z: Tensor
    y: Tensor
    weights: Tensor
    population: Tensor

    def turned(self, frame: Tensor) -> "_Study":
        return self._replace(z=self.z @ frame, population=self.population @ frame)

    def some(self, count: int) -> "_Study":
        rows, others = torch.randperm(len(self.z))[:count], self.population[:: 1 + len(self.population) // count]
        return _Study(self.z[rows], self.y[rows], self.weights[rows], others)


# From a study to an estimate and its sampling variance.
_Estimator = Callable[[_Study], tuple[Tensor, Tensor]]


def effect(
    fit: Fit,
    summary: Summary,
    drawn: Mapping[str, Tensor] | None,
    rows: Rows,
    outcome: Any,
    index: int,
    level: float,
    family: str,
    contrast: Any,
) -> Effect:
    """The total effect of the factor at ``index``. Rows whose experiment hit a descendant of it are left out.

    The interval adds the regression's robust variance and the error over the posterior's ``drawn`` frames and weights.
    """
    check_level(level)
    scm, levels = summary.scm_, _read_contrast(contrast)
    y, law = _read_outcome(outcome, len(rows), family, levels is not None)
    caused = [scm.names.index(name) for name in nx.descendants(scm.graph(), scm.names[index])]
    columns = [index, *(j for j in range(len(scm.names)) if j != index and j not in caused)]
    keep = untreated = torch.ones(len(y), dtype=torch.bool)
    if "env" in rows.tensors:
        codes = summary.prior.acting(rows.env, **rows.conditions)[0]
        keep, untreated = ~summary.prior.kinds[:, caused].any(1)[codes].any(1), (codes == 0).all(1)
    _check_usable(y[keep], law, len(scm.names) + _SPARE_ROWS)
    z, y, untreated = scm.standardize(fit.transform(rows[keep])).double(), y[keep], untreated[keep]
    seen, centre, scale = ~y.isnan(), float(scm.loc[index]), float(scm.scale[index])
    population = z[untreated] if untreated.sum() >= _SPARE_ROWS else z
    study = _Study(z[seen], y[seen], _weights(z, seen, columns)[seen], population)
    estimator = _slope(study, columns)
    if law is not NORMAL or levels is not None:
        if levels is not None:
            _warn_if_beyond(levels, centre + scale * study.z[:, index], scm.names[index])
        estimator = _standardization(study, columns, law, None if levels is None else (levels - centre) / scale)
    estimate, variance = estimator(study)
    variance = variance * _design_effect(study, columns, rows[keep][seen])
    with isolated():
        step = 1.0 if levels is None else float(levels[1] - levels[0]) / scale
        variance = variance + _structural_error(estimator, study, drawn or _given_graph(summary), columns, step)
    unit = scale if levels is None else 1.0  # a slope is for one of the units that transform returns
    value, error = float(estimate) / unit, float(variance.sqrt()) / abs(unit)
    margin = error * float(norm.ppf((1 + level) / 2))
    return Effect(value, value - margin, value + margin, level, error, tuple(scm.names[j] for j in columns[1:]))


def _design_effect(study: _Study, columns: list[int], rows: Rows) -> float:
    """That of the slope's score, which is the product of two residuals."""
    scores = torch.ones(len(rows), 1)
    for target, inputs in ((study.z[:, columns[:1]], columns[1:]), (study.y[:, None], columns)):
        design = features(study.z[:, inputs], nonlinear=False)
        scores = scores * (target - design @ least_squares(design, target))
    effects, _, freedom = design_effects(scores, rows.having(env=None))
    return float(effects) * (1 + 2 / freedom)  # as Student's t would widen it


def features(z: Tensor, nonlinear: bool) -> Tensor:
    return torch.cat([z.new_ones(len(z), 1), moments.features(z, nonlinear)], 1)


def _read_contrast(contrast: Any) -> Tensor | None:
    if contrast is None:
        return None
    if not isinstance(contrast, tuple | list | np.ndarray) or len(np.atleast_1d(contrast)) != 2:
        raise ValueError(f"contrast must be two values of the factor, from and to, as in (0, 1), got {contrast!r:.80}.")
    return torch.tensor([check_value("Each value in contrast", each) for each in contrast], dtype=torch.float64)


def _read_outcome(outcome: Any, num_rows: int, family: str, contrasted: bool) -> tuple[Tensor, Family]:
    check_choice("family", family, ("auto", *_FAMILIES))
    values = as_matrix(outcome, "outcome", vector_is_column=True, allow_missing=True)
    if values.shape != (num_rows, 1):
        raise ValueError(f"outcome must hold one number for each of {num_rows} rows, got shape {values.shape}.")
    y = as_tensor(values[:, 0], float)
    others = y[(y != 0) & (y != 1) & ~y.isnan()]
    law = _FAMILIES.get(family, BERNOULLI if contrasted and not len(others) else NORMAL)
    if law is BERNOULLI and len(others):
        raise ValueError(
            f"family={family!r} needs an outcome of 0 or 1, but it also holds {listing(others.unique().tolist(), 3)}. "
            "Recode it, with NaN where it is missing, or use family='normal'."
        )
    if law is POISSON and (y < 0).any():
        raise ValueError(
            f"family={family!r} needs counts, but outcome is negative at rows "
            f"{listing((y < 0).nonzero()[:, 0].tolist())}. Put NaN where it is missing, or use family='normal'."
        )
    return y, law


def _check_usable(y: Tensor, law: Family, needed: int) -> None:
    if len(seen := y[~y.isnan()]) < needed:
        raise ValueError(
            f"effect needs at least {needed} usable rows, got {len(seen)}. Pass more rows that have an outcome, and no "
            "experiment on what the factor causes."
        )
    events = int((seen > 0).sum())
    if law is not NORMAL and min(events, len(seen) - events * (law is BERNOULLI)) < _MIN_EVENTS:
        raise ValueError(
            f"outcome is 0 in {len(seen) - events} of the {len(seen)} usable rows, which leaves too few to compare: "
            f"effect needs {_MIN_EVENTS} that differ from the rest. Pass more rows."
        )


def _warn_if_beyond(levels: Tensor, values: Tensor, name: str) -> None:
    if levels.min() < values.min() or levels.max() > values.max():
        warn(
            f"contrast goes beyond the values of {name!r} in the rows with an outcome, {values.min():.3g} to "
            f"{values.max():.3g}, so the effect is extrapolated. It is in the units that transform returns."
        )


def _weights(z: Tensor, seen: Tensor, columns: list[int]) -> Tensor:
    """Stabilised inverse probabilities, which undo gaps that depend on factors beyond the adjusted ``columns``."""
    ones = z.new_ones(len(z))
    if seen.all() or len(columns) == z.shape[1]:
        return ones

    def chance(part: Tensor) -> Tensor:
        design = features(part, nonlinear=True)
        return fit_glm(BERNOULLI, design, seen.double(), ones, 1 + part.shape[1]).mean(design)

    return (chance(z[:, columns]) / chance(z).clamp_min(1e-12)).clamp_max(_MAX_WEIGHT)


def _slope(study: _Study, columns: list[int]) -> _Estimator:
    """Least squares on the first of ``columns``, adjusting flexibly for the others. It must vary apart from them."""
    factor, *adjust = columns
    curved = len(study.z) >= _ROWS_PER_TERM * features(study.z[:1, adjust], nonlinear=True).shape[1]

    def residuals(study: _Study) -> tuple[Tensor, Tensor, int]:
        z, root = study.z, study.weights.sqrt()[:, None]
        controls, both = features(z[:, adjust], curved) * root, torch.stack([z[:, factor], study.y], 1) * root
        cause, response = (both - controls @ least_squares(controls, both)).T
        return cause, response, len(z) - controls.shape[1] - 1

    def estimator(study: _Study) -> tuple[Tensor, Tensor]:
        cause, response, freedom = residuals(study)
        estimate = cause @ response / (cause @ cause)
        variance = (cause * (response - estimate * cause)).square().sum() / (cause @ cause) ** 2
        return estimate, variance * len(cause) / freedom

    if residuals(study)[0].var() < (1e-3 * study.z[:, factor].var()).clamp_min(1e-4):
        raise ValueError(
            "In these rows the factor barely varies apart from its causes, so its effect cannot be estimated. "
            "Pass rows in which it varies, such as the control's."
        )
    return estimator


def _standardization(study: _Study, columns: list[int], law: Family, levels: Tensor | None) -> _Estimator:
    """Fit a curved regression, and average its change over the population: between ``levels``, or else its slope."""
    centre = study.y.mean() * (law is NORMAL)
    unit = float(study.y.std() if law is NORMAL else study.y.mean() if law is POISSON else 1) or 1.0

    def regression(study: _Study) -> tuple[Tensor, Tensor, Tensor]:
        return features(study.z[:, columns], nonlinear=True), (study.y - centre) / unit, study.weights

    start: GLM = fit_glm(law, *regression(study), 1 + len(columns))

    def estimator(study: _Study) -> tuple[Tensor, Tensor]:
        data, z = regression(study), study.population[:, columns]
        ends = (z[:, 0] - _STEP, z[:, 0] + _STEP) if levels is None else levels[:, None].expand(2, len(z))
        before, after = (features(torch.cat([end[:, None], z[:, 1:]], 1), nonlinear=True) for end in ends)
        model, size = start.refit(*data), unit / (2 * _STEP if levels is None else 1)
        changes = (model.mean(after) - model.mean(before)) * size
        gradient = (model.jacobian(after) - model.jacobian(before)).mean(0) * size
        return changes.mean(), gradient @ model.covariance(*data) @ gradient + changes.var() / len(z)

    return estimator


def _given_graph(summary: Summary) -> dict[str, Tensor]:
    """Draws of the frame alone, for a fit of an earlier release."""
    dim, (variances, axes) = (
        len(summary.identified),
        torch.linalg.eigh(torch.from_numpy(summary.evidence["shear_covariance"])),
    )
    shears = (torch.randn(_NUM_FRAMES, dim * dim).double() * variances.clamp_min(0).sqrt() @ axes.T).reshape(
        -1, dim, dim
    )
    return {"frame": torch.eye(dim) + shears, "edge_weight": torch.zeros_like(shears)}


def _structural_error(
    estimator: _Estimator, study: _Study, drawn: Mapping[str, Tensor], columns: list[int], step: float
) -> float:
    """The mean square of what other frames change, and of what would pass through the factors that are adjusted for."""
    (factor, *adjusted), some, errors = columns, study.some(_FRAME_ROWS), []
    usual = estimator(some)[0]
    for frame, weights in zip(drawn["frame"][:_NUM_FRAMES], drawn["edge_weight"], strict=False):
        turned, paths = some.turned(frame), (torch.eye(len(frame)) - weights).inverse()[factor]
        blocked = paths[adjusted] @ affine_regression(turned.z[:, columns], turned.y[:, None])[0][1:, 0]
        errors.append(estimator(turned)[0] + step * blocked - usual)
    return float(torch.stack(errors).square().mean())
