"""Whether signatures go together, and have the labels and views that they read."""

from collections.abc import Hashable, Sequence
from typing import Any

from pyrocrl.signatures.base import Signature


def check_combination(signatures: Any, env: Any, domain: Any, X_other: Any) -> None:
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
    if domain is not None and not titles["domain"]:
        raise ValueError("domain was given, but no signature reads it. Add Domains(), or name it in covariates.")
    if domain is not None and env is not None and not titles["env"]:
        raise ValueError("env and domain were both given, but only the domains are read. Pass one of them.")


def ordered_labels(signatures: Sequence[Signature], labels: dict[str, list[Hashable]]) -> dict[str, list[Hashable]]:
    for each in signatures:
        if each.label is not None:
            name = each.label if each.label in labels else "env"
            labels = {**labels, name: each.order_labels(labels[name])}
    return labels
