"""Rows in memory, and the batches drawn from them."""

from collections.abc import Iterator

import torch
from torch import Tensor


class Rows:
    """Named tensors that share their first axis: ``x``, and whatever else the model is given for each row."""

    def __init__(self, **tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return Rows(**{name: tensor[index] for name, tensor in self.tensors.items()})

    @property
    def x(self) -> Tensor:
        return self.tensors["x"]

    def to(self, device: torch.device) -> "Rows":
        return Rows(**{name: tensor.to(device) for name, tensor in self.tensors.items()})

    def subsample(self, size: int) -> "Rows":
        return self[torch.randperm(len(self))[:size]]

    def hold_out(self, share: float = 0.1, limit: int = 2048) -> Tensor:
        """Choose validation rows at random, as a mask."""
        return torch.randperm(len(self)) < max(2, min(int(share * len(self)), limit))

    def batches(self, batch_size: int) -> Iterator["Rows"]:
        """Yield shuffled batches without end. All have one size, since support penalties depend on it."""
        size = min(batch_size, len(self))
        while True:
            order = torch.randperm(len(self))
            for start in range(0, len(self) - size + 1, size):
                yield self[order[start : start + size]]
