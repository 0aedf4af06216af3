"""What all estimators share: the way into their methods, their options, their fitted attributes, and saving."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from torch import Tensor

from pyrocrl import budgets, progress
from pyrocrl.estimators import legacy
from pyrocrl.estimators.classes import described, library_class, pickled_options, stored_options, unpickled_options
from pyrocrl.fitting.session import Outcome
from pyrocrl.inference import ranks
from pyrocrl.inference.isolation import isolated, one_thread, shielded
from pyrocrl.io.arrays import familiar, listing
from pyrocrl.io.model_file import FORMAT, ModelFileError, write_model
from pyrocrl.io.options import check_count
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import check_memory

Method = TypeVar("Method", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def entry_point(method: Method) -> Method:
    """Run without the caller's global state, on containers that we know.

    scikit-learn passes ``y`` second, where we take the labels or the other view. It serves as those, unless they are
    also passed by name, as a pipeline does.
    """
    second = [*inspect.signature(method).parameters, "", ""][2]
    takes_y = second in ("env", "X_other")

    @wraps(method)
    def enter(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if takes_y and "y" in keywords:
            keywords = {second: keywords.pop("y")} | keywords
        if takes_y and len(arguments) == 2 and second in keywords:
            arguments = arguments[:1]
        threads = nullcontext() if _is_large(self, [*arguments, *keywords.values()]) else one_thread()
        with threads, shielded(), progress.shown(getattr(self, "progress", False) is True and ranks.leads()):
            return method(self, *map(familiar, arguments), **{name: familiar(each) for name, each in keywords.items()})

    return cast(Method, enter)


def _is_large(estimator: Any, given: list[Any]) -> bool:
    """Whether threads pay: for many numbers, convolutions, or networks of the user's."""
    shapes, decoder = [getattr(each, "shape", ()) for each in given], getattr(estimator, "decoder", "polynomial")
    images = decoder == "conv" or decoder == "auto" and any(len(shape) > 2 for shape in shapes)
    own = not isinstance(decoder, str) or getattr(estimator, "encoder", None) is not None
    return images or own or any(math.prod(shape) > budgets.MAX_CELLS for shape in shapes)


def entry_points(cls: Class) -> Class:
    """Make every public method and property of a class an `entry_point`."""
    for name, member in list(vars(cls).items()):
        if not name.startswith("_") and inspect.isfunction(member):
            setattr(cls, name, entry_point(member))
        elif not name.startswith("_") and isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(entry_point(member.fget)))
    return cls


@entry_points
class Estimator(BaseEstimator):
    """A scikit-learn estimator around a Pyro model and guide."""

    _result: Any
    _fitted_options: dict[str, Any]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, atomically. `pyrocrl.load` opens it. Only rank 0 writes."""
        result, ours = self._fitted, self._attributes()
        if ranks.rank() == 0:
            metadata = {
                "estimator": library_class(type(self)).__name__,
                "class": described(type(self)),
                "options": stored_options(self._fitted_options),
                "state": result.get_state(),
                "extra": {
                    name: value for name, value in vars(self).items() if _is_fitted_name(name) and name not in ours
                },
                "output": getattr(self, "_sklearn_output_config", {}),
            }
            write_model(path, metadata, result.weights.state_dict())

    def restore(self, options: Mapping[str, Any], state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Take on the content of a model file, as `pyrocrl.load` does."""
        options = {**self._defaults(), **options}
        with isolated():
            result = self._from_state(state, options)
        result.weights.eval().load_state_dict(tensors)
        self._adopt(result, options)

    def __getstate__(self) -> dict[str, Any]:
        """The options, any attributes of the user's, and what a model file holds. It names no internal class."""
        fit, ours = None, []
        if self.__sklearn_is_fitted__():
            fit = {
                "format": FORMAT,
                "options": pickled_options(self._fitted_options),
                "state": self._result.get_state(),
                "tensors": dict(self._result.weights.state_dict()),
            }
            ours = ["_result", "_fitted_options", *self._attributes()]
        attributes = {name: value for name, value in vars(self).items() if name not in ours}
        return {**pickled_options(attributes), "_saved_fit": fit}

    def __setstate__(self, state: dict[str, Any]) -> None:
        name = library_class(type(self)).__name__
        attributes = unpickled_options(state if "_saved_fit" in state else legacy.from_pickle(name, state))
        fit = attributes.pop("_saved_fit")
        if fit is not None and fit["format"] > FORMAT:
            raise ModelFileError(f"This {name} was pickled by a newer pyrocrl. Upgrade pyrocrl to open it.")
        super().__setstate__({**self._defaults(), **attributes})
        if fit is not None:
            self.restore(unpickled_options(fit["options"]), legacy.from_file(fit)["state"], fit["tensors"])

    def __getattr__(self, name: str) -> NoReturn:
        if _is_fitted_name(name) or name == "_fitted":  # Python comes here after a property's NotFittedError too
            self._check_fitted()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __sklearn_is_fitted__(self) -> bool:
        return "_result" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _check_input_features(self, given: Any) -> None:
        """As scikit-learn asks of ``get_feature_names_out``. Labels and covariates may stand among named features."""
        self._check_fitted()
        known = vars(self)["spec_"].columns
        if given is not None and known is not None and [name for name in given if name in known] != list(known):
            raise ValueError(f"input_features is not equal to feature_names_in_, {listing(known)}. Pass those.")
        if given is not None and known is None and len(given) != self.n_features_in_:
            raise ValueError(
                f"input_features should have length equal to the number of features, {self.n_features_in_}, got "
                f"{len(given)}. Pass a name for each, or None."
            )

    def _check_draws(self, name: str, count: int, minimum: int = 1) -> None:
        """Each draw takes a few copies of its factors and, if it is a new row, of that."""
        check_count(name, count, minimum)
        width = 4 * len(self.get_feature_names_out()) + self.n_features_in_ * (name == "n")
        check_memory(16 * int(count) * width, f"{name}={count:,}", f"Lower {name}, or draw in several calls.")

    def _gives_frames(self) -> bool:
        own = getattr(self, "_sklearn_output_config", {})
        return own.get("transform", get_config()["transform_output"]) == "pandas"

    def _from_state(self, state: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        """The result that a model file describes, with untrained weights."""
        raise NotImplementedError

    def _attributes(self) -> dict[str, Any]:
        """The fitted attributes. One that is ``None`` does not apply."""
        raise NotImplementedError

    def _common_attributes(self, fit: Any) -> dict[str, Any]:
        spec: DataSpec = fit.spec
        names = None if spec.columns is None else np.array(spec.columns, dtype=object)
        programs = {"model_": fit.model, "guide_": fit.guide, "history_": fit.record.history}
        return {**programs, "spec_": spec, "n_features_in_": spec.num_columns, "feature_names_in_": names}

    def _keep_options(self, arguments: Mapping[str, Any]) -> None:
        """Store a constructor's arguments untouched, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in inspect.signature(library_class(type(self))).parameters.items()}

    def _options(self) -> dict[str, Any]:
        """Those of a subclass, and those that it leaves to its parent."""
        return {name: getattr(self, name, value) for name, value in self._defaults().items()} | self.get_params(False)

    def _conclude(self, outcome: Outcome, options: Mapping[str, Any]) -> None:
        """Only a fit that succeeded gets here, so a failure at any point leaves the estimator as it was."""
        self._adopt(outcome.fitted, options)
        outcome.warn(options["max_steps"])

    def _adopt(self, result: Any, options: Mapping[str, Any]) -> None:
        for name in self._attributes() if self.__sklearn_is_fitted__() else ():
            self.__dict__.pop(name, None)
        self._result, self._fitted_options = result, dict(options)
        self.__dict__.update({name: value for name, value in self._attributes().items() if value is not None})

    @property
    def _fitted(self) -> Any:
        self._check_fitted()
        return self._result

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first, or use pyrocrl.load.")


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")
