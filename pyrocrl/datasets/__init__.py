"""Simulators, with the truth attached."""

from pyrocrl.datasets.causal import Experiments, make_imperfect_intervention, make_interventions
from pyrocrl.datasets.domains import Domains, make_domains, make_modulated
from pyrocrl.datasets.observational import make_factors
from pyrocrl.datasets.pairs import Pairs, make_pairs
from pyrocrl.datasets.simulation import Simulation

__all__ = [
    "Domains",
    "Experiments",
    "Pairs",
    "Simulation",
    "make_domains",
    "make_factors",
    "make_imperfect_intervention",
    "make_interventions",
    "make_modulated",
    "make_pairs",
]
