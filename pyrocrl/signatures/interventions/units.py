"""The units and signs that given do-values and directions lend the factors."""

import torch
from torch import Tensor

from pyrocrl.models.equations import Kind, is_kind, main_targets
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.signatures.interventions.declared import Knowledge


@torch.no_grad()
def units_of(prior: InterventionalPrior, known: Knowledge) -> tuple[Tensor, Tensor]:
    """The shift and scale of each of the prior's standardised factors."""
    main = torch.arange(prior.loc.shape[1]) == main_targets(prior.kinds, prior.loc)[:, None]
    votes = known.direction @ (prior.loc * main)
    return _value_units(prior.loc, _given(prior, known), torch.where(votes < 0, -1.0, 1.0))


@torch.no_grad()
def hold_values(prior: InterventionalPrior, known: Knowledge) -> None:
    """Hold the do-values of hard interventions, in the units of training, instead of learning them."""
    table, (loc, scale) = _given(prior, known), units_of(prior, known)
    prior.given.copy_(~table.isnan() & (prior.kinds == Kind.HARD))
    prior.loc.copy_(torch.where(prior.given, (table - loc) / scale, prior.loc))


def _given(prior: InterventionalPrior, known: Knowledge) -> Tensor:
    return known.value_table(is_kind(prior.kinds, Kind.HARD, Kind.PERFECT))


def _value_units(found: Tensor, given: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and scale of each factor that take its ``found`` levels closest to the ``given`` ones.

    Both are environments by factors, and ``given`` is NaN where nothing was said. One value fixes only the shift,
    and leaves the scale at its entry of ``signs``.
    """
    loc, scale = torch.zeros(found.shape[1]), signs.clone()
    for j in (~given.isnan()).any(0).nonzero().flatten():
        said = ~given[:, j].isnan()
        levels, values = found[said, j], given[said, j]
        if values.max() > values.min() and levels.std() > 0.01:
            slope = torch.stack([levels, values]).cov()[0, 1] / levels.var()
            scale[j] = slope if slope != 0 else 1
        loc[j] = (values - scale[j] * levels).mean()
    return loc, scale
