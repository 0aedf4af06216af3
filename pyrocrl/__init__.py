"""Causal representation learning on Pyro."""

from pyrocrl import datasets, diagnostics, geometry, inference, metrics, models, plots, signatures
from pyrocrl._version import __version__
from pyrocrl.estimators import (
    AuxiliaryICA,
    CausalRepresentation,
    IndependentSupport,
    Interventional,
    MultiDomain,
    PairedViews,
    SwitchingDynamics,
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
    "geometry",
    "inference",
    "load",
    "metrics",
    "models",
    "plots",
    "signatures",
]
