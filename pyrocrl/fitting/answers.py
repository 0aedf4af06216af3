"""New and counterfactual rows: those of the model and, under experiments, their conditions' residuals."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from pyrocrl.fitting.representation import Representation
from pyrocrl.io.labels import labels_in, read_labels
from pyrocrl.io.matrices import annotations
from pyrocrl.io.side import read_dose
from pyrocrl.responses.predictor import Predictor
from pyrocrl.responses.rows import exchanged, resolved, sampled, without_scm
from pyrocrl.signatures.interventions import queries
from pyrocrl.signatures.interventions.posterior import World

_NO_SCM = "relative=True fits no causal model, so factors cannot be held under an experiment. Leave do out."


def sample(fitted: Representation, num_rows: int, held: Mapping[int, float], env: Any, dose: Any) -> np.ndarray:
    fit, (predictor, applied, labels) = fitted.fit, _applied(fitted, env, dose)
    if env is None:
        z = fitted.draw(num_rows, held)
    elif predictor is None or predictor.causal:
        z = fit.model.prior.draw(num_rows, held=held, **queries.treatment(fit, labels, num_rows))
    elif held:
        raise ValueError(_NO_SCM)
    else:
        return without_scm(predictor, applied, num_rows)
    x = fit.emit(z)
    return sampled(predictor, applied, x, z) if predictor and predictor.causal else fit.spec.scaling.restore(x)


def counterfactual(
    fitted: Representation,
    X: Any,
    env: Any,
    env_dose: Any,
    held: Mapping[int, float],
    under: Any,
    dose: Any,
    worlds: Iterable[World | None],
) -> np.ndarray:
    """Rows ``X``, once in each of the ``worlds``."""
    fit, (predictor, applied, labels) = fitted.fit, _applied(fitted, under, dose)
    rows, values = fitted.examine(X, env, dose=env_dose, argument="env_dose").rows, partial(fit.spec.values, X, env)
    if predictor is None or predictor.causal:
        other = None if under is None else queries.treatment(fit, labels, len(rows))
        changed = np.stack(queries.counterfactual(fit, rows, values, held, other, worlds))
    elif held:
        raise ValueError(_NO_SCM)
    else:
        changed = values()[None]
    if predictor is None or under is None:
        return changed
    if env is None:
        return exchanged(predictor, changed, None, None, applied)
    if env_dose is None and fit.spec.side.dose in getattr(annotations(X), "columns", ()):
        env_dose = fit.spec.side.dose
    doses = None if env_dose is None else read_dose(X, env_dose, len(rows))
    return exchanged(predictor, changed, read_labels(labels_in(X, env), len(rows)), doses, applied)


def _applied(fitted: Representation, env: Any, dose: Any) -> tuple[Predictor | None, Mapping, Mapping]:
    """Any predictor, the dose of each label that is named, and that of each label for the SCM."""
    if fitted.builtin.record.responses is None:
        applied = {} if env is None else queries.applied(env, dose, fitted.fit.spec.separator)
        return None, applied, applied
    predictor = fitted.predictor()
    applied = {} if env is None else queries.applied(env, dose, predictor.means.naming.separator)
    return predictor, applied, resolved(predictor, applied)[1]
