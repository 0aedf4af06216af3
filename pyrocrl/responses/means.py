"""What a fit keeps of its conditions, and how labels and doses name them. A condition is a label at one dose."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.inference.dependence import design_effects
from pyrocrl.inference.fit import Fit
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import labels_in, parts_of, read_labels
from pyrocrl.io.rows import Rows
from pyrocrl.io.side import binned_doses, read_dose
from pyrocrl.io.stored import read
from pyrocrl.responses.process import Condition

# Priors: the rows that a guess at a variance is worth, and the share of noise in responses that have no replicates.
_PRIOR_ROWS, _NOISE_SHARE = 4, 0.1


@dataclass(frozen=True)
class Naming:
    """The ``parts`` by their codes, and the labels that do nothing."""

    parts: list[Hashable]
    controls: list[Hashable]
    separator: str | None

    def split(self, label: Hashable) -> list[Hashable]:
        named = [] if label in self.controls else parts_of(label, self.separator)
        return [part for part in named if part not in self.controls]

    def condition(self, label: Hashable, dose: Any = None) -> Condition:
        """``dose`` is for every part, or a dict by part. The full effect is an infinite dose."""
        parts = self.split(label)
        if unknown := [part for part in parts if part not in self.parts]:
            raise ValueError(
                f"{label!r} names {unknown[0]!r}, which fit did not see, alone or in a combination. Choose from "
                f"{listing(self.parts, 20)}. A combination is a tuple of those, or a text that the option separator "
                "divides."
            )
        doses = [dose.get(part, dose.get(label)) if isinstance(dose, Mapping) else dose for part in parts]
        amounts = [math.inf if each is None or each != each else float(each) for each in doses]
        return dict(sorted((self.parts.index(part), each) for part, each in zip(parts, amounts, strict=True) if each))


class Grouping(NamedTuple):
    """Each row's position ``codes`` in ``conditions``, of which the first is the control."""

    naming: Naming
    conditions: list[Condition]
    labels: list[Hashable]
    codes: Tensor


def group_rows(X: Any, env: Any, dose: Any, num_rows: int, naming: Naming) -> Grouping:
    """A ``naming`` without parts learns them. Labels that differ only in the order of their parts are one."""
    codes, labels = read_labels(labels_in(X, env), num_rows)
    if not naming.parts:
        parts = sorted({part for label in labels for part in naming.split(label)}, key=repr)
        naming = Naming(parts, naming.controls, naming.separator)
    amounts = torch.full((num_rows,), torch.nan) if dose is None else read_dose(X, dose, num_rows)
    rows = pd.DataFrame({"label": codes.numpy(), "dose": amounts.double().numpy(), "own": -1})
    dose = [] if dose is None or np.ndim(dose := labels_in(X, dose, "dose")) != 1 else list(np.asarray(dose))
    if any(own := [isinstance(each, Mapping) for each in dose]):
        rows["own"] = np.where(own, pd.factorize(np.array([repr(each) for each in dose]))[0], -1)
    rows["dose"] = rows.groupby("label")["dose"].transform(binned_doses)
    found: dict[tuple, tuple[int, Hashable]] = {(): (0, None)}
    positions = torch.zeros(num_rows, dtype=torch.long)
    for (code, amount, own_code), members in rows.fillna(math.inf).groupby([*rows]).indices.items():
        given = dose[members[0]] if own_code >= 0 else float(f"{amount:.7g}")
        key = tuple(naming.condition(labels[code], given).items())
        positions[members] = found.setdefault(key, (len(found), labels[code]))[0]
    return Grouping(naming, [dict(key) for key in found], [label for _, label in found.values()], positions)


@dataclass(frozen=True)
class Means:
    """The treated ``conditions``, their ``labels`` and numbers of ``rows``, and their ``changes`` from the ``control``.

    ``unit`` is each column's standard deviation within conditions, and ``errors`` each condition's sampling variance in
    that unit, with the control's as ``shared``. Of counts, ``unit`` is on the scale of the log of one more than a mean.
    ``calm`` is the share of each column's spread about the decoder that is left in the control. Unless the rows were
    ``replicated``, ``errors`` are only a prior.
    """

    naming: Naming
    conditions: Sequence[Condition]
    labels: list[Hashable]
    rows: Tensor
    changes: Tensor
    control: Tensor
    unit: Tensor
    errors: Tensor
    shared: float
    calm: Tensor
    replicated: bool
    dosed: bool

    def get_state(self) -> dict[str, Any]:
        return {**vars(self), "naming": vars(self.naming)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Means":
        return cls(**{**state, "naming": Naming(**state["naming"])})


@torch.no_grad()
def measure(fit: Fit, rows: Rows, grouping: Grouping, relative: bool, dosed: bool) -> Means:
    """One pass over the training rows. Outliers count only in a condition that has few other rows."""
    scaling, codes, count = fit.spec.scaling, grouping.codes, len(grouping.conditions)
    odd = torch.zeros(len(codes), dtype=torch.bool).index_fill(0, torch.from_numpy(fit.record.outliers), True)
    kept = ~odd | (2 * codes.bincount(odd.double()) >= codes.bincount())[codes]
    rows = rows.having(condition=codes)[kept.nonzero()[:, 0] if odd.any() else slice(None)]
    sizes, seen, means, squares = _moments(fit, rows, count)
    spread = torch.from_numpy(scaling.spread)
    means, squares = means * spread + torch.from_numpy(scaling.centre), squares * spread.square()
    control = torch.zeros_like(means[0]) if relative else means[0].where(seen[0] > 0, means.nanmean(0)).nan_to_num()
    squares = squares / (1 + means.nan_to_num()).square() if scaling.counts else squares
    freedom, base = (seen - 1).clamp_min(0), torch.ones_like(spread) if relative else spread + 1e-30
    replicated = not relative or bool(sizes[1:].median() > 1)
    freedom, squares = freedom * replicated, squares * replicated
    usual = (squares / base.square()).sum() / freedom.sum() if replicated else _NOISE_SHARE * means.square().nanmean()
    variance = (squares.sum(0) + _PRIOR_ROWS * (usual + 1e-12) * base.square()) / (freedom.sum(0) + _PRIOR_ROWS)
    own, freedom = (squares / variance).mean(1), freedom.mean(1)
    # A small condition is taken to vary as the control does.
    usual = own.new_ones(()) if relative else (own[0] + 1) / (freedom[0] + 1)
    own = (own + _PRIOR_ROWS * usual) / (freedom + _PRIOR_ROWS)
    effects, calm = (1.0, torch.ones(1)) if relative else _dependence(fit, rows, sizes)
    errors = own * effects / sizes.clamp_min(1)
    return Means(
        naming=grouping.naming,
        conditions=grouping.conditions[1:],
        labels=grouping.labels[1:],
        rows=sizes[1:],
        changes=(means - control)[1:].float(),
        control=control,
        unit=variance.sqrt(),
        errors=errors[1:],
        shared=0.0 if relative else float(errors[0]),
        calm=calm,
        replicated=replicated,
        dosed=dosed,
    )


def _moments(fit: Fit, rows: Rows, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each condition's rows and, by column, its cells, their mean and their sum of squares, free of covariates."""
    model, counts = fit.model, fit.spec.scaling.counts
    dtype = torch.float64 if count * fit.spec.num_columns <= budgets.MAX_CELLS else torch.float32
    seen, sums, squares = torch.zeros(3, count, fit.spec.num_columns, dtype=dtype)
    for part in rows.chunks():
        x, given = read(part.x), part.given
        if "covariates" in given and not fit.spec.scaling.bounded:
            effect = model.nuisance(given["covariates"])
            x = x / effect.exp() if counts else x - effect
            if counts and model.likelihood.usual_total:  # the model leaves the covariates' effect on totals open
                x = x * model.likelihood.usual_total / x.nansum(1, keepdim=True).clamp_min(1)
        x = (x / given["size"][:, None] if "size" in given else x).to(dtype)
        for total, values in ((seen, (~x.isnan()).to(dtype)), (sums, x := x.nan_to_num()), (squares, x.square())):
            total.index_add_(0, part.get("condition"), values)
    means, sizes = sums / seen, rows.get("condition").bincount(minlength=count)
    return sizes, seen, means, (squares - sums * means.nan_to_num()).clamp_min(0)


def _dependence(fit: Fit, rows: Rows, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """From a sample: each condition's design effect, and the control's share of the spread about the decoder."""
    rows = rows.having(env=rows.get("condition"))
    rows = rows[rows.some(fit.spec.affordable_rows(budgets.FEW_ROWS, 1))]
    z, x, effects = fit.transform(rows), read(rows.x), torch.ones(len(sizes)).double()
    found = design_effects(z, rows, compared=True).effects.mean(1).nan_to_num(1)
    effects[: len(found)] += (found - 1).clamp_min(0) * sizes[: len(found)] / rows.env.bincount().clamp_min(1)
    left = x - fit.model.decode(z, x, **rows.given)
    own, usual = ((each - each.nanmean(0)).square().nanmean(0) for each in (left[rows.env == 0], left))
    return effects, (own / usual).nan_to_num(1, 1).sqrt().clamp_max(1)
