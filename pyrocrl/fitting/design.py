"""Which rows share their sensors, the fit of that design, and what the user is told of batches and controls."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.diagnostics.checks import Check, divergence, min_rows
from pyrocrl.diagnostics.tolerances import MAX_BATCH_SHARE, MAX_CONTROL_GAP, MIN_WITHIN_SHARE, SENSOR_LEEWAY
from pyrocrl.geometry.components import some_columns
from pyrocrl.geometry.linear import covariance, group_means, inverse_root
from pyrocrl.geometry.outliers import typical_rows
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.sensor_guide import calibrated_rows
from pyrocrl.io.arrays import listing
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.side import MAX_LEVELS
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.mixing import offsets
from pyrocrl.mixing.base import start_rows
from pyrocrl.mixing.design import (
    MAX_COLUMNS,
    MIN_GROUP_ROWS,
    Design,
    as_sensors,
    constant_directions,
    fit_design,
    independent_offsets,
)
from pyrocrl.mixing.surfaces import find_surface
from pyrocrl.mixing.working import working_values
from pyrocrl.models.likelihoods import has_gaps
from pyrocrl.models.sensors import Sensors
from pyrocrl.progress import stage
from pyrocrl.signatures import Auxiliary, Domains, Signature
from pyrocrl.signatures.domains.steady import steady_directions
from pyrocrl.signatures.inputs import has_batches

_APART = "Batches can be told from experiments"
_ADVICE = "Put controls in every batch, and name the batches in domain=."


class Calibration(NamedTuple):
    """The ``spec`` and ``rows`` with the groups that have ``sensors``, if any, and what is left ``confounded``.

    Beside experiments, that may hold the labels that are ``unlinked`` to the control, the number of directions that
    were taken for ``offsets`` or ``kept`` as factors though no label varies in them, and whether offsets were ``told``
    by their place across the signal's subspace, and ``settled`` within it. Model files hold those keys.
    """

    spec: DataSpec
    rows: Rows
    sensors: Sensors | None
    confounded: dict[str, Any]


@stage("Calibrating sensors")
def find_design(
    spec: DataSpec,
    signatures: Sequence[Signature],
    options: Mapping[str, Any],
    rows: Rows,
    labels: Sequence[Hashable],
    codes: Tensor,
) -> Calibration:
    """Give sensors to the batches that the user named, or else to the labels in ``env`` if their sensors differ.

    ``codes`` are the rows' positions in ``labels``, which are as they were given: several controls are still apart.
    """
    readers, experiments = [each for each in signatures if each.label], has_batches(signatures)
    named, none = experiments and "domain" in spec.labels, Calibration(spec, rows, None, {})
    domains = list(spec.labels) == ["env"] and readers and all(isinstance(s, Domains | Auxiliary) for s in readers)
    plain_table = not (spec.image_shape or spec.scaling.counts or spec.scaling.bounded or rows.given)
    if not plain_table or options.get("model") is not None:
        return _as_covariates(spec, rows) if named else none
    if not named and (options["init"] == "random" or len(labels) < 2 or not (experiments or domains)):
        return none
    if domains and rows.env.bincount().median() < MIN_GROUP_ROWS:
        return none
    grouped = rows if named else rows.having(domain=codes if experiments else rows.env)
    origin = torch.from_numpy(-spec.scaling.centre / np.where(spec.scaling.spread > 0, spec.scaling.spread, np.inf))
    with isolated(), torch.enable_grad():
        x, group, condition = _sample(grouped)
        counts, num_offsets = group.bincount().double(), 0
        if len(x) < len(counts) + 4 or not (x.std(0) > 0).any():  # nothing varies within groups
            return _as_covariates(spec, rows) if named else none
        if experiments and not named:
            few_columns = [some_columns(each, MAX_COLUMNS) for each in (x, origin[None])]
            first = fit_design(few_columns[0], group, few_columns[1][0], gains=False)
            if first.has_floor and not (constant_directions(first, counts) or independent_offsets(first, counts)):
                return none
        design = fit_design(x, group, origin, cautious=named)
        if domains and not design.sensors_differ:
            return none
        if experiments and not named and not (num_offsets := independent_offsets(design, counts)):
            return none._replace(confounded={"kept": kept} if (kept := constant_directions(first, counts)) else {})
        if experiments:
            design = offsets.by_conditions(design, x, group, condition)
        design, curved = _within_subspace(design, x, group, options, readers[0] if domains else None)
        sensors = as_sensors(design, x, group)
    if not experiments:
        return none._replace(sensors=sensors)
    found = {"unlinked": _unlinked(spec, grouped), "offsets": num_offsets, "told": design.has_floor, "settled": curved}
    spec = replace(spec, labels={"domain": list(labels), **spec.labels}, batches="domain" if named else "env")
    return Calibration(spec, grouped, sensors, found)


def _sample(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Complete rows without outliers from every label and every group in ``domain``, their groups and conditions."""
    by_group = rows.having(env=rows.get("domain"))
    chosen = rows.some(start_rows(rows))
    rows = rows[torch.cat([chosen, rows.missed_by(chosen), by_group.missed_by(chosen)]).unique()]
    x, group = read(rows.x).clone(), rows.get("domain")
    members = group.argsort(stable=True).split(group.bincount().tolist())
    if has_gaps(x):  # sensors give each group a subspace of its own, but a small one cannot show it
        pooled = working_values(Rows(x=x), False, 100).values
        for each in members:
            x[each] = working_values(Rows(x=x[each]), False, 100).values if len(each) > x.shape[1] else pooled[each]
    usual = torch.ones(len(x), dtype=torch.bool)
    if (some := some_columns(x, MAX_COLUMNS)).shape[1] >= 4:
        medians = torch.stack([some[each].median(0).values for each in members])
        usual = typical_rows(some - medians[group], min(100, some.shape[1] - 1))
        # A group that looks like outliers as a whole is just a wide one.
        usual |= (group.bincount(usual.double()) < 0.8 * group.bincount())[group]
    return x[usual].double(), group[usual], conditions(rows[usual])


def _within_subspace(
    design: Design, x: Tensor, group: Tensor, options: Mapping[str, Any], reader: Signature | None
) -> tuple[Design, bool]:
    """Add what curvature and stable factors say of the offsets. Also return whether curvature identified them."""
    dim, degree = (None if is_auto(options[name]) else int(options[name]) for name in ("latent_dim", "degree"))
    steady = None
    if isinstance(reader, Domains):
        steady = partial(steady_directions, least=reader.stable_dim if isinstance(reader.stable_dim, int) else 0)
    if (surface := find_surface(design, x, group, dim, degree)) is not None:
        return offsets.by_curvature(design, x, group, surface, steady), True
    return design if steady is None else offsets.by_stable_factors(design, x, group, steady), False


def _as_covariates(spec: DataSpec, rows: Rows) -> Calibration:
    """Each batch adds to the decoder's output. That takes all of a batch's mean, so batches must be alike in design."""
    domain, count = rows.get("domain"), len(spec.labels["domain"])
    if spec.image_shape or len(rows.x.shape) > 2:
        raise ValueError("Batches get no offsets in images or in pairs of views. Leave domain out, or add Domains().")
    if count > MAX_LEVELS:
        raise ValueError(f"domain has {count:,} batches, and the limit here is {MAX_LEVELS:,}. Merge some of them.")
    side = replace(spec.side, batch_shares=tuple((domain.bincount() / len(domain)).tolist()))
    covariates = side.with_batches(rows.given.get("covariates"), domain)
    found = {"unlinked": _unlinked(spec, rows), "told": False}
    return Calibration(
        replace(spec, side=side, batches="covariates"), rows.having(covariates=covariates, domain=None), None, found
    )


def _unlinked(spec: DataSpec, rows: Rows) -> list[Hashable]:
    """The labels that no chain of batches and shared labels links to the control."""
    groups = offsets.linked_groups(rows.get("domain"), conditions(rows))[rows.get("domain")]
    apart = rows.env.bincount(torch.isin(groups, groups[rows.env == 0]).double()) == 0
    return [label for label, alone in zip(spec.labels["env"], apart.tolist(), strict=True) if alone]


def conditions(rows: Rows) -> Tensor:
    """Codes for the rows that have one law: a label at about one dose. A dose of 0 is the control."""
    if "dose" not in rows.tensors:
        return _renumbered(rows.env)
    dose = rows.get("dose")
    treated = (dose != 0) & (rows.env != 0)
    steps = _renumbered((4 * dose.log2()).round().nan_to_num(1e4, 1e4, -1e4))
    return _renumbered((rows.env * (steps.max() + 1) + steps) * treated)


def batch_checks(fit: Fit, sensors: Sensors | None, rows: Rows, names: list[str]) -> list[Check]:
    """Whether a batch may be behind a factor. The ``rows`` are as they were read, and ``fit`` is of calibrated ones."""
    found, checks = fit.record.confounded or {}, []
    if not found:
        return []
    rows = rows[rows.some(fit.spec.affordable_rows(start_rows(rows), 1))]
    domain, rows = rows.tensors.get("domain"), rows if sensors is None else calibrated_rows(sensors, "domain", rows)
    z = fit.transform(rows).double()
    if kept := found.get("kept"):
        deviations = z - group_means(z, rows.env)[rows.env]
        still = (deviations.var(0) / z.var(0) < MIN_WITHIN_SHARE).nonzero()[:, 0].tolist()
        least = float(torch.linalg.eigvalsh(covariance(deviations @ inverse_root(covariance(z))))[0])
        finding = (
            f"The labels differ in {_directions(kept)} in which the rows of no label vary. That is taken for a factor, "
            "but a batch would look the same: the two are confounded."
        )
        checks.append(Check(_APART, "variance within labels", least, MIN_WITHIN_SHARE, False, finding, _ADVICE, still))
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
    assumption, advice = "The batches differ only in their sensors", "Add Domains() to the signatures."
    if fit.spec.batches == "covariates":
        domain, advice = fit.spec.side.batches_in(rows.given["covariates"]), "Give every batch the same mix of labels."
    if domain is not None and fit.spec.batches != "env":
        excess = offsets.TwoWay(_renumbered(read(domain)), conditions(rows)).excess(z / z.std(0))[0].diagonal()
        for j, share in enumerate(excess.tolist()):
            finding = f"Rows of one label still differ between batches in {names[j]}, after their offsets are removed."
            checks.append(Check(assumption, names[j], share, MAX_BATCH_SHARE, True, finding, advice, [j]))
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


def _renumbered(codes: Tensor) -> Tensor:
    return codes.unique(return_inverse=True)[1]


def leeway(sensors: Sensors | None) -> float:
    """What calibration cannot settle is a mean of the columns' errors, so it falls with their number."""
    if sensors is None:
        return 0.0
    return SENSOR_LEEWAY * float(sensors.gain_spread**2 + sensors.offset_spread.square().mean()) / len(sensors.noise)


def sensor_tables(spec: DataSpec, sensors: Sensors | None) -> dict[str, pd.DataFrame | None]:
    """In the user's units, a domain reads ``gain * value + offset``."""
    if sensors is None:
        return {"gains_": None, "offsets_": None}
    gains, scaling = sensors.log_gain[:-1].double().exp().numpy(), spec.scaling
    offsets = gains * sensors.offset[:-1].numpy() * scaling.spread + (1 - gains) * scaling.centre
    index = pd.Index(spec.labels[spec.sensor_label], tupleize_cols=False)
    return {
        "gains_": pd.DataFrame(gains, index, spec.column_names),
        "offsets_": pd.DataFrame(offsets, index, spec.column_names),
    }


def control_findings(fit: Fit, rows: Rows, columns: Rows, labels: Sequence[Hashable], codes: Tensor) -> list[str]:
    """Compare each control with the largest, in the factors of ``rows`` and in the cells of ``columns``.

    ``codes`` are the rows' positions in ``labels``, where the controls are still apart.
    """
    controls = {*fit.spec.aliases, *fit.spec.aliases.values()}
    groups = {label: (codes == code).nonzero()[:, 0] for code, label in enumerate(labels) if label in controls}
    groups = {label: group for label, group in groups.items() if len(group) >= min_rows(fit.latent_dim)}
    if len(groups) < 2:
        return []
    largest, most = max(groups, key=lambda label: len(groups[label])), fit.spec.affordable_rows(budgets.FEW_ROWS, 2)
    groups = {label: group[:: 1 + len(group) // most] for label, group in groups.items()}
    reference = groups.pop(largest)
    z, x = fit.transform(rows[reference]), read(columns.x[reference])
    comparable = not (rows.given or fit.spec.scaling.counts)  # or else covariates and sizes move the cells

    def differs(group: Tensor) -> bool:
        gap, null_bound = divergence(fit.transform(rows[group]), z)
        return gap > null_bound + MAX_CONTROL_GAP or (comparable and _offset(read(columns.x[group]), x))

    if not (odd := [label for label, group in groups.items() if differs(group)]):
        return []
    return [
        f"The controls differ from each other: the rows of {listing(odd)} are not like those of {largest!r}, but are "
        "pooled with them. If they are in other batches, pass domain=. If they have an effect, take them out of "
        "the controls."
    ]


def _offset(x: Tensor, reference: Tensor) -> bool:
    """Whether the columns' means differ on average, even if they all shared one sampling error."""
    centre = reference.nanmean(0)
    variance = (reference - centre).square().nanmean()
    gap = (x.nanmean(0) - centre).square().nanmean() / variance.clamp_min(1e-12)
    return bool(gap > 2 * MAX_CONTROL_GAP + 16 * (1 / len(x) + 1 / len(reference)))
