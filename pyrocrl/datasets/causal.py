"""Factors that cause each other, and experiments on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import networkx as nx
import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyrocrl.datasets.changes import KINDS, Change, Laboratory, Treatment, changed_rows, random_change
from pyrocrl.datasets.observational import LAWS
from pyrocrl.datasets.scms import SCMS, draw, two_block_scm
from pyrocrl.datasets.simulation import Simulation, observe
from pyrocrl.docstrings import documented
from pyrocrl.io.options import check_choice, check_count, check_counts, check_number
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
    kinds
        By label, the kind of each experiment.
    dose, responded
        Each row's dose, if there are doses, and whether its experiment acted on it.
    rerun
        ``rerun(num_rows, env=(), dose=None, random_state=None)`` draws the factors of new rows under one label or a
        list of them, as the truth for a prediction.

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
    kinds: dict[str, str] = field(default_factory=dict, kw_only=True)
    dose: np.ndarray | None = field(default=None, kw_only=True)
    responded: np.ndarray | None = field(default=None, kw_only=True)
    rerun: Laboratory | None = field(default=None, kw_only=True)


def make_interventions(
    rows_each: int = 2000,
    latent_dim: int = 6,
    *,
    law: str = "linear",
    kind: str | Sequence[str] = "hard",
    targets: Sequence[Sequence[int]] | None = None,
    value: float | Sequence[float] = 2.0,
    shift: float = 1.0,
    efficacy: float = 1.0,
    doses: Sequence[float] | None = None,
    off_target: float = 0.0,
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
        ``"hard"``, which pins the targets at ``value``; ``"perfect"``, which draws them from a normal of their own;
        ``"soft"``, which weakens their causes to 0.3 to 0.6 and changes their noise; or ``"shift"``, which adds a
        constant. Give one for all environments, or one for each.
    targets
        For each environment, the positions of the factors that it hits. By default environment j hits factor j.
    shift
        All but hard interventions move the mean by 1 to 2 times this many standard deviations. A perfect one scales
        the spread, and a soft one the noise, by 0.4 to 0.7 or by its inverse.
    efficacy
        The chance that a treated row responds. The others are like the control's.
    doses
        Each treated row gets one of these at random. The mean's move follows a Hill curve of slope 1 to 2, whose half
        dose lies among them.
    off_target
        Each experiment also shifts one other factor by 1 to 2 times this many standard deviations.
    """
    check_counts(rows_each=rows_each, latent_dim=latent_dim)
    check_choice("law", law, {**LAWS, **SCMS})
    check_number("off_target", off_target)
    if not 0 < efficacy <= 1:
        raise ValueError(f"efficacy is a share above 0 and at most 1, got {efficacy!r}.")
    if doses is not None and not (len(doses) and min(doses) > 0):
        raise ValueError(f"doses must hold numbers above 0, got {doses!r}.")
    targets = [[j] for j in range(latent_dim)] if targets is None else targets
    if any(j not in range(latent_dim) for hit in targets for j in hit):
        raise ValueError(f"targets must hold positions from 0 to {latent_dim - 1}, got {targets!r}.")
    rng, names = np.random.default_rng(random_state), [f"z{j}" for j in range(latent_dim)]
    scm = SCMS[law](latent_dim, rng) if law in SCMS else None
    sizes = [rows_each if control_rows is None else control_rows] + [rows_each] * len(targets)
    untouched = np.split(LAWS[law](sum(sizes), latent_dim, rng), np.cumsum(sizes)) if scm is None else []
    parts = {"ctrl": untouched[0] if scm is None else draw(scm, sizes[0], rng)}
    treatments, kinds, values = {}, {}, {}
    dose, responded = [np.zeros(sizes[0])], [np.zeros(sizes[0], dtype=bool)]
    plans = zip(targets, np.broadcast_to(kind, len(targets)), np.broadcast_to(value, len(targets)), strict=True)
    for index, (hit, how, level) in enumerate(plans):
        check_choice("kind", how, KINDS)
        label, control = f"env{index}", parts["ctrl"]
        changes = {j: random_change(how, control[:, j], level, shift, rng) for j in hit}
        if off_target and 0 < len(hit) < latent_dim:
            other = int(rng.choice([j for j in range(latent_dim) if j not in hit]))
            changes[other] = random_change("shift", control[:, other], level, off_target, rng)
        treatments[label] = treatment = _treatment(changes, efficacy, doses, rng)
        dose.append(np.ones(rows_each) if doses is None else rng.choice(doses, rows_each))
        usual = untouched[index + 1] if scm is None else None
        parts[label] = changed_rows(scm, usual, rows_each, treatment.at(None if doses is None else dose[-1]), rng)
        responded.append(np.full(rows_each, bool(changes)))
        if efficacy < 1:
            responded[-1] &= rng.random(rows_each) < efficacy
            parts[label] = np.where(responded[-1][:, None], parts[label], changed_rows(scm, usual, rows_each, {}, rng))
        kinds[label] = str(how) if changes else "none"
        if how == "hard" and hit:
            values[label] = float(level)
    hits = {label: [names[j] for j in treatment.changes] for label, treatment in treatments.items()}
    by_row = {"responded": responded, **({} if doses is None else {"dose": dose})}
    data = _experiments(parts, hits, scm, rng, by_row, num_columns=num_columns, degree=degree, noise=noise, kind=mixing)
    return replace(data, values=values, kinds=kinds, rerun=Laboratory(law, latent_dim, scm, treatments))


def _treatment(
    changes: dict[int, Change], efficacy: float, doses: Sequence[float] | None, rng: np.random.Generator
) -> Treatment:
    if doses is None:
        return Treatment(changes, efficacy)
    half = min(doses) * (max(doses) / min(doses)) ** rng.uniform(0.3, 0.7)
    return Treatment(changes, efficacy, half, rng.uniform(1, 2))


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
        parts, {"env0": list(intervention)}, scm, rng, {}, num_columns=num_columns, degree=degree, noise=noise
    )


def _experiments(
    parts: dict[str, np.ndarray],
    targets: dict[str, list[str]],
    scm: LatentSCM | None,
    rng: Any,
    by_row: dict[str, list[np.ndarray]],
    **mixing: Any,
) -> Experiments:
    Z, env = np.concatenate(list(parts.values())), np.repeat(list(parts), [len(part) for part in parts.values()])
    order = rng.permutation(len(Z))
    graph = nx.empty_graph([f"z{j}" for j in range(Z.shape[1])], nx.DiGraph) if scm is None else scm.graph()
    seen = observe(Z[order], rng=rng, **mixing)
    shuffled: dict[str, Any] = {name: np.concatenate(values)[order] for name, values in by_row.items()}
    return Experiments(seen.X, seen.Z, seen.mixing, env[order], targets, {}, graph, scm, **shuffled)
