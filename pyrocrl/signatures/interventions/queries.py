"""Rows under experiments, new or counterfactual, from a fitted SCM."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrocrl.inference.fit import Fit
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import parts_of, plain
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import chunk_rows, chunks, read
from pyrocrl.models.equations import Kind
from pyrocrl.notices import warn
from pyrocrl.signatures.interventions.posterior import World
from pyrocrl.signatures.interventions.summary import Summary


def warn_if_mixed(summary: Summary, indices: Iterable[int]) -> None:
    doubted = summary.evidence.get("doubted", np.zeros_like(summary.identified))
    for index in indices:
        name = summary.scm_.names[index]
        if summary.ancestral[index]:
            warn(f"{name!r} is identified only up to its ancestors, so this is no causal answer.")
        elif not summary.identified[index]:
            warn(f"{name!r} is a mixture of factors (see blocks_), so this is no causal answer.")
        elif doubted[index]:
            warn(f"{name!r} is not identified (see diagnose), so this may be no causal answer.")


def applied(under: Any, dose: Any, separator: str | None) -> dict[Hashable, Any]:
    """The dose of each label, from one label, a list of labels, or a dict of labels' doses. A part may have its own."""
    if isinstance(under, Mapping):
        if dose is not None:
            raise ValueError("The doses are given twice: beside the labels, and in dose. Keep one.")
        under, dose = list(under), dict(under)
    labels = list(map(plain, under if isinstance(under, list | set | np.ndarray) else [under]))
    if isinstance(dose, Mapping):
        parts = [part for label in labels for part in parts_of(label, separator)]
        if unknown := [label for label in dose if label not in labels + parts]:
            raise ValueError(
                f"dose has the labels {listing(unknown)}, which are not among those applied. Leave them out."
            )
        by_part = [{part: dose[part] for part in parts_of(label, separator) if part in dose} for label in labels]
        doses = [dose.get(label, own or None) for label, own in zip(labels, by_part, strict=True)]
    else:
        doses = list(dose) if np.ndim(dose) and len(dose) == len(labels) > 1 else [dose] * len(labels)
    return dict(zip(labels, doses, strict=True))


def treatment(fit: Fit, doses: Mapping[Hashable, Any], num_rows: int) -> dict[str, Tensor]:
    """What the prior is told of rows that all get these labels."""
    codes, amounts = list[int](), list[Tensor]()
    for label, amount in (doses or {fit.spec.labels["env"][0]: None}).items():
        named = torch.cat([part.flatten() for part in fit.spec.conditions([label], 1).values()]).tolist()
        given = torch.full((num_rows,), torch.nan) if amount is None else fit.spec.doses(None, amount, num_rows)
        for code in (code for code in named if code not in codes):
            _warn_of_dose(fit, code, given)
            codes, amounts = [*codes, code], [*amounts, given]
    table = torch.tensor(codes).expand(num_rows, -1)
    return {"env": table[:, 0], "parts": table[:, 1:], "dose": torch.stack(amounts, 1)}


def responded(fit: Fit, rows: Rows) -> np.ndarray:
    """Each row's chance that its experiment acted on it, or any part of a combination."""
    prior = fit.model.prior
    with torch.no_grad():
        chance = prior.responded(fit.transform(rows), rows.env, **rows.conditions)
        chance = chance * prior.kinds.any(1)[prior.acting(rows.env, **rows.conditions)[0]]
    return (1 - (1 - chance.double()).prod(1)).clamp(0, 1).numpy()


def counterfactual(
    fit: Fit,
    rows: Rows,
    values: Callable[[], np.ndarray],
    held: Mapping[int, float],
    under: dict[str, Tensor] | None,
    worlds: Iterable[World | None],
) -> list[np.ndarray]:
    """The ``rows``, whose cells ``values`` returns, with their own noise in each world. ``None`` is as fitted."""
    z, fitted, values = fit.transform(rows), World(fit.model.prior, torch.eye(fit.latent_dim)), cache(values)
    return [_observed(fit, rows, values, z, _changed(world or fitted, z, rows, held, under)) for world in worlds]


@torch.no_grad()
def _changed(world: World, z: Tensor, rows: Rows, held: Mapping[int, float], under: dict[str, Tensor] | None) -> Tensor:
    (prior, frame), scm = world, world.prior.scm
    env, standard = (
        rows.env if "env" in rows.tensors else torch.zeros(len(rows), dtype=torch.long),
        scm.standardize(z) @ frame,
    )
    codes, strength = prior.acting(env, **rows.conditions)
    responded = prior.responded(scm.loc + scm.scale * standard, env, **rows.conditions) > 0.5
    before = prior.equations(codes * responded, strength)
    after = prior.holding(before if under is None else prior.equations(*prior.acting(**under)), held)
    # A factor that was pinned shows nothing of the noise that it would have had.
    noise = before.noise(scm, standard) * ((before.kinds != Kind.HARD) | (after.kinds == Kind.HARD))
    # Drawn weights may form weak cycles, which `solve` cuts short. Its error is then taken off again.
    changed = after.solve(scm, noise) + standard - before.solve(scm, before.noise(scm, standard))
    return scm.loc + scm.scale * (changed @ frame.inverse())


def _observed(fit: Fit, rows: Rows, values: Callable[[], np.ndarray], z: Tensor, changed: Tensor) -> np.ndarray:
    scaling = fit.spec.scaling
    if scaling.image_shape or scaling.bounded:
        size = chunk_rows(fit.spec.num_columns)
        parts = zip(chunks(rows.x), z.split(size), changed.split(size), strict=True)
        return np.concatenate([_redrawn(fit, *part) for part in parts])
    if scaling.counts:  # a count keeps its ratio to its rate
        x = read(rows.x)
        old, new = (fit.model.decode(part, x, **rows.given).detach() for part in (z, changed))
        return (x * new / old).double().numpy()
    return values() + (fit.decode(changed) - fit.decode(z)).numpy() * scaling.spread


def _warn_of_dose(fit: Fit, code: int, dose: Tensor) -> None:
    curves = fit.model.prior.curves
    if curves is not None and code and not curves.graded[code] and ((dose > 0) & (dose != curves.tried[code, 0])).any():
        label = fit.spec.labels["env"][code]
        warn(f"{label!r} was seen at one dose only, so it has the same effect at any other.")


def _redrawn(fit: Fit, x: Tensor, z: Tensor, changed: Tensor) -> np.ndarray:
    """Where a pixel changes, its residual belongs to what was drawn there, and would stay behind as a ghost."""
    before, after = fit.decode(z), fit.decode(changed)
    kept = (1 - 10 * (after - before).abs()).clamp_min(0)
    return fit.spec.scaling.restore((after + kept * (x - before)).clamp(0, 1))
