"""Checks, made before any training, on the options that estimators share."""

import os
from collections.abc import Mapping
from decimal import Decimal
from numbers import Integral
from typing import Any

import torch
from torch import nn

from pyrocrl.geometry.polynomial import num_monomials
from pyrocrl.io.options import check_choice, check_count, check_number, check_random_state, is_auto
from pyrocrl.models.likelihoods import COUNTS, LIKELIHOODS

MAX_MONOMIALS = 5000
MAX_LATENT_DIM = 512
MAX_DEGREE = 60  # the powers of a factor overflow beyond it


def check_options(options: Mapping[str, Any]) -> None:
    for name in ("latent_dim", "degree"):
        if not is_auto(options[name]):
            check_count(f"{name}, unless it is 'auto',", options[name])
    if not is_auto(nuisance_dim := options.get("nuisance_dim", 0)):
        check_count("nuisance_dim, unless it is 'auto',", nuisance_dim, minimum=0)
    check_choice("outliers", options.get("outliers", "auto"), ("auto", "keep"))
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
    if options.get("penalty_weight") is not None:
        check_number("penalty_weight", options["penalty_weight"])
    check_random_state(options["random_state"])
    check_choice("likelihood", options["likelihood"], LIKELIHOODS)
    check_choice("init", options["init"], ("geometric", "affine", "random"))
    if not isinstance(options["decoder"], nn.Module):
        check_choice("decoder, unless it is a torch module,", options["decoder"], ("auto", "polynomial", "mlp", "conv"))
    if not isinstance(options["encoder"], nn.Module | None):
        raise ValueError(f"encoder must be a torch module, or None for the built-in one, got {options['encoder']!r}.")
    dim, degree = (1 if is_auto(options[name]) else int(options[name]) for name in ("latent_dim", "degree"))
    if dim > MAX_LATENT_DIM:
        raise ValueError(f"latent_dim={dim:,} is above the limit of {MAX_LATENT_DIM}. Lower it.")
    if (terms := num_monomials(dim, degree)) > MAX_MONOMIALS and options["decoder"] in ("auto", "polynomial"):
        raise ValueError(
            f"latent_dim={dim} at degree={degree} needs {Decimal(terms):{',' if terms < 10**15 else '.1e'}} monomials, "
            f"and the limit is {MAX_MONOMIALS:,}. Lower one of them."
        )
    if degree > MAX_DEGREE:
        raise ValueError(f"degree={degree:,} is above the limit of {MAX_DEGREE}. Lower it, or use decoder='mlp'.")
    try:
        torch.zeros(
            1, device=options["device"]
        ).double().item()  # Newton steps and chains need float64, which mps lacks
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"device={options['device']!r} is not available here, or has no float64 ({error}). Use device='cpu'."
        ) from error
