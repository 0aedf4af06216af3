"""Complete a class's docstring from those that already describe its options and attributes."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

Kind = TypeVar("Kind", bound=type)


def documented(*sources: type, attributes_of: slice = slice(None)) -> Callable[[Kind], Kind]:
    """List every option of the class, in its constructor's order, and its attributes and those of ``sources``.

    The first source also lends its summary of assumptions, where the class's docstring has ``{assumptions}``.
    An option's own entry wins over a source's, and a section that would be empty is left out.
    """

    def complete(kind: Kind) -> Kind:
        if kind.__doc__ is None:  # Python was told to drop docstrings
            return kind
        own, *others = (_sections(each) for each in (kind, *sources))
        entries = [entry for each in (own, *others) for entry in _entries(each.get("Parameters", ""))]
        names = list(inspect.signature(kind).parameters)
        options = dict.fromkeys(next((entry for entry in entries if name in _names(entry)), "") for name in names)
        attributes = [each["Attributes"] for each in (own, *others[attributes_of]) if "Attributes" in each]
        sections = {
            "Parameters": "\n".join(filter(None, options)),
            "Attributes": "\n".join(attributes),
            "Examples": own.get("Examples"),
        }
        head = own[""].replace("{assumptions}", others[0][""].partition("\n\n")[2])
        kind.__doc__ = "\n\n".join(
            [head, *(f"{title}\n{'-' * len(title)}\n{text}" for title, text in sections.items() if text)]
        )
        return kind

    return complete


def _sections(kind: object) -> dict[str, str]:
    head, *rest = re.split(r"\n\n(\w+)\n-+\n", inspect.cleandoc(kind.__doc__ or ""))
    return {"": head, **dict(zip(rest[::2], rest[1::2], strict=True))}


def _entries(section: str) -> list[str]:
    return re.split(r"\n(?=\S)", section)


def _names(entry: str) -> list[str]:
    return entry.partition("\n")[0].split(", ")
