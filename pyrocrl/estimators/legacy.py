"""Model files and pickles of earlier releases, turned into the state that a model file holds today.

Releases up to 581de3a pickled their internal objects, and a pickle names each class by the module that held it then.
``released_classes.json`` lists those names, and never changes. A name that no longer exists resolves to the class's new
home if a user can hold it, and otherwise to a stand-in that only keeps its attributes. The functions below read every
object through ``vars``, by the names that its attributes had in the release, and call none of its methods. So classes
can move, change or go without any change here.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.resources import files
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from pyrocrl.estimators.classes import pickled_options

# Besides torch modules and signatures, these are what a user may have pickled beside an estimator.
_RESULTS = ("Effect", "Forecast", "Report", "Assessment", "Check", "Claim", "Identification")
_SIZES = ("latent_dim", "degree", "evidence", "nuisance_dim", "width", "leeway")
_FORM = ("lags", "degree", "hidden_dim", "covariance", "covariate_dim", "df", "resolution")

# Attributes of the estimators of 9969a86 and 9d45767, which wrote formats 1 and 2.
_EVIDENCE = (
    *("stable_dim_", "stable_dim_evidence_", "shared_dim_", "shared_dim_evidence_", "kind_", "blocks_", "mechanisms_"),
    *("_one_at_a_time", "_identified", "_edge_probability", "_shear_covariance"),
)
_RECORD = {
    "history_": "history",
    "_fingerprint": "fingerprint",
    "_held_out": "held_out",
    "outliers_": "outliers",
    "restart_agreement_": "agreement",
}
_REPLACED = {
    *_EVIDENCE,
    *_RECORD,
    *("_scaling", "_side", "_fitted_options", "_refines", "_names", "_sequence", "_strengths", "_fillers", "_coder"),
}


class _StandIn:
    """Takes the attributes of a pickled object. The items of a named tuple are dropped."""

    def __new__(cls, *_: Any) -> "_StandIn":
        return super().__new__(cls)


def register_released_classes() -> None:
    """Make every class that a released pickle can name importable from its module of that time."""
    for path, names in json.loads(files(__package__).joinpath("released_classes.json").read_text()).items():
        try:
            module = import_module(f"pyrocrl.{path}")
        except ModuleNotFoundError:
            module = sys.modules[f"pyrocrl.{path}"] = ModuleType(f"pyrocrl.{path}")
        vars(module).setdefault("__getattr__", partial(_released_class, module.__name__, names))


def _released_class(module: str, names: Sequence[str], name: str) -> type:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    usable = (nn.Module, import_module("pyrocrl.signatures").Signature)
    for path, home in list(sys.modules.items()):
        kind = vars(home).get(name) if path.startswith("pyrocrl.") else None
        if isinstance(kind, type) and (name in _RESULTS or issubclass(kind, usable)):
            return kind
    return type(name, (_StandIn,), {"__module__": module})


def from_file(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata of a model file of any format, in the present one."""
    if metadata["format"] >= 3:
        return metadata
    name = metadata["estimator"]
    state = _early_state(
        name, metadata["options"], metadata["scaling"], metadata.get("side", {}), metadata["attributes"]
    )
    return {**metadata, "class": {"module": "pyrocrl", "name": name}, "state": state, "extra": {}}


def from_pickle(name: str, old: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled state of a released estimator called ``name`` as `Estimator.__getstate__` would write it."""
    if "_result" in old:
        state, parts = (_sequence_state if name == "SwitchingDynamics" else _row_state)(vars(old["_result"]))
    elif "_scaling" in old:
        side = vars(old["_side"]) if "_side" in old else {}
        state = _early_state(name, old["_fitted_options"], vars(old["_scaling"]), side, old)
        parts = {"model": old["model_"], "guide": old["guide_"], "fillers": old.get("_fillers")}
    else:
        return {**pickled_options(old), "_saved_fit": None}
    dropped = {"_result", "_fitted_options", "model_", "guide_", "spec_", "layout_", "segmenter_"}
    dropped |= _REPLACED if "_scaling" in old else set()
    options = old["_fitted_options"]
    tensors = dict(pair for part, module in parts.items() for pair in _tensors(module, f"{part}."))
    return {
        **pickled_options({key: value for key, value in old.items() if key not in dropped}),
        "_saved_fit": {"format": 3, "options": pickled_options(options), "state": state, "tensors": tensors},
    }


def _tensors(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The ``state_dict`` of a pickled module, which may be a stand-in."""
    if module is None:
        return
    if getattr(type(module), "get_extra_state", nn.Module.get_extra_state) is not nn.Module.get_extra_state:
        yield f"{prefix}_extra_state", module.get_extra_state()  # only a user's module has one
    fields = vars(module)
    for name, tensor in (fields["_parameters"] | fields["_buffers"]).items():
        if tensor is not None and name not in fields["_non_persistent_buffers_set"]:
            yield prefix + name, tensor.detach()
    for name, child in fields["_modules"].items():
        yield from _tensors(child, f"{prefix}{name}.")


def _child(module: Any, name: str) -> Any:
    return vars(module)["_modules"][name]


def _spec_state(spec: Any) -> dict[str, Any]:
    return {**vars(spec), **{part: vars(vars(spec)[part]) for part in ("scaling", "side")}}


def _row_state(result: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state of format 3, and the modules by the prefixes of their tensors, from a fit to rows of 581de3a."""
    signatures, fit = vars(result["signatures"]), vars(result["builtin"])
    mixing, parts = vars(signatures["mixing"]), {"model": fit["model"], "guide": fit["guide"]}
    state = {
        "spec": _spec_state(mixing["spec"]),
        "size": {
            **{name: mixing[name] for name in _SIZES},
            "unrolled": type(signatures["mixing"]).__name__.startswith("Unrolled"),
            "decoder": mixing["decoder"] if isinstance(mixing["decoder"], str) else None,
        },
        "signatures": list(map(_signature_state, signatures["members"], signatures["columns"])),
        "record": vars(fit["record"]),
        "refines": vars(fit["guide"])["refines"],
        "sensor_rank": None,
        "own": None,
    }
    if result["own"] is not None:
        own = vars(result["own"])
        state["own"] = {"arrays": own["arrays"], "history": vars(own["record"])["history"]}
        parts |= {"own.model": own["model"], "own.guide": own["guide"]}
    if result["sensed"] is not None:
        parts["sensors"] = _child(vars(result["sensed"])["model"], "sensors")
        state["sensor_rank"] = vars(parts["sensors"])["_buffers"]["loadings"].shape[1]
    return state, parts


def _signature_state(signature: Any, columns: Sequence[int]) -> dict[str, Any]:
    found = vars(vars(signature)["found"])
    count = 0 if found["directions"] is None else found["directions"].shape[1]
    blocks = [[j] for j in range(count)] if found["blocks"] is None else list(map(list, found["blocks"]))
    return {"blocks": blocks, "names": found["names"], "evidence": found["evidence"], "columns": columns}


def _sequence_state(fit: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `_row_state`, from a fit to sequences."""
    parts = {name: fit.get(name) for name in ("model", "guide", "fillers", "segmenter")}
    priors = [_child(parts[name], "prior") for name in ("model", "segmenter") if parts[name] is not None]
    transitions = [vars(_child(prior, "transitions")) for prior in priors]
    state = {
        "spec": _spec_state(fit["spec"]),
        **{name: vars(fit[name]) for name in ("record", "regimes", "layout")},
        "latent_dim": fit["latent_dim"],
        "forms": [
            {"stages": vars(prior)["stages"], **{name: each[name] for name in _FORM}}
            for prior, each in zip(priors, transitions, strict=True)
        ],
        "population": None if fit.get("population") is None else vars(fit["population"]),
    }
    return state, parts


def _early_state(name: str, options: Any, scaling: Any, side: Any, old: Mapping[str, Any]) -> dict[str, Any]:
    """In format 1 the sizes are always given, there are no side columns, and the guide refines no complete row."""
    columns = list(old["feature_names_in_"]) if "feature_names_in_" in old else None
    labels = {"env": old["environments_"]} if "environments_" in old else {}
    form = {"num_columns": old["n_features_in_"], "columns": columns, "side": side, "labels": labels}
    state = {
        "spec": {"title": name, "scaling": scaling, **form},
        "record": {new: old[key] for key, new in _RECORD.items() if key in old},
    }
    if name == "SwitchingDynamics":
        regimes = {
            "count": old["num_regimes_"],
            "evidence": old.get("num_regimes_evidence_"),
            "strengths": old["_strengths"],
        }
        return {**state, "regimes": regimes, "sequence": old["_sequence"]}
    dim, degree = (old[f"{size}_"] if f"{size}_" in old else options[size] for size in ("latent_dim", "degree"))
    evidence = {key.lstrip("_"): old[key] for key in _EVIDENCE if key in old}
    return {
        **state,
        "size": {"latent_dim": dim, "degree": degree, "evidence": old.get("size_evidence_")},
        "signatures": [{"blocks": [], "names": old.get("_names"), "evidence": evidence, "columns": range(dim)}],
        "refines": old.get("_refines", "gaps"),
        "own": None,
    }
