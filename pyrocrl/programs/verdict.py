"""The verdict on a user's own program: from its signatures if it has any, and else from refits under its prior."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.effects import top_columns
from pyrocrl.diagnostics.predictive import predictive_table
from pyrocrl.diagnostics.report import Report
from pyrocrl.diagnostics.tolerances import MIN_KEPT
from pyrocrl.fitting.own import explains_rows
from pyrocrl.geometry.linear import affine_regression, whiten
from pyrocrl.inference.crossfit import folds
from pyrocrl.inference.dependence import with_units
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import Examined
from pyrocrl.io.stored import read
from pyrocrl.metrics import match_factors
from pyrocrl.programs.fit import KeptFit
from pyrocrl.programs.frame import FRAME_ROWS, Globals, PriorFrame
from pyrocrl.programs.start import Evidence, signature_fit
from pyrocrl.signatures import Signature
from pyrocrl.signatures.refits import agreement_checks

_BY_PRIOR = Claim(IDENTIFIED, "Your prior singles it out, and does so again on other rows.")
_CAVEAT = "A prior that is wrong can single out a mixture of the true factors just as surely."


def stability(fit: KeptFit, rows: Rows, evidence: Evidence) -> Tensor:
    """Each factor's least correlation with its match in frames that are solved for anew, on each half of the rows."""
    rows = fit.with_codes(rows[rows.some(2 * FRAME_ROWS)])
    layout, z = fit.program.factors, rows.code
    if evidence.signatures:
        builtin, matches, kept = _by_signatures(fit, rows, evidence)
        return builtin.builtin.record.description["stability"][matches] * kept
    codes, half, least = whiten(layout.free(layout.values(z))), folds(with_units(rows, z), 2), torch.ones(z.shape[1])
    state = deepcopy(fit.values.state_dict())
    for seen in (half == 0, half == 1):
        with fit.active():
            frame = PriorFrame(
                fit.program, fit.arrays(rows[seen]), codes[seen], Globals(fit.program), evidence.statements
            )
            weight, bias = frame.search()
        fit.values.load_state_dict(state)
        again = layout.columns(layout.inside(codes @ weight + bias, 0.0)[0])
        least = least.minimum(_matched(z, again)[1].nan_to_num())
    return least


def diagnose(fit: KeptFit, data: Examined, signatures: Sequence[Signature]) -> Report:
    data = data.select(data.rows.having(env=data.env).some(fit.spec.affordable_rows(FEW_ROWS, 2)))
    rows, names, evidence = fit.with_codes(data.rows), fit.program.factors.names, Evidence.of(fit.program, signatures)
    z, x = rows.code, read(rows.x)
    found = _signatures_verdict(fit, rows, evidence) if evidence.signatures else _priors_verdict(fit, names)
    found.checks.insert(0, explains_rows(fit, rows, z))
    scored, columns = data.select(torch.arange(len(z))[:: 1 + len(z) // 200]), fit.spec.column_names
    return Report.of(
        fit.spec.title,
        found,
        names,
        found.level(affine=True),
        basis=f"Based on {len(z):,} rows.",
        num_draws=100,
        pointwise=fit.pointwise(scored.rows, 100).set_axis(scored.names),
        predictive=predictive_table(x.numpy(), fit.simulate(rows)[1].numpy(), data.env.numpy(), data.labels, columns),
        columns=top_columns(*fit.response(rows), z[:500], names, columns, 10, None),
        sample=(sample := pd.DataFrame(z.numpy(), data.names, names)),
        pictures=[("Pairs of factors, up to the first six.", "support_pairs", {"Z": sample.iloc[:, :6]})],
    )


def _priors_verdict(fit: KeptFit, names: list[str]) -> Assessment:
    advice = (
        "Give the model a prior that differs between frames, a factor statement such as ioss_factor, or signatures."
    )
    checks = agreement_checks(fit.record.description["stability"], names, range(len(names)))
    checks = [replace(check, advice=advice) for check in checks]
    return Assessment([_BY_PRIOR] * len(names), checks, [_CAVEAT], premises=["your model's prior is the factors' law"])


def _signatures_verdict(fit: KeptFit, rows: Rows, evidence: Evidence) -> Assessment:
    """The signatures' own verdict on these rows, for each factor that is one of theirs."""
    (builtin, matches, kept), names = _by_signatures(fit, rows, evidence), fit.program.factors.names
    seen = builtin.examine(_as_cells(fit, rows).numpy(), _labels(fit, rows, evidence)).rows
    theirs = builtin.signatures.assess(builtin.fit, builtin.fit.with_codes(seen), affine=True)
    table = theirs.factor_table(builtin.signatures.names)
    checks, advice = [], "Call warm_start before SVI, or loosen the prior on the factors."
    for j, name in enumerate(names):
        finding = f"Your model's {name} correlates at only {kept[j]:.2f} with the factor that the signatures find."
        checks.append(Check("Your model keeps the factor", name, float(kept[j]), MIN_KEPT, False, finding, advice, [j]))
    claims = [Claim(*table[["verdict", "reason", "advice"]].iloc[j]) for j in matches]
    return Assessment(
        claims, [replace(check, factors=[]) for check in theirs.checks] + checks, theirs.caveats, (), theirs.premises
    )


def _by_signatures(fit: KeptFit, rows: Rows, evidence: Evidence) -> tuple[Any, Any, Tensor]:
    """The signatures' fit to an affine image of the program's factors, and each factor's match among its own.

    Also returns each factor's correlation with its match or, if that is one of a block, with the block.
    """
    z, cells = rows.code, _as_cells(fit, rows)
    builtin = signature_fit(evidence, cells, fit.arrays(rows), fit.program.factors.dim, 1, fit.spec.labels.get("env"))
    own = builtin.fit.transform(builtin.examine(cells.numpy()).rows)
    matches, correlations = _matched(z, own)
    blocks = [block for each in builtin.signatures.members for block in each.found.groups if len(block) > 1]
    for j, block in ((j, block) for j, theirs in enumerate(matches) for block in blocks if theirs in block):
        weight, bias = affine_regression(own[:, block], z[:, [j]])
        correlations[j] = (own[:, block] @ weight + bias).std() / z[:, j].std()
    return builtin, matches, correlations


def _matched(z: Tensor, others: Tensor) -> tuple[Any, Tensor]:
    match = match_factors(z, others)
    return match.estimated, torch.as_tensor(abs(match.correlations)).float()


def _as_cells(fit: KeptFit, rows: Rows) -> Tensor:
    """The free coordinates twice over, since a built-in fit needs more columns than factors."""
    free = fit.program.factors.free(fit.program.factors.values(rows.code))
    return torch.cat([whiten(free), free - free.mean(0)], 1)


def _labels(fit: KeptFit, rows: Rows, evidence: Evidence) -> list[Any] | None:
    codes, labels = fit.arrays(rows).get(evidence.label or ""), fit.spec.labels.get("env")
    return None if codes is None else [code if labels is None else labels[code] for code in codes.tolist()]
