"""Guides, and the one training loop."""

from pyrocrl.inference.backbones import ConvBackbone
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.guides import AmortizedGuide, EmptyGuide, SequenceGuide
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.stock import register
from pyrocrl.inference.training import DivergenceError, Schedule, train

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
