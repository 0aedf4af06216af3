"""Pictures. Each function draws on an ``ax``, a new one by default, and returns it.

Matplotlib and seaborn are imported on first use, which keeps them out of ``import pyrocrl``.
"""

from pyrocrl.plots.diagnostics import pareto_k, predictive_checks, top_columns
from pyrocrl.plots.doses import dose_response
from pyrocrl.plots.environments import domain_ranges, environment_shifts
from pyrocrl.plots.factors import recovery, support_pairs, training_curves
from pyrocrl.plots.graphs import edges, graph, shifts
from pyrocrl.plots.images import counterfactuals, reconstructions, traversals
from pyrocrl.plots.measurements import calibration, explained_variance, spectra
from pyrocrl.plots.regimes import regime_graphs, regime_probabilities
from pyrocrl.plots.screens import embedding, response_errors, similarity

__all__ = [
    "calibration",
    "counterfactuals",
    "domain_ranges",
    "dose_response",
    "edges",
    "embedding",
    "environment_shifts",
    "explained_variance",
    "graph",
    "pareto_k",
    "predictive_checks",
    "reconstructions",
    "recovery",
    "regime_graphs",
    "regime_probabilities",
    "response_errors",
    "shifts",
    "similarity",
    "spectra",
    "support_pairs",
    "top_columns",
    "training_curves",
    "traversals",
]
