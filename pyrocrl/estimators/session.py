"""What surrounds any fit: its seed, its ranks and checkpoints, the handing over of the result, and its warnings."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import joblib
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import nn

from pyrocrl.estimators.estimator import Estimator
from pyrocrl.inference import checkpoints, ranks
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.options import as_seed

# Options that may differ between ranks, and between a fit and its resumption.
_FREE = ("progress", "device", "n_jobs", "checkpoint")


class Outcome(NamedTuple):
    """A fitted draft, the ``status`` of its last training run, and what the user should be warned of."""

    fitted: Estimator
    status: str
    findings: list[str]


def conduct(estimator: Estimator, fingerprint: str, job: Callable[[], Outcome], stacklevel: int) -> None:
    """Run ``job`` on the data with this ``fingerprint``. Only if it succeeds does ``estimator`` change."""
    options = estimator.get_params(deep=False)
    ranks.join(options["device"])
    seed = _agree(options, fingerprint)
    with isolated(seed), torch.enable_grad(), checkpoints.kept_in(options["checkpoint"], "run"):
        fitted, status, findings = job()
    for name in [name for name in vars(estimator) if name.endswith("_")]:
        delattr(estimator, name)
    estimator.__dict__.update(vars(fitted), **options)
    if status != "interrupted":
        checkpoints.clear(options["checkpoint"])
    for finding in findings:
        warnings.warn(finding, stacklevel=stacklevel)
    if status == "interrupted":
        warnings.warn("Training was interrupted. The best model so far is kept.", ConvergenceWarning, stacklevel)
    elif status == "max_steps" and (steps := options["max_steps"]) > 0:
        message = f"Training reached max_steps={steps} before the held-out loss was flat. Raise it to go on."
        warnings.warn(message, ConvergenceWarning, stacklevel)


def _agree(options: dict, fingerprint: str) -> int:
    """Return the one seed of all ranks, which is that of the checkpoint if there is one."""
    fixed = {name: repr(value) for name, value in options.items() if name not in _FREE}
    for name in ("decoder", "encoder", "random_state"):  # these show their address, or nothing of their state
        if not isinstance(options[name], str | int | None):
            fixed[name] = str(options[name]) if isinstance(options[name], nn.Module) else type(options[name]).__name__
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
