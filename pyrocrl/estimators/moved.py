"""Where the classes in released pickles are now. A pickle names each class by the module that held it then."""

import sys
from importlib import import_module

_MOVED = {
    "causal": "signatures.interventions",
    "causal.effects": "signatures.interventions.effects",
    "estimators.networks": "mixing.networks",
    "inference.regimes": "dynamics",
    "inference.regimes.gaps": "dynamics.gaps",
}

sys.modules.update({f"pyrocrl.{old}": import_module(f"pyrocrl.{new}") for old, new in _MOVED.items()})
