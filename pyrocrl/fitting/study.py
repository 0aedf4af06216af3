"""From a user's rows, labels and options to a fitted representation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.fitting.description import describe_factors, describe_transfer
from pyrocrl.fitting.design import batch_caveats, batch_checks, control_findings, find_design, leeway
from pyrocrl.fitting.own import check_own, fit_own
from pyrocrl.fitting.representation import Representation
from pyrocrl.fitting.responses import conditions_of, num_programmes, relative_options
from pyrocrl.fitting.run import fit_rows
from pyrocrl.fitting.session import Outcome, run_fit
from pyrocrl.fitting.uncertainty import summarize
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.sensor_guide import calibrated_rows
from pyrocrl.inference.training import FitOptions
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import check_sizes, labels_in, sorted_labels
from pyrocrl.io.matrices import side_by_side, without_columns
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.side import SideColumns, learn_units, measured_table, named_columns
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.mixing.selection import select_size
from pyrocrl.mixing.wide_sizing import with_nuisance
from pyrocrl.models.likelihoods import COUNTS
from pyrocrl.progress import stage
from pyrocrl.responses.means import measure
from pyrocrl.signatures import Auxiliary, Domains, Signature
from pyrocrl.signatures.combination import Combination
from pyrocrl.signatures.inputs import (
    check_combination,
    search_together,
    with_measured,
    with_ordered_labels,
)


def fit_representation(
    title: str, signatures: Sequence[Signature], options: Mapping[str, Any], X: Any, env: Any, **side: Any
) -> Outcome:
    """Check the input, decide the sizes, and fit. ``side`` holds the keywords of the estimator's ``fit``."""
    options = relative_options(options, env)
    check_combination(signatures, env, side["domain"], side["X_other"], side["dose"])
    signatures = with_measured(signatures, side["measured"] is not None)
    if env is None and not any(each.label == "env" for each in signatures):
        env, side["domain"] = side["domain"], None
    has_own = options.get("model") is not None
    spec, rows = read_input(
        title, options, X, env, has_own and env is not None or any(s.label for s in signatures), side
    )
    for name, values in spec.labels.items():
        check_sizes(rows.get(name), values, 1, name, pooled=True)
    _check_groups(rows)
    given, codes = spec.labels.get("env", []), rows.env if "env" in spec.labels else torch.zeros(0)
    if (spec := with_ordered_labels(signatures, spec)).labels.get("env", []) != given:
        rows = rows.having(env=spec.conditions(given, len(given))["env"][codes])
    grouping = None if has_own else conditions_of(signatures, spec, X, env, side["dose"], len(rows))
    if relative := bool(options.get("relative")):  # only the responses read labels and doses
        spec, rows = replace(spec, dosed=False), rows.having(dose=None, unit=None)
        options = {**options, "latent_dim": num_programmes(rows, options["latent_dim"])}
    own_names = list(side["data"] or {})
    plain = rows.having(**dict.fromkeys(own_names))
    if has_own:
        options = {**options, "latent_dim": check_own(options, rows, own_names)}
    elif options.get("guide") is not None or own_names:
        raise ValueError("guide and data are for a model of your own. Pass model=, or leave them out.")
    spec, plain, sensors, confounded = find_design(spec, signatures, options, plain, given, codes)
    rows = rows.having(**plain.given, domain=None) if spec.batches == "covariates" else rows
    as_read, plain = plain, plain if sensors is None else calibrated_rows(sensors, spec.sensor_label, plain)
    pooled = all(isinstance(each, Auxiliary | Domains) for each in signatures if each.label)
    mixing = select_size(spec, options, plain, pooled)
    if is_auto(options["latent_dim"]) and mixing.latent_dim < len(spec.measured):
        mixing = select_size(spec, {**options, "latent_dim": len(spec.measured)}, plain, pooled)
    mixing = replace(mixing, leeway=leeway(sensors))
    domain = next((each for each in ("domain", "env") if each in plain.tensors), None)
    domain = domain if any(each.label == "domain" for each in signatures) else None
    mixing = with_nuisance(mixing, options, plain, partial(search_together, signatures), domain)
    combination = Combination(signatures, mixing, options)
    combination.check_rows(plain)
    batch_size = options["batch_size"] or mixing.batch_size(max(each.batch_size for each in signatures))
    steering = FitOptions.of(options, title=title, batch_size=batch_size)

    def job() -> Outcome:
        fit, found, status, described = fit_rows(combination, plain, steering)
        fit.record.fingerprint, fit.record.confounded = fingerprint(plain), confounded or None
        fit.record.error = fit.error(described)
        fit.record.summary = summarize(found, fit, described.having(x=fit.factors(described), code=None))
        fit.record.description |= describe_factors(fit, described) | {"stability": found.stability(fit, described)}
        fit.record.description |= describe_transfer(fit, found, described, domain)
        if grouping is not None:
            fit.record.responses = measure(fit, plain, grouping, relative, side["dose"] is not None).get_state()
        untrained = steering.max_steps == 0 and steering.init == "random"
        left = [] if untrained or relative else mixing.findings(fit, described)
        findings = [*_outliers(fit, plain), *left, *found.findings(fit, described, explained=not left)]
        findings += Assessment([], batch_checks(fit, sensors, as_read, found.names)).warnings() + batch_caveats(fit)
        findings += control_findings(fit, plain, plain if spec.batches == "domain" else as_read, given, codes)
        own = None
        if has_own:
            own, status, more = fit_own(fit, found, options, rows, own_names, steering, status)
            findings += more
        sensed = None if sensors is None else fit.with_sensors(sensors)
        representation = Representation(found, fit, own, sensed)
        if status != "interrupted" and not untrained:
            findings += _open_directions(representation)
        return Outcome(representation, status, findings)

    return run_fit({**options, "signatures": list(signatures)}, rows.fingerprint(), job)


def _check_groups(rows: Rows) -> None:
    if "unit" not in rows.tensors:
        return
    labels = rows.env if "env" in rows.tensors else torch.zeros(len(rows), dtype=torch.long)
    if len((rows.get("unit") * (labels.max() + 1) + labels).unique()) < len(labels.unique()) + 2:
        raise ValueError(
            "groups leaves no replicates: the rows of nearly every label are one group, so nothing shows how much "
            "groups differ by chance. Give groups the wells, animals or specimens within the labels."
        )


def fingerprint(rows: Rows) -> str:
    """A digest by which the training rows are known again, whatever else comes with them."""
    return Rows(x=rows.x, **rows.given).first_view().fingerprint()


@stage("Checking the rows")
def read_input(
    title: str, options: Mapping[str, Any], X: Any, env: Any, labelled: bool, side: Mapping[str, Any]
) -> tuple[DataSpec, Rows]:
    columns = SideColumns.of(X, env, side["domain"], side["data"], options["covariates"], options["size_factors"])
    named: dict[str, Any] = {name: side[name] for name in ("dose", "groups") if isinstance(side[name], str)}
    columns = replace(columns, measured=named_columns(side["measured"]), **named)
    kinds = (options["likelihood"] == "bernoulli", options["likelihood"] in COUNTS)
    if (views := side_by_side(*(without_columns(each, columns.names) for each in (X, side["X_other"])))) is None:
        spec, rows = DataSpec.learn(title, X, columns, *kinds)
    else:
        spec = replace(DataSpec.learn(title, views[0], SideColumns(), *kinds)[0], side=columns, split=views[1])
        rows = spec.rows(X)
    given = {"env": env} if labelled else {}
    given |= {} if side["domain"] is None else {"domain": side["domain"]}
    labels = {name: sorted_labels(labels_in(X, each, name), len(rows), name)[1] for name, each in given.items()}
    units = {} if side["measured"] is None else learn_units(measured_table(X, side["measured"], len(rows)))
    spec = replace(spec, labels=labels, measured=units, dosed=side["dose"] is not None)
    return spec, spec.attach(rows, X, env, **side)


@stage("Measuring uncertainty")
def _open_directions(representation: Representation) -> list[str]:
    """Note the factors that the frame's posterior leaves in doubt, for queries to warn of. Return the warning."""
    uncertainty, owner = representation.uncertainty(), representation.signatures.owner
    if uncertainty is None or not (failed := [check for check in uncertainty.checks() if not check.passed]):
        return []
    doubted = owner.found.evidence["doubted"].copy()
    doubted[[j for check in failed for j in check.factors or ()]] = True
    owner.found = owner.found.having(doubted=doubted)
    return Assessment([], failed).warnings()


def _outliers(fit: Fit, rows: Rows) -> list[str]:
    """Note, for each outlier, the column in which it lies furthest out. Return the warning."""
    if not len(positions := fit.record.outliers):
        return []
    furthest = rows[torch.from_numpy(positions)].mapped(
        lambda part: read(part.x).nan_to_num().abs().flatten(1).argmax(1)
    )
    fit.record.outlier_columns = [fit.spec.column_names[j % fit.spec.num_columns] for j in furthest.tolist()]
    columns = [name for name, _ in Counter(fit.record.outlier_columns).most_common()]
    return [
        f"{len(positions)} rows lie far from the rest and were set aside as outliers: rows "
        f"{listing(positions.tolist())}, furthest out in the columns {listing(columns, 5)}. outliers_ and "
        "outlier_columns_ list them all; transform still encodes them. To fit them too, set outliers='keep'."
    ]
