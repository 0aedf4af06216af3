"""Which chart of a curved surface, bent how, fills a box."""

from collections.abc import Sequence

from torch import Tensor

from pyrocrl.diagnostics.tolerances import MAX_EMPTINESS, MIN_BOX_GAIN
from pyrocrl.geometry.bent_box import bent_box, box_gain, emptiness
from pyrocrl.geometry.box import smallest_box
from pyrocrl.mixing.charts import Chart


def box_chart(charts: Sequence[Chart], targets: Tensor) -> tuple[Tensor, str]:
    """Return the codes that fill a box best, and in words how they were made.

    A surface without corners has a smallest box too, but it may lie at any angle. Then the principal axes of the first
    chart are the better guess: along them the rows change fastest and slowest.
    """
    if charts[0].codes.shape[1] == 1:
        return charts[0].codes, charts[0].name
    bent = [bent_box(chart.codes, targets) for chart in charts]
    empty, best = min((emptiness(codes), k) for k, codes in enumerate(bent))
    # In a small sample of correlated factors the rare corners look empty, but they still show in the outline.
    if empty < MAX_EMPTINESS or box_gain(charts[0].codes, bent[0]) > MIN_BOX_GAIN:
        return bent[best], f"{charts[best].name}, bent to fill a box"
    for chart in charts:
        # The axes of a flat cloud are only those of the linear map that mixed it.
        if chart.name == "linear" and chart.error <= charts[0].error:
            return chart.codes @ smallest_box(chart.codes), "linear, in its smallest box"
    return charts[0].codes, f"{charts[0].name}, on its principal axes since it fills no box"
