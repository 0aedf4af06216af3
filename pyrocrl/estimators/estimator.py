"""What all estimators share: their options, and saving."""

import inspect
import math
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from torch import nn

from pyrocrl.inference import ranks
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.io.model_file import write_model
from pyrocrl.io.scaling import Scaling
from pyrocrl.io.side import SideColumns
from pyrocrl.models.likelihoods import COUNTS


class Estimator(BaseEstimator):
    """A scikit-learn estimator around a Pyro model and guide."""

    model_: Any
    guide_: Any
    history_: pd.DataFrame
    n_features_in_: int
    feature_names_in_: np.ndarray
    _scaling: Scaling
    _side = SideColumns()
    _fitted_options: dict[str, Any]
    _fingerprint = ""

    # The fitted attributes that a model file holds, besides the scaling and the weights.
    _saved: ClassVar[tuple[str, ...]] = ("n_features_in_", "feature_names_in_", "history_", "_fingerprint")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, atomically. `pyrocrl.load` opens it. Only rank 0 writes."""
        self._check_fitted()
        if ranks.rank() > 0:
            return
        options = {**self._fitted_options, "device": "cpu", "checkpoint": None}
        for part in ("decoder", "encoder"):
            if isinstance(options[part], nn.Module):
                options[part] = {"module": type(options[part]).__name__}
        if isinstance(options["random_state"], np.random.RandomState | np.random.Generator):
            options["random_state"] = None
        metadata = {
            "estimator": next(kind for kind in type(self).__mro__ if kind.__module__.startswith("pyrocrl.")).__name__,
            "options": options,
            "scaling": vars(self._scaling),
            "side": vars(self._side),
            "attributes": {name: getattr(self, name) for name in self._saved if hasattr(self, name)},
            "output": getattr(self, "_sklearn_output_config", {}),
        }
        write_model(path, metadata, self._weights().state_dict())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "checkpoint" in state or "_fitted_options" not in state and "_scaling" in state:  # that is a StepCoder
            return
        # A pickle from the time of format 1 lacks the later options, and its programs are built anew.
        defaults = {name: each.default for name, each in inspect.signature(type(self)).parameters.items()}
        self.__dict__.update({name: value for name, value in defaults.items() if name not in state})
        if "_fitted_options" in state:
            self._fitted_options = options = {**defaults, **self._fitted_options}
            self.latent_dim_, self.degree_ = options["latent_dim"], options["degree"]
            weights = self._weights().state_dict()
            with isolated():
                self._build()
            self._weights().eval().load_state_dict(weights)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _keep_options(self, arguments: Mapping[str, Any]) -> None:
        """Store a constructor's arguments untouched, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _draft(self) -> Self:
        """An unfitted copy. Fitting works on it, so that a failure at any point leaves the estimator as it was."""
        options = self.get_params(deep=False)
        draft = type(self)(**options)
        draft._fitted_options = options
        return draft

    def _learn_units(self, values: Any, names: list[str] | None) -> None:
        likelihood = self._fitted_options["likelihood"]
        self.n_features_in_ = math.prod(values.shape[1:])
        self._scaling = Scaling.of(values, likelihood == "bernoulli", likelihood in COUNTS)
        if names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)

    @property
    def _decoding_work(self) -> int:
        """The cost of decoding a row, in cells of a table. A pixel goes through convolutions."""
        return self.n_features_in_ * (100 if self._scaling.image_shape else 1)

    def _column_names(self) -> list[Any]:
        """The columns' names, or else their positions. A pixel is named by its place."""
        if self._scaling.image_shape:
            return [str(place) for place in np.ndindex(self._scaling.image_shape)]
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _build(self) -> None:
        """Create untrained programs."""
        raise NotImplementedError

    def _weights(self) -> nn.Module:
        """The module whose state a model file holds."""
        return self._objective()

    def _objective(self) -> PenalizedELBO:
        return PenalizedELBO(self.model_, self.guide_)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first, or use pyrocrl.load.")
