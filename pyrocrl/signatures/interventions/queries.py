"""Counterfactual rows, and a factor's effect on an outcome, from a fitted SCM."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrocrl.inference.fit import Fit
from pyrocrl.io.stored import chunk_rows, chunks, read
from pyrocrl.models.interventions import Kind
from pyrocrl.signatures.interventions.summary import Summary


def warn_if_mixed(summary: Summary, indices: Iterable[int]) -> None:
    for index in indices:
        if not summary.identified[index]:
            name = summary.scm_.names[index]
            warnings.warn(f"{name!r} is a mixture of factors (see blocks_), so this is no causal answer.", stacklevel=4)


def counterfactual(fit: Fit, X: Any, env: Any, values: Mapping[int, float]) -> np.ndarray:
    """Rows ``X`` with their own noise, had the factors at these positions been held at those ``values``."""
    rows, prior, scaling = fit.spec.rows(X, env), fit.model.prior, fit.spec.scaling
    z, kinds = fit.transform(rows), prior.kinds[rows.tensors.get("env", torch.zeros(len(rows), dtype=torch.long))]
    held, levels = (kinds == Kind.HARD) | (kinds == Kind.PERFECT), z.clone()
    for index, value in values.items():
        held[:, index], levels[:, index] = True, value
    with torch.no_grad():
        changed = prior.scm.counterfactual(z, held, levels)
    if scaling.image_shape or scaling.bounded:
        size = chunk_rows(fit.spec.num_columns)
        parts = zip(chunks(rows.x), z.split(size), changed.split(size), strict=True)
        return np.concatenate([_redrawn(fit, *part) for part in parts])
    if scaling.counts:  # a count keeps its ratio to its rate
        x = read(rows.x)
        before, after = (fit.model.decode(part, x, **rows.given).detach() for part in (z, changed))
        return (x * after / before).double().numpy()
    return fit.spec.values(X, env) + (fit.decode(changed) - fit.decode(z)).numpy() * scaling.spread


def _redrawn(fit: Fit, x: Tensor, z: Tensor, changed: Tensor) -> np.ndarray:
    """Where a pixel changes, its residual belongs to what was drawn there, and would stay behind as a ghost."""
    before, after = fit.decode(z), fit.decode(changed)
    kept = (1 - 10 * (after - before).abs()).clamp_min(0)
    return fit.spec.scaling.restore((after + kept * (x - before)).clamp(0, 1))
