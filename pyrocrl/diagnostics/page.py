"""The report as one HTML page. Text is escaped by the template, and pictures are embedded."""

import base64
import io
import math
import warnings
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from pyrocrl import plots
from pyrocrl._version import __version__
from pyrocrl.plots.canvas import detached

if TYPE_CHECKING:
    from pyrocrl.diagnostics.report import Report

FACTORS_DRAWN = 8
_ROWS_SHOWN = 100
# A cloud of more points than this is kept as pixels inside its vector picture.
_MAX_VECTOR_POINTS = 300


def render(report: "Report") -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"cell": _cell, "log10": math.log10}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    pictures = list(report.pictures)
    if all(name != "traversals" for _, name, _ in pictures):
        shown = report.columns[report.columns["factor"].isin(report.columns["factor"].unique()[:FACTORS_DRAWN])]
        caption = "The columns that each one moves most. Red rises with it, blue falls, and hollow is curved."
        if len(shown) < len(report.columns):
            caption += f" Only the first {FACTORS_DRAWN} factors are drawn; report.columns has them all."
        pictures.append((caption, "top_columns", {"table": shown}))
    if report.pointwise["pareto_k"].notna().any():
        caption = "Pareto k of each row. To the left of the line, the guide is close to the row's posterior."
        pictures.append((caption, "pareto_k", {"k": report.pointwise["pareto_k"], "limit": report.max_k}))
    if len(report.predictive):
        caption = "Simulated against real rows, a point for each column under each label. A good model is at the cross."
        pictures.append((caption, "predictive_checks", {"table": report.predictive}))
    tables = {
        "Edges": None if report.edges is None else report.edges.nlargest(_ROWS_SHOWN, "probability"),
        "Experiments": None if report.experiments is None else report.experiments.reset_index().head(_ROWS_SHOWN),
        "Hits": None if report.hits is None else report.hits.reset_index().head(_ROWS_SHOWN),
        "Errors on left-out conditions": None if report.responses is None else report.responses.reset_index(),
        "Every check": report.checks.sort_values("passed", kind="stable").drop(columns="finding"),
        "The columns that each factor moves most": report.columns,
        "Where simulated rows differ most": report.predictive[report.predictive["flagged"]].reset_index().head(50),
        "The choice of sizes": report.sizes,
        "Agreement between restarts": report.restarts,
    }
    return template.render(
        report=report,
        pictures=[(caption, _picture(name, arguments)) for caption, name, arguments in pictures],
        tables={title: table for title, table in tables.items() if table is not None and len(table)},
        version=__version__,
    )


def _cell(value: Any) -> Any:
    if isinstance(value, list) or value is None:
        return ", ".join(map(str, value or ()))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if not isinstance(value, float) else "" if value != value else f"{value:.3g}"


def _picture(name: str, arguments: dict[str, Any]) -> str:
    import matplotlib.lines

    # A label is the user's text, in which dollar signs are no mathematics.
    with (
        matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "pyrocrl"}),
        detached(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout")
        figure, buffer = getattr(plots, name)(**arguments).figure, io.BytesIO()
        for line in figure.findobj(matplotlib.lines.Line2D):
            line.set_rasterized(len(line.get_xydata()) > _MAX_VECTOR_POINTS)
        figure.savefig(buffer, format="svg", dpi=120, metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()
