"""Guides, the training loop and warm starts."""

from pyrocrl.inference.batches import Rows
from pyrocrl.inference.guides import AmortizedGuide, Encoder
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.stock import register
from pyrocrl.inference.training import DivergenceError, Schedule, train

__all__ = ["AmortizedGuide", "DivergenceError", "Encoder", "PenalizedELBO", "Rows", "Schedule", "register", "train"]
