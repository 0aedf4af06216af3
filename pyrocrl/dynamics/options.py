"""Checks, made before any training, on the options for sequences and on whether the steps suffice."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from pyrocrl.dynamics.steps import positions
from pyrocrl.fitting.session import check_options
from pyrocrl.geometry.polynomial import num_monomials
from pyrocrl.io.arrays import listing
from pyrocrl.io.options import check_choice, check_count, check_number, check_value, is_auto
from pyrocrl.models.transitions import COVARIANCES

MAX_REGIME_TERMS = 1000


def least_lags(options: Mapping[str, Any]) -> int:
    return 1 if is_auto(options["lags"]) else options["lags"]


def check_switching_options(options: Mapping[str, Any]) -> None:
    dim = 1 if options["latent_dim"] is None or is_auto(options["latent_dim"]) else options["latent_dim"]
    check_count("latent_dim, unless it is None or 'auto',", dim)
    check_count("degree", options["degree"])
    check_options({**options, "latent_dim": dim})
    check_choice("init", options["init"], ("geometric", "random"))
    check_count("lags, unless it is 'auto',", least_lags(options), minimum=0)
    check_choice("dynamics", options["dynamics"], ("linear", "polynomial", "neural"))
    check_choice("covariance", options["covariance"], COVARIANCES)
    for name, check in (("num_regimes", check_count), ("shrinkage", check_number)):
        if not is_auto(options[name]):
            check(f"{name}, unless it is 'auto',", options[name])
    duration = options["expected_duration"]
    if duration is not None and check_value("expected_duration", duration) <= 1:
        raise ValueError(f"expected_duration is in steps and must be above 1, got {duration!r}.")
    defaults = {"decoder": "mlp", "encoder": None, "likelihood": "normal"}
    for name, default in defaults.items() if options["latent_dim"] is None else ():
        if options[name] != default and (name, options[name]) != ("likelihood", "student_t"):
            raise ValueError(f"{name}={options[name]!r:.60} needs a latent state. Set latent_dim, or leave {name} out.")


def check_switching_data(
    options: Mapping[str, Any], step_shape: tuple[int, ...], observed: torch.Tensor, lengths: torch.Tensor
) -> None:
    """Refuse sequences that are too short, or too wide, for the regimes asked for."""
    if len(step_shape) > 1 and options["latent_dim"] is None:
        raise ValueError(f"The steps are images of size {step_shape}. Set latent_dim, and decoder='conv'.")
    lags, dim = least_lags(options), options["latent_dim"] or step_shape[0]
    terms = num_monomials(lags * dim, options["degree"] if options["dynamics"] == "polynomial" else 1)
    if max(terms, dim) > MAX_REGIME_TERMS:
        raise ValueError(
            f"A regime of {dim} variables with lags={lags} needs {max(terms, dim):,} terms, and the limit is "
            f"{MAX_REGIME_TERMS:,}. Set a small latent_dim, or lower lags or degree."
        )
    num_regimes = 1 if isinstance(options["num_regimes"], str) else options["num_regimes"]
    count, needed = int((observed.any(1) & (positions(lengths) >= lags)).sum()), max(20, 2 * terms, 5 * num_regimes)
    if count < needed:
        raise ValueError(
            f"sequences have too few steps: {count} beyond their lags, where {num_regimes} regimes of {terms} terms "
            f"need at least {needed}. Add steps, or lower num_regimes, lags or degree."
        )


def check_known(options: Mapping[str, Any], names: Sequence[Hashable] | None, has_domain: bool) -> None:
    """``names`` are the distinct labels, if any were given."""
    if names is not None and not names:
        raise ValueError("labels is missing at every step. Label a stretch of some regimes, or leave labels out.")
    if names and not is_auto(count := options["num_regimes"]) and len(names) > count:
        raise ValueError(
            f"labels has {len(names)} values, {listing(list(names))}, but num_regimes={count}. Raise it, or put None "
            "at the steps whose regime is unknown."
        )
    if has_domain and options["latent_dim"] is not None:
        raise ValueError(
            "domain calibrates the columns that follow the regimes, so it needs latent_dim=None. Leave one out."
        )
