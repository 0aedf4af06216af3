"""The verdict on a representation, from the checks that all share and those of its signatures."""

from collections.abc import Container
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrocrl.diagnostics.checks import IDENTIFIED, UNIDENTIFIED, Assessment, Check
from pyrocrl.diagnostics.comparison import restarts_agree
from pyrocrl.diagnostics.page import FACTORS_DRAWN
from pyrocrl.diagnostics.predictive import predictive_table
from pyrocrl.diagnostics.report import Picture, Report
from pyrocrl.fitting.description import description_tables, left_out_readings
from pyrocrl.fitting.design import batch_caveats, batch_checks
from pyrocrl.fitting.own import own_checks
from pyrocrl.fitting.representation import Representation
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.labels import needed_rows
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import Examined
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import Mixing
from pyrocrl.plots.measurements import wavelengths
from pyrocrl.progress import stage
from pyrocrl.responses.report import screen_parts
from pyrocrl.signatures.refits import agreement_checks

_NETWORK = (
    "A neural decoder can bend a factor without changing the fit, so a factor is identified at best up to a monotone "
    "map, and a block up to a smooth one."
)
_NUISANCE = (
    "Directions without evidence were taken for nuisance, and further factors may be among them. A curve of a factor, "
    "such as one level of a discrete one, can pass for the factor itself."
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
    enough = _enough_data(fit, len(data.rows), needed := needed_rows(mixing.latent_dim))
    if len(data.rows) < needed and len(data.rows) < int(builtin.record.description.get("num_rows", needed)):
        raise ValueError(f"diagnose needs at least {needed} rows, got {len(data.rows)}. Pass more of them.")
    with isolated(), torch.enable_grad():
        data, basis = _sample(fit, mixing, data)
        rows = builtin.with_codes(fit.plain(data.rows))
        general, usual, affine = mixing.checks(builtin, rows, signatures)
        data, rows = data.select(usual.nonzero()[:, 0]), rows[usual]
        if not usual.all():
            basis += f" {int((~usual).sum())} outlying rows are left out."
        first = data._replace(rows=rows.first_view() if own is None else own.with_codes(data.rows))
        z = fit.factors(first.rows)
        found = signatures.assess(builtin, rows, affine, None if own is None else own.in_builtin_units(z))
        found.checks[:0] = (
            enough
            + _beside_measured(general, names, spec.measured)
            + ([] if own is None else own_checks(own, first.rows, names))
        )
        found.checks += _refits(representation, found)
        found.caveats += [_HIDDEN] + [_NETWORK] * (not affine) + [_NUISANCE] * bool(mixing.width)
        found.caveats += [_SENSORS] * (sensed is not None and not spec.batches) + batch_caveats(builtin)
        found.checks += batch_checks(builtin, representation.sensors, as_read, names)
        tables, pictures = _posterior_parts(representation, found)
        tables["readings"] = left_out_readings(builtin, rows)
        pictures += _measurement_pictures(representation, tables["readings"])
        if fit.record.agreement is not None:
            single = {j: names[j] for j, claim in enumerate(found.claims) if claim.verdict == IDENTIFIED}
            found.checks += restarts_agree(fit.record.agreement, single, 0.5 + 0.005 * spec.num_columns)
        sample, scored = (
            pd.DataFrame(z.numpy(), data.names, names),
            first.select(torch.randperm(len(z))[: spec.affordable_rows(200, 250)].sort().values),
        )
        if builtin.record.responses is not None:
            more, drawn = screen_parts(representation, sample, _labels(fit, data)["env"])
            tables, pictures = tables | more, drawn + pictures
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
    shown = [not summary.evidence.get("programmes"), (edges["low"] < edges["high"]).any(), shifts["target"].any()]
    return {"edges": edges, "experiments": summary.experiments_}, list(compress(pictures, shown))


def _measurement_pictures(representation: Representation, readings: pd.DataFrame | None) -> list[Picture]:
    builtin, pictures = representation.builtin, list[Picture]()
    if readings is not None:
        caption = "Measured values against readings by a regression that did not see them, with ridge regression's."
        pictures.append((caption, "calibration", {"table": readings}))
    if tables := description_tables(builtin.spec, builtin.record.description, representation.signatures.names):
        loadings = tables["loadings_"]
        shares = pd.Series(tables["explained_variance_ratio_"], loadings.index)
        pictures.append(
            ("The variance that each factor adds to those before it.", "explained_variance", {"model": shares})
        )
        if wavelengths(loadings.columns) is not None:
            pictures.append(("The first factors' loadings along the spectrum.", "spectra", {"model": loadings}))
    return pictures


def _sample(fit: Fit, mixing: Mixing, data: Examined) -> tuple[Examined, str]:
    """Choose the rows to examine, and say which."""
    count = mixing.max_examined if fit.spec.image_shape else fit.spec.affordable_rows(mixing.max_examined, 1)
    chosen = (labelled := data.rows.having(env=data.env)).some(count)
    if "env" in data.rows.tensors:
        chosen = torch.cat([chosen, labelled.missed_by(chosen)]).unique()
    return data.select(chosen), f"Based on {len(chosen):,} of {len(data.rows):,} rows."


def _beside_measured(checks: list[Check], names: list[str], measured: Container[str]) -> list[Check]:
    """A measured factor rests on its own cross-validation, and not on the decoder or the search."""
    others = [j for j, name in enumerate(names) if name not in measured]
    if len(others) == len(names):
        return checks
    bearing = [others if check.factors is None else [j for j in check.factors if j in others] for check in checks]
    pairs = zip(checks, bearing, strict=True)
    return [replace(check, factors=own) for check, own in pairs if own or not check.factors]


def _refits(representation: Representation, found: Assessment) -> list[Check]:
    """What `fit` saw on rows that a solve or a network had not, for the factors that are claimed."""
    description, names = representation.builtin.record.description, representation.signatures.names
    claimed, checks = [j for j, claim in enumerate(found.claims) if claim.verdict != UNIDENTIFIED], []
    if description and representation.summary is not None:
        checks += agreement_checks(description["stability"], names, claimed)
    for j in (j for j in claimed if "unseen" in description and not description["unseen"][j]):
        finding = f"{names[j]} passes in the rows that trained the networks, but not in those that were held out."
        checks.append(Check("It holds on unseen rows", names[j], 0, 1, False, finding, "Add rows.", [j]))
    return checks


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
