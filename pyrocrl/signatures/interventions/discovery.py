"""What the warm start for interventions is told, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pyrocrl.models.interventions import Kind


class Declared(NamedTuple):
    """What the user said: the ``known`` environments' ``targets`` (environments by names), and which are ``hard``.

    ``kind`` and ``nonlinear`` are ``None`` where the data are to decide. ``kinds`` has each environment's, or 0.
    """

    known: Tensor
    targets: Tensor
    hard: Tensor
    kind: Kind | None
    nonlinear: bool | None
    kinds: Tensor

    def among(self, labels: Tensor) -> "Declared":
        return Declared(
            self.known[labels], self.targets[labels], self.hard[labels], self.kind, self.nonlinear, self.kinds[labels]
        )


@dataclass
class Discovery:
    """Factors ``codes @ frame``, the `Kind` of each environment on each, and which factors are ``identified`` singly.

    ``named[k]`` is the factor that bears the k-th declared name.
    """

    frame: Tensor
    kinds: Tensor
    identified: Tensor
    named: Tensor
