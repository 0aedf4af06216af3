"""Simulators, with the truth attached, and real data sets."""

from pyrocrl.datasets.causal import Experiments, make_imperfect_intervention, make_interventions
from pyrocrl.datasets.domains import Domains, make_domains, make_modulated
from pyrocrl.datasets.images import (
    ColouredDigits,
    make_ball_domains,
    make_balls,
    make_coloured_digits,
    make_sprites,
    make_squares,
)
from pyrocrl.datasets.observational import make_factors
from pyrocrl.datasets.pairs import Pairs, make_pairs
from pyrocrl.datasets.published import Published, fetch
from pyrocrl.datasets.rough import make_miscalibrated, make_rough
from pyrocrl.datasets.simulation import Simulation
from pyrocrl.datasets.switching import Sequences, make_switching
from pyrocrl.datasets.unlabelled import make_mixture, make_non_gaussian

__all__ = [
    "ColouredDigits",
    "Domains",
    "Experiments",
    "Pairs",
    "Published",
    "Sequences",
    "Simulation",
    "fetch",
    "make_ball_domains",
    "make_balls",
    "make_coloured_digits",
    "make_domains",
    "make_factors",
    "make_imperfect_intervention",
    "make_interventions",
    "make_miscalibrated",
    "make_mixture",
    "make_modulated",
    "make_non_gaussian",
    "make_pairs",
    "make_rough",
    "make_sprites",
    "make_squares",
    "make_switching",
]
