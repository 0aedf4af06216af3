"""What signatures read: whether they go together, their labels, and their share of the rows and of a wide code."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrocrl.geometry.invariance import balanced_rows
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.mixing.wide_code import Wide, independent_columns
from pyrocrl.signatures.base import Signature
from pyrocrl.signatures.interventions.signature import Interventions
from pyrocrl.signatures.measured import Measured


def check_combination(signatures: Any, env: Any, domain: Any, X_other: Any, dose: Any = None) -> None:
    """Refuse signatures that do not go together, or that lack what they read."""
    if (
        not isinstance(signatures, list | tuple)
        or not signatures
        or not all(isinstance(s, Signature) for s in signatures)
    ):
        raise ValueError(
            f"signatures must be a list of at least one signature, such as [crl.signatures.Support()], got "
            f"{signatures!r:.80}."
        )
    titles = {role: [type(each).__name__ for each in signatures if each.label == role] for role in ("env", "domain")}
    paired = [type(each).__name__ for each in signatures if each.paired]
    if len({type(each) for each in signatures}) < len(signatures):
        raise ValueError(f"signatures has one kind twice: {signatures!r:.120}. Keep one of each.")
    if len(titles["env"]) > 1:
        raise ValueError(f"{' and '.join(titles['env'])} would each read env in their own way. Keep one.")
    if dose is not None and not any(each.reads_dose for each in signatures):
        raise ValueError("dose was given, but no signature reads it. Use Interventional, or leave it out.")
    if paired and (labelled := titles["env"] + titles["domain"]):
        raise ValueError(f"{paired[0]} does not combine with {labelled[0]}: a pair has no label. Keep one.")
    if bool(paired) != (X_other is not None):
        raise ValueError(
            f"{paired[0]} needs both views. Pass X_other, with one row for each row of X."
            if paired
            else "X_other was given, but no signature reads pairs. Add Pairs(), or leave it out."
        )
    if titles["env"] and titles["domain"] and domain is None:
        raise ValueError(
            f"{titles['env'][0]} reads env, so {titles['domain'][0]} needs each row's domain. Pass domain=."
        )
    if domain is not None and not titles["domain"] and not has_batches(signatures):
        raise ValueError("domain was given, but no signature reads it. Add Domains(), or name it in covariates.")
    if domain is not None and env is not None and not titles["env"]:
        raise ValueError("env and domain were both given, but only the domains are read. Pass one of them.")


def has_batches(signatures: Sequence[Signature]) -> bool:
    """Whether any domains are batches of experiments: they get sensors, and no signature reads them."""
    return any(isinstance(s, Interventions) for s in signatures) and not any(s.label == "domain" for s in signatures)


def with_ordered_labels(signatures: Sequence[Signature], spec: DataSpec) -> DataSpec:
    for each in signatures:
        if each.label is not None:
            name = each.label if each.label in spec.labels else "env"
            spec = each.reading(replace(spec, labels={**spec.labels, name: each.order_labels(spec.labels[name])}))
    return spec


def rows_for(signature: Signature, rows: Rows) -> Rows:
    """The rows as a signature reads them: under its own label, with the other label's mix held equal."""
    if not signature.paired:
        rows = rows.first_view()
    if signature.label is None or "domain" not in rows.tensors:
        return rows
    own, other = rows.env, rows.get("domain")
    if signature.label == "domain":
        own, other = other, own
    return rows.having(env=own, domain=None)[balanced_rows(own, other)]


def search_together(signatures: Sequence[Signature], wide: Wide, rows: Rows, count: int) -> Tensor:
    """Up to ``count`` directions of a wide code. Each signature adds those for which it has evidence."""
    found = torch.zeros(len(wide.scale), 0)
    for each in sorted(signatures, key=lambda each: not each.anchors):
        if found.shape[1] < count:
            own = rows_for(each, rows.having(code=wide.codes))
            new = each.search(Wide(own.code, wide.scale), own.having(code=None), count, found)
            found = independent_columns(torch.cat([found, new.float()], 1), 0.2 if found.shape[1] else 1e-4)[:, :count]
    return found


def with_measured(signatures: Sequence[Signature], is_given: bool) -> list[Signature]:
    """Add `Measured` if its values are given. Signatures that anchor factors go last, to see what the others fixed."""
    listed = any(isinstance(each, Measured) for each in signatures)
    if listed and not is_given:
        raise ValueError("Measured needs the factors' values on some rows. Pass measured=, with NaN in the others.")
    return sorted([*signatures, *([Measured()] if is_given and not listed else [])], key=lambda each: each.anchors)
