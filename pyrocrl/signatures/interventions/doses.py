"""Each experiment's dose curve, from how far its rows move."""

import torch
from torch import Tensor

from pyrocrl.models.equations import DoseCurves, hill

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


def full_moves(z: Tensor, env: Tensor, strength: Tensor, num_labels: int) -> Tensor:
    """Each label's mean at strength 1, by regression through the origin."""
    sums = z.new_zeros(num_labels, z.shape[1]).index_add(0, env, z * strength[:, None])
    return sums / env.bincount(strength.square(), num_labels).clamp_min(1e-12)[:, None].to(z)


def levelled(z: Tensor, env: Tensor, strength: Tensor) -> Tensor:
    """The rows as if each label's had all been given its average strength."""
    usual = (env.bincount(strength) / env.bincount().clamp_min(1))[env]
    return (
        z
        + (usual - strength)[:, None].to(z)
        * full_moves(z - z[env == 0].mean(0), env, strength, int(env.max()) + 1)[env]
    )
