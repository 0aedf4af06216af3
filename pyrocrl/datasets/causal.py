"""Factors that cause each other, and experiments on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyrocrl.datasets.observational import LAWS
from pyrocrl.datasets.scms import SCMS, draw, two_block_scm
from pyrocrl.datasets.simulation import Simulation, observe
from pyrocrl.docstrings import documented
from pyrocrl.io.options import check_choice, check_count
from pyrocrl.models.scm import Intervention, LatentSCM


@documented(Simulation)
@dataclass(frozen=True)
class Experiments(Simulation):
    """A simulation of a control and experiments.

    Parameters
    ----------
    env
        Each row's label, ``(rows,)``. ``"ctrl"`` is the control.
    targets, values
        By label, the names of the factors that were hit and, for a hard intervention, the value that they were pinned
        at, in the form that `pyrocrl.Interventional` takes.
    graph
        The true graph over the factors' names.
    scm
        The true `LatentSCM`, or ``None`` for a law without causal links and for `make_balls`.

    Examples
    --------
    >>> data = crl.datasets.make_interventions(50, 2, num_columns=10, random_state=0)
    >>> data.targets, data.values
    ({'env0': ['z0'], 'env1': ['z1']}, {'env0': 2.0, 'env1': 2.0})
    """

    env: np.ndarray
    targets: dict[str, list[str]]
    values: dict[str, float]
    graph: nx.DiGraph
    scm: LatentSCM | None


def make_interventions(
    rows_each: int = 2000,
    latent_dim: int = 6,
    *,
    law: str = "linear",
    kind: str | Sequence[str] = "hard",
    targets: Sequence[Sequence[int]] | None = None,
    value: float | Sequence[float] = 2.0,
    shift: float = 1.0,
    control_rows: int | None = None,
    mixing: str = "polynomial",
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Experiments:
    """Simulate a control and experiments, mixed by one random polynomial or, with ``mixing="mlp"``, network.

    Parameters
    ----------
    law
        ``"linear"`` or ``"nonlinear"``, SCMs with 1.5 edges a node, or any law of `make_factors`. In a law without
        causal links an intervention overwrites its target and nothing responds.
    kind, value
        ``"hard"``, which pins the targets at ``value``, or ``"perfect"``, which draws them from a normal of their own.
        Give one for all environments, or one for each.
    targets
        For each environment, the positions of the factors that it hits. By default environment j hits factor j.
    shift
        A perfect intervention moves the mean by 1 to 2 times this many standard deviations, and scales the spread by
        0.4 to 0.7 or by its inverse.
    """
    check_count("rows_each", rows_each)
    check_count("latent_dim", latent_dim)
    check_choice("law", law, {**LAWS, **SCMS})
    targets = [[j] for j in range(latent_dim)] if targets is None else targets
    if any(j not in range(latent_dim) for hit in targets for j in hit):
        raise ValueError(f"targets must hold positions from 0 to {latent_dim - 1}, got {targets!r}.")
    rng, names = np.random.default_rng(random_state), [f"z{j}" for j in range(latent_dim)]
    scm = SCMS[law](latent_dim, rng) if law in SCMS else None
    sizes = [rows_each if control_rows is None else control_rows] + [rows_each] * len(targets)
    untouched = np.split(LAWS[law](sum(sizes), latent_dim, rng), np.cumsum(sizes)) if scm is None else []
    parts = {"ctrl": untouched[0] if scm is None else draw(scm, sizes[0], rng)}
    hits, values = {}, {}
    plans = zip(targets, np.broadcast_to(kind, len(targets)), np.broadcast_to(value, len(targets)), strict=True)
    for index, (hit, how, level) in enumerate(plans):
        check_choice("kind", how, ("hard", "perfect"))
        label, laws = f"env{index}", {}
        for j in hit:
            mean, spread = parts["ctrl"][:, j].mean(), parts["ctrl"][:, j].std()
            moved = mean + shift * spread * rng.uniform(1, 2) * rng.choice([-1, 1])
            laws[j] = (level, 0.0) if how == "hard" else (moved, spread * rng.uniform(0.4, 0.7) ** rng.choice([-1, 1]))
        own = {j: rng.normal(loc, scale, rows_each) for j, (loc, scale) in laws.items()}
        if scm is None:
            parts[label] = np.column_stack([own.get(j, column) for j, column in enumerate(untouched[index + 1].T)])
        else:
            parts[label] = draw(scm, rows_each, rng, {names[j]: torch.tensor(column) for j, column in own.items()})
        hits[label] = [names[j] for j in hit]
        if how == "hard" and hit:
            values[label] = float(level)
    data = _experiments(parts, hits, scm, rng, num_columns=num_columns, degree=degree, noise=noise, kind=mixing)
    return replace(data, values=values)


def make_imperfect_intervention(
    rows_each: int = 5000,
    latent_dim: int = 4,
    *,
    degree: int = 2,
    num_columns: int = 200,
    noise: float = 0.0,
    random_state: int | None = None,
) -> Experiments:
    """Simulate a control and one imperfect intervention that makes two blocks' supports independent.

    The factors are a bounded, non-linear chain. The first half are the partners; the next is the target, which heads
    the other block. In the experiment its sign still follows its parent's four times in five, but its range does not.
    """
    check_count("rows_each", rows_each)
    check_count("latent_dim", latent_dim, minimum=2)
    rng, target = np.random.default_rng(random_state), latent_dim // 2
    scm = two_block_scm(latent_dim, rng)
    control = draw(scm, rows_each, rng)
    middle = float(np.median(control[:, target - 1]))

    def law(z: Tensor) -> Distribution:
        positive = torch.where(z[:, target - 1] > middle, 0.8, 0.2)
        halves = dist.Uniform(torch.tensor([-1.5, 0.0]), torch.tensor([0.0, 1.5]), validate_args=False)
        return dist.MixtureSameFamily(
            dist.Categorical(torch.stack([1 - positive, positive], 1)), halves.expand((len(z), 2))
        )

    intervention: dict[str, Intervention] = {f"z{target}": law}
    parts = {"ctrl": control, "env0": draw(scm, rows_each, rng, intervention)}
    return _experiments(
        parts, {"env0": list(intervention)}, scm, rng, num_columns=num_columns, degree=degree, noise=noise
    )


def _experiments(
    parts: dict[str, np.ndarray], targets: dict[str, list[str]], scm: LatentSCM | None, rng: Any, **mixing: Any
) -> Experiments:
    Z, env = np.concatenate(list(parts.values())), np.repeat(list(parts), [len(part) for part in parts.values()])
    order = rng.permutation(len(Z))
    graph = nx.empty_graph([f"z{j}" for j in range(Z.shape[1])], nx.DiGraph) if scm is None else scm.graph()
    seen = observe(Z[order], rng=rng, **mixing)
    return Experiments(seen.X, seen.Z, seen.mixing, env[order], targets, {}, graph, scm)
