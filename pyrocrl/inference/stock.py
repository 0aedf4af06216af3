"""Hand plain modules to stock Pyro inference."""

from collections.abc import Callable
from typing import Any

import pyro
from torch import nn


def register(name: str, model: nn.Module, guide: nn.Module) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Wrap a model and guide so that `pyro.infer.SVI` finds and trains their parameters.

    `pyro.infer.SVI` silently learns nothing from unregistered modules, or from modules registered under a name that
    is taken. This puts the pair's parameters in the store under ``name``, shared ones once, and refuses a clash.
    """
    pair = nn.ModuleDict({"model": model, "guide": guide})

    def announce() -> None:
        store = pyro.get_param_store()
        for key, parameter in pair.named_parameters():
            stored = pyro.params.param_with_module_name(name, key)
            if stored in store and store[stored] is not parameter:
                raise ValueError(
                    f"The name {name!r} already belongs to other tensors in Pyro's parameter store. "
                    "Choose another name, or train inside `with pyro.get_param_store().scope():`."
                )
        pyro.module(name, pair)

    def wrap(program: nn.Module) -> Callable[..., Any]:
        def registered(*args: Any, **kwargs: Any) -> Any:
            announce()
            return program(*args, **kwargs)

        return registered

    announce()
    return wrap(model), wrap(guide)
