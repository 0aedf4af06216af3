"""Which rows did not respond to their experiment, before anything is known of the factors but their span.

A label's rows are a mixture of the control's law and a normal of their own. Nothing here depends on the frame.
"""

from typing import NamedTuple

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MAX_PINNED
from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import DoseCurves
from pyrocrl.signatures.interventions.doses import fit_curves, levelled
from pyrocrl.signatures.interventions.imperfect import support_blocks

_MIN_ROWS, _MAX_ROWS = 60, 3000
# Fewer non-responders than this cannot be told from a tail of the responders.
_MIN_ESCAPED = 0.08
# The log odds against non-responders in one label, and the same once they are known to be common in the study.
_LOG_PRIOR_ODDS, _LOG_ODDS_IF_COMMON = 7.0, -1.0


class Responses(NamedTuple):
    """Each row's ``env`` (0 at dose 0), ``strength`` and ``chance`` of responding, and each label's ``efficacy``."""

    env: Tensor
    strength: Tensor
    chance: Tensor
    efficacy: Tensor
    curves: DoseCurves | None

    def rows(self, z: Tensor) -> Rows:
        """The values ``z`` at one dose a label and centred on the control, weighted by their chance of responding."""
        z = levelled((z - z[self.env == 0].mean(0)).double(), self.env, self.strength, self.chance)
        return Rows(x=z, env=self.env, weight=self.chance)


class _Mixture(NamedTuple):
    """``likelihood`` is the log of that of all rows over the control's, and ``ratio`` the same for a responder."""

    likelihood: float
    share: float
    mean: Tensor
    spread: Tensor

    def ratio(self, rows: Tensor, strength: Tensor) -> Tensor:
        root = torch.linalg.cholesky(self.spread)
        white = torch.linalg.solve_triangular(root, (rows - strength[:, None] * self.mean).T, upper=False)
        return (rows.square().sum(1) - white.square().sum(0)) / 2 - root.diagonal().log().sum()

    def chance(self, rows: Tensor, strength: Tensor) -> Tensor:
        return (self.ratio(rows, strength) + torch.tensor(self.share).logit()).sigmoid()


@torch.no_grad()
def responses(z: Tensor, env: Tensor, dose: Tensor | None, num_labels: int) -> Responses:
    env = env if dose is None else env * (dose != 0)
    control = z[env == 0].double()
    white = (z - control.mean(0)) @ inverse_root(covariance(control))
    curves = None if dose is None else fit_curves(white, env, dose, num_labels)
    strength = torch.ones(len(z)) if curves is None or dose is None else curves(env, dose).masked_fill(env == 0, 1)
    groups, chance = env.argsort(stable=True).split(env.bincount().tolist()), torch.ones(len(z))
    some = [rows[:: 1 + len(rows) // _MAX_ROWS] for rows in groups]
    large = [code for code, rows in enumerate(groups) if code and len(rows) >= max(_MIN_ROWS, 6 * z.shape[1])]
    found = {
        code: best
        for code in large
        if (best := _best(white[some[code]], strength[some[code]].double(), white[some[0]]))
    }
    chance_gain, efficacy = _mixture_gain(white[some[0]]) if found else 0.0, torch.ones(num_labels)
    odds = {code: gain - 2 * chance_gain * len(some[code]) for code, (gain, _) in found.items()}
    for code in (code for code, (gain, _) in found.items() if odds[code] <= _LOG_PRIOR_ODDS < gain):
        along = _odds_along(white[some[code]], strength[some[code]].double(), white[some[0]])
        if along > odds[code] and not _reweighs_support(found[code][1], white[some[code]], white[some[0]]):
            odds[code] = along
    common = (
        len(odds) >= max(2, len(large) / 3)
        and sum(min(value, _LOG_PRIOR_ODDS) for value in odds.values()) > max(2, len(odds) / 4) * _LOG_PRIOR_ODDS - 1
    )
    for code, (gain, fit) in found.items():
        if odds[code] > _LOG_PRIOR_ODDS or common and gain > _LOG_ODDS_IF_COMMON:
            efficacy[code] = fit.share
            chance[groups[code]] = fit.chance(white[groups[code]], strength[groups[code]].double()).float()
    return Responses(env, strength, chance, efficacy, curves)


def _best(rows: Tensor, strength: Tensor, control: Tensor) -> tuple[float, _Mixture] | None:
    """The mixture that suits white rows, and its log odds against one normal of as many parameters."""
    (count, dim), identity = rows.shape, torch.eye(rows.shape[1]).double()
    whole = _em(rows, strength, torch.ones_like(strength), 1)
    if torch.linalg.eigvalsh(whole.spread)[0] < _MIN_ESCAPED / 2:  # non-responders would vary in every direction
        return None
    axis = torch.nn.functional.normalize(whole.mean, dim=0)
    along = rows @ axis
    shifted = _em(rows, strength, (along > along.quantile(0.4)).double(), 100, identity)
    free = _em(rows, strength, shifted.chance(rows, strength).clamp(0.05, 0.9), 100)
    slack = chi2.isf(1e-3, dim * (dim + 1) / 2) / 2 * (1 + count / len(control)) + 0.005 * count
    # A factor without causes changes its spread along one axis alone, which gains too little for a free covariance.
    line = _em(along[:, None], strength, free.chance(rows, strength), 100)
    stretched = _em(rows, strength, line.chance(along[:, None], strength), 100, _along(axis, line.spread[0, 0]))
    widened = float(whole._replace(spread=_along(axis, axis @ whole.spread @ axis)).ratio(rows, strength).sum())
    if free.likelihood > max(shifted.likelihood, stretched.likelihood) + slack:
        gain, fit = free.likelihood - whole.likelihood - 2, free
    elif stretched.likelihood > shifted.likelihood + _LOG_PRIOR_ODDS + 0.002 * count:
        gain, fit = stretched.likelihood - widened - 2, stretched
    else:
        gain, fit = shifted.likelihood - widened, shifted
        if shifted.likelihood - whole._replace(spread=identity).ratio(rows, strength).sum() < _LOG_PRIOR_ODDS:
            return None
    return (gain, fit) if 1 - fit.share > _MIN_ESCAPED and _holds_control(fit, rows, strength, control) else None


def _along(axis: Tensor, variance: Tensor) -> Tensor:
    """The control's covariance, with another ``variance`` along a unit ``axis``."""
    return torch.eye(len(axis)) + (variance - 1) * axis.outer(axis)


def _odds_along(rows: Tensor, strength: Tensor, control: Tensor) -> float:
    """The log odds of non-responders along the rows' own move, where the control's other axes cast no doubt."""
    axis = torch.nn.functional.normalize(rows.mean(0), dim=0)[:, None]
    best = _best(rows @ axis, strength, control @ axis)
    return -torch.inf if best is None else best[0] - 2 * _mixture_gain(control @ axis) * len(rows)


def _reweighs_support(fit: _Mixture, rows: Tensor, control: Tensor) -> bool:
    """An imperfect experiment on bounded factors also looks like a mixture along its move. It pins nothing."""
    return bool(torch.linalg.eigvalsh(fit.spread)[0] > MAX_PINNED / 10) and support_blocks(rows, control) is not None


def _em(rows: Tensor, strength: Tensor, chance: Tensor, steps: int, spread: Tensor | None = None) -> _Mixture:
    fit, identity = None, torch.eye(rows.shape[1]).double()
    for _ in range(steps):
        mean = (chance * strength) @ rows / (chance @ strength.square()).clamp_min(1e-9)
        centred = rows - strength[:, None] * mean
        # The control's spread counts for a fraction of a row, so that a few rows cannot collapse the normal.
        own = (centred.T * chance @ centred + 0.01 * identity) / (chance.sum() + 0.01) if spread is None else spread
        before, fit = fit, _Mixture(0.0, float(chance.mean()), mean, own)
        responding = fit.ratio(rows, strength) + chance.mean().log()
        total = responding.logaddexp((1 - chance.mean()).log())
        fit, chance = fit._replace(likelihood=float(total.sum())), (responding - total).exp()
        if before is not None and fit.likelihood < before.likelihood + 0.01:
            break
    assert fit is not None
    return fit


def _holds_control(fit: _Mixture, rows: Tensor, strength: Tensor, control: Tensor) -> bool:
    """Whether the rows reach the parts of the control that are least like responders, as non-responders would."""
    usual = strength.mean()
    ours, theirs = (fit.ratio(part, usual.expand(len(part))) for part in (rows, control))
    share = torch.tensor(fit.share)
    if (theirs + share.log()).logaddexp((1 - share).log()).mean() > 0.2 * fit.likelihood / len(rows):
        return False  # the control is such a mixture itself
    for part in (0.1, 0.3):
        expected = 0.75 * (1 - fit.share) * part * len(rows)
        if (ours < theirs.quantile(part)).sum() < expected - 2 * expected**0.5:
            return False
    return fit.share * len(rows) > 3 * rows.shape[1]


def _mixture_gain(control: Tensor) -> float:
    """Log-likelihood gain per control row of a two-component mixture over one Gaussian, less an AIC penalty."""
    (count, dim), ones = control.shape, torch.ones(len(control)).double()
    radius = control.square().sum(1)
    skew = control @ (radius @ control)
    gains = [
        _em(control, ones, 0.1 + 0.8 * (part > part.median()).double(), 40).likelihood
        for part in (radius, -radius, skew, -skew)
    ]
    return max(0.0, max(gains) - dim * (dim + 3) / 2) / count
