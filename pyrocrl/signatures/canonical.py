"""A reproducible order, sign and scale for factors and blocks, which the data leave free, and a block's size."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.geometry.linear import block_frame, covariance
from pyrocrl.geometry.subspaces import completed
from pyrocrl.io.options import check_choice, check_count
from pyrocrl.io.stored import Observations, chunks

# A component only repeats the factors before it if one explains this share of it, or some mixture of all is this faint.
_REPEATED, _COLLINEAR = 0.9, 0.003


def canonical_form(z: Tensor, x: Observations, reorder: bool = True, flip: bool = True) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that standardise factors ``z``, order them and fix their signs.

    The factor that correlates most with the columns ``x`` comes first, and each correlates positively on balance.
    """
    centre, spread = z.flatten(0, -2).mean(0), z.flatten(0, -2).std(0).clamp_min(1e-12)
    loadings = _loadings(z / spread, x)
    sign = torch.where((loadings.pow(3).sum(1) < 0) & flip, -1.0, 1.0)
    weight = torch.diag(sign / spread)
    if reorder:
        weight = weight[:, loadings.square().sum(1).argsort(descending=True)]
    return weight, -centre @ weight


def canonical_blocks(z: Tensor, x: Observations, size: int) -> tuple[Tensor, Tensor]:
    """As `canonical_form`, when only the span of the first ``size`` factors means anything.

    The result is white, and within each block the factors are the principal axes of their effect on the columns.
    """
    weight = block_frame(z.flatten(0, -2), torch.eye(z.shape[-1]), size)
    loadings = _loadings(z @ weight, x)
    axes = [torch.linalg.eigh(part @ part.T).eigenvectors.flip(1) for part in (loadings[:size], loadings[size:])]
    weight = weight @ torch.block_diag(*axes)
    signs, bias = canonical_form(z @ weight, x, reorder=False)
    return weight @ signs, bias


def canonical_rest(z: Tensor, x: Observations, count: int, reorder: bool) -> tuple[Tensor, Tensor]:
    """As `canonical_form` for the first ``count`` factors. The others are the principal axes of what those leave."""
    weight = canonical_blocks(z, x, count)[0]
    weight[:, :count] = torch.eye(z.shape[-1], count) @ canonical_form(z[..., :count], x, reorder)[0]
    return weight, -z.flatten(0, -2).mean(0) @ weight


def with_components(z: Tensor, x: Observations, count: int) -> tuple[Tensor, Tensor]:
    """As `canonical_form` for the first ``count`` factors. The others are principal components, less those repeated.

    They are not made uncorrelated with the first, so a search that went astray spoils none of them.
    """
    kept, spread = torch.eye(z.shape[-1], count) @ canonical_form(z[..., :count], x)[0], covariance(z.flatten(0, -2))
    for axis in canonical_blocks(z, x, 0)[0].T[..., None]:
        more = torch.cat([kept, axis], 1)
        correlations = more.T @ spread @ more
        if (correlations[-1, :-1].square() < _REPEATED).all() and torch.linalg.eigvalsh(correlations)[0] > _COLLINEAR:
            kept = more
    turn = completed(kept)
    weight = turn @ canonical_rest(z @ turn, x, kept.shape[1], reorder=False)[0]
    weight = weight[:, _by_added_variance(weight.T @ spread @ weight, _loadings(z @ weight, x), count)]
    return weight, -z.flatten(0, -2).mean(0) @ weight


def _by_added_variance(spread: Tensor, loadings: Tensor, count: int) -> list[int]:
    """Forward selection of factors with this covariance, after the first ``count``."""
    order = list[int]()
    while len(order) < len(spread):
        added = loadings.square().sum(1) / spread.diagonal().clamp_min(1e-6)
        added[order] = -1
        order.append(j := len(order) if len(order) < count else int(added.argmax()))
        slopes = spread[:, [j]] / spread[j, j]
        spread, loadings = spread - slopes * spread[j], loadings - slopes * loadings[j]
    return order


def _loadings(z: Tensor, x: Observations) -> Tensor:
    """The covariance of each factor with each column, over all rows and views."""
    z = z.flatten(0, -2)
    z, start, total = (z - z.mean(0)) / len(z), 0, torch.zeros(z.shape[1], x.shape[-1])
    for chunk in chunks(x):
        rows = chunk.flatten(0, -2).nan_to_num()
        total, start = total + z[start : start + len(rows)].T @ rows, start + len(rows)
    return total


def check_block_size(name: str, value: Any, latent_dim: int, init: str, minimum: int = 1) -> int:
    """Return the size of a block, or 0 while it is "auto" and undecided."""
    if isinstance(value, str):
        check_choice(f"{name}, unless it is a number,", value, ("auto",))
        if init == "random":
            raise ValueError(f"{name}='auto' is decided in the warm start, which init='random' skips. Give a number.")
        return 0
    check_count(name, value, minimum)
    if value >= latent_dim:
        raise ValueError(
            f"{name}={value} must be below latent_dim={latent_dim}, which also counts the factors that change. "
            f"Lower {name} or raise latent_dim."
        )
    return int(value)


def block_evidence(index: str, values: torch.Tensor, measure: str, verdict: str, limit: float) -> pd.DataFrame:
    """Tabulate, for each size of block, the worst of its directions' ``values`` and if that is within ``limit``."""
    worst = values.cummax(0).values.double().numpy()
    return pd.DataFrame({measure: worst, verdict: worst <= limit}, pd.RangeIndex(1, len(worst) + 1, name=index))
