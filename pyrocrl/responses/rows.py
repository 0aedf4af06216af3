"""New and counterfactual rows whose mean is the predicted response: the SCM's rows, moved by their residual."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.io.side import NO_DOSE, binned_doses, read_dose
from pyrocrl.responses.predictor import Predictor

# The dose of each label that is applied: none, a number, or one for each row.
Applied = Mapping[Hashable, Any]


def resolved(predictor: Predictor, applied: Applied) -> tuple[Applied, Applied]:
    """The same by parts, and by the labels that the SCM has equations for."""
    naming, known = predictor.means.naming, predictor.fit.spec.labels.get("env", [])
    parts, labels = dict[Hashable, Any](), dict[Hashable, Any]()
    if not predictor.means.dosed and any(dose is not None for dose in applied.values()):
        raise ValueError(NO_DOSE)
    for label, dose in applied.items():
        naming.condition(label)
        own = {part: dose.get(part) if isinstance(dose, Mapping) else dose for part in naming.split(label)}
        parts = own | parts
        if label in known and not isinstance(dose, Mapping):
            labels[label] = dose
        else:
            alone = [(predictor.acting({naming.parts.index(part): 1.0}), amount) for part, amount in own.items()]
            labels |= {known[acting[0][0]]: amount for acting, amount in alone if acting}
    return parts, labels


def sampled(predictor: Predictor, applied: Applied, x: Tensor, z: Tensor) -> np.ndarray:
    """Correct the standardised rows ``x`` that the model drew from the factors ``z``."""
    fit, means, scaling = predictor.fit, predictor.means, predictor.fit.spec.scaling
    if not (scaling.counts or scaling.bounded):
        # In the model, what sets the conditions apart beyond their factors has passed for noise.
        x = x + (means.calm - 1) * (x - fit.decode(z))
    rows, (drawn, wanted) = torch.from_numpy(scaling.restore(x)), _means(predictor, applied, len(x))
    if not (scaling.counts or scaling.bounded):
        return (rows + wanted - drawn).numpy()
    # Thinning a count, or adding Poisson events to it, leaves it a count.
    rows = torch.binomial(rows, (wanted / drawn).nan_to_num(1).clamp(0, 1).expand_as(rows))
    more = (wanted - drawn).clamp_min(0).expand_as(rows)
    return (
        rows + torch.poisson(more)
        if scaling.counts
        else rows.maximum((more / (1 - drawn) > torch.rand(rows.shape)).double())
    ).numpy()


def without_scm(predictor: Predictor, applied: Applied, num_rows: int) -> np.ndarray:
    """Repeat measurements of a response."""
    noise = predictor.means.unit if predictor.means.replicated else predictor.repeat_error
    return (_means(predictor, applied, num_rows)[1] + noise * torch.randn(num_rows, len(noise))).numpy()


def exchanged(predictor: Predictor, rows: np.ndarray, env: Any, dose: Any, applied: Applied) -> np.ndarray:
    """Give the SCM's counterfactual ``rows`` the residual of what is ``applied``, for that of their own.

    ``env`` holds their codes and the labels, or is ``None`` for the control.
    """
    count, scaling = rows.shape[-2], predictor.fit.spec.scaling
    before = torch.zeros(2, count, rows.shape[-1]).double()
    codes, labels = env or (torch.zeros(count), predictor.means.naming.controls[:1])
    for code, label in enumerate(labels):
        members = codes == code
        found = _means(predictor, {label: None if dose is None else dose[members]}, int(members.sum()))
        before[0, members], before[1, members] = found
    drawn, wanted = _means(predictor, applied, count)
    if scaling.counts:
        return rows * (wanted / drawn * before[0] / before[1]).nan_to_num(1, 1).numpy()
    moved = rows + (wanted - drawn - before[1] + before[0]).numpy()
    return moved.clip(0, 1) if scaling.bounded else moved


def _means(predictor: Predictor, applied: Applied, num_rows: int) -> tuple[Tensor, Tensor]:
    """For each row, or for all, the mean that the SCM draws and the one that is predicted."""
    means, known = predictor.means, predictor.fit.spec.labels.get("env", [])
    parts, labels = resolved(predictor, applied)
    given = [
        read_dose(None, math.nan if dose is None else dose, num_rows) for dose in (*parts.values(), *labels.values())
    ]
    doses = [binned_doses(pd.Series(dose.numpy())).fillna(math.inf) for dose in given]
    table = np.array([np.zeros(num_rows), *doses]).T
    settings, which = np.unique(table, axis=0, return_inverse=True)
    queries = [
        means.naming.condition(tuple(parts), dict(zip(parts, own[1:], strict=False))) if parts else {}
        for own in settings
    ]
    wanted = (
        predictor.in_units(predictor.predict(queries)[0]) if any(queries) else torch.zeros(len(queries), 1).double()
    )
    drawn, origin = torch.zeros_like(wanted), means.control
    if predictor.causal:
        codes, usual = [known.index(label) for label in labels], predictor.model_mean([])
        drawn = torch.stack(
            [predictor.model_mean([*zip(codes, own[1 + len(parts) :], strict=True)]) for own in settings]
        )
        # A gap between the model's control and the real one is closed unless it is well within sampling error.
        origin = origin if predictor.change(origin, usual).square().mean() > means.shared / 2 else usual
    pick = torch.from_numpy(which.ravel()) if len(settings) > 1 else slice(None)
    return drawn[pick], (origin + wanted)[pick]
