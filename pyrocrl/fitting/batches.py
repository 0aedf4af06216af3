"""Batches beside experiments: which rows share one, and what the user is told when the two are confounded."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import MAX_BATCH_SHARE, MIN_WITHIN_SHARE
from pyrocrl.fitting.sensors import given_sizes, origin, why_no_sensors
from pyrocrl.geometry.linear import group_means
from pyrocrl.geometry.two_way import TwoWay, linked_groups
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.sensor_fit import calibrated_rows
from pyrocrl.io.arrays import listing
from pyrocrl.io.rows import Rows
from pyrocrl.io.side import MAX_LEVELS
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import start_rows
from pyrocrl.mixing.batches import batch_sensors, survey
from pyrocrl.mixing.working import working_values
from pyrocrl.models.sensors import Sensors
from pyrocrl.progress import stage

_SURVEY_ROWS = 12_000
_APART = "Batches can be told from experiments"
_ADVICE = "Put controls in every batch, and name the batches in domain=."


class Batches(NamedTuple):
    """The ``spec`` and ``rows`` with the batches that have ``sensors``, if any, and what is left ``confounded``.

    That may hold the labels that are ``unlinked`` to the control, the number of directions that were taken for
    ``offsets`` or ``kept`` as factors though no label varies in them, and whether offsets were ``told`` by their
    place across the signal's subspace, and ``settled`` within it.
    """

    spec: DataSpec
    rows: Rows
    sensors: Sensors | None
    confounded: dict[str, Any]


@stage("Comparing batches")
def find_batches(
    spec: DataSpec, options: Mapping[str, Any], rows: Rows, labels: Sequence[Hashable], codes: Tensor
) -> Batches:
    """Fit the domains' sensors or else, if they have offsets, those of the ``labels`` that the rows' ``codes`` name.

    Those are the labels as they were given, in which several controls are still apart.
    """
    declared, (dim, degree) = "domain" in spec.labels, given_sizes(options)
    if (obstacle := why_no_sensors(spec, options, rows)) and declared:
        return _as_covariates(spec, rows)
    if obstacle or not declared and (options["init"] == "random" or len(labels) < 2):
        return Batches(spec, rows, None, {})
    batched = rows if declared else rows.having(domain=codes)
    by_batch = batched.having(env=batched.get("domain"))
    with isolated(), torch.enable_grad():
        if not declared:
            sample = by_batch[by_batch.some(min(_SURVEY_ROWS, start_rows(rows)))]
            if not (seen := survey(_values(sample), _anew(sample.env), dim, False)).offsets:
                return Batches(spec, rows, None, {"kept": seen.kept} if seen.kept else {})
        chosen = rows.some(start_rows(rows))
        sample = batched[torch.cat([chosen, rows.missed_by(chosen), by_batch.missed_by(chosen)]).unique()]
        x, design = _values(sample), TwoWay(sample.get("domain"), conditions(sample))
        if declared or len(seen.log_gains) < len(labels):
            seen = survey(x, design.batch, dim, declared)
        sensors, settled = batch_sensors(x, design, seen, origin(spec), dim, degree)
    unlinked = _unlinked(spec, batched)
    found = {"unlinked": unlinked, "offsets": seen.offsets, "kept": seen.kept, "told": seen.floor, "settled": settled}
    spec = replace(spec, labels={"domain": list(labels), **spec.labels}, batches="domain" if declared else "env")
    return Batches(spec, batched, sensors, found)


def _as_covariates(spec: DataSpec, rows: Rows) -> Batches:
    """Each batch adds to the decoder's output. That takes all of a batch's mean, so batches must be alike in design."""
    domain, count = rows.get("domain"), len(spec.labels["domain"])
    if spec.image_shape or len(rows.x.shape) > 2:
        raise ValueError("Batches get no offsets in images or in pairs of views. Leave domain out, or add Domains().")
    if count > MAX_LEVELS:
        raise ValueError(f"domain has {count:,} batches, and the limit here is {MAX_LEVELS:,}. Merge some of them.")
    side = replace(spec.side, batch_shares=tuple((domain.bincount() / len(domain)).tolist()))
    covariates = side.with_batches(rows.given.get("covariates"), domain)
    found = {"unlinked": _unlinked(spec, rows), "told": False}
    return Batches(
        replace(spec, side=side, batches="covariates"), rows.having(covariates=covariates, domain=None), None, found
    )


def _unlinked(spec: DataSpec, rows: Rows) -> list[Hashable]:
    """The labels that no chain of batches and shared labels links to the control."""
    groups = linked_groups(rows.get("domain"), conditions(rows))[rows.get("domain")]
    apart = rows.env.bincount(torch.isin(groups, groups[rows.env == 0]).double()) == 0
    return [label for label, alone in zip(spec.labels["env"], apart.tolist(), strict=True) if alone]


def conditions(rows: Rows) -> Tensor:
    """Codes for the rows that have one law: a label at about one dose. A dose of 0 is the control."""
    if "dose" not in rows.tensors:
        return _anew(rows.env)
    dose = rows.get("dose")
    treated = (dose != 0) & (rows.env != 0)
    steps = _anew((4 * dose.log2()).round().nan_to_num(1e4, 1e4, -1e4))
    return _anew((rows.env * (steps.max() + 1) + steps) * treated)


def batch_checks(fit: Fit, sensors: Sensors | None, rows: Rows, names: list[str]) -> list[Check]:
    """Whether a batch may be behind a factor. The ``rows`` are as they were read, and ``fit`` is of calibrated ones."""
    found, checks = fit.record.confounded or {}, []
    if not found:
        return []
    rows = rows[rows.some(fit.spec.affordable_rows(_SURVEY_ROWS, 1))]
    domain, rows = rows.tensors.get("domain"), rows if sensors is None else calibrated_rows(sensors, "domain", rows)
    z = fit.transform(rows).double()
    if kept := found.get("kept"):
        within = (z - group_means(z, rows.env)[rows.env]).var(0) / z.var(0)
        still = (within < MIN_WITHIN_SHARE).nonzero()[:, 0].tolist()
        finding = (
            f"The labels differ in {_directions(kept)} in which the rows of no label vary. That is taken for a factor, "
            "but a batch would look the same: the two are confounded."
        )
        checks.append(Check(_APART, "directions without variance", kept, 0, True, finding, _ADVICE, still))
    if not fit.spec.batches:
        return checks
    if (unlinked := found["unlinked"]) and not found["told"]:
        share = len(unlinked) / (len(fit.spec.labels["env"]) - 1)
        finding = (
            f"The batches of {listing(unlinked)} share no label with the control's, and these columns cannot tell "
            "an offset from a factor: batch and experiment are confounded."
        )
        doubted = range(len(names) * (share > 0.5))
        checks.append(Check(_APART, "unlinked labels", share, 0, True, finding, _ADVICE, doubted))
    elif unlinked and sensors is not None and not found["settled"]:
        some = rows[:: 1 + len(rows) // 1000]
        moved = some.having(x=read(some.x) + sensors.offset_spread * torch.randn(some.x.shape))
        for j, share in enumerate(((fit.transform(moved) - fit.transform(some)).var(0) / z.var(0)).tolist()):
            finding = f"The batches' offsets move {names[j]} much as experiments do: the two are confounded."
            checks.append(Check(_APART, names[j], share, MAX_BATCH_SHARE, True, finding, _ADVICE, [j]))
    advice = "Add Domains() to the signatures."
    if fit.spec.batches == "covariates":
        domain, advice = fit.spec.side.batches_in(rows.given["covariates"]), "Give every batch the same mix of labels."
    if domain is not None and fit.spec.batches != "env":
        excess = TwoWay(_anew(read(domain)), conditions(rows)).excess(z / z.std(0))[0].diagonal()
        for j, share in enumerate(excess.tolist()):
            finding = f"Rows of one label still differ between batches in {names[j]}, after their offsets are removed."
            checks.append(
                Check(
                    "The batches differ only in their sensors",
                    names[j],
                    share,
                    MAX_BATCH_SHARE,
                    True,
                    finding,
                    advice,
                    [j],
                )
            )
    return checks


def batch_caveats(fit: Fit) -> list[str]:
    """What was assumed, where batches that share no label with the control's had their offsets removed."""
    found = fit.record.confounded or {}
    if not found.get("unlinked") or not found["told"]:
        return []
    seen = f"The batches of {listing(found['unlinked'])} share no label with the control's."
    if fit.spec.batches == "env":
        seen = f"The labels differ in {_directions(found['offsets'])} in which the rows of no label vary."
    return [
        f"{seen} Such differences were removed as batch offsets (see offsets_). An effect on a factor that is constant "
        f"within every batch{'' if found['settled'] else ', or a shift no larger than the offsets,'} is confounded "
        f"with them. {_ADVICE}"
    ]


def _directions(count: int) -> str:
    return "one direction" if count == 1 else f"{count} directions"


def _anew(codes: Tensor) -> Tensor:
    return codes.unique(return_inverse=True)[1]


def _values(rows: Rows) -> Tensor:
    return working_values(read(rows.x), {}, False, 100).values
