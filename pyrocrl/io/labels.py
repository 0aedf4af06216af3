"""Environment labels: any hashable values, always matched by value."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrocrl.io.arrays import listing
from pyrocrl.io.matrices import named_column

# What programs write when they turn a missing label into text.
NO_LABEL = ("nan", "NaN", "<NA>", "#N/A")
MAX_ENVIRONMENTS = 5000
MIN_LABEL_ROWS = 20
# More labels than this cannot each have their minimum in every sample and batch, and take turns.
MANY_LABELS = 128
_DOSE_ADVICE = (
    " If it is how much of a treatment each row got, name the treatment in env and give Interventional dose=."
)


def plain(label: Any) -> Any:
    """A NumPy scalar as the Python value that it equals."""
    if isinstance(label, np.datetime64 | np.timedelta64):
        return pd.Series([label])[0]
    return label.item() if isinstance(label, np.generic) else label


def labels_in(X: Any, env: Any, name: str = "env") -> Any:
    """``env``, or the column of ``X`` that it names."""
    return named_column(X, env, name) if isinstance(env, str) else env


def read_labels(env: Any, num_rows: int, name: str = "env") -> tuple[torch.Tensor, list[Hashable]]:
    """Check for one label a row. Return each row's code, and the labels in order of first appearance."""
    if env is None or isinstance(env, str | bytes | dict | set) or not hasattr(env, "__len__"):
        raise ValueError(
            f"{name} must hold one label for each row of X, got {env!r:.80}. Pass a list, array or Series."
        )
    if isinstance(env, torch.Tensor | pd.DataFrame):
        env = env.cpu().numpy() if isinstance(env, torch.Tensor) else env.to_numpy()
    if isinstance(env, np.ndarray) and env.ndim != 1:
        if env.shape[1:] != (1,):
            raise ValueError(
                f"{name} must hold one label for each row, got shape {env.shape}. Join columns into tuples."
            )
        env = env[:, 0]
    if len(env) != num_rows:
        raise ValueError(f"{name} has {len(env)} labels, but X has {num_rows} rows. Give one label for each row.")
    try:
        codes, labels = pd.factorize(np.fromiter(env, dtype=object, count=num_rows))
    except TypeError as error:
        raise ValueError(f"Labels in {name} must be hashable ({error}). Use text, numbers or tuples.") from error
    blank = [code for code, label in enumerate(labels) if isinstance(label, str) and label in NO_LABEL]
    if rows := np.flatnonzero(np.isin(codes, [-1, *blank])).tolist():
        raise ValueError(f"{name} has a missing label at rows {listing(rows)}. Label those rows or drop them.")
    return torch.from_numpy(codes).long(), [plain(label) for label in labels]


def code_labels(
    env: Any, num_rows: int, known: Sequence[Hashable], name: str = "env", strict: bool = True
) -> torch.Tensor:
    """Return the position in ``known`` of each row's label. Unless ``strict``, any other gets the next free one."""
    codes, labels = read_labels(env, num_rows, name)
    position = {label: index for index, label in enumerate(known)}
    if strict and (unknown := [label for label in labels if label not in position]):
        raise unseen_labels(unknown, known, name)
    return torch.tensor([position.get(label, len(known)) for label in labels])[codes]


def sorted_labels(env: Any, num_rows: int, name: str = "env") -> tuple[torch.Tensor, list[Hashable]]:
    """As `read_labels`, with the labels `ordered`."""
    codes, labels = read_labels(env, num_rows, name)
    position = {label: index for index, label in enumerate(ordered(labels))}
    return torch.tensor([position[label] for label in labels])[codes], list(position)


def unseen_labels(
    unknown: Sequence[Hashable], known: Sequence[Hashable], name: str, combines: bool = False
) -> ValueError:
    return ValueError(
        f"{name} has the labels {listing(unknown)}, which fit did not see; it saw {listing(known)}. "
        "Leave those rows out. transform needs no label and serves any row."
        + " A combination is a tuple of known labels, or a text that the option separator divides."
        * combines
    )


def parts_of(label: Hashable, separator: str | None) -> list[Hashable]:
    """The labels that a combination names: a tuple's items, or the pieces of a text between separators."""
    if isinstance(label, str) and separator is not None:
        return list(dict.fromkeys(piece.strip() for piece in label.split(separator)))
    return list(dict.fromkeys(map(plain, label))) if isinstance(label, tuple) and label else [label]


def ordered(labels: Sequence[Hashable]) -> list[Hashable]:
    """Sort labels, so that results do not depend on which comes first. Those of mixed types sort by their text."""
    try:
        return sorted(labels)  # type: ignore[type-var]
    except TypeError:
        return sorted(labels, key=repr)


def needed_rows(latent_dim: int) -> int:
    """The rows that a label needs for the factors' covariance in it."""
    return max(MIN_LABEL_ROWS, 3 * latent_dim)


def check_sizes(
    codes: torch.Tensor, labels: Sequence[Hashable], latent_dim: int, name: str = "env", pooled: bool = False
) -> None:
    """Refuse an environment with too few rows to estimate the factors' covariance in it, unless they are ``pooled``."""
    advice = "Check that it is no id or measurement, or merge labels." + _DOSE_ADVICE * (name == "env")
    if len(labels) > MAX_ENVIRONMENTS:
        raise ValueError(
            f"{name} has {len(labels):,} different labels, and the limit is {MAX_ENVIRONMENTS:,}. {advice}"
        )
    needed, counts = needed_rows(latent_dim), codes.bincount(minlength=len(labels)).tolist()
    if len(labels) > MANY_LABELS:  # a sample holds only some of them
        labels, counts = list(compress(labels, counts)), list(filter(None, counts))
    if pooled:
        single = [label for label, count in zip(labels, counts, strict=True) if count < 2]
        if (
            len(single) > len(labels) / 2
            or len(labels) - len(single) < min(2, len(labels))
            or len(codes) - len(labels) < needed
        ):
            alone = f" {len(single):,} of them have one row: {listing(single)}." if single else ""
            raise ValueError(
                f"{name} has too few rows that share a label: {len(codes):,} usable rows have {len(labels):,} labels."
                f"{alone} Most labels need two rows or more, and latent_dim={latent_dim} needs {needed} rows beyond "
                f"the labels' first. {advice}"
            )
    elif small := {label: count for label, count in zip(labels, counts, strict=True) if count < needed}:
        raise ValueError(
            f"{name} has too few usable rows labelled {listing(list(small))} ({listing(list(small.values()))} rows); "
            f"latent_dim={latent_dim} needs at least {needed} of each. Drop those rows or merge labels."
        )
