r"""An interrupted time series (Box and Tiao, 1975): a label's shift, from the steps at which it is switched on and off.

.. math:: x_t - x_{t-1} = \mu_{e(t)} - \mu_{e(t-1)} + \text{a usual step}

A slow series wanders as far as an effect moves it, so its means say little, but its jumps say much. That holds only if
the recording runs on through the switches. Separate sessions jump at every one, whatever their labels do.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pyrocrl.geometry.linear import covariance, group_moments, inverse_root
from pyrocrl.inference.dependence import residuals

# The log Bayes factor by which labels that come back to the control's level must show that the recording runs on.
_LOG_ODDS = 3.0
# A label whose steps are this many times as large or small, in variance, does more than shift the series.
_CHANGED = 2.0


class Switches(NamedTuple):
    """Each label's ``shifts`` from the control, their ``errors`` as a share of the rows' variance, and p-values."""

    shifts: Tensor
    errors: Tensor
    chances: Tensor


@torch.no_grad()
def at_switches(x: Tensor, env: Tensor, num_labels: int) -> Switches | None:
    """``None`` unless rows ``x`` are one recording, whose labels come in long runs."""
    steps, within, dim = x.diff(dim=0).double(), env[1:] == env[:-1], x.shape[1]
    if env[1:][within].bincount(minlength=num_labels).min() < 10 * dim or within.double().mean() < 0.9:
        return None
    spreads = group_moments(steps[within], env[1:][within])[2]
    ratios = torch.linalg.eigvalsh((whitener := inverse_root(spreads[0])) @ spreads @ whitener)
    plain = ratios.clamp_min(1e-12).log().abs().amax(1) < torch.tensor(_CHANGED).log()
    slowness, axes = torch.linalg.eigh(covariance(residuals(x, env)[plain[env]] @ whitener))
    steps, restart = steps @ whitener @ axes, (2 * slowness).clamp_min(1)
    switch = ~within & plain[env[1:]] & plain[env[:-1]]
    design = (one_hot(env[1:][switch], num_labels) - one_hot(env[:-1][switch], num_labels)).double()[:, 1:]
    doubt = (design.T @ design + 1e-9 * torch.eye(num_labels - 1)).inverse()
    shifts = torch.cat([steps.new_zeros(1, dim), doubt @ design.T @ steps[switch]])
    variances = torch.cat([doubt.new_ones(1), doubt.diagonal()])
    linked, squares = variances < num_labels, shifts.square() / variances[:, None]
    # Each label is as likely to be idle as to act, and one that acts says nothing of the recording.
    idle = (restart.log() - squares * (1 - 1 / restart)).sum(1)[linked][1:] / 2
    if (idle.exp() / 2 + 1 / 2).log().sum() < _LOG_ODDS:
        return None
    usual = steps[within & plain[env[1:]]].square().sum(1)
    chances = ((usual >= squares.sum(1, keepdim=True)).sum(1) + 1) / (len(usual) + 1)
    back = (whitener @ axes).inverse()
    return Switches(shifts @ back, variances / slowness.min(), chances.where(linked, 1))
