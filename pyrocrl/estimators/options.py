"""Checks, made before any training, on the options that all estimators share."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from torch import nn

from pyrocrl.geometry.polynomial import num_monomials
from pyrocrl.inference.starts.affine import principal_components
from pyrocrl.io.options import check_choice, check_count, check_number, check_random_state
from pyrocrl.io.stored import Observations, some_rows
from pyrocrl.models.likelihoods import LIKELIHOODS

MAX_MONOMIALS = 5000


def check_options(options: Mapping[str, Any]) -> None:
    for name in ("latent_dim", "degree", "num_restarts"):
        check_count(name, options[name])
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
    terms = num_monomials(options["latent_dim"], options["degree"])
    if terms > MAX_MONOMIALS and options["decoder"] == "polynomial":
        raise ValueError(
            f"latent_dim={options['latent_dim']} at degree={options['degree']} needs {terms:,} monomials, and the "
            f"limit is {MAX_MONOMIALS:,}. Lower one of them."
        )
    try:
        torch.zeros(1, device=options["device"]).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device={options['device']!r} is not available here ({error}). Use device='cpu'.") from error


def check_enough_data(x: Observations, latent_dim: int, degree: int) -> None:
    """Refuse standardised rows that are too few, or vary in too few directions, for this many factors."""
    needed = max(20, 2 * num_monomials(latent_dim, degree))
    if len(x) < needed:
        raise ValueError(
            f"X has too few rows: latent_dim={latent_dim} at degree={degree} needs at least {needed}, got {len(x)}. "
            "Add rows, or lower latent_dim or degree."
        )
    for count in (500, len(x) if isinstance(x, torch.Tensor) else 2000):
        rows = some_rows(x, count)
        # Beside one enormous row all the others would look flat.
        size = rows.norm(dim=1, keepdim=True)
        rank = len(principal_components(rows[size[:, 0] <= 1e3 * (1 + size.median())], latent_dim).scale)
        if rank == latent_dim:
            return
    remedy = f"Lower latent_dim to {rank} or less." if rank else "Every column is constant; check the input."
    raise ValueError(
        f"latent_dim={latent_dim} is above the rank of X, which varies in only {rank} directions. {remedy}"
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
