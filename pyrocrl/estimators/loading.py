"""Open a saved estimator."""

import os
from typing import Any

from torch import nn

from pyrocrl.estimators.auxiliary_ica import AuxiliaryICA
from pyrocrl.estimators.independent_support import IndependentSupport
from pyrocrl.estimators.interventional import Interventional
from pyrocrl.estimators.multi_domain import MultiDomain
from pyrocrl.estimators.paired_views import PairedViews
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.model_file import ModelFileError, damaged, read_model
from pyrocrl.io.scaling import Scaling

_ESTIMATORS = {
    kind.__name__: kind for kind in (AuxiliaryICA, IndependentSupport, Interventional, MultiDomain, PairedViews)
}


def load(path: str | os.PathLike[str], *, decoder: nn.Module | None = None) -> Any:
    """Open a file written by an estimator's ``save``. No code from the file is run.

    A file therefore holds only the weights of a custom decoder: pass a module of the same architecture as ``decoder``.
    """
    metadata, tensors = read_model(path)
    try:
        name, options = metadata["estimator"], metadata["options"]
        if name not in _ESTIMATORS:
            raise ModelFileError(f"{path} holds a {name}, which this pyrocrl lacks. Upgrade pyrocrl to open it.")
        if isinstance(options["decoder"], dict):
            if decoder is None:
                raise ModelFileError(
                    f"{path} was fitted with a custom decoder ({options['decoder']['module']}), whose code is not in "
                    "the file. Pass a module of the same architecture: load(path, decoder=module)."
                )
            options["decoder"] = decoder
        elif decoder is not None:
            raise ModelFileError(f"{path} has the built-in {options['decoder']!r} decoder. Load it without decoder=.")
        estimator = _ESTIMATORS[name](**options)
        estimator._fitted_options, estimator._scaling = options, Scaling(**metadata["scaling"])
        for key in metadata["attributes"].keys() & estimator._saved:
            setattr(estimator, key, metadata["attributes"][key])
        with isolated():
            estimator._build()
        estimator._objective().eval().load_state_dict(tensors)
        return estimator.set_output(**metadata["output"])
    except ModelFileError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if decoder is not None:
            raise ModelFileError(f"decoder does not have the architecture saved in {path}: {error}") from error
        raise damaged(path) from error
