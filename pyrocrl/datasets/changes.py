"""What simulated experiments do to the factors' equations, and the rows that follow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.transforms import AffineTransform

from pyrocrl.datasets.observational import LAWS
from pyrocrl.datasets.scms import draw
from pyrocrl.models.scm import Intervention, LatentSCM

KINDS = ("hard", "perfect", "soft", "shift")


class Change(NamedTuple):
    """A factor whose usual mean is ``centre`` moves by ``move``, and has noise of ``scale`` and ``gain`` on its causes.

    ``move`` may have an entry for each row. A shift only moves; a soft change's ``scale`` multiplies the usual noise.
    """

    kind: str
    centre: float
    move: Any
    scale: float = 1.0
    gain: float = 1.0


class Treatment(NamedTuple):
    """The ``changes`` by factor, the share of rows that respond, and the dose curve's ``half`` dose and ``slope``."""

    changes: dict[int, Change]
    efficacy: float = 1.0
    half: float = 1.0
    slope: float = 1.0

    def at(self, dose: np.ndarray | None) -> dict[int, Change]:
        strength = 1.0 if dose is None else dose**self.slope / (dose**self.slope + self.half**self.slope)
        return {j: change._replace(move=change.move * strength) for j, change in self.changes.items()}


def random_change(kind: str, usual: np.ndarray, value: float, shift: float, rng: np.random.Generator) -> Change:
    """A change to the factor whose values in the control are ``usual``."""
    mean, spread = usual.mean(), usual.std()
    move = shift * spread * rng.uniform(1, 2) * rng.choice([-1, 1])
    if kind in ("hard", "shift"):
        return Change(kind, value, 0.0, 0.0) if kind == "hard" else Change(kind, mean, move)
    ratio = rng.uniform(0.4, 0.7) ** rng.choice([-1, 1])
    if kind == "perfect":
        return Change(kind, mean, move, spread * ratio)
    return Change(kind, mean, move, ratio, rng.uniform(0.3, 0.6))


def changed_rows(
    scm: LatentSCM | None, usual: Any, count: int, changes: Mapping[int, Change], rng: np.random.Generator
) -> np.ndarray:
    """Draw from the ``scm`` under the ``changes``. Without one they are made to the ``usual`` rows."""
    cut = {j: change for j, change in changes.items() if change.kind in ("hard", "perfect")}
    own = {j: rng.normal(change.centre + change.move, change.scale, count) for j, change in cut.items()}
    if scm is None:
        for j, change in changes.items():
            own.setdefault(j, change.centre + change.scale * (usual[:, j] - change.centre) + change.move)
        return np.column_stack([own.get(j, column) for j, column in enumerate(usual.T)])
    laws: dict[str, Intervention] = {
        scm.names[j]: torch.tensor(own[j]) if j in own else partial(_kept_law, scm, j, change)
        for j, change in changes.items()
    }
    return draw(scm, count, rng, laws)


def _kept_law(scm: LatentSCM, j: int, change: Change, z: Tensor) -> Distribution:
    usual = scm.expected(z)[..., j]
    mean = change.centre + change.gain * (usual - change.centre) + torch.as_tensor(change.move).to(usual)
    law = scm.factor_dist(j, z, dist.Normal(torch.zeros_like(usual), 1.0))
    return dist.TransformedDistribution(law, [AffineTransform(mean - change.scale * usual, change.scale)])


@dataclass(frozen=True)
class Laboratory:
    """Runs the simulated experiments again, alone or together."""

    law: str
    latent_dim: int
    scm: LatentSCM | None
    treatments: dict[str, Treatment]

    def __call__(
        self, num_rows: int, env: str | Sequence[str] = (), dose: float | None = None, random_state: int | None = None
    ) -> np.ndarray:
        """The factors of new rows under all the experiments in ``env``, at one ``dose`` or at their full effect."""
        rng = np.random.default_rng(random_state)
        chosen = [self.treatments[label] for label in ([env] if isinstance(env, str) else env)]
        responds = rng.random((num_rows, len(chosen))) < [each.efficacy for each in chosen]
        Z = np.empty((num_rows, self.latent_dim))
        for pattern in np.unique(responds, axis=0) if chosen else [responds[0]]:
            rows, changes = (responds == pattern).all(1), dict[int, Change]()
            parts = [each.at(None if dose is None else np.array(dose)) for each in chosen]
            active = [item for part, acts in zip(parts, pattern, strict=True) if acts for item in part.items()]
            for j, change in sorted(active, key=lambda item: KINDS.index(item[1].kind)):
                adds = j in changes and change.kind == "shift" and changes[j].kind != "hard"
                changes[j] = changes[j]._replace(move=changes[j].move + change.move) if adds else changes.get(j, change)
            usual = LAWS[self.law](int(rows.sum()), self.latent_dim, rng) if self.scm is None else None
            Z[rows] = changed_rows(self.scm, usual, int(rows.sum()), changes, rng)
        return Z
