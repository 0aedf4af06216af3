"""Pure tensor functions."""

from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.geometry.support import ioss, ioss_penalty

__all__ = ["ioss", "ioss_penalty", "monomials", "num_monomials"]
