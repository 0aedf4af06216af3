"""What surrounds any fit: its seed, its ranks and checkpoints, and its warnings."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import joblib
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import nn

from pyrocrl.inference import checkpoints, ranks
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.options import as_seed
from pyrocrl.notices import warn

# Options that may differ between ranks, and between a fit and its resumption.
_FREE = ("progress", "device", "n_jobs", "checkpoint")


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
