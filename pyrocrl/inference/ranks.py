"""Several processes under ``torchrun``. Outside it there is one rank, and nothing here does anything."""

import atexit
import os
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn


def rank() -> int:
    return distributed.get_rank() if world_size() > 1 else 0


def leads() -> bool:
    """Whether this is the process that prints and writes. It is known before the group is formed."""
    return rank() == 0 and ("TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("RANK", 0)) == 0)


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def join(device: str) -> None:
    """Form the process group, if ``torchrun`` started this process and the script has not formed one."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2 or world_size() > 1:
        return
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    atexit.register(_leave)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
    # gloo's threads need the interpreter to free their last tensors, and abort the process if it has begun to exit.
    time.sleep(0.2)


def gather(value: Any) -> list[Any]:
    """Every rank's ``value``, by rank."""
    values = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value, _group(torch.device("cpu")))
    return values


def mean(terms: dict[str, float]) -> dict[str, float]:
    """Each term's mean over the ranks."""
    every = gather(terms)
    return {name: sum(each.get(name, 0.0) for each in every) / len(every) for name in terms}


def synchronize(module: nn.Module) -> None:
    """Give every rank the first's weights and buffers."""
    for tensor in module.state_dict().values() if world_size() > 1 else ():
        distributed.broadcast(received := tensor.contiguous(), 0, _group(tensor.device))
        tensor.copy_(received)


def average_gradients(loss: Tensor, parameters: Sequence[nn.Parameter]) -> float:
    """Return the ranks' mean loss. It travels with the gradients in one message, since each makes the ranks wait."""
    if world_size() == 1:
        return loss.item()
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    parts = [loss.detach().clone(), *(cast(Tensor, parameter.grad) for parameter in parameters)]
    message = torch.cat([part.flatten() for part in parts])
    distributed.all_reduce(message, group=_group(message.device))
    for part, total in zip(parts, message.div_(world_size()).split([part.numel() for part in parts]), strict=True):
        part.copy_(total.view(part.shape))
    return parts[0].item()


def _group(device: torch.device) -> Any:
    """A caller's NCCL group carries nothing that is on the CPU, as warm starts are, so that gets a group of its own."""
    served = device.type != "cpu" or "cpu" in distributed.get_backend_config()
    return None if served else _gloo_beside(distributed.group.WORLD)


@cache
def _gloo_beside(world: Any) -> Any:
    return distributed.new_group(backend="gloo")
