"""Simulators, with the truth attached."""

from pyrocrl.datasets.observational import make_factors
from pyrocrl.datasets.simulation import Simulation

__all__ = ["Simulation", "make_factors"]
