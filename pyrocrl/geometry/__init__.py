"""Pure tensor functions."""

from pyrocrl.geometry.chains import log_marginal, smooth, stationary_law, viterbi
from pyrocrl.geometry.invariance import decorrelate, mmd, range_gaps
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.geometry.support import ioss, ioss_penalty

__all__ = [
    "decorrelate",
    "ioss",
    "ioss_penalty",
    "log_marginal",
    "mmd",
    "monomials",
    "num_monomials",
    "range_gaps",
    "smooth",
    "stationary_law",
    "viterbi",
]
