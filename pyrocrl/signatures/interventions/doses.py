"""Each experiment's dose curve, from how far its rows move."""

import torch
from torch import Tensor

from pyrocrl.models.equations import DoseCurves, hill
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.signatures.interventions.moments import Moments

_MAX_LEVELS = 32
# The prior of a Hill slope's log, which keeps it between about 0.5 and 3.
_LOG_SLOPE, _LOG_SLOPE_SPREAD = 0.2, 0.5
_GRID = torch.linspace(-1, 1, 25).double()


@torch.no_grad()
def fit_curves(moves: Tensor, env: Tensor, dose: Tensor, num_labels: int) -> DoseCurves:
    """``moves`` is each row's distance from the control, in units of its noise. A curve needs two doses."""
    curves = DoseCurves(num_labels)
    for code, rows in enumerate(env.argsort(stable=True).split(env.bincount().tolist())):
        rows = rows[dose[rows] != 0]
        given = dose[rows][~dose[rows].isnan()]
        if code and len(given):
            curves.tried[code] = torch.stack([given.min(), given.max()])
            if given.min() < given.max() or len(given) < len(rows):
                curves.graded[code] = True
                curves.log_half[code], curves.log_slope[code] = _curve(moves[rows].double(), dose[rows].double())
    return curves


def _curve(moves: Tensor, dose: Tensor) -> tuple[Tensor, Tensor]:
    """The posterior mode of the half dose and the slope, as logs, with the full effect profiled out."""
    logs = dose.log().nan_to_num(torch.inf, torch.inf)
    low, high = logs.min(), logs[logs.isfinite()].max()
    level = logs.unique(return_inverse=True)[1]
    if level.max() >= _MAX_LEVELS:
        level = (
            ((logs - low) / (high - low) * _MAX_LEVELS).clamp_max(_MAX_LEVELS + 1).long().unique(return_inverse=True)[1]
        )
    counts = level.bincount().double()
    doses, sums = (
        (level.bincount(logs) / counts).exp(),
        moves.new_zeros(len(counts), moves.shape[1]).index_add(0, level, moves),
    )
    middle, reach = (low + high) / 2, (high - low) / 2 + 1
    best, widths = torch.stack([middle, middle.new_tensor(_LOG_SLOPE)]), torch.stack([reach + 2, reach.new_tensor(1.5)])
    for _ in range(2):
        half, slope = (best + widths * torch.cartesian_prod(_GRID, _GRID)).T
        shares = hill(doses, half[:, None], slope[:, None].exp())
        explained = (shares @ sums).square().sum(1) / (shares.square() @ counts).clamp_min(1e-30)
        score = explained - ((half - middle) / reach).square() - ((slope - _LOG_SLOPE) / _LOG_SLOPE_SPREAD).square()
        best, widths = torch.stack([half, slope])[:, score.argmax()], widths / 6
    return best[0], best[1]


def mean_strength(env: Tensor, strength: Tensor, weight: Tensor, num_labels: int = 0) -> Tensor:
    return env.bincount(weight * strength, num_labels) / env.bincount(weight, num_labels).clamp_min(1e-12)


def levelled(z: Tensor, env: Tensor, strength: Tensor, weight: Tensor) -> Tensor:
    """Values that are centred on the control, as if each label's rows had all been given its average strength."""
    sums = z.new_zeros(int(env.max()) + 1, z.shape[1]).index_add(0, env, z * (weight * strength)[:, None])
    moves = sums / env.bincount(weight * strength.square()).clamp_min(1e-12)[:, None]
    return z + (mean_strength(env, strength, weight)[env] - strength)[:, None] * moves[env]


def curve_errors(
    prior: InterventionalPrior, moments: Moments, env: Tensor, dose: Tensor | None, strength: Tensor, weight: Tensor
) -> Tensor:
    """Square roots of each label's Gauss-Newton covariance of the logs of its half dose, slope and full effect."""
    (num_labels, dim), curves = moments.means.shape, prior.curves
    if curves is None or dose is None:
        return torch.zeros(num_labels, 3, 3)
    slope, bend = curves.log_slope[env].exp(), strength * (1 - strength)
    scores = torch.stack([-slope * bend, bend * strength.logit(1e-6), strength], 1)
    products = (weight[:, None] * scores)[:, None] * scores[..., None]
    full = moments.means / mean_strength(env, strength, weight, num_labels).clamp_min(1e-3)[:, None]
    size = (full * torch.linalg.solve(moments.covariances + 0.01 * torch.eye(dim), full)).sum(1)
    information = torch.zeros(num_labels, 3, 3).index_add(0, env, products) * size[:, None, None]
    covariance = (information + torch.tensor([2.0, _LOG_SLOPE_SPREAD, 1.0]).pow(-2).diag()).inverse()
    return torch.linalg.cholesky(covariance) * curves.graded[:, None, None]
