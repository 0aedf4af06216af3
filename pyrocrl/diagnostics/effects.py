"""What a factor means: the columns that it moves."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.io.stored import chunk_rows


@torch.no_grad()
def top_columns(
    decode: Callable[[Tensor], Tensor],
    spread: Tensor,
    z: Tensor,
    factors: Sequence[str],
    columns: Sequence[Hashable],
    top: int,
    frames: Tensor | None = None,
) -> pd.DataFrame:
    """Move each factor of rows ``z`` to other rows' values, the rest held, and see how the decoded columns respond.

    ``effect`` is the standard deviation that this causes, over the column's ``spread``, so a curved response counts in
    full. ``slope`` is the straight part, with its sign. Each factor lists its ``top`` columns in order. Draws of the
    ``frames`` that correct the factors add the slope's 90% interval, from ``low`` to ``high``.
    """
    z = z[torch.randperm(len(z))[: max(100, min(1000, chunk_rows(len(columns))))]]
    before, effects, slopes = decode(z), [], []
    for j in range(len(factors)):
        moved = z.clone()
        moved[:, j] = z[:, j].roll(1)
        change = (decode(moved) - before) / spread.where(spread > 0, torch.inf)
        step = (moved - z)[:, j] / z[:, j].std().clamp_min(1e-12)
        effects.append((change.square().mean(0) / 2).sqrt())
        slopes.append(step @ change / step.square().sum().clamp_min(1e-12))
    table = _ranked(factors, columns, torch.stack(effects), torch.stack(slopes), top)
    if frames is None:
        return table
    unit, chosen = z.std(0).clamp_min(1e-12), _order(torch.stack(effects), top)
    drawn = torch.einsum("sji,ijk->sjk", frames.inverse() * unit[:, None] / unit, torch.stack(slopes)[:, chosen])
    error = (drawn.flatten(1) - torch.tensor(table["slope"].to_numpy())).abs().quantile(0.9, 0).numpy()
    return table.assign(low=table["slope"] - error, high=table["slope"] + error)


def regime_effects(
    x: Tensor, weights: Tensor, regimes: Sequence[str], columns: Sequence[Hashable], top: int
) -> pd.DataFrame:
    """The same table for regimes: how far each one's mean (``slope``) and spread are from those of all steps ``x``."""
    white, shares = (x - x.mean(0)) / x.std(0).clamp_min(1e-12), weights / weights.sum(0).clamp_min(1e-12)
    means = shares.T @ white
    spreads = (shares.T @ white.square() - means.square()).clamp_min(0).sqrt()
    effects = (means.square() + (spreads - white.std(0)).square()).sqrt()
    return _ranked(regimes, columns, effects, means, top)


def _order(effects: Tensor, top: int) -> Tensor:
    return effects.argsort(dim=1, descending=True, stable=True)[:, :top]


def _ranked(
    factors: Sequence[str], columns: Sequence[Hashable], effects: Tensor, slopes: Tensor, top: int
) -> pd.DataFrame:
    order = _order(effects, top)
    values = {"effect": effects.gather(1, order).flatten(), "slope": slopes.gather(1, order).flatten()}
    names = np.array(columns, object)[order.flatten().numpy()]
    return pd.DataFrame({"factor": np.repeat(factors, order.shape[1]), "column": names, **values})
