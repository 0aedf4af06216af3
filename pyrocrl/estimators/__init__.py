"""One estimator for each setting."""

from pyrocrl.estimators.independent_support import IndependentSupport
from pyrocrl.estimators.interventional import Interventional
from pyrocrl.estimators.loading import load

__all__ = ["IndependentSupport", "Interventional", "load"]
