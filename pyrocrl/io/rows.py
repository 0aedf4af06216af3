"""Rows in memory, and the batches drawn from them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, repeat

import joblib
import torch
from torch import Tensor

from pyrocrl.io.labels import MANY_LABELS, MIN_LABEL_ROWS
from pyrocrl.io.stored import Observations, StoredRows, chunk_blocks, chunk_rows, one_view, read
from pyrocrl.progress import counted

CONDITIONS = ("dose", "parts")
_MIN_ROWS_EACH = 16
_FEW_MEASURED = 2000
_ROWS_A_TURN = 32
_ROWS_TO_DESCRIBE = 50


class Rows:
    """Named tensors that share their first axis: ``x``, and whatever else the model is given for each row.

    Parameters
    ----------
    **tensors
        ``x``, of shape ``(rows, ...)``, and any others, such as the integer label codes ``env``.

    Attributes
    ----------
    tensors
        All of them, by name.
    x, env, code
        The cells, the label codes and the encoder's output. One that was not passed raises `KeyError`.
    given
        The ``covariates`` and ``size``, by name, if they were passed.
    conditions
        Likewise the ``dose``, and the codes of the further ``parts`` of a combination that fit did not see.

    Examples
    --------
    >>> rows = crl.inference.Rows(x=torch.randn(100, 3), env=torch.arange(100) % 2)
    >>> next(rows.batches(40)).env.bincount().tolist()
    [20, 20]
    """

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
        return self.get("env")

    @property
    def code(self) -> Tensor:
        """The encoder's output for each row."""
        return self.get("code")

    @property
    def given(self) -> dict[str, Tensor]:
        """What the decoder and the encoder are told of each row, besides its cells."""
        return {name: self.get(name) for name in ("covariates", "size") if name in self.tensors}

    @property
    def conditions(self) -> dict[str, Tensor]:
        """What the prior is told of each row, besides its label."""
        return {name: self.get(name) for name in CONDITIONS if name in self.tensors}

    def get(self, name: str) -> Tensor:
        return read(self.tensors[name])

    def chunks(self, copies: int = 1) -> Iterator["Rows"]:
        """Consecutive parts, small enough to hold ``copies`` of each in memory."""
        return (self[rows] for rows in counted(chunk_blocks(self.x.shape, copies), "Passing over the rows"))

    def mapped(self, function: Callable[["Rows"], Tensor]) -> Tensor:
        """Apply ``function`` to the chunks. Filling one tensor keeps their results from fragmenting the heap."""
        result, start = torch.empty(0), 0
        for part in map(function, self.chunks()):
            result = result if start else part.new_empty(len(self), *part.shape[1:])
            result[start : start + len(part)], start = part, start + len(part)
        return result

    def flat(self) -> "Rows":
        """The rows in memory, each view being a row of its own. What a pair has only once is dropped."""
        if len(self.x.shape) == 2:
            return self.having(**self.read())
        return Rows(**{name: part.flatten(0, 1) for name, part in self.read().items() if self._has_views(name)})

    def view(self, index: int) -> "Rows":
        """One view of pairs. What a pair has only once stays as it is."""
        return self.having(
            **{name: one_view(part, index) for name, part in self.tensors.items() if self._has_views(name)}
        )

    def first_view(self) -> "Rows":
        return self if len(self.x.shape) == 2 else self.view(0)

    def some(self, count: int) -> Tensor:
        """The positions of about ``count`` random rows, in order. A small environment gets more than its share.

        The tiny ones are taken whole or not at all, since only their rows together say anything of them. For the
        same reason, of many small ones only some are taken. Rows with a measured factor are too precious to be left
        out.
        """
        groups, tiny = self._by_size(_MIN_ROWS_EACH)
        groups, crowd = self._without_crowd(groups, count)
        least = max(1, count // (3 * max(1, len(groups) + bool(crowd))))
        sizes = [max(count * len(group) // len(self), least) for group in groups]
        parts = [_pick(group, size) for group, size in zip(groups, sizes, strict=True)]
        if tiny:
            chosen = torch.randperm(len(tiny))[: -(-count * len(tiny) // len(self))]
            parts += [tiny[index] for index in chosen.tolist()]
        if crowd:
            turns = [_pick(crowd[index], _ROWS_A_TURN) for index in torch.randperm(len(crowd))[:count].tolist()]
            before = torch.tensor([0, *map(len, turns[:-1])]).cumsum(0)
            parts += turns[: int((before < count * sum(map(len, crowd)) / len(self)).sum())]
        return torch.cat([*parts, self._measured()]).unique()

    def missed_by(self, positions: Tensor) -> Tensor:
        """The positions of further rows, with which a sample has enough of every environment to describe it."""
        taken = torch.zeros(len(self), dtype=torch.bool).index_fill(0, positions, True)
        rests = [(group[~taken[group]], _ROWS_TO_DESCRIBE - int(taken[group].sum())) for group in self._groups()]
        return torch.cat([positions[:0], *(_pick(rest, lack) for rest, lack in rests if lack > 0)]).sort().values

    def fingerprint(self) -> str:
        """A digest of the size and of evenly spaced rows, by which the same data are known again."""
        sample = self[:: max(1, len(self) // min(1000, chunk_rows(self.x.shape[1:].numel())))].read()
        return joblib.hash([len(self), {name: part.contiguous().numpy() for name, part in sample.items()}])

    def having(self, **changes: Observations | None) -> "Rows":
        """The same rows with tensors added, replaced or, where ``None`` is given, removed."""
        return Rows(**{name: tensor for name, tensor in {**self.tensors, **changes}.items() if tensor is not None})

    def read(self) -> dict[str, Tensor]:
        """What a Pyro program is given. The ``unit`` that dependent rows share is only for folds and nulls."""
        return {name: read(tensor) for name, tensor in self.tensors.items() if name != "unit"}

    def to(self, device: torch.device) -> "Rows":
        return Rows(**{name: tensor.to(device) for name, tensor in self.tensors.items()})

    def hold_out(self, share: float = 0.1, limit: int = 2048) -> Tensor:
        """Choose validation rows at random, as a mask: from every environment, unless there are many small ones."""
        held, share = torch.zeros(len(self), dtype=torch.bool), min(share, limit / len(self))
        groups, small = self._by_size(MIN_LABEL_ROWS)  # a smaller one has no rows to spare for certain
        groups, crowd = self._without_crowd(groups, int(share * len(self)))
        if small := small + crowd:  # each keeps two rows, unless that leaves too few to choose from
            for kept in (2, 1):
                spare = torch.cat([group[torch.randperm(len(group))[kept:]] for group in small])
                if len(spare) >= (count := max(0 if groups else 2, int(share * sum(map(len, small))))):
                    break
            held[spare[torch.randperm(len(spare))[:count]]] = True
        for group in groups:
            count = max(2, int(share * len(group)), min(_MIN_ROWS_EACH, len(group) // 10))
            held[group[torch.randperm(len(group))[:count]]] = True
        spared = held.index_fill(0, self._measured(), False)
        return spared if 2 * spared.sum() >= held.sum() else held

    def batches(self, batch_size: int, generator: torch.Generator | None = None, skip: int = 0) -> Iterator["Rows"]:
        """Yield shuffled batches without end, stratified by environment, after the first ``skip``.

        Support penalties depend on the row count, so every batch has the same number from each environment: its
        share, but no fewer than a penalty can use. Environments with fewer rows than that take turns, whole, and so
        do many small ones, with that many rows each.
        """
        groups, tiny = self._by_size(_MIN_ROWS_EACH)
        if isinstance(self.x, StoredRows) and self.x.holds_images and len(groups) * _MIN_ROWS_EACH > batch_size:
            groups, tiny = [torch.arange(len(self))], []  # images cost too much to give every environment its minimum
        least = _MIN_ROWS_EACH if len(groups) + len(tiny) > 1 else 1
        groups, crowd = self._without_crowd(groups, batch_size, MANY_LABELS // 2)
        sizes = [min(len(group), max(least, batch_size * len(group) // len(self))) for group in groups]
        streams = [_cycle(group, size, generator) for group, size in zip(groups, sizes, strict=True)]
        if tiny:
            streams.append(_turns([repeat(group) for group in tiny], batch_size * len(tiny) // len(self), generator))
        if crowd:
            count = batch_size * sum(map(len, crowd)) // (least * len(self))
            streams.append(_turns([_cycle(group, least, generator) for group in crowd], count, generator))
        return (self[torch.cat(parts)] for parts in islice(zip(*streams, strict=True), skip, None))

    def _has_views(self, name: str) -> bool:
        return len(self.tensors[name].shape) > 1 and name not in ("measured", "parts")

    def _measured(self) -> Tensor:
        """The positions of the rows with a measured factor, unless they are so many that some can be spared."""
        known = ~self.get("measured").isnan().cpu() if "measured" in self.tensors else torch.zeros(len(self), 0).bool()
        return (known & (known.sum(0) <= _FEW_MEASURED)).any(1).nonzero()[:, 0]

    def _by_size(self, least: int) -> tuple[list[Tensor], list[Tensor]]:
        """The environments with at least so many rows, and the others. A sole one is never among the others."""
        groups = self._groups()
        least = least if len(groups) > 1 else 0
        return [group for group in groups if len(group) >= least], [group for group in groups if len(group) < least]

    def _without_crowd(
        self, groups: list[Tensor], count: int, many: int = MANY_LABELS
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Set apart those whose share of ``count`` rows is too small, if they are many. The first may be a control."""
        small = {k for k, group in enumerate(groups) if k and count * len(group) < _MIN_ROWS_EACH * len(self)}
        small = small if len(small) > many else set()
        return [group for k, group in enumerate(groups) if k not in small], [groups[k] for k in sorted(small)]

    def _groups(self) -> list[Tensor]:
        if "env" not in self.tensors:
            return [torch.arange(len(self))]
        env = self.env.cpu()
        return [group for group in env.argsort(stable=True).split(env.bincount().tolist()) if len(group)]


def _pick(positions: Tensor, size: int) -> Tensor:
    return positions if size >= len(positions) else positions[torch.randperm(len(positions))[:size]]


def _turns(streams: Sequence[Iterator[Tensor]], count: int, generator: torch.Generator | None) -> Iterator[Tensor]:
    """Draw from ``count`` of the streams at a time, and from at least two."""
    for turn in _cycle(torch.arange(len(streams)), min(len(streams), max(2, count)), generator):
        yield torch.cat([next(streams[index]) for index in turn.tolist()])


def _cycle(positions: Tensor, size: int, generator: torch.Generator | None) -> Iterator[Tensor]:
    while True:
        shuffled = positions[torch.randperm(len(positions), generator=generator)]
        yield from shuffled[: len(shuffled) // size * size].split(size)
