"""Two views with different columns. Each is laid out over the columns of both, and misses those of the other."""

from typing import Any

import numpy as np
import pandas as pd

from pyrocrl.io.arrays import listing
from pyrocrl.io.images import holds_images
from pyrocrl.io.matrices import as_rows, feature_names


def side_by_side(X: Any, X_other: Any) -> tuple[Any, int] | None:
    """One table of both views, and the width of the first, unless they have the same columns or share a name."""
    if X_other is None or holds_images(X) or holds_images(X_other):
        return None
    names, other_names = feature_names(X), feature_names(X_other)
    if names is not None and other_names is not None and set(names) & set(other_names):
        return None
    first, second = as_rows(X), as_rows(X_other, "X_other")
    named = None if names is None or other_names is None else [*names, *other_names]
    if named is None and first.shape[1] == second.shape[1]:
        return None
    check_pairing(len(first), len(second))
    table = np.hstack([first[:], second[:]])
    return table if named is None else pd.DataFrame(table, columns=named), first.shape[1]


def check_pairing(num_rows: int, num_others: int) -> None:
    if num_rows != num_others:
        raise ValueError(f"X has {num_rows} rows and X_other {num_others}. Pass one row of X_other for each row of X.")


def widened(X: Any, name: str, columns: list[str] | None, width: int, split: int) -> np.ndarray:
    """Rows of either view, which is known by its names or else by its width, over all ``width`` columns."""
    views, names = (slice(0, split), slice(split, width)), feature_names(X)
    if columns is not None and names is not None:
        index = int(len(set(names) & set(columns[split:])) > len(set(names) & set(columns[:split])))
        values = as_rows(X, name, columns[views[index]])[:]
    else:
        values = as_rows(X, name)[:]
        matches = [j for j, size in enumerate((split, width - split)) if size == values.shape[1]]
        if len(matches) != 1:
            remedy = f"Name the columns, as in {listing(columns or [], 3)}." if matches else "Pass one of the views."
            raise ValueError(
                f"{name} has {values.shape[1]} features, and the views {split} and {width - split}. {remedy}"
            )
        index = matches[0]
    result = np.full((len(values), width), np.nan)
    result[:, views[index]] = values
    return result
