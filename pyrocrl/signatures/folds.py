"""A signature's verdict, from rows that count by their independent units and frames that did not see them."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import UNIDENTIFIED, Assessment, Check
from pyrocrl.diagnostics.tolerances import MIN_INDEPENDENT_ROWS
from pyrocrl.inference.dependence import design_effects, time_blocks, with_units
from pyrocrl.signatures.base import Factors, Signature
from pyrocrl.signatures.interventions.signature import Interventions
from pyrocrl.signatures.refits import agreement, agreement_checks, found_again, solver, standardize


def assess_on_folds(signature: Signature, factors: Factors) -> Assessment:
    """Experiments and measured rows count their own units, and were cross-validated when they were fitted."""
    if signature.anchors or isinstance(signature, Interventions):
        return _assessed(signature, factors)
    z = factors.z if factors.z.dim() == 2 else factors.z[:, 0]
    if not signature.refittable:  # it may read the rows' order, so it gets them all
        unit = factors.rows.tensors.get("unit", time_blocks(factors.rows, 12))
        factors = replace(factors, rows=factors.rows.having(unit=unit))
        again = refitted_factors(signature, factors)
        flat = factors.z.flatten(0, -2)
        return _assessed(signature, replace(factors, z=again * flat.std(0) + flat.mean(0)))
    effects, squared, _ = design_effects(z, factors.rows)
    factors = replace(factors, rows=with_units(factors.rows, z))
    again = refitted_factors(signature, factors)
    # Tests that count rows as independent get only as many as the typical factor's are worth.
    worth = len(z) / float((effects if signature.label == "domain" else squared).mean(0).median())
    some = torch.randperm(len(z))[: max(int(worth), 300) if worth < len(z) / 2 else len(z)].sort().values
    thinned = replace(factors, z=factors.z[some], held=factors.held[some], rows=factors.rows[some], again=again[some])
    found = _assessed(signature, thinned)
    claimed = [j for j, claim in enumerate(found.claims) if claim.verdict != UNIDENTIFIED]
    found.checks += agreement_checks(agreement(factors.z, again), factors.names, claimed)
    counts = factors.env.bincount()[:, None] if "env" in factors.rows.tensors else torch.tensor([[len(z)]])
    found.checks[:0] = _independent_rows((counts / effects).sum(0).tolist(), factors, claimed)
    return found


def refitted_factors(signature: Signature, factors: Factors) -> Tensor:
    """The standardised factors, each row's in a frame that was solved for without its fold."""
    z = standardize(factors.z.flatten(0, -2)).reshape(factors.z.shape)
    if signature.setting.init != "geometric":
        return z
    rows = factors.rows.having(x=z) if signature.refittable else factors.rows
    return found_again(solver(signature, factors), z, rows, signature.found.groups)


def _assessed(signature: Signature, factors: Factors) -> Assessment:
    found = signature.assess(factors)
    if not isinstance(found, Assessment) or len(found.claims) != len(factors.names):
        raise ValueError(f"{type(signature).__name__}.assess must return an Assessment with a claim for each factor.")
    return found


def _independent_rows(worth: list[float], factors: Factors, claimed: list[int]) -> list[Check]:
    """One slow pass over a range has two ends, whatever its law. Only the checks that fail are listed."""
    checks, total = [], len(factors.z)
    for j in (j for j in claimed if worth[j] < min(MIN_INDEPENDENT_ROWS, total / 2)):
        finding = (
            f"{factors.names[j]} follows the rows' order or groups, as a drift would: its {total:,} rows count as only "
            f"{worth[j]:.0f} independent ones."
        )
        advice = "Record more, or name a drift in covariates. If you sorted the rows by value, shuffle them."
        assumption = "The rows are independent enough"
        checks.append(Check(assumption, factors.names[j], worth[j], MIN_INDEPENDENT_ROWS, False, finding, advice, [j]))
    return checks
