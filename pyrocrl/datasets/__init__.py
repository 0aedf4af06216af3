"""Simulators, with the truth attached."""

from pyrocrl.datasets.causal import Experiments, make_imperfect_intervention, make_interventions
from pyrocrl.datasets.observational import make_factors
from pyrocrl.datasets.simulation import Simulation

__all__ = ["Experiments", "Simulation", "make_factors", "make_imperfect_intervention", "make_interventions"]
