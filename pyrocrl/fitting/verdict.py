"""The verdict on a representation, from the checks that all share and those of its signatures."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check
from pyrocrl.diagnostics.comparison import restarts_agree
from pyrocrl.diagnostics.page import FACTORS_DRAWN
from pyrocrl.diagnostics.predictive import predictive_table
from pyrocrl.diagnostics.report import Picture, Report
from pyrocrl.fitting.design import batch_caveats, batch_checks
from pyrocrl.fitting.own import own_checks
from pyrocrl.fitting.representation import Representation
from pyrocrl.fitting.study import fingerprint
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import Examined
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import Mixing
from pyrocrl.mixing.checks import among
from pyrocrl.progress import stage

_MIN_ROWS = 20
_NETWORK = (
    "A neural decoder can bend a factor without changing the fit, so a factor is identified at best up to a monotone "
    "map, and a block up to a smooth one."
)
_NUISANCE = (
    "Directions without evidence were taken for nuisance, and further factors may be among them. A curve of a factor, "
    "such as one level of a discrete one, can pass for the factor itself, and so can a drift of the sensors."
)
_SENSORS = (
    "The domains' sensors differ, and the rows are examined after calibration. A shift of a factor that is no larger "
    "than the offsets cannot be told from them."
)
_HIDDEN = "A factor that moves only one column, or less than the noise, cannot be told from noise."


@stage("Testing the assumptions")
def diagnose(representation: Representation, data: Examined, estimator: Any) -> Report:
    """``estimator`` is only named in the report, and handed to the plots of images."""
    signatures, builtin, own = representation.signatures, representation.builtin, representation.own
    fit, sensed = own or builtin, representation.sensed
    as_read, data = data.rows, data if sensed is None else data._replace(rows=sensed.plain(data.rows))
    mixing, spec, names = signatures.mixing, fit.spec, signatures.names
    enough = _enough_data(fit, len(data.rows), needed := max(_MIN_ROWS, 3 * mixing.latent_dim))
    if len(data.rows) < needed and fit.record.fingerprint != fingerprint(fit.plain(data.rows)):
        raise ValueError(f"diagnose needs at least {needed} rows, got {len(data.rows)}. Pass more of them.")
    with isolated(), torch.enable_grad():
        data, held, basis = _sample(fit, mixing, data)
        rows = builtin.with_codes(fit.plain(data.rows))
        general, usual, affine = mixing.checks(builtin, rows, held, signatures)
        data, rows, held = data.select(usual.nonzero()[:, 0]), rows[usual], held[usual]
        if not usual.all():
            basis += f" {int((~usual).sum())} outlying rows are left out."
        first = data._replace(rows=rows.first_view() if own is None else own.with_codes(data.rows))
        z = fit.factors(first.rows)
        found = signatures.assess(builtin, rows, held, affine, None if own is None else own.in_builtin_units(z))
        found.checks[:0] = enough + general + ([] if own is None else own_checks(own, first.rows, names))
        found.caveats += [_HIDDEN] + [_NETWORK] * (not affine) + [_NUISANCE] * bool(mixing.width)
        found.caveats += [_SENSORS] * (sensed is not None and not spec.batches) + batch_caveats(builtin)
        found.checks += batch_checks(builtin, representation.sensors, as_read, names)
        tables, pictures = _posterior_parts(representation, found)
        if fit.record.agreement is not None:
            single = {j: names[j] for j, claim in enumerate(found.claims) if claim.verdict == IDENTIFIED}
            found.checks += restarts_agree(fit.record.agreement, single, 0.5 + 0.005 * spec.num_columns)
        sample, scored = (
            pd.DataFrame(z.numpy(), data.names, names),
            first.select(among(held, spec.affordable_rows(200, 250))),
        )
        return Report.of(
            spec.title,
            found,
            names,
            found.level(affine and not mixing.width),
            basis=basis,
            num_draws=(num_draws := 100 if spec.image_shape else 250),
            pointwise=fit.pointwise(scored.rows, num_draws).set_axis(scored.names),
            predictive=_predictive(fit, first),
            columns=representation.top_columns(first.rows, z, 10),
            sample=sample,
            sizes=mixing.evidence,
            restarts=fit.record.agreement,
            pictures=pictures
            + signatures.pictures(builtin, sample, _labels(fit, data))
            + (_image_pictures(estimator, fit, first.rows, names) if spec.image_shape else []),
            **tables,
        )


def _enough_data(fit: Fit, num_rows: int, needed: int) -> list[Check]:
    """Checks that are listed only where they fail."""
    few = f"{num_rows} rows are too few to test any assumption on.", "Add rows or, if they are channels, transpose X."
    lone = "One column cannot tell a factor from noise.", "Add columns or, if the table is in long form, pivot it."
    checks = [
        Check("There are enough rows", "rows", num_rows, needed, False, *few),
        Check("There are several columns", "columns that vary", fit.spec.num_varying, 2, False, *lone),
    ]
    return [check for check in checks if not check.passed]


def _posterior_parts(representation: Representation, found: Assessment) -> tuple[dict[str, Any], list[Picture]]:
    """Add the posterior's checks to ``found``, and return the tables and pictures of experiments."""
    if (summary := representation.summary) is None:
        return {}, []
    caption = "The graph, from causes on the left. Red edges raise their effect, and blue ones lower it. Grey factors "
    caption += "are mixtures."
    if (uncertainty := representation.uncertainty()) is None:
        return {"experiments": summary.experiments_}, [(caption, "graph", {"model": summary.graph_})]
    found.checks += uncertainty.checks()
    edges, shifts = uncertainty.edges.copy(), uncertainty.shifts
    pictures: list[Picture] = [
        (f"{caption} Dashed edges are in doubt.", "graph", {"model": summary.graph_, "edges": edges}),
        (
            "The slope of each edge, with its 90% interval. Hollow ones are less likely than not.",
            "edges",
            {"model": edges},
        ),
        ("How far each experiment moves its targets, with 90% intervals.", "shifts", {"model": shifts}),
    ]
    shown = [True, bool((edges["low"] < edges["high"]).any()), bool(shifts["target"].any())]
    return {"edges": edges, "experiments": summary.experiments_}, list(compress(pictures, shown))


def _sample(fit: Fit, mixing: Mixing, data: Examined) -> tuple[Examined, Tensor, str]:
    """Choose the rows to examine. Return them, a mask of those that training never saw, and that in words."""
    rows, held = data.rows, torch.ones(len(data.rows), dtype=torch.bool)
    count = mixing.max_examined if fit.spec.image_shape else fit.spec.affordable_rows(mixing.max_examined, 1)
    chosen = (labelled := rows.having(env=data.env)).some(count)
    if "env" in rows.tensors:
        chosen = torch.cat([chosen, labelled.missed_by(chosen)]).unique()
    if known := fit.record.fingerprint == fingerprint(fit.plain(rows)):
        held = torch.zeros_like(held).index_fill(0, torch.from_numpy(fit.record.held_out), True)
        chosen = torch.cat([chosen, held.nonzero()[:, 0]]).unique()
    basis = f"Based on {len(chosen):,} of {len(rows):,} rows" + (
        f" of the training data, {int(held.sum()):,} of which were held out." if known else ", taken as held out."
    )
    return data.select(chosen), held[chosen], basis


def _predictive(fit: Fit, data: Examined) -> pd.DataFrame:
    """Rows are drawn from the prior under each row's label, since a row's own posterior would only copy it."""
    data = data.select(data.rows.having(env=data.env).some(max(200, fit.spec.affordable_rows(4000, 2))))
    pair, columns = [read(data.rows.x), fit.simulate(data.rows)[1]], fit.spec.column_names
    if fit.spec.scaling.counts:
        pair = [part.log1p() for part in pair]
    every = 1 + len(columns) * len(data.env.unique()) // 200_000
    observed, simulated = (part[:, ::every].numpy() for part in pair)
    return predictive_table(observed, simulated, data.env.numpy(), data.labels, columns[::every])


def _labels(fit: Fit, data: Examined) -> dict[str, np.ndarray]:
    labels = {"env": np.fromiter(data.labels, object)[data.env.numpy()]}
    if "domain" in data.rows.tensors:
        labels["domain"] = np.fromiter(fit.spec.labels["domain"], object)[data.rows.get("domain").numpy()]
    return labels


def _image_pictures(estimator: Any, fit: Fit, rows: Rows, names: list[str]) -> list[Picture]:
    given = {"model": estimator, "X": fit.spec.scaling.restore(read(rows.x[:: 1 + len(rows) // 200]))}
    return [
        ("Images above their reconstructions.", "reconstructions", given),
        ("Each factor moved by itself.", "traversals", {**given, "factors": names[:FACTORS_DRAWN]}),
    ]
