"""Open a saved estimator."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from pyrocrl.estimators import legacy
from pyrocrl.estimators.classes import find_class, library_class
from pyrocrl.estimators.estimator import Estimator
from pyrocrl.io.arrays import listing
from pyrocrl.io.model_file import ModelFileError, damaged, read_model
from pyrocrl.programs.guide import AutoEncoder
from pyrocrl.signatures import Signature


def load(
    path: str | os.PathLike[str],
    *,
    decoder: nn.Module | None = None,
    encoder: nn.Module | None = None,
    model: Any = None,
    guide: Any = None,
    signatures: Sequence[Signature] = (),
    cls: type | None = None,
) -> Any:
    """Open a file written by an estimator's ``save``. No code from the file is run, and nothing is imported.

    Parameters
    ----------
    decoder, encoder, model, guide
        A file holds only the weights of a module or function of your own. Pass one of the same architecture.
    signatures, cls
        A signature or a subclass of your own is found by its name, once it is defined or imported. If it has been
        renamed, pass your own signatures in their order, or the class. ``cls`` may also be the estimator that a
        subclass derives from.
    """
    metadata, tensors = read_model(path)
    modules = {"decoder": decoder, "encoder": encoder, "model": model, "guide": guide}
    try:
        metadata = legacy.from_file(metadata)
        kind, options = _estimator_class(path, metadata, cls), _with_modules(path, metadata["options"], modules)
        if "signatures" in options:
            options["signatures"] = _signatures(path, options["signatures"], signatures)
        taken = inspect.signature(kind).parameters
        estimator = kind(**{name: value for name, value in options.items() if name in taken})
        inherited = inspect.signature(library_class(kind)).parameters
        options = {name: value for name, value in options.items() if name in taken or name in inherited}
        vars(estimator).update(options)
        estimator.restore(options, metadata["state"], tensors)
        vars(estimator).update({name: value for name, value in metadata["extra"].items() if name.endswith("_")})
        return estimator.set_output(**metadata["output"]) if metadata["output"] else estimator
    except ModelFileError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if given := [part for part, module in modules.items() if module is not None]:
            raise ModelFileError(
                f"{' or '.join(given)} does not have the architecture saved in {path}: {error}"
            ) from error
        if foreign := _foreign_classes(metadata):
            raise ModelFileError(
                f"{path} does not suit the present code of {' or '.join(foreign)}: {error}. Restore the code that "
                "wrote it, or fit again."
            ) from error
        raise damaged(path) from error


def _estimator_class(path: Any, metadata: Mapping[str, Any], given: Any) -> Any:
    name, saved = metadata["estimator"], metadata["class"]
    if (parent := find_class(Estimator, {"module": "pyrocrl", "name": name})) is None:
        raise ModelFileError(f"{path} holds a {name}, which this pyrocrl lacks. Upgrade pyrocrl to open it.")
    if given is not None:
        if not (inspect.isclass(given) and issubclass(given, Estimator) and library_class(given) is parent):
            raise ModelFileError(
                f"{path} holds a {name}, so cls must be that class or a subclass of it, got {given!r}."
            )
        return given
    if (kind := find_class(parent, saved)) is None:
        raise ModelFileError(
            f"{path} was saved by {saved['module']}.{saved['name']}, a subclass of {name} whose code is not in the "
            f"file. Import or define it first, or open the file as its parent: load(path, cls=pyrocrl.{name})."
        )
    if kind is parent and (unknown := sorted(set(metadata["options"]) - set(inspect.signature(kind).parameters))):
        raise ModelFileError(
            f"{path} has the options {listing(unknown)}, so a subclass of {name} saved it. Pass that class, or "
            f"pyrocrl.{name}, as load(path, cls=...)."
        )
    return kind


def _with_modules(path: Any, options: Mapping[str, Any], modules: Mapping[str, nn.Module | None]) -> dict[str, Any]:
    for part, module in modules.items():
        is_own = isinstance(options.get(part), dict)
        if is_own and module is None:
            raise ModelFileError(
                f"{path} was fitted with a custom {part} ({options[part]['module']}), whose code is not in the file. "
                f"Pass a module of the same architecture: load(path, {part}=module)."
            )
        if not is_own and module is not None and not isinstance(module, AutoEncoder):
            raise ModelFileError(f"{path} has a built-in {part}. Load it without {part}=.")
    return {**options, **{part: module for part, module in modules.items() if isinstance(options.get(part), dict)}}


def _signatures(path: Any, saved: Sequence[Mapping[str, Any]], given: Sequence[Signature]) -> list[Signature]:
    """The options are the file's, even for a signature that is given."""
    own, result = iter([type(each) for each in given if type(each) is not library_class(type(each))]), []
    for each in saved:
        module, name = each["class"]["module"], each["class"]["name"]
        kind = (None if module == "pyrocrl" else next(own, None)) or find_class(Signature, each["class"])
        if kind is None:
            remedy = "Upgrade pyrocrl" if module == "pyrocrl" else "Import or define it first, or pass signatures=[...]"
            raise ModelFileError(
                f"{path} needs the signature {module}.{name}, whose code is not in the file. {remedy}."
            )
        result.append(kind(**each["options"]))
    return result


def _foreign_classes(metadata: Mapping[str, Any]) -> list[str]:
    saved = [metadata, *metadata.get("options", {}).get("signatures", ())]
    return [each["class"]["name"] for each in saved if each.get("class", {}).get("module", "pyrocrl") != "pyrocrl"]
