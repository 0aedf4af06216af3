"""Guides, and the one training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyrocrl.inference.backbones import ConvBackbone
from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.guides import AmortizedGuide, EmptyGuide, SequenceGuide
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.stock import register
from pyrocrl.inference.training import DivergenceError, Schedule, train
from pyrocrl.io.rows import Rows

if TYPE_CHECKING:
    from pyrocrl.programs.guide import AutoEncoder
    from pyrocrl.programs.start import warm_start

__all__ = [
    "AmortizedGuide",
    "AutoEncoder",
    "ConvBackbone",
    "DivergenceError",
    "EmptyGuide",
    "Encoder",
    "PenalizedELBO",
    "Rows",
    "Schedule",
    "SequenceGuide",
    "register",
    "train",
    "warm_start",
]


_HOMES = {"AutoEncoder": "guide", "warm_start": "start"}


def __getattr__(name: str) -> Any:
    """Two names live in a higher layer, since they use the signatures."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"pyrocrl.programs.{_HOMES[name]}"), name)
