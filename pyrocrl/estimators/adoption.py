"""An estimator around programs that the user trained."""

from collections.abc import Callable
from typing import Any

from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.inference.isolation import shielded
from pyrocrl.programs.guide import AutoEncoder
from pyrocrl.programs.representation import adopt


def from_pyro(model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any) -> CausalRepresentation:
    """Return a fitted estimator around a model and guide that you trained, for its verdict, queries, draws and file.

    ``args`` and ``kwargs`` are the model's arguments, with all the rows. The estimator keeps the parameters' present
    values, and reads rows in the same units. The factors are those of an `AutoEncoder`, or else the site ``"z"``.
    """
    with shielded():
        outcome, factors = adopt("CausalRepresentation", model, guide, args, kwargs)
    own_guide: Any = None if isinstance(guide, AutoEncoder) else guide
    estimator = CausalRepresentation([], model=model, factors=factors, guide=own_guide)
    estimator._conclude(outcome, estimator._options())  # noqa: SLF001
    return estimator
