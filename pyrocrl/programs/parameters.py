"""A fit's own values of a user's parameters, apart from Pyro's store and from the user's modules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyro
from torch import Tensor, nn


class KeptParameters(nn.ParameterList):
    """Starts at the values of the ``live`` tensors. Unless they are copies, those hold ours only for a call."""

    def __init__(self, live: Sequence[Tensor], are_copies: bool) -> None:
        super().__init__(nn.Parameter(each.data if are_copies else each.data.clone()) for each in live)
        self._live, self._store = tuple(live), pyro.get_param_store().get_state()

    @contextmanager
    def active(self) -> Iterator[None]:
        theirs = [each.data for each in self._live]
        for live, own in zip(self._live, self, strict=True):
            live.data = own.data
        try:
            with pyro.get_param_store().scope(self._store):
                yield
        finally:
            for live, data in zip(self._live, theirs, strict=True):
                live.data = data
