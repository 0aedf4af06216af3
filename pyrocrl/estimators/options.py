"""Checks, made before any training, on the options of estimators and on whether the data suffice."""

import os
from collections.abc import Mapping
from decimal import Decimal
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from torch import nn

from pyrocrl.dynamics.steps import positions
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.polynomial import num_monomials
from pyrocrl.io.memory import check_memory
from pyrocrl.io.options import check_choice, check_count, check_number, check_random_state, check_value
from pyrocrl.io.stored import Observations, some_rows
from pyrocrl.models.likelihoods import COUNTS, LIKELIHOODS
from pyrocrl.models.transitions import COVARIANCES

MAX_MONOMIALS = 5000
MAX_LATENT_DIM = 512
MAX_REGIME_TERMS = 1000


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def check_options(options: Mapping[str, Any]) -> None:
    for name in ("latent_dim", "degree"):
        if not is_auto(options[name]):
            check_count(f"{name}, unless it is 'auto',", options[name])
    check_count("num_restarts", options["num_restarts"])
    if options["n_jobs"] is not None and (options["n_jobs"] == 0 or not isinstance(options["n_jobs"], Integral)):
        raise ValueError(f"n_jobs must be a number of processes, -1 for all cores, or None, got {options['n_jobs']!r}.")
    if not isinstance(options["checkpoint"], str | os.PathLike | None):
        raise ValueError(f"checkpoint must be the path of a folder, or None, got {options['checkpoint']!r}.")
    if options.get("size_factors") is not None and options["likelihood"] not in COUNTS:
        raise ValueError("size_factors are for counts. Set likelihood='negative_binomial' or 'poisson'.")
    check_count("max_steps", options["max_steps"], minimum=0)
    if options["batch_size"] is not None:
        check_count("batch_size", options["batch_size"], minimum=2)
    check_number("penalty_weight", options.get("penalty_weight", 0))
    check_random_state(options["random_state"])
    check_choice("likelihood", options["likelihood"], LIKELIHOODS)
    check_choice("init", options["init"], ("geometric", "affine", "random"))
    if not isinstance(options["decoder"], nn.Module):
        check_choice("decoder, unless it is a torch module,", options["decoder"], ("polynomial", "mlp", "conv"))
    if not isinstance(options["encoder"], nn.Module | None):
        raise ValueError(f"encoder must be a torch module, or None for the built-in one, got {options['encoder']!r}.")
    dim, degree = (1 if is_auto(options[name]) else int(options[name]) for name in ("latent_dim", "degree"))
    if dim > MAX_LATENT_DIM:
        raise ValueError(f"latent_dim={dim:,} is above the limit of {MAX_LATENT_DIM}. Lower it.")
    if (terms := num_monomials(dim, degree)) > MAX_MONOMIALS and options["decoder"] == "polynomial":
        raise ValueError(
            f"latent_dim={dim} at degree={degree} needs {Decimal(terms):{',' if terms < 10**15 else '.1e'}} monomials, "
            f"and the limit is {MAX_MONOMIALS:,}. Lower one of them."
        )
    try:
        torch.zeros(1, device=options["device"]).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device={options['device']!r} is not available here ({error}). Use device='cpu'.") from error


def check_switching_options(options: Mapping[str, Any]) -> None:
    dim = 1 if options["latent_dim"] is None else options["latent_dim"]
    check_count("latent_dim, unless it is None,", dim)
    check_count("degree", options["degree"])
    check_choice("likelihood", options["likelihood"], [name for name in LIKELIHOODS if name not in COUNTS])
    check_options({**options, "latent_dim": dim})
    check_choice("init", options["init"], ("geometric", "random"))
    check_count("lags", options["lags"], minimum=0)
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
        if options[name] != default:
            raise ValueError(f"{name}={options[name]!r:.60} needs a latent state. Set latent_dim, or leave {name} out.")


def check_switching_data(
    options: Mapping[str, Any], step_shape: tuple[int, ...], observed: torch.Tensor, lengths: torch.Tensor
) -> None:
    """Refuse sequences that are too short, or too wide, for the regimes asked for."""
    if len(step_shape) > 1 and options["latent_dim"] is None:
        raise ValueError(f"The steps are images of size {step_shape}. Set latent_dim, and decoder='conv'.")
    lags, dim = options["lags"], options["latent_dim"] or step_shape[0]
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


def check_enough_data(x: Observations, latent_dim: int, degree: int) -> None:
    """Refuse standardised rows that are too few, or vary in too few directions, for this many factors."""
    needed = max(10, 2 * num_monomials(latent_dim, degree))
    if len(x) < needed:
        raise ValueError(
            f"X has too few rows: latent_dim={latent_dim} at degree={degree} needs at least {needed}, got {len(x)} "
            f"(n_samples={len(x)}). Add rows, or lower latent_dim or degree."
        )
    # Training holds each weight five times over, and a batch's covariances and activations about twenty times.
    numbers = 5 * x.shape[-1] * (3 * num_monomials(latent_dim, degree) + 256) + 20 * 512 * (latent_dim**2 + x.shape[-1])
    what = f"A fit of {x.shape[-1]:,} columns with latent_dim={latent_dim} at degree={degree}"
    check_memory(4 * numbers, what, "Select columns, or lower latent_dim or degree.")
    for count in (500, len(x) if isinstance(x, torch.Tensor) else 2000):
        rows = some_rows(x, count).nan_to_num()
        # Beside one enormous row all the others would look flat.
        size = rows.norm(dim=1, keepdim=True)
        rank = len(principal_components(rows[size[:, 0] <= 1e3 * (1 + size.median())], latent_dim).scale)
        if rank == latent_dim:
            return
    remedy = f"Lower latent_dim to {rank} or less." if rank else "Every column is constant; check the input."
    raise ValueError(
        f"latent_dim={latent_dim} is above the rank of X, which varies in only {rank} directions "
        f"(n_features={x.shape[-1]}). {remedy}"
    )


def check_block_size(name: str, value: Any, latent_dim: int, init: str, minimum: int = 1) -> int:
    """Return the size of a block, or 0 while it is "auto" and undecided."""
    if isinstance(value, str):
        check_choice(f"{name}, unless it is a number,", value, ("auto",))
        if init == "random":
            raise ValueError(f"{name}='auto' is decided in the warm start, which init='random' skips. Give a number.")
        return 0
    check_count(name, value, minimum)
    if value >= latent_dim:
        raise ValueError(
            f"{name}={value} must be below latent_dim={latent_dim}, which also counts the factors that change. "
            f"Lower {name} or raise latent_dim."
        )
    return int(value)


def block_evidence(index: str, values: torch.Tensor, measure: str, verdict: str, limit: float) -> pd.DataFrame:
    """Tabulate, for each size of block, the worst of its directions' ``values`` and if that is within ``limit``."""
    worst = values.cummax(0).values.double().numpy()
    return pd.DataFrame({measure: worst, verdict: worst <= limit}, pd.RangeIndex(1, len(worst) + 1, name=index))
