"""What surrounds any fit: the checks on its options, its seed, its ranks and checkpoints, and its warnings."""

import os
from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Integral
from typing import Any, NamedTuple

import joblib
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import nn

from pyrocrl.geometry.polynomial import num_monomials
from pyrocrl.inference import checkpoints, ranks
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.options import as_seed, check_choice, check_count, check_number, check_random_state, is_auto
from pyrocrl.models.likelihoods import COUNTS, LIKELIHOODS
from pyrocrl.notices import warn

# Options that may differ between ranks, and between a fit and its resumption.
_FREE = ("progress", "device", "n_jobs", "checkpoint")
MAX_MONOMIALS = 5000
MAX_LATENT_DIM = 512
MAX_DEGREE = 60  # the powers of a factor overflow beyond it


class Outcome(NamedTuple):
    """What was ``fitted``, the ``status`` of its last training run, and what the user should be warned of."""

    fitted: Any
    status: str
    findings: list[str]

    def warn(self, max_steps: int) -> None:
        for finding in self.findings:
            warn(finding)
        if self.status == "interrupted":
            warn("Training was interrupted. The best model so far is kept.", ConvergenceWarning)
        elif self.status == "max_steps" and max_steps > 0:
            message = f"Training reached max_steps={max_steps} before the held-out loss was flat. Raise it to go on."
            warn(message, ConvergenceWarning)


def run_fit(options: Mapping[str, Any], fingerprint: str, job: Callable[[], Outcome]) -> Outcome:
    """Run ``job`` on the data with this ``fingerprint``."""
    ranks.join(options["device"])
    seed = _agree(options, fingerprint)
    with isolated(seed), torch.enable_grad(), checkpoints.kept_in(options["checkpoint"], "run"):
        outcome = job()
    if outcome.status != "interrupted":
        checkpoints.clear(options["checkpoint"])
    return outcome


def _described(value: Any) -> Any:
    """Text that is the same in every process. An object's own may show its address, or be cut short."""
    if isinstance(value, list) and all(hasattr(each, "get_params") for each in value):
        return [(type(each).__name__, repr(each.get_params())) for each in value]
    is_generator = hasattr(value, "standard_normal")
    return str(value) if isinstance(value, nn.Module) else type(value).__name__ if is_generator else repr(value)


def _agree(options: Mapping[str, Any], fingerprint: str) -> int:
    """Return the one seed of all ranks, which is that of the checkpoint if there is one."""
    fixed = {name: _described(value) for name, value in options.items() if name not in _FREE}
    identity, seed = joblib.hash([fingerprint, fixed, ranks.world_size()]), as_seed(options["random_state"])
    claimed: int | ValueError = seed
    try:
        claimed = checkpoints.claim(options["checkpoint"], identity, seed) if ranks.rank() == 0 else seed
    except ValueError as error:  # the other ranks must hear of it, or they would wait
        claimed = error
    identities, (claimed, *_) = zip(*ranks.gather((identity, claimed)), strict=True)
    if len(set(identities)) > 1:
        raise ValueError(
            "The ranks were given different data or options. Give every rank all the rows and the same random_state; "
            "fit divides the batches among them."
        )
    if isinstance(claimed, ValueError):
        raise claimed
    return claimed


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
