"""Folds of rows. What chose a direction cannot certify it, and rows that share a unit are not other rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrocrl.io.rows import Rows

# A budget: each fold costs one solve.
NUM_FOLDS = 3


def folds(rows: Rows, count: int = NUM_FOLDS) -> Tensor:
    """Each row's fold, at random, with every label and the measured rows shared out evenly.

    Rows of one ``unit`` stay together. Without units, so do the rows of a label too small to be shared out.
    """
    unit = rows.get("unit") if "unit" in rows.tensors else torch.arange(len(rows))
    strata = rows.env if "env" in rows.tensors else torch.zeros_like(unit)
    small = strata.bincount()[strata] < 3 * count
    unit = torch.where(small & ("unit" not in rows.tensors), -1 - strata, unit).unique(return_inverse=True)[1]
    strata = 2 * (strata + 1) * ~small
    if "measured" in rows.tensors:
        strata = strata + rows.get("measured").isnan().all(1)
    own = strata.new_zeros(int(unit.max()) + 1).scatter_reduce(0, unit, strata, "amin", include_self=False)
    order = torch.randperm(len(own))
    return (order[own[order].argsort(stable=True)].argsort() % count)[unit]


def cross_fit(predict: Callable[[Tensor], Tensor], rows: Rows, count: int = NUM_FOLDS) -> Tensor:
    """Give each row the values of a fit that did not see it.

    ``predict`` is given a mask of the rows to fit to, and returns values for all the others.
    """
    fold = folds(rows, count)
    parts = [predict(fold != k) for k in fold.unique()]
    return torch.cat(parts)[fold.argsort(stable=True).argsort()]
