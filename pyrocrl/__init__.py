"""Causal representation learning on Pyro."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pyrocrl._version import __version__

if TYPE_CHECKING:
    from pyrocrl import datasets, diagnostics, geometry, inference, metrics, models, plots, signatures
    from pyrocrl.estimators import (
        AuxiliaryICA,
        CausalRepresentation,
        IndependentSupport,
        Interventional,
        MultiDomain,
        PairedViews,
        SwitchingDynamics,
        from_pyro,
        load,
    )
    from pyrocrl.inference import DivergenceError
    from pyrocrl.io.model_file import ModelFileError

__all__ = [
    "AuxiliaryICA",
    "CausalRepresentation",
    "DivergenceError",
    "IndependentSupport",
    "Interventional",
    "ModelFileError",
    "MultiDomain",
    "PairedViews",
    "SwitchingDynamics",
    "__version__",
    "datasets",
    "diagnostics",
    "from_pyro",
    "geometry",
    "inference",
    "load",
    "metrics",
    "models",
    "plots",
    "signatures",
]
_HOMES = {"DivergenceError": "inference", "ModelFileError": "io.model_file"}


def __getattr__(name: str) -> Any:
    """Import a name when it is first used, so that ``pyrocrl --help`` need not wait for PyTorch."""
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'estimators')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
