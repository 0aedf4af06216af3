"""Warnings that point at the caller's own line, however deep in the library they arise."""

import inspect
import warnings

_PASSED_OVER = ("pyrocrl", "contextlib", "torch", "sklearn")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_OVER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
