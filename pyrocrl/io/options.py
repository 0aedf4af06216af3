"""Checks on options."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


def check_counts(**values: Any) -> None:
    for name, value in values.items():
        check_count(name, value)


def check_numbers(**values: Any) -> None:
    for name, value in values.items():
        check_number(name, value)


def check_number(name: str, value: Any) -> None:
    if check_value(name, value) < 0:
        raise ValueError(f"{name} must be at least 0, got {value!r}.")


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_random_state(value: Any) -> None:
    if value is not None and not isinstance(value, np.random.Generator | np.random.RandomState):
        check_count("random_state", value, minimum=0)


def as_seed(random_state: Any) -> int:
    """Turn ``random_state`` into a seed. ``None`` draws on the operating system, never on a global generator."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    check_random_state(random_state)
    return int(np.random.default_rng(random_state).integers(2**31 - 1))


def check_value(name: str, value: Any) -> float:
    """Return a finite number, which may be given as a tensor or array of no dimensions."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, Real) or not math.isfinite(number):
        raise ValueError(f"{name} must be one finite number, got {value!r}.")
    return float(number)


def check_level(level: Any) -> None:
    if not 0 < check_value("level", level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, got {level!r}.")


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"
