"""Whether to trust a fit, judged without the true factors."""

from pyrocrl.diagnostics.comparison import agreement, compare
from pyrocrl.diagnostics.report import Report
from pyrocrl.inference.importance import pareto_k

__all__ = ["Report", "agreement", "compare", "pareto_k"]
