"""Whether rows simulated from the model look like the real ones, column by column and label by label."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from pyrocrl.diagnostics.checks import min_rows
from pyrocrl.diagnostics.tolerances import MAX_LOG_RATIO, MAX_SHIFT, RATIO_ERRORS, SHIFT_ERRORS


def predictive_table(
    observed: np.ndarray,
    simulated: np.ndarray,
    env: np.ndarray,
    labels: Sequence[Hashable],
    columns: Sequence[Hashable],
) -> pd.DataFrame:
    """Compare ``observed`` rows with as many ``simulated`` ones. ``env`` holds positions in ``labels``.

    ``shift`` is the difference of the means, in the column's standard deviations. ``spread`` is the ratio of the
    standard deviations. A cell is ``flagged`` if either is off by more than sampling and a small allowance explain.
    """
    real, drawn = pd.DataFrame(observed), pd.DataFrame(np.where(np.isnan(observed), np.nan, simulated))
    deviation = real.std()
    # A column that hardly varies, such as a pixel of the background, would make any error look large.
    unit = deviation.where(deviation > 0).clip(lower=0.3 * deviation.mean())
    real, drawn = (((part - real.mean()) / unit).groupby(env) for part in (real, drawn))
    count, variances = real.count(), real.var() + drawn.var()
    shift = drawn.mean() - real.mean()
    spread = ((drawn.var() + 0.01) / (real.var() + 0.01)) ** 0.5
    flagged = (shift.abs() > MAX_SHIFT + SHIFT_ERRORS * (variances / count) ** 0.5) | (
        np.log(spread).abs() > MAX_LOG_RATIO + RATIO_ERRORS / count**0.5
    )
    index = pd.MultiIndex.from_product(
        [pd.Index(items, tupleize_cols=False) for items in ([labels[code] for code in count.index], list(columns))],
        names=["env", "column"],
    )
    parts = {"rows": count, "shift": shift, "spread": spread, "flagged": flagged}
    table = pd.DataFrame({name: part.to_numpy().ravel() for name, part in parts.items()}, index)
    return table[(table["rows"] >= min_rows(1)) & table["shift"].notna()]
