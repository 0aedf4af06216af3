"""What the user says about interventions: its checks, and the names and units that it gives the factors."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import networkx as nx
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import parts_of, plain
from pyrocrl.io.options import check_choice, check_value
from pyrocrl.io.spec import DataSpec
from pyrocrl.models.equations import Kind, prevailing

_KINDS = ("auto", "hard", "perfect", "imperfect", "soft", "shift")


class Knowledge:
    """The checked ``options`` of the experiments in ``spec``, the factors' ``names``, and each label's ``parts``."""

    def __init__(self, options: Mapping[str, Any], spec: DataSpec, latent_dim: int) -> None:
        check_choice("mechanisms", options["mechanisms"], ("auto", "linear", "neural"))
        labels = spec.labels["env"]
        self.labels, self.options, self.parts = labels, options, read_parts(spec)
        self.targets = read_targets(options["targets"], labels, latent_dim)
        self.values = read_values(options["values"], self.targets, labels, latent_dim)
        self.kinds = read_kinds(options["kind"], labels)
        self.direction = read_direction(options["direction"], labels)
        self.declared_names = target_names(self.targets)
        self.names = factor_names(self.declared_names, latent_dim)
        for label, kind in zip(labels, self.kinds.tolist(), strict=True):
            if label in self.values and kind not in (Kind.NONE, Kind.HARD, Kind.PERFECT):
                raise ValueError(
                    f"values are for hard or perfect interventions, but {label!r} is {Kind(kind).name.lower()!r}. "
                    "Leave its value out, or give its direction."
                )

    @property
    def single(self) -> Tensor:
        """Masks the labels that are no combinations of others."""
        return ~self.parts[:, 1:].any(1)

    def mask(self, names: Sequence[str]) -> Tensor:
        """Environments by ``names``: which is a declared target."""
        return torch.tensor([[name in self.targets.get(label, []) for name in names] for label in self.labels]).bool()

    @property
    def idle(self) -> Tensor:
        """Masks the labels that are declared to hit nothing."""
        return torch.tensor([self.targets.get(label) == [] for label in self.labels])

    def said(self, pinning: bool = False) -> Tensor:
        """Each label's `Kind`, or 0. A value says only where a factor was aimed, unless it is taken for ``pinning``."""
        valued = torch.tensor([label in self.values for label in self.labels])
        return self.kinds.masked_fill(valued & (self.kinds == Kind.NONE), Kind.HARD if pinning else Kind.PERFECT)

    def places(self, kinds: Tensor) -> Tensor:
        """For each of ``names``, the column of ``kinds`` that bears it.

        A declared name goes to the factor that its labels hit, and the others follow the first label that hits them.
        """
        hit, known = kinds > 0, torch.tensor([label in self.targets for label in self.labels])
        main = hit & (kinds == prevailing(kinds, 1)[:, None])
        misses = sum(
            (self.mask(self.declared_names)[:, :, None] != each[:, None])[known].sum(0) for each in (hit, main)
        )
        named = dict(zip(self.declared_names, linear_sum_assignment(misses + 0.1 * hit.any(0))[1], strict=True))
        first_hit = torch.cat([main, hit, torch.ones_like(hit[:1])]).int().argmax(0)
        others = (j for j in first_hit.argsort(stable=True).tolist() if j not in named.values())
        return torch.tensor([named[name] if name in named else next(others) for name in self.names])

    def assumed_kinds(self) -> Tensor:
        """With no warm start, declared targets are taken at their word, and the other labels hit factors in turn."""
        hit = self.mask(self.names)
        unknown = [code for code, label in enumerate(self.labels) if code and label not in self.targets]
        free = sorted(range(len(self.names)), key=lambda j: self.names[j] in self.declared_names)
        for turn, code in enumerate(unknown):
            hit[code, free[turn % len(free)]] = True
        said = self.said(pinning=True)
        return hit * said.where(said > 0, Kind.PERFECT)[:, None]

    def value_table(self, pinned: Tensor) -> Tensor:
        """The given do-values of the ``pinned`` cells, environments by factors, and NaN elsewhere."""
        table = torch.full(pinned.shape, torch.nan)
        for label, given in self.values.items():
            code = self.labels.index(label)
            for j in pinned[code].nonzero().flatten().tolist():
                table[code, j] = given.get(self.names[j], given.get(None, torch.nan))
        return table

    def edges(self, names: Sequence[str], main_targets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Masks of the required and the forbidden edges. A label stands for its entry of ``main_targets``."""
        masks = torch.zeros(2, len(names), len(names), dtype=torch.bool)
        for mask, argument in zip(masks, ("required", "forbidden"), strict=True):
            for pair in _pairs(argument, self.options[argument]):
                ends = [self._factor(argument, end, names, main_targets) for end in pair]
                if min(ends) >= 0 and ends[0] != ends[1]:
                    mask[ends[0], ends[1]] = True
        if both := (masks[0] & masks[1]).nonzero().tolist():
            raise ValueError(
                f"The edge {names[both[0][0]]} -> {names[both[0][1]]} is both required and forbidden. Keep one."
            )
        if not nx.is_directed_acyclic_graph(graph := nx.from_numpy_array(masks[0].numpy(), create_using=nx.DiGraph)):
            cycle = " -> ".join(names[start] for start, *_ in nx.find_cycle(graph))
            raise ValueError(f"required has the cycle {cycle}. Remove one of its edges.")
        return masks[0], masks[1]

    def _factor(self, argument: str, end: Any, names: Sequence[str], main_targets: Tensor | None) -> int:
        if end in names:
            return names.index(end)
        if end not in self.labels[1:]:
            raise ValueError(
                f"{argument} names {end!r}, which is no factor ({listing(names, 20)}) and no experiment. Name a factor "
                "in targets or measured, or give the label of an experiment that hits it."
            )
        return -1 if main_targets is None else int(main_targets[self.labels.index(end)])


def _pairs(argument: str, edges: Any) -> list[tuple[Any, Any]]:
    listed = list(edges.edges) if isinstance(edges, nx.DiGraph) else [] if edges is None else edges
    pairs = listed if isinstance(listed, list | tuple | set) else [listed]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 and pair[0] != pair[1] for pair in pairs):
        raise ValueError(f"{argument} must be a list of pairs (cause, effect) of different factors, got {edges!r:.80}.")
    return [(plain(cause), plain(effect)) for cause, effect in pairs]


def read_parts(spec: DataSpec) -> Tensor:
    """The codes of the labels that each one combines, padded with 0. Any other label has its own code."""
    position = {label: code for code, label in enumerate(spec.labels["env"])} | dict.fromkeys(spec.aliases, 0)
    named, rows = [parts_of(label, spec.separator) for label in spec.labels["env"]], []
    for code, parts in enumerate(named):
        codes = [position.get(part, -1) for part in parts if position.get(part) != 0]
        whole = code and len(codes) > 1 and min(codes) > 0 and all(len(named[part]) == 1 for part in codes)
        rows.append(torch.tensor(codes if whole else [code]))
    return pad_sequence(rows, batch_first=True)


def read_kinds(kind: Any, labels: Sequence[Hashable]) -> Tensor:
    """Each label's `Kind`, or 0 where the data are to decide."""
    said = _by_label("kind", kind, labels) if isinstance(kind, Mapping) else dict.fromkeys(labels[1:], kind)
    for name in said.values():
        check_choice("kind", name, _KINDS)
    if said.get(labels[0], "auto") != "auto":
        raise ValueError(f"kind gives the control {labels[0]!r} a kind, but a control does nothing. Leave it out.")
    return torch.tensor(
        [0 if said.get(label, "auto") == "auto" else int(Kind[said[label].upper()]) for label in labels]
    )


def read_direction(direction: Any, labels: Sequence[Hashable]) -> Tensor:
    """-1 or 1 for each label that is said to lower or to raise its target, and 0 for the others."""
    said = _by_label("direction", direction, labels)
    if wrong := [label for label, sign in said.items() if label == labels[0] or np.ndim(sign) or sign not in (-1, 1)]:
        raise ValueError(
            f"direction must give an experiment -1 if it lowers its target and 1 if it raises it, but {wrong[0]!r} has "
            f"{said[wrong[0]]!r:.40}."
        )
    return torch.tensor([float(said.get(label, 0)) for label in labels])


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


def _by_label(argument: str, mapping: Any, labels: Sequence[Hashable]) -> dict[Hashable, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise ValueError(f"{argument} must be a dict keyed by the labels in env, got {mapping!r:.80}.")
    result = {plain(label): value for label, value in (mapping or {}).items()}
    known = set(labels)
    if unknown := [label for label in result if label not in known]:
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
