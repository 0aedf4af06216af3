"""The base of the estimators that are named for one kind of evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Signature


@dataclass(eq=False, repr=False)
class OneSignature(CausalRepresentation):
    """An estimator that makes its signature from options of its own, and always has the built-in model."""

    signatures: Sequence[Signature] = field(init=False)
    model: None = field(init=False)
    factors: None = field(init=False)
    guide: None = field(init=False)
