"""The one training loop, and the options that steer it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from pyrocrl import budgets
from pyrocrl.inference import ranks
from pyrocrl.inference.checkpoints import Folder, Slot, freeze
from pyrocrl.inference.isolation import seeded
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.io.rows import Rows

Weights = dict[str, Tensor]

_MAX_DIVERGENCES = 3
_DECAY = 0.3
# Held-out loss cannot judge the spread of a global latent, whose whole effect on it is about 1 / rows. So a spread
# that changes by this share counts as a gain, and later weights are preferred if they lose fewer nats than this.
_SPREAD_STEP = 0.03
_SLACK = 0.05
# Longer steps than this many ranks take might diverge, so further ranks only make them less noisy.
_MAX_PACE = 4
# Ranks that share the steps divide the held-out rows too, if each then has this many.
_MIN_SHARE = 64


@dataclass(frozen=True)
class FitOptions:
    """The estimators' options of these names, with ``batch_size`` decided. ``title`` heads a progress bar."""

    title: str
    batch_size: int
    init: str
    num_restarts: int
    max_steps: int
    device: str
    n_jobs: int | None
    checkpoint: Folder
    progress: bool

    @classmethod
    def of(cls, options: Mapping[str, Any], **decided: Any) -> "FitOptions":
        return cls(**{each.name: {**options, **decided}[each.name] for each in fields(cls)})

    @property
    def bar(self) -> str | None:
        return self.title if self.progress else None


class DivergenceError(RuntimeError):
    """Training kept producing values that are not finite."""


@dataclass(frozen=True)
class Schedule:
    """How long to train. The learning rates fall each time that the held-out loss stalls.

    Parameters
    ----------
    max_steps, batch_size
        The most gradient steps to take, and the rows in each, as `Rows.batches` shares them out.
    check_every
        The steps between measurements of the loss on held-out rows.
    patience
        The rates fall after this many checks in a row without a gain.
    num_decays
        How often they may fall. The next stall ends training.
    tolerance
        The least drop in the loss that counts as a gain. So does a global latent whose posterior spread is still
        changing. With ``math.inf`` nothing does, and the rates fall every ``patience * check_every`` steps.
    warm
        Whether the weights start as a fit. Training then ends at the first check if that finds the loss neither lower
        by ``tolerance`` nor higher by a quarter of it, for lower rates could only add less.

    Examples
    --------
    >>> crl.inference.Schedule(max_steps=500, patience=4).batch_size
    512
    """

    max_steps: int = 3000
    batch_size: int = 512
    check_every: int = 25
    patience: int = 2
    num_decays: int = 2
    tolerance: float = 0.05
    warm: bool = False


@dataclass
class Run:
    """What a training run did.

    ``status`` is "converged", "max_steps" or "interrupted", and ``kept_step`` is the step whose weights were kept.
    """

    best_loss: float = math.inf
    status: str = "max_steps"
    history: list[dict[str, float]] = field(default_factory=list)
    kept_step: int = 0

    def raise_if_interrupted(self) -> None:
        """Pass a Ctrl-C on, from a run whose result is of no use alone."""
        if self.status == "interrupted":
            raise KeyboardInterrupt


@dataclass
class _Progress:
    """With the weights and the optimiser's moments, all that a run needs to go on from a check."""

    run: Run = field(default_factory=Run)
    step: int = 0
    reference: float = math.inf
    stalls: int = 0
    decays: int = 0
    divergences: int = 0
    done: bool = False
    entropy_ranges: list[list[float]] = field(default_factory=list)


def train(
    objective: nn.Module,
    rates: Sequence[tuple[Sequence[nn.Parameter], float]],
    training: Rows,
    validation: Rows,
    schedule: Schedule,
    progress: str | None = None,
    *,
    device: str | None = None,
) -> Run:
    """Minimise an objective with Adam, and leave it holding the weights with the best held-out loss.

    That is so however training ends, Ctrl-C included. A loss that is not finite rolls back to those weights and lowers
    the learning rates; if it keeps happening, `DivergenceError` is raised. In a process group each rank draws batches
    of its own, and gradients are averaged. If batches are large, as those of images are, the ranks share the steps:
    one step of two ranks counts as two, and is longer by the root of two.

    A `PenalizedELBO` is told the number of training rows. If it has global latents, the weights kept are the latest
    whose held-out loss is near the best: within 0.05, or a finite ``tolerance`` if that is more.

    Parameters
    ----------
    objective
        Called with a batch's tensors as keywords, it returns named scalars, ``"loss"`` among them.
    rates
        Groups of parameters, each with its learning rate.
    progress
        The title of a progress bar, or ``None`` for no bar.
    device
        Where to train. The objective is then left on the CPU.
    """
    if device is not None:
        objective.to(device)
        training, validation = training.to(torch.device(device)), validation.to(torch.device(device))
    elbos = [module for module in objective.modules() if isinstance(module, PenalizedELBO)]
    for elbo in elbos:
        elbo.num_rows = len(training)
    slack = max(_SLACK, schedule.tolerance if math.isfinite(schedule.tolerance) else 0.0)
    large = min(schedule.batch_size, len(training)) * training.x.shape[1:].numel() >= budgets.CACHE_CELLS
    pace = min(ranks.world_size(), _MAX_PACE) if large else 1
    groups = [{"params": [p for p in group if p.requires_grad], "lr": rate * pace**0.5} for group, rate in rates]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    # Every draw follows from this seed and the step, so a resumed run repeats those of an unbroken one.
    seed, slot = int(torch.randint(2**31, ())) + 1_000_003 * ranks.rank(), Slot()
    state, best = _resume(slot, objective, optimizer)
    taken = state.step // schedule.check_every * math.ceil(schedule.check_every / pace)
    batches, run = training.batches(schedule.batch_size, torch.Generator().manual_seed(seed), taken), state.run
    if pace > 1 and len(validation) >= _MIN_SHARE * ranks.world_size():
        validation = validation[ranks.rank() :: ranks.world_size()]
    hidden = progress is None or ranks.rank() > 0
    try:
        with tqdm(total=schedule.max_steps, initial=state.step, desc=progress, disable=hidden, leave=False) as bar:
            while not state.done:
                count, terms = min(schedule.check_every, schedule.max_steps - state.step) if run.history else 0, {}
                if count:
                    with seeded(seed + 1 + state.step):
                        terms = _descend(objective, optimizer, [next(batches) for _ in range(0, count, pace)])
                    state.step += count
                ranks.synchronize(objective)
                # Pyro's checks cost a fifth of a step, and what they catch shows on the first pass.
                with pyro.validation_enabled(state.step == 0):
                    held_out = evaluate(objective, validation)
                held_out = ranks.mean(held_out)
                entropies = ranks.gather([each for elbo in elbos for each in elbo.entropies])[0]
                if broken := [name for name, value in {**terms, **held_out}.items() if not math.isfinite(value)]:
                    state.divergences += 1
                    if state.step == 0 or state.divergences >= _MAX_DIVERGENCES:
                        raise DivergenceError(_explain(state.step, broken))
                    objective.load_state_dict(best)
                    optimizer.state.clear()
                    _lower_rates(optimizer)
                else:
                    run.history.append({"step": state.step, **held_out, "training_loss": terms.get("loss", math.nan)})
                    if held_out["loss"] < run.best_loss + (slack if entropies else 0.0):
                        run.best_loss, run.kept_step = min(run.best_loss, held_out["loss"]), state.step
                        best = deepcopy(objective.state_dict())
                    _note_gain(state, held_out["loss"], entropies, schedule, optimizer)
                state.done = run.status == "converged" or state.step >= schedule.max_steps
                if slot.is_due(state.done):
                    _keep(slot, state, objective, best, optimizer)
                bar.set_postfix(loss=f"{run.best_loss:.3f}", refresh=False)
                bar.update(count)
    except KeyboardInterrupt:
        run.status = "interrupted"
        freeze()
    finally:
        objective.load_state_dict(best)
        objective.zero_grad()
        (objective if device is None else objective.cpu()).eval()
    return run


def _note_gain(
    state: _Progress, loss: float, entropies: Sequence[float], schedule: Schedule, optimizer: torch.optim.Optimizer
) -> None:
    gained = math.isinf(state.reference) or loss < state.reference - schedule.tolerance
    state.reference, state.stalls = (loss, 0) if gained else (state.reference, state.stalls + 1)
    if math.isfinite(schedule.tolerance) and _spread_moved(state, entropies):
        state.stalls = 0
    if state.stalls >= schedule.patience:
        idle = schedule.warm and len(state.run.history) == 2 and loss < state.reference + schedule.tolerance / 4
        if idle or state.decays == schedule.num_decays:
            state.run.status = "converged"
        state.stalls, state.decays = 0, state.decays + 1
        _lower_rates(optimizer)


def _spread_moved(state: _Progress, entropies: Sequence[float]) -> bool:
    """Whether some entropy has left the range that it has covered so far, which mere jitter soon stops doing."""
    state.entropy_ranges = state.entropy_ranges or [[entropy, entropy] for entropy in entropies]
    moved = False
    for covered, entropy in zip(state.entropy_ranges, entropies, strict=True):
        if not covered[0] - _SPREAD_STEP < entropy < covered[1] + _SPREAD_STEP:
            covered[:], moved = [min(covered[0], entropy), max(covered[1], entropy)], True
    return moved


def _keep(slot: Slot, state: _Progress, objective: nn.Module, best: Weights, optimizer: torch.optim.Optimizer) -> None:
    parts = {"now": objective.state_dict(), "best": best, **optimizer.state_dict()["state"]}
    tensors = {f"{part}/{name}": tensor for part, weights in parts.items() for name, tensor in weights.items()}
    slot.write({**asdict(state), "rates": [group["lr"] for group in optimizer.param_groups]}, tensors)


def _resume(slot: Slot, objective: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[_Progress, Weights]:
    """Restore what `_keep` wrote, if anything. Return the progress and the best weights."""
    if (kept := slot.read()) is None:
        return _Progress(), deepcopy(objective.state_dict())
    metadata, parts = kept[0], defaultdict[str, Weights](dict)
    for key, tensor in kept[1].items():
        part, name = key.split("/", 1)
        parts[part][name] = tensor
    del metadata["format"]
    objective.load_state_dict(parts.pop("now"))
    best, groups = parts.pop("best"), optimizer.state_dict()["param_groups"]
    groups = [{**group, "lr": rate} for group, rate in zip(groups, metadata.pop("rates"), strict=True)]
    optimizer.load_state_dict({"state": {int(index): part for index, part in parts.items()}, "param_groups": groups})
    return _Progress(**{**metadata, "run": Run(**metadata["run"])}), best


@torch.no_grad()
def evaluate(objective: nn.Module, rows: Rows, seed: int = 0) -> dict[str, float]:
    """Measure an objective's terms with fixed random draws, so that two measurements differ only by the weights."""
    objective.eval()
    with seeded(seed):
        return {name: float(value) for name, value in objective(**rows.read()).items()}


def _descend(objective: nn.Module, optimizer: torch.optim.Optimizer, batches: Sequence[Rows]) -> dict[str, float]:
    """Take a step on each batch. Return the mean loss, or the terms of the first loss that is not finite."""
    objective.train()
    total, parameters = 0.0, [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with pyro.validation_enabled(False), torch.enable_grad():
        for batch in batches:
            terms: dict[str, Tensor] = objective(**batch.read())
            optimizer.zero_grad()
            terms["loss"].backward(inputs=parameters or None)
            total += ranks.average_gradients(terms["loss"], parameters)
            if not math.isfinite(total):
                found = ranks.mean({name: value.item() for name, value in terms.items()})
                return {f"training {name}": value for name, value in found.items()}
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
