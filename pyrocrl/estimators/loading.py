"""Open a saved estimator."""

import os
from typing import Any

from torch import nn

from pyrocrl.estimators.auxiliary_ica import AuxiliaryICA
from pyrocrl.estimators.independent_support import IndependentSupport
from pyrocrl.estimators.interventional import Interventional
from pyrocrl.estimators.multi_domain import MultiDomain
from pyrocrl.estimators.paired_views import PairedViews
from pyrocrl.estimators.switching_dynamics import SwitchingDynamics
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.model_file import ModelFileError, damaged, read_model
from pyrocrl.io.scaling import Scaling
from pyrocrl.io.side import SideColumns

_ESTIMATORS = {
    kind.__name__: kind
    for kind in (AuxiliaryICA, IndependentSupport, Interventional, MultiDomain, PairedViews, SwitchingDynamics)
}


def load(path: str | os.PathLike[str], *, decoder: nn.Module | None = None, encoder: nn.Module | None = None) -> Any:
    """Open a file written by an estimator's ``save``. No code from the file is run.

    A file therefore holds only the weights of a custom decoder or encoder: pass a module of the same architecture.
    """
    metadata, tensors = read_model(path)
    modules = {"decoder": decoder, "encoder": encoder}
    try:
        if metadata["format"] == 1:
            metadata = _from_format_1(metadata)
        name, options = metadata["estimator"], metadata["options"]
        if name not in _ESTIMATORS:
            raise ModelFileError(f"{path} holds a {name}, which this pyrocrl lacks. Upgrade pyrocrl to open it.")
        for part, module in modules.items():
            if isinstance(options[part], dict) and module is None:
                raise ModelFileError(
                    f"{path} was fitted with a custom {part} ({options[part]['module']}), whose code is not in the "
                    f"file. Pass a module of the same architecture: load(path, {part}=module)."
                )
            if not isinstance(options[part], dict) and module is not None:
                raise ModelFileError(f"{path} has a built-in {part}. Load it without {part}=.")
            options[part] = options[part] if module is None else module
        estimator = _ESTIMATORS[name](**options)
        estimator._fitted_options = estimator.get_params(deep=False)
        estimator._scaling, estimator._side = Scaling(**metadata["scaling"]), SideColumns(**metadata["side"])
        for key in metadata["attributes"].keys() & estimator._saved:
            setattr(estimator, key, metadata["attributes"][key])
        with isolated():
            estimator._build()
        estimator._weights().eval().load_state_dict(tensors)
        return estimator.set_output(**metadata["output"]) if metadata["output"] else estimator
    except ModelFileError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if given := [part for part, module in modules.items() if module is not None]:
            raise ModelFileError(
                f"{' or '.join(given)} does not have the architecture saved in {path}: {error}"
            ) from error
        raise damaged(path) from error


def _from_format_1(metadata: dict[str, Any]) -> dict[str, Any]:
    """Its sizes are always given, it has no side columns, and its guide refines no complete row."""
    options = metadata["options"]
    added = {"latent_dim_": options["latent_dim"], "degree_": options["degree"], "_refines": "gaps"}
    return {**metadata, "side": {}, "attributes": {**metadata["attributes"], **added}}
