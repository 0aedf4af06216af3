"""Users' classes and modules in a model file, which names them and never holds or imports their code."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pyrocrl.signatures import Signature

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
        if callable(stored.get(part)):
            stored[part] = {"module": getattr(stored[part], "__name__", type(stored[part]).__name__)}
    if isinstance(stored["random_state"], np.random.RandomState | np.random.Generator):
        stored["random_state"] = None
    if "signatures" in stored:
        stored["signatures"] = [
            {"class": described(type(each)), "options": each.get_params(deep=False)} for each in stored["signatures"]
        ]
    return stored


def pickled_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each signature of ours by its name and options, so that a pickle does not depend on where it lives."""

    def packed(each: Any) -> Any:
        if not isinstance(each, Signature) or type(each) is not library_class(type(each)):
            return each
        taken = inspect.signature(type(each)).parameters
        return {"class": described(type(each)), "options": {k: v for k, v in vars(each).items() if k in taken}}

    return _each_signature(options, packed)


def unpickled_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `pickled_options`."""

    def unpacked(each: Any) -> Any:
        is_packed = isinstance(each, dict) and each.keys() == {"class", "options"}
        return find_class(Signature, each["class"])(**each["options"]) if is_packed else each

    return _each_signature(options, unpacked)


def _each_signature(options: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    signatures: Any = options.get("signatures")
    if type(signatures) not in (list, tuple):  # none, or a value that fit will refuse
        return dict(options)
    return {**options, "signatures": type(signatures)(map(convert, signatures))}


def _subclasses(base: Any) -> Iterator[type]:
    yield base
    for kind in base.__subclasses__():
        yield from _subclasses(kind)
