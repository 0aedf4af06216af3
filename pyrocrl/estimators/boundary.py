"""What happens between a caller and any public method of an estimator."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from pyrocrl import progress
from pyrocrl.inference import ranks
from pyrocrl.inference.isolation import shielded
from pyrocrl.io.containers import familiar

Method = TypeVar("Method", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def entry_point(method: Method) -> Method:
    """Run without the caller's global state, on containers that we know.

    scikit-learn passes ``y`` second, where we take the labels or the other view. It serves as those, unless they are
    also passed by name, as a pipeline does.
    """
    second = [*inspect.signature(method).parameters, "", ""][2]
    takes_y = second in ("env", "X_other")

    @wraps(method)
    def enter(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if takes_y and "y" in keywords:
            keywords = {second: keywords.pop("y")} | keywords
        if takes_y and len(arguments) == 2 and second in keywords:
            arguments = arguments[:1]
        with shielded(), progress.shown(getattr(self, "progress", False) is True and ranks.leads()):
            return method(self, *map(familiar, arguments), **{name: familiar(each) for name, each in keywords.items()})

    return cast(Method, enter)


def entry_points(cls: Class) -> Class:
    """Make every public method and property of a class an `entry_point`."""
    for name, member in list(vars(cls).items()):
        if not name.startswith("_") and inspect.isfunction(member):
            setattr(cls, name, entry_point(member))
        elif not name.startswith("_") and isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(entry_point(member.fget)))
    return cls
