"""Guides, and the one training loop."""

from pyrocrl.inference.backbones import ConvBackbone
from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.guides import AmortizedGuide, EmptyGuide, SequenceGuide
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.stock import register
from pyrocrl.inference.training import DivergenceError, Schedule, train
from pyrocrl.io.rows import Rows

__all__ = [
    "AmortizedGuide",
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
]
