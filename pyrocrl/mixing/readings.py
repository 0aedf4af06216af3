"""The factors of a wide code with measured rows: their readings, beside what the other signatures found."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyrocrl.diagnostics.tolerances import MIN_AGREEMENT
from pyrocrl.geometry.linear import affine_regression
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.calibration import calibrate, correlation, validation

# The share of a component that the factors before it must leave, for it to be one more.
_NEW = 0.1
# The most squared error, over that of a reading, at which a found direction predicts the measured rows as well.
_AS_GOOD = 1.1


def with_readings(
    values: Tensor, rows: Rows, directions: Tensor, found: int, dim: int, grows: bool, domain: Tensor | None
) -> dict[str, Any]:
    """The fields of a mixing whose factors are the measured quantities, the ``found`` directions, and then the rest.

    A found direction takes the place of a reading if it predicts the measured rows about as well, since all rows
    shaped it. Otherwise one that is nearly a reading gives way to it.
    """
    (readout, unseen, transfers), measured = calibrate(values, rows, domain), rows.get("measured")
    features, count = readout(values), measured.shape[1]
    own, directions = torch.eye(features.shape[1])[:, -count:], pad(directions, (0, 0, 0, count))
    z, taken = features @ directions[:, :found], list[int]()
    for k, column in enumerate(measured.T if found else ()):
        seen = ~column.isnan()
        best = int(torch.tensor([correlation(each, column[seen]) for each in z[seen].T]).abs().argmax())
        weight, bias = affine_regression(z[seen][:, [best]], column[seen, None])
        line = z[:, best] * weight[0] + bias
        errors = [(each[seen] - column[seen]).square() for each in (line, unseen[:, k])]
        if best not in taken and errors[0].mean() < min(_AS_GOOD * errors[1].mean(), column[seen].var() / 2):
            own[:, k], unseen[seen, k], taken = directions[:, best] * weight[0], line[seen], [*taken, best]
    readings = features @ own
    rest = [j for j in range(found) if j not in taken]
    rest = [j for j in rest if max(abs(correlation(z[:, j], each)) for each in readings.T) < MIN_AGREEMENT]
    rest = rest if grows else rest[: dim - count]
    others = own[:, [k for k in range(count) if own[-count:, k].any()]]
    chosen = torch.cat([directions[:, sorted(taken + rest)], others], 1)
    for direction in directions[:, found:].T[:, :, None]:
        inputs, target = (features @ chosen).double(), (features @ direction).double()
        weight, bias = affine_regression(inputs, target)
        if chosen.shape[1] < dim and (target - inputs @ weight).var() > _NEW * (1 if grows else 1e-4) * target.var():
            chosen = torch.cat([chosen, direction - chosen @ weight.float()], 1)
    return {
        "directions": chosen / (features @ chosen).std(0).clamp_min(1e-12),
        "num_found": len(taken + rest),
        "readout": readout,
        "readout_dim": readout.projection.shape[1],
        "measured_directions": own,
        "validation": validation(unseen, readings, rows),
        "transfers": transfers,
    }
