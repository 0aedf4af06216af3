"""The one training loop."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import pyro
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from pyrocrl.inference.batches import Rows
from pyrocrl.inference.isolation import seeded

_MAX_DIVERGENCES = 3
_DECAY = 0.3


class DivergenceError(RuntimeError):
    """Training kept producing values that are not finite."""


@dataclass(frozen=True)
class Schedule:
    """How long to train.

    Every ``check_every`` steps the loss is measured on held-out rows. After ``patience`` checks in a row that gain
    less than ``tolerance``, the learning rates fall; when that has happened ``num_decays`` times, training stops.
    """

    max_steps: int = 3000
    batch_size: int = 512
    check_every: int = 25
    patience: int = 2
    num_decays: int = 2
    tolerance: float = 0.05


@dataclass
class Run:
    """What a training run did. ``status`` is "converged", "max_steps" or "interrupted"."""

    best_loss: float = math.inf
    status: str = "max_steps"
    history: list[dict[str, float]] = field(default_factory=list)

    def raise_if_interrupted(self) -> None:
        """Pass a Ctrl-C on, from a run whose result is of no use alone."""
        if self.status == "interrupted":
            raise KeyboardInterrupt


def train(
    objective: nn.Module,
    rates: Sequence[tuple[Sequence[nn.Parameter], float]],
    training: Rows,
    validation: Rows,
    schedule: Schedule,
    progress: str | None = None,
) -> Run:
    """Minimise an objective with Adam, and leave it holding the weights with the best held-out loss.

    That is so however training ends, Ctrl-C included. A loss that is not finite rolls back to those weights and lowers
    the learning rates; if it keeps happening, `DivergenceError` is raised.

    Parameters
    ----------
    objective
        Called with a batch's tensors as keywords, it returns named scalars, ``"loss"`` among them.
    rates
        Groups of parameters, each with its learning rate.
    progress
        The title of a progress bar, or ``None`` for no bar.
    """
    groups = [{"params": [p for p in group if p.requires_grad], "lr": rate} for group, rate in rates]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    batches = training.batches(schedule.batch_size)
    run, best_state = Run(), deepcopy(objective.state_dict())
    reference, stalls, decays, divergences = math.inf, 0, 0, 0
    step, terms = 0, dict[str, float]()
    try:
        with tqdm(total=schedule.max_steps, desc=progress, disable=progress is None, leave=False) as bar:
            while True:
                # Pyro's checks cost a fifth of a step, and what they catch shows on the first pass.
                with pyro.validation_enabled(step == 0):
                    held_out = evaluate(objective, validation)
                broken = [name for name, value in {**terms, **held_out}.items() if not math.isfinite(value)]
                if broken:
                    divergences += 1
                    if step == 0 or divergences >= _MAX_DIVERGENCES:
                        raise DivergenceError(_explain(step, broken))
                    objective.load_state_dict(best_state)
                    optimizer.state.clear()
                    _lower_rates(optimizer)
                else:
                    loss = held_out["loss"]
                    run.history.append({"step": step, **held_out, "training_loss": terms.get("loss", math.nan)})
                    if loss < run.best_loss:
                        run.best_loss, best_state = loss, deepcopy(objective.state_dict())
                    reference, stalls = (loss, 0) if loss < reference - schedule.tolerance else (reference, stalls + 1)
                    if stalls >= schedule.patience:
                        if decays == schedule.num_decays:
                            run.status = "converged"
                            break
                        stalls, decays = 0, decays + 1
                        _lower_rates(optimizer)
                    bar.set_postfix(loss=f"{run.best_loss:.3f}", refresh=False)
                if step >= schedule.max_steps:
                    break
                count = min(schedule.check_every, schedule.max_steps - step)
                terms = _descend(objective, optimizer, [next(batches) for _ in range(count)])
                step += count
                bar.update(count)
    except KeyboardInterrupt:
        run.status = "interrupted"
    finally:
        objective.load_state_dict(best_state)
        objective.zero_grad()
        objective.eval()
    return run


@torch.no_grad()
def evaluate(objective: nn.Module, rows: Rows, seed: int = 0) -> dict[str, float]:
    """Measure an objective's terms with fixed random draws, so that two measurements differ only by the weights."""
    objective.eval()
    with seeded(seed):
        return {name: float(value) for name, value in objective(**rows.read()).items()}


def _descend(objective: nn.Module, optimizer: torch.optim.Optimizer, batches: Sequence[Rows]) -> dict[str, float]:
    """Take a step on each batch. Return the mean loss, or the terms of the first loss that is not finite."""
    objective.train()
    total = 0.0
    with pyro.validation_enabled(False), torch.enable_grad():
        for batch in batches:
            terms: dict[str, Tensor] = objective(**batch.read())
            total += terms["loss"].item()
            if not math.isfinite(total):
                return {f"training {name}": value.item() for name, value in terms.items()}
            optimizer.zero_grad()
            terms["loss"].backward()
            optimizer.step()
    return {"loss": total / len(batches)}


def _lower_rates(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= _DECAY


def _explain(step: int, broken: Sequence[str]) -> str:
    when = "at the starting weights" if step == 0 else f"by step {step}, even with lower learning rates"
    return (
        f"Training diverged {when}: {', '.join(broken)} not finite. Extreme rows, a high degree or a decoder that "
        "overflows can cause this. Try likelihood='student_t', a lower degree or penalty_weight, or check that a "
        "custom decoder returns finite values."
    )
