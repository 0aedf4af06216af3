"""Rows in memory, and the batches drawn from them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyrocrl.io.stored import Observations, StoredRows, read

_MIN_ROWS_EACH = 16


class Rows:
    """Named tensors that share their first axis: ``x``, and whatever else the model is given for each row."""

    def __init__(self, **tensors: Observations) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return Rows(**{name: tensor[index] for name, tensor in self.tensors.items()})

    @property
    def x(self) -> Observations:
        return self.tensors["x"]

    @property
    def env(self) -> Tensor:
        return read(self.tensors["env"])

    @property
    def code(self) -> Tensor:
        """The encoder's output for each row."""
        return read(self.tensors["code"])

    def having(self, **changes: Observations | None) -> "Rows":
        """The same rows with tensors added, replaced or, where ``None`` is given, removed."""
        return Rows(**{name: tensor for name, tensor in {**self.tensors, **changes}.items() if tensor is not None})

    def read(self) -> dict[str, Tensor]:
        return {name: read(tensor) for name, tensor in self.tensors.items()}

    def to(self, device: torch.device) -> "Rows":
        return Rows(**{name: tensor.to(device) for name, tensor in self.tensors.items()})

    def hold_out(self, share: float = 0.1, limit: int = 2048) -> Tensor:
        """Choose validation rows at random from every environment, as a mask."""
        held, share = torch.zeros(len(self), dtype=torch.bool), min(share, limit / len(self))
        for group in self._groups():
            count = max(2, int(share * len(group)), min(_MIN_ROWS_EACH, len(group) // 10))
            held[group[torch.randperm(len(group))[:count]]] = True
        return held

    def batches(self, batch_size: int) -> Iterator["Rows"]:
        """Yield shuffled batches without end, stratified by environment.

        Support penalties depend on the row count, so every batch has the same number from each environment: its
        share, but no fewer than a penalty can use.
        """
        groups = self._groups()
        if isinstance(self.x, StoredRows) and len(groups) * _MIN_ROWS_EACH > batch_size:
            groups = [torch.arange(len(self))]  # images cost too much to give every environment its minimum
        least = _MIN_ROWS_EACH if len(groups) > 1 else 1
        streams = [_cycle(group, min(len(group), max(least, batch_size * len(group) // len(self)))) for group in groups]
        while True:
            yield self[torch.cat([next(stream) for stream in streams])]

    def _groups(self) -> list[Tensor]:
        if "env" not in self.tensors:
            return [torch.arange(len(self))]
        env = self.env.cpu()
        return [group for group in env.argsort(stable=True).split(env.bincount().tolist()) if len(group)]


def _cycle(positions: Tensor, size: int) -> Iterator[Tensor]:
    while True:
        shuffled = positions[torch.randperm(len(positions))]
        yield from shuffled[: len(shuffled) // size * size].split(size)
