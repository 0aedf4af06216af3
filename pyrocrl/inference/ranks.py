"""Several processes under ``torchrun``. Outside it there is one rank, and nothing here does anything."""

import atexit
import os
from functools import cache
from typing import Any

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
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def gather(value: Any) -> list[Any]:
    """Every rank's ``value``, by rank."""
    values = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value, _group(torch.device("cpu")))
    return values


def mean(value: Tensor) -> float:
    """The mean of a scalar over the ranks."""
    if world_size() > 1:
        distributed.all_reduce(value := value.detach().clone(), group=_group(value.device))
    return value.item() / world_size()


def replicated(objective: nn.Module) -> nn.Module:
    """The objective with rank 0's weights, and with its gradients averaged over the ranks."""
    if world_size() == 1:
        return objective
    group = _group(next(objective.parameters()).device)
    return nn.parallel.DistributedDataParallel(objective, process_group=group, find_unused_parameters=True)


def _group(device: torch.device) -> Any:
    """A caller's NCCL group carries nothing that is on the CPU, as warm starts are, so that gets a group of its own."""
    served = device.type != "cpu" or "cpu" in distributed.get_backend_config()
    return None if served else _gloo_beside(distributed.group.WORLD)


@cache
def _gloo_beside(world: Any) -> Any:
    return distributed.new_group(backend="gloo")
