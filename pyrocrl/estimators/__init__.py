"""The estimators, which only wire parts together."""

from pyrocrl.estimators.adoption import from_pyro
from pyrocrl.estimators.auxiliary_ica import AuxiliaryICA
from pyrocrl.estimators.independent_support import IndependentSupport
from pyrocrl.estimators.interventional import Interventional
from pyrocrl.estimators.legacy import register_released_classes
from pyrocrl.estimators.loading import load
from pyrocrl.estimators.multi_domain import MultiDomain
from pyrocrl.estimators.paired_views import PairedViews
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.estimators.switching_dynamics import SwitchingDynamics

__all__ = [
    "AuxiliaryICA",
    "CausalRepresentation",
    "IndependentSupport",
    "Interventional",
    "MultiDomain",
    "PairedViews",
    "SwitchingDynamics",
    "from_pyro",
    "load",
]

register_released_classes()
