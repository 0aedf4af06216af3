"""What the user says about interventions: its checks, and the names and units that it gives the factors."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import plain
from pyrocrl.io.options import check_value
from pyrocrl.models.interventions import Kind
from pyrocrl.signatures.interventions.discovery import Declared


class Knowledge:
    """The checked ``targets`` and ``values`` of the experiments with these ``labels``, and the factors' ``names``."""

    def __init__(self, targets: Any, values: Any, labels: Sequence[Hashable], latent_dim: int) -> None:
        self.labels, self.targets = labels, read_targets(targets, labels, latent_dim)
        self.values = read_values(values, self.targets, labels, latent_dim)
        self.declared_names = target_names(self.targets)
        self.names = factor_names(self.declared_names, latent_dim)

    def mask(self, names: Sequence[str]) -> Tensor:
        """Environments by ``names``: which is a declared target."""
        return torch.tensor([[name in self.targets.get(label, []) for name in names] for label in self.labels]).bool()

    def declared(self, kind: str, mechanisms: str) -> Declared:
        hard = [code > 0 and (kind == "hard" or label in self.values) for code, label in enumerate(self.labels)]
        return Declared(
            known=torch.tensor([label in self.targets for label in self.labels]),
            targets=self.mask(self.declared_names),
            hard=torch.tensor(hard),
            kind=None if kind == "auto" else Kind[kind.upper()],
            nonlinear=None if mechanisms == "auto" else mechanisms == "neural",
        )

    def value_table(self, pinned: Tensor) -> Tensor:
        """The given do-values of the ``pinned`` cells, environments by factors, and NaN elsewhere."""
        table = torch.full(pinned.shape, torch.nan)
        for label, given in self.values.items():
            code = self.labels.index(label)
            for j in pinned[code].nonzero().flatten().tolist():
                table[code, j] = given.get(self.names[j], given.get(None, torch.nan))
        return table


def read_targets(targets: Any, labels: Sequence[Hashable], latent_dim: int) -> dict[Hashable, list[str]]:
    """Return each declared environment's list of factor names. ``labels[0]`` is the control."""
    result = {}
    for label, hit in _by_label("targets", targets, labels).items():
        many = isinstance(hit, list | tuple | set | frozenset | np.ndarray)
        listed = (
            [] if hit is None else sorted(hit, key=str) if isinstance(hit, set | frozenset) else hit if many else [hit]
        )
        result[label] = list(dict.fromkeys(_name(name, label, latent_dim) for name in listed))
    if result.pop(labels[0], []):
        raise ValueError(
            f"targets says that the control {labels[0]!r} hits a factor. A control hits none; leave it out."
        )
    if len(names := target_names(result)) > latent_dim:
        raise ValueError(
            f"targets names {len(names)} factors, {listing(names)}, but latent_dim={latent_dim}. Raise it."
        )
    return result


def target_names(targets: Mapping[Hashable, list[str]]) -> list[str]:
    return list(dict.fromkeys(name for hit in targets.values() for name in hit))


def read_values(
    values: Any, targets: Mapping[Hashable, list[str]], labels: Sequence[Hashable], latent_dim: int
) -> dict[Hashable, dict[str | None, float]]:
    """Return each environment's do-values by factor name. The name ``None`` stands for whatever it hits."""
    result: dict[Hashable, dict[str | None, float]] = {}
    for label, given in _by_label("values", values, labels).items():
        if label == labels[0] or targets.get(label) == []:
            raise ValueError(f"values has a do-value for {label!r}, which hits no factor. Leave it out.")
        pairs = given.items() if isinstance(given, Mapping) else [(None, given)]
        result[label] = {}
        for key, value in pairs:
            name = None if key is None else _name(key, label, latent_dim)
            if name is not None and name not in targets.get(label, []):
                raise ValueError(f"values[{label!r}] names {name!r}, but targets does not list it there. Add it.")
            result[label][name] = check_value(f"values[{label!r}]", value)
    return result


def factor_names(declared: Sequence[str], latent_dim: int) -> list[str]:
    """Declared names take the first places, except that one like ``"z3"`` keeps its own. The rest are numbered."""
    names = [f"z{index}" for index in range(latent_dim)]
    free = [index for index, name in enumerate(names) if name not in declared]
    for index, name in zip(free, [name for name in declared if name not in names], strict=False):
        names[index] = name
    return names


def value_units(found: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and scale of each factor that take its ``found`` levels closest to the ``given`` ones.

    Both are environments by factors, and ``given`` is NaN where nothing was said. One value fixes only the shift.
    """
    loc, scale = torch.zeros(found.shape[1]), torch.ones(found.shape[1])
    for j in (~given.isnan()).any(0).nonzero().flatten():
        said = ~given[:, j].isnan()
        levels, values = found[said, j], given[said, j]
        if values.max() > values.min() and levels.std() > 0.01:
            slope = torch.stack([levels, values]).cov()[0, 1] / levels.var()
            scale[j] = slope if slope != 0 else 1
        loc[j] = (values - scale[j] * levels).mean()
    return loc, scale


def _by_label(argument: str, mapping: Any, labels: Sequence[Hashable]) -> dict[Hashable, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise ValueError(f"{argument} must be a dict keyed by the labels in env, got {mapping!r:.80}.")
    result = {plain(label): value for label, value in (mapping or {}).items()}
    if unknown := [label for label in result if label not in labels]:
        raise ValueError(f"{argument} has the labels {listing(unknown)}, but env has only {listing(labels, 20)}.")
    return result


def _name(name: Any, label: Hashable, latent_dim: int) -> str:
    if isinstance(name, Integral) and 0 <= int(name) < latent_dim:
        return f"z{int(name)}"
    if not isinstance(name, str) or name in ("rows", "hidden causes"):
        raise ValueError(
            f"{name!r}, given for {label!r}, cannot name a factor. Use a position from 0 to {latent_dim - 1}, or "
            "any text but 'rows' and 'hidden causes', which are sites of the model."
        )
    return str(name)
