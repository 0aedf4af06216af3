"""Model files of formats 1 and 2, and the pickles of those releases, in today's terms."""

import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

# A pickle names each class by the module that held it then.
_MOVED = {
    "causal": "signatures.interventions",
    "causal.effects": "signatures.interventions.effects",
    "estimators.networks": "mixing.networks",
    "estimators.regime_queries": "dynamics.forecast",
    "inference.batches": "io.rows",
    "inference.regimes": "dynamics",
    "inference.regimes.gaps": "dynamics.gaps",
}
sys.modules.update({f"pyrocrl.{old}": import_module(f"pyrocrl.{new}") for old, new in _MOVED.items()})
# This part of a pickled SwitchingDynamics is read and dropped, since the estimator's programs hold its weights too.
sys.modules["pyrocrl.estimators.step_coder"] = ModuleType("pyrocrl.estimators.step_coder")
vars(sys.modules["pyrocrl.estimators.step_coder"])["StepCoder"] = type("StepCoder", (), {})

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


def from_file(metadata: dict[str, Any]) -> dict[str, Any]:
    if metadata["format"] >= 3:
        return metadata
    name = metadata["estimator"]
    state = _state(name, metadata["options"], metadata["scaling"], metadata.get("side", {}), metadata["attributes"])
    return {**metadata, "class": {"module": "pyrocrl", "name": name}, "state": state, "extra": {}}


def from_pickle(name: str, old: dict[str, Any]) -> tuple[dict[str, Any], tuple[Any, Any, Any] | None]:
    """Return what still belongs on the estimator and, for an old fitted one, its options, state and weights."""
    if "_scaling" not in old:
        return old, None
    parts = {
        "model": old["model_"],
        "guide": old["guide_"],
        **({"fillers": old["_fillers"]} if "_fillers" in old else {}),
    }
    options, side = old["_fitted_options"], vars(old["_side"]) if "_side" in old else {}
    state = _state(name, options, vars(old["_scaling"]), side, old)
    kept = {key: value for key, value in old.items() if key not in _REPLACED}
    return kept, (options, state, nn.ModuleDict(parts).state_dict())


def _state(name: str, options: Any, scaling: Any, side: Any, old: Mapping[str, Any]) -> dict[str, Any]:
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
