"""Pure tensor functions."""

from pyrocrl.geometry.invariance import decorrelate, mmd, range_gaps
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.geometry.support import ioss, ioss_penalty

__all__ = ["decorrelate", "ioss", "ioss_penalty", "mmd", "monomials", "num_monomials", "range_gaps"]
