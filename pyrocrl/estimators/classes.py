"""Users' classes and modules in a model file, which names them and never holds or imports their code."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

MODULES = ("decoder", "encoder", "model", "guide")


def library_class(kind: type) -> Any:
    """The class itself, or the one of ours that a user's derives from."""
    return next(each for each in kind.__mro__ if each.__module__.startswith("pyrocrl."))


def described(kind: type) -> dict[str, str]:
    """Ours are known by name alone, so that they can move."""
    return {"module": "pyrocrl" if kind is library_class(kind) else kind.__module__, "name": kind.__qualname__}


def find_class(base: type, description: Mapping[str, str]) -> Any:
    """The subclass of ``base`` that is so described, among those already defined, or ``None``."""
    alike = [kind for kind in _subclasses(base) if described(kind)["name"] == description["name"]]
    same = [kind for kind in alike if described(kind) == description]
    # A class that a script defined has another module once that script is imported.
    moved = [
        kind
        for kind in alike
        if "__main__" in (description["module"], kind.__module__) and kind is not library_class(kind)
    ]
    return next(reversed(same or moved), None)


def stored_options(options: Mapping[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = {**options, "device": "cpu", "checkpoint": None}
    for part in MODULES:
        if isinstance(stored.get(part), nn.Module):
            stored[part] = {"module": type(stored[part]).__name__}
    if isinstance(stored["random_state"], np.random.RandomState | np.random.Generator):
        stored["random_state"] = None
    if "signatures" in stored:
        stored["signatures"] = [
            {"class": described(type(each)), "options": each.get_params(deep=False)} for each in stored["signatures"]
        ]
    return stored


def _subclasses(base: Any) -> Iterator[type]:
    yield base
    for kind in base.__subclasses__():
        yield from _subclasses(kind)
